"""Measure what writing out numbers costs: for a corpus's transcripts in times real time, and for one sentence.

python benchmarks/numbers_cost.py CORPUS
"""

import argparse
import time
from collections.abc import Callable

from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import probe
from tunebook.text.languages import detect_language, identifier
from tunebook.text.normalization import as_spoken, has_digits

SENTENCES = {
    "en": "On May 3, 1984, at 9:30, it cost $12.50, or 15% more.",
    "de": "Am 3. Mai 1984 um 9:30 Uhr kostete es 12,50 €, also 15 % mehr.",
    "zh": "1984年5月3日9:30，它卖12.50元，贵了15%。",
}
REPEATS = 100


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def sentence_costs(language: str) -> tuple[float, float]:
    """Time the first sentence, which loads the rules, and a later one."""
    first = cpu_seconds(lambda: as_spoken(SENTENCES[language], expected=language))
    later = cpu_seconds(lambda: [as_spoken(SENTENCES[language], expected=language) for _ in range(REPEATS)])
    return first, later / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    path = parser.parse_args().corpus
    clips = [clip for clip in read_corpus(path, CorpusConfig(path=(path,)), None).clips if not clip.problem]
    texts, seconds = [clip.text for clip in clips], sum(probe(clip.audio)[0] for clip in clips if clip.audio)

    print(f"loading the language identifier: {cpu_seconds(identifier):.2f} s")
    for code in SENTENCES:
        first, later = sentence_costs(code)
        print(f"{code}: {first:.2f} s for the first sentence, then {later * 1000:.2f} ms for each")
    language = detect_language(" ".join(texts))
    cost = cpu_seconds(lambda: [as_spoken(text, expected=language) for text in texts])
    print(f"{len(texts):,} clips ({language}), {sum(map(has_digits, texts)):,} with digits, {seconds / 60:.0f} min")
    print(f"{cost:.3f} s: {seconds / cost:,.0f} times real time")


if __name__ == "__main__":
    main()
