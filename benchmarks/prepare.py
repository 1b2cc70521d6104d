"""How many times faster than real time `tunebook cosyvoice3 prepare` runs on each core, start-up included.

    python benchmarks/prepare.py --model MODEL --speech AUDIO_FOLDER --hours 1 10

The corpus repeats the clips of an audio folder with metadata.csv, each time at a new level and with new faint noise,
so that no clip is a duplicate or found in the cache.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from tunebook.audio.features import resample


def make_corpus(speech: Path, target: Path, hours: float, rate: int) -> None:
    with (speech / "metadata.csv").open(encoding="utf-8") as file:
        originals = [
            (row["text"], *soundfile.read(speech / row["file_name"], dtype="float32")) for row in csv.DictReader(file)
        ]
    # Longer clips are never tokenized, so they would count as hours done for nothing.
    clips = [
        (text, resample(torch.from_numpy(wave), old, rate).numpy())
        for text, wave, old in originals
        if len(wave) <= 30 * old
    ]
    random, seconds = np.random.default_rng(0), 0.0
    target.mkdir()
    with (target / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for number, (text, wave) in enumerate(itertools.cycle(clips)):
            if seconds >= hours * 3600:
                return
            varied = wave * random.uniform(0.5, 1) + random.standard_normal(len(wave), np.float32) * 1e-4
            soundfile.write(target / f"{number}.flac", varied, rate)
            table.writerow([f"{number}.flac", text])
            seconds += len(wave) / rate


def timed(command: list[str]) -> dict[str, float]:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return {"wall_seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--hours", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--rate", type=int, default=16000, help="the corpus's sample rate")
    parser.add_argument("--processes", type=int, default=1, help="and so the cores used")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.processes :])
    torch.set_num_threads(1)

    for hours in args.hours:
        with tempfile.TemporaryDirectory() as scratch:
            make_corpus(args.speech, Path(scratch, "corpus"), hours, args.rate)
            command = [sys.executable, "-m", "tunebook", "cosyvoice3", "prepare", "--model.path", args.model]
            command += ["--data.path", f"{scratch}/corpus", "--output", f"{scratch}/set", "--data.no-check-quality"]
            command += ["--data.cache-dir", f"{scratch}/cache", "--data.processes", str(args.processes)]
            first, again = timed(command), timed(command)
            report = json.loads(Path(scratch, "set", "data_report.json").read_text(encoding="utf-8"))
            assert "duplicate" not in report["dropped"]
            figures = {
                "hours": hours,
                "clips": report["sources"][0]["clips"],
                **first,
                "times_real_time_per_core": hours * 3600 / first["wall_seconds"] / args.processes,
                "times_real_time_per_cpu_second": hours * 3600 / first["cpu_seconds"],
                "unchanged_rerun_seconds": again["wall_seconds"],
            }
            print(json.dumps({name: round(value, 1) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
