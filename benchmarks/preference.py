"""Whether preference training lowers the error rate of an under-trained model, beside as many steps of plain training.

python -m benchmarks.speech_proof SPEECH --lm-steps 200 --judged 0 --output out/under-trained
python -m benchmarks.preference out/under-trained

DPO runs twice: alone, and anchored, with the recordings as the chosen readings and a supervised term.
The judged sentences are those of the pairs, in new draws and heard by another Whisper. It shows no generalisation.
"""

import argparse
import functools
import time
from pathlib import Path

from benchmarks.speech_proof import TRAIN, run, tunebook
from tunebook.device.runtime import best_device
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.evaluation.comparison import FOLDER, compare, write_results
from tunebook.models.cosyvoice3.evaluation.examples import corpus_examples
from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalContext, EvalModel, folder_identity
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.report import write_report

SHARED = """--data.validation-fraction 0 --evaluation.samples 0 --model.interleave-probability 0
    --training.micro-batch-size 8 --training.gradient-accumulation-steps 1 --training.log-interval 10"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proof", type=Path, help="the output folder of benchmarks.speech_proof")
    parser.add_argument("--output", type=Path, default=Path("out/preference"), help="the same folder again resumes")
    parser.add_argument("--candidates", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-4, help="of all runs")
    parser.add_argument("--supervised-weight", type=float, default=20, help="of the anchored run")
    parser.add_argument("--ranker", default="openai/whisper-tiny")
    parser.add_argument("--judge", default="openai/whisper-base")
    parser.add_argument("--judged", type=int, default=100, help="0 only trains")
    args = parser.parse_args()
    out, start, data = args.output.absolute(), args.proof / "trained", args.proof / "metadata.csv"

    began = time.perf_counter()
    for name, chosen in ("pairs", []), ("pairs-recorded", ["--chosen", "recording"]):  # the second samples nothing
        tunebook(
            *("pairs", "--model.path", start, "--data.path", data, "--output", out / name, *chosen),
            *("--candidates", args.candidates, "--data.validation-fraction", 0),
            *("--evaluation.whisper-model", args.ranker, "--evaluation.language", "en"),
        )
    print(f"The pairs took {(time.perf_counter() - began) / 60:.1f} minutes", flush=True)
    anchor = "--data.path", out / "pairs-recorded", "--dpo.supervised-weight", args.supervised_weight
    runs = {
        "dpo": ("--preset", "dpo", "--data.path", out / "pairs", "--dpo.supervised-weight", 0),
        "anchored": ("--preset", "dpo", *anchor),
        "plain": ("--preset", "full", "--data.path", data),
    }
    for name, flags in runs.items():
        length = "--training.steps", args.steps, "--optimizer.lr", args.lr
        run(TRAIN, "--model.path", start, "--training.output-dir", out / name, *flags, *SHARED.split(), *length)
    if args.judged:
        models = {BASE: start, **{name: out / name / "export" for name in runs}}
        judge(models, data, ScoringConfig(whisper_model=args.judge, language="en", prompt="vector"), args.judged, out)


def judge(paths: dict[str, Path], data: Path, scoring: ScoringConfig, count: int, out: Path) -> None:
    """Score the models as `evaluate` does, but skip the real recordings, which would take a quarter of the time."""
    folders = {name: open_folder(str(path), "synthesize") for name, path in paths.items()}
    models = [
        EvalModel(name, folder_identity(folder), functools.partial(Synthesizer, folder))
        for name, folder in folders.items()
    ]
    sources = open_sources(SpeechDataConfig(path=(str(data),)), folders[BASE])
    examples = corpus_examples(sources, lambda source: source.selection.kept, count)
    context = EvalContext(scoring, folders[BASE], out / "scores" / FOLDER)
    result = compare(context, models, examples, SpeechScorer(scoring, best_device()), real=False)
    write_results(out / "scores", result, "anchored", result.verdict("anchored"))
    print(f"The report is {write_report(out / 'scores')}")


if __name__ == "__main__":
    main()
