"""Join clips into one long recording, give it to `tunebook cosyvoice3 voice`, and time each stage.

python -m benchmarks.one_voice ../shared/speech/prompts-en --model MODEL --output out/one-voice
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import soundfile

from benchmarks.raw_recordings import join

# Each stage begins with the first line that has these words.
STARTS = {
    "transcribe": "with the voice, and the report",
    "check": "The transcripts of",
    "train": " of speech: ",
    "judge": "Choosing the networks to keep",
    "export": "The speech and every score",
    "end": "Listen to it",
}


def follow(command: list[str], cache: Path) -> list[tuple[float, str]]:
    """Run a tunebook command, and return its lines with their times."""
    began, lines = time.perf_counter(), []
    environment = os.environ | {"TUNEBOOK_CACHE": str(cache)}
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment
    ) as child:
        for line in child.stdout or ():
            lines.append((time.perf_counter() - began, line.strip()))
            print(f"{lines[-1][0]:6.1f} {line}", end="", flush=True)
    if child.returncode:
        raise SystemExit(child.returncode)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="English clips of one sample rate; those of up to 30 s are taken in order")
    parser.add_argument("--model", required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--whisper", default="openai/whisper-base")
    args = parser.parse_args()

    args.output.mkdir(parents=True)
    recording, run, cache = (args.output / name for name in ("long.flac", "voice", "cache"))
    wave, originals, _ = join(args.corpus, args.minutes, pause=0.5)
    soundfile.write(recording, wave, originals[0].rate)
    command = ["tunebook", "cosyvoice3", "voice", str(recording), "--name", "allison", "--output", str(run)]
    command += ["--model.path", args.model, "--data.whisper-model", args.whisper, "--data.language", "en"]

    lines = follow(command, cache)
    again = follow(command, cache)
    follow([*shlex.split(lines[-1][1])[:-1], str(args.output / "hello.wav")], cache)

    starts = {stage: next(at for at, line in lines if words in line) for stage, words in STARTS.items()}
    taken = {stage: starts[after] - starts[stage] for stage, after in itertools.pairwise(starts)}
    print(
        f"\n{len(wave) / originals[0].rate:.0f} s of audio. The first stage began after {starts['transcribe']:.0f} s."
    )
    print("| Stage | Time |\n|---|---|")
    for stage, seconds in taken.items():
        print(f"| {stage} | {seconds:.0f} s |")
    print(f"| all | {starts['end'] - starts['transcribe']:.0f} s |")
    for network, folder in ("LM", run), ("flow", run / "flow"):
        steps = max(json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines())
        print(f"The {network} took {steps} of {json.loads((folder / 'run.json').read_text())['total_steps']} steps.")
    print(f"The same command again took {again[-1][0]:.0f} s.")
    print(f"The printed command spoke for {soundfile.info(args.output / 'hello.wav').duration:.1f} s.")


if __name__ == "__main__":
    main()
