"""From random weights to speech that Whisper understands, through the recipe's own commands.

python -m benchmarks.speech_proof ../shared/speech/prompts-en

The judged sentences are among those trained on. That proves the chain by memorisation; it shows no generalisation.
"""

import argparse
import csv
import random
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.scratch_model import write_scratch_model
from tunebook.audio import decode
from tunebook.audio.clip import Clip
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig

TRAIN = Path(__file__).parents[1] / "recipes/cosyvoice3/train.py"
SHARED = """--data.validation-fraction 0 --evaluation.samples 0
    --training.gradient-accumulation-steps 1 --training.max-grad-norm 1
    --training.log-interval 100 --optimizer.name muon --optimizer.schedule linear --optimizer.warmup-ratio 0.03"""
LM = "--training.micro-batch-size 8 --optimizer.lr 3e-3 --model.interleave-probability 0"
FLOW = """--model.train-module flow --training.micro-batch-size 4 --optimizer.lr 4e-3
    --flow.dropout 0 --flow.chunked-probability 0 --flow.prompt-probability 0"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="English clips of one voice")
    parser.add_argument("--output", type=Path, default=Path("out/speech-proof"), help="the same folder again resumes")
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--codes", type=int, default=3072)
    parser.add_argument("--lm-steps", type=int, default=500)
    parser.add_argument("--flow-steps", type=int, default=3000)
    parser.add_argument("--judged", type=int, default=30, help="0 only trains")
    parser.add_argument("--whisper", default="openai/whisper-base")
    args = parser.parse_args()
    began, out = time.perf_counter(), args.output.absolute()
    base, data = out / "untrained", out / "metadata.csv"

    if not data.exists():
        clips = choose_clips(args.corpus, args.clips)
        stretches = write_scratch_model(base, clips, args.codes)
        write_table(data, clips)
        print(f"{args.codes} codes for the {stretches} tokens of {len(clips)} clips", flush=True)
    for name, flags, steps in ("lm", LM, args.lm_steps), ("flow", FLOW, args.flow_steps):
        paths = "--model.path", base, "--data.path", data, "--training.output-dir", out / name
        run(TRAIN, *paths, *SHARED.split(), *flags.split(), "--training.steps", steps)
    tunebook("export", "--checkpoint", out / "lm", out / "flow", "--output", out / "trained")
    if not args.judged:
        return
    tunebook(
        *("evaluate", "--model.path", out / "trained", "--base", base, "--data.path", data, "--output", out / "scores"),
        *("--evaluation.whisper-model", args.whisper, "--evaluation.language", "en"),
        *("--evaluation.max-clips", args.judged, "--evaluation.prompt", "vector"),
    )
    print(f"{(time.perf_counter() - began) / 60:.1f} minutes. These are training sentences: this is memorisation.")


def choose_clips(corpus: str, count: int) -> list[Clip]:
    """Draw, with a seed, from the clips of 1 to 4 s that have four words or more and no note in brackets."""
    clips = {
        clip.text: clip
        for clip in read_corpus(corpus, CorpusConfig()).clips
        if clip.audio and len(clip.text.split()) >= 4 and not re.search(r"[\[(<]", clip.text)
        if 1 <= decode.probe(clip.audio)[0] <= 4
    }
    if len(clips) < count:
        sys.exit(f"{corpus} has only {len(clips)} such clips; lower --clips")
    return random.Random(0).sample(list(clips.values()), count)


def write_table(path: Path, clips: list[Clip]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [(clip.audio.path, clip.text, clip.speaker) for clip in clips if clip.audio]
        csv.writer(file).writerows([("file_name", "text", "speaker"), *rows])


def tunebook(*words: object) -> None:
    run("-m", "tunebook", "cosyvoice3", *words)


def run(*words: object) -> None:
    if status := subprocess.run([sys.executable, *map(str, words)]).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
