"""Text preparation beside the tokenizer's own batch encoding, and its memory as the number of files grows.

python benchmarks/text_prepare.py    (the text is that of text_corpus.py)
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from text_corpus import gather

from tunebook.device.runtime import available_cores
from tunebook.text.config import Preparation
from tunebook.text.prepare.pipeline import prepare, train_tokenizer
from tunebook.text.tokenizers import open_tokenizer


def paragraphs(corpus: Path) -> list[str]:
    parts = (part.strip() for path in sorted(corpus.rglob("*.txt")) for part in re.split(r"\n\s*\n", path.read_text()))
    return [part for part in parts if len(part) >= Preparation().min_text_len]


def timed(kind: str, corpus: Path, tokenizer: Path) -> list[float]:
    """Time one method in a new process, so that no cache is warm. `kind` is `prepare` or the size of the library's
    batches."""
    env = os.environ | {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": str(available_cores())}
    command = [sys.executable, __file__, "--time", kind, str(corpus), str(tokenizer)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def time_here(kind: str, corpus: str, name: str) -> list[float]:
    """Measure seconds on the clock, and of CPU in all threads and workers."""
    tokenizer = open_tokenizer(name)
    texts = [] if kind == "prepare" else paragraphs(Path(corpus))  # the library gets its text for nothing
    with tempfile.TemporaryDirectory() as output:
        began, used = time.perf_counter(), sum(os.times()[:4])
        if kind == "prepare":
            prepare(Path(corpus), Path(output), tokenizer, Preparation())
        else:
            for first in range(0, len(texts), int(kind)):
                tokenizer.backend.encode_batch_fast(texts[first : first + int(kind)], add_special_tokens=False)
        return [time.perf_counter() - began, sum(os.times()[:4]) - used]


def whole_command(corpus: Path, tokenizer: Path, output: Path) -> tuple[float, float]:
    """Run the command. Return its seconds, and the peak MB of all its processes, with shared pages counted once."""
    flags = [f"--corpus={corpus}", f"--tokenizer={tokenizer}", f"--output={output}"]
    began, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([sys.executable, "-m", "tunebook", "neuroflow", "prepare", *flags], **quiet)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children()]))
        time.sleep(0.1)
    if not (output / "train.tok1").exists():
        raise SystemExit("prepare failed")
    return time.perf_counter() - began, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, help="a folder of UTF-8 .txt files, in place of that text")
    parser.add_argument("--tokenizer", default="bpe:32000")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--files", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--time", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time:
        print(time_here(*args.time))
        return
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        corpus = args.corpus or work / "corpus"
        if not args.corpus:
            gather(corpus)
        if args.tokenizer.startswith("bpe"):
            os.environ["TUNEBOOK_CACHE"] = str(work / "cache")
            train_tokenizer(args.tokenizer, [corpus], Preparation()).save(work / "tokenizer")
        else:
            open_tokenizer(args.tokenizer).save(work / "tokenizer")
        size, cores = sum(path.stat().st_size for path in corpus.rglob("*.txt")) / 1e6, available_cores()
        kinds = ["prepare", "1000", "20000"]
        rounds = [[timed(kind, corpus, work / "tokenizer") for kind in kinds] for _ in range(args.repeats)]
        (ours, *theirs), (ours_cpu, *theirs_cpu) = (size / np.median(rounds, axis=0)).T
        print(f"encode_batch_fast on {cores} cores: {theirs[0]:.2f} MB/s by 1,000 texts, {theirs[1]:.2f} by 20,000")
        print(f"prepare: {ours:.2f} MB/s, {ours / max(theirs):.0%} of the faster")
        print(f"by CPU time: {ours_cpu:.2f} MB/s, {ours_cpu / max(theirs_cpu):.0%} of the faster")
        print(f"420 GB at that rate: {420e3 / ours / 3600:.1f} hours, or {420e3 / ours / 3600 * cores:.0f} core-hours")
        random.Random(0).shuffle(mixed := paragraphs(corpus))  # so that only the number of files differs
        texts, many, written = itertools.cycle(mixed), work / "many", 0
        for count in sorted(args.files):
            for number in range(written, count):
                if number % 1000 == 0 or number == written:
                    (folder := many / str(number // 1000)).mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.txt").write_text(next(texts))
            written = count
            seconds, peak = whole_command(many, work / "tokenizer", work / "out")
            print(f"{count:,} files of one paragraph: {seconds:.1f} s, peak {peak:.0f} MB")
            shutil.rmtree(work / "out")


if __name__ == "__main__":
    main()
