"""Whether the verdict of `voice` can be trusted: on a ruined run, on an unchanged model, and on chance alone.

python -m benchmarks.speech.verdict NLTK_DATA/corpora
"""

import collections
import csv
import itertools
import random

from benchmarks.speech.common import SYNTHETIC, Proof, make_parser, write_table
from benchmarks.speech.methods import MINUTES, scores
from benchmarks.speech.scores import print_table
from benchmarks.speech.voice import BASE, describe
from tunebook.models.cosyvoice3.evaluation.verdict import decide_verdict

TRIALS, TEST_CLIPS = 300, 12
RUIN = "--model.train-module", "llm", "--optimizer.lr", 1e-2, "--training.epochs", 4
IDLE = "--optimizer.lr", 0, "--training.epochs", 0.1


def main() -> None:
    proof = Proof(make_parser(__doc__).parse_args())
    corpus = proof.corpus(SYNTHETIC, MINUTES)
    with corpus.open(newline="", encoding="utf-8") as file:
        paths, texts = zip(*list(csv.reader(file))[1:], strict=True)
    # A table that is off by one row teaches the LM to ignore the text, while the validation loss falls.
    shifted = write_table(corpus.with_stem("off-by-one"), zip(paths[1:], texts, strict=False))
    runs = {
        name: [proof.voice(name, table, seed, "--evaluation.seed", seed, *flags) for seed in proof.seeds]
        for name, table, flags in (("ruined", shifted, RUIN), ("unchanged", corpus, IDLE))
    }
    for name, own in runs.items():
        print(f"The {name} runs: {'; '.join(map(describe, own))}")

    base = proof.base_scores(SYNTHETIC, runs["ruined"][0])
    rows = {BASE: base, "The ruined checkpoint": scores(proof, SYNTHETIC, runs["ruined"], ["llm"])}
    rows["What `voice` handed over"] = proof.export_scores(SYNTHETIC, runs["ruined"])
    print_table(rows, ["error_rate"], BASE)

    # With equal seeds, equal weights give equal speech. Two seeds of one model show what chance alone can do.
    rng, outcomes = random.Random(0), collections.Counter[str]()
    for one, other in itertools.islice(itertools.cycle(itertools.permutations(base, 2)), TRIALS):
        drawn = rng.sample(range(len(one)), TEST_CLIPS)
        outcomes[decide_verdict([one[i] for i in drawn], [other[i] for i in drawn]).outcome] += 1
    print(f"The base against itself with another seed, on {TEST_CLIPS} drawn sentences: {dict(outcomes)}")


if __name__ == "__main__":
    main()
