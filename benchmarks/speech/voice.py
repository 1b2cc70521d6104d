"""Whether `voice`, with its default settings, makes a voice better: on 5 and 25 minutes of an unheard speaker.

python -m benchmarks.speech.voice NLTK_DATA/corpora --speech SPEECH
"""

import json
from pathlib import Path

from benchmarks.speech.common import REAL, SPEAKERS, Proof, make_parser
from benchmarks.speech.scores import print_table

BASE = "Base, with the stored voice"


def default_runs(proof: Proof, speaker: str, minutes: float) -> list[Path]:
    return [proof.voice(f"{speaker}-{minutes:g}", proof.corpus(speaker, minutes), seed) for seed in proof.seeds]


def describe(run: Path) -> str:
    kept = json.loads((run / "choice.json").read_bytes())["kept"]
    outcome = json.loads((run / "evaluation/scores.json").read_bytes())["verdict"]["outcome"]
    return f"{outcome} (kept {' and '.join(kept) or 'nothing'})"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--speakers", nargs="+", choices=SPEAKERS, default=SPEAKERS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[5, 25])
    args = parser.parse_args()
    if REAL in args.speakers and not args.speech:
        parser.error("the real speaker needs --speech")
    proof = Proof(args)
    for speaker in args.speakers:
        runs = {minutes: default_runs(proof, speaker, minutes) for minutes in args.minutes}
        first = runs[args.minutes[0]][0]
        rows = {BASE: proof.base_scores(speaker, first), "Base, zero-shot": proof.base_scores(speaker, first, True)}
        rows |= {f"`voice` on {minutes:g} minutes": proof.export_scores(speaker, own) for minutes, own in runs.items()}
        print(f"\nThe {speaker} speaker")
        print_table(rows, ["similarity", "error_rate"], BASE)
        for minutes, own in runs.items():
            print(f"Its own verdicts on {minutes:g} minutes: {'; '.join(map(describe, own))}")


if __name__ == "__main__":
    main()
