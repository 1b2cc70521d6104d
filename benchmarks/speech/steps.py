"""The flow's steps and the precision, by error rate and similarity. The base copies an unheard voice from one clip.

python -m benchmarks.speech.steps NLTK_DATA/corpora
"""

import functools

from benchmarks.speech.common import SYNTHETIC, Proof, make_parser
from benchmarks.speech.scores import print_table
from tunebook.audio import decode
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer

WAYS = ("fp32", 10), ("fp32", 6), ("fp32", 4), ("fp32", 3), ("fp32", 2), ("int8", 4)


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(sentences=40, seeds=1)
    proof = Proof(args := parser.parse_args())
    clip = next(clip.audio for clip in proof.clips(SYNTHETIC) if clip.audio and 3 < decode.probe(clip.audio)[0] < 4)
    voice, rows = proof.base().clone(clip), {}
    for precision, steps in WAYS:
        load = functools.partial(Synthesizer.load, args.model, precision=precision, flow_steps=steps)
        rows[f"{precision}, {steps} steps"] = [
            proof.exam(SYNTHETIC).sit(f"steps-{precision}-{steps}", load, lambda _: voice, seed) for seed in proof.seeds
        ]
    print_table(rows, ["error_rate", "similarity"], next(iter(rows)))


if __name__ == "__main__":
    main()
