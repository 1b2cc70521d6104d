"""How quickly `review` answers with 500 and with 50,000 clips.

    python benchmarks/review.py

The real command serves a synthetic set of raw recordings, whose table has a row for every clip, so that each edit
rewrites it whole. The baseline for an edit is Python's csv module reading, changing and writing the same file.
"""

import argparse
import csv
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import soundfile

from tunebook.audio.corpora.recordings.table import COLUMNS
from tunebook.models.cosyvoice3.data import store
from tunebook.utils import files

CLIPS_PER_RECORDING = 500
WORDS = ["the", "ship", "left", "harbour", "before", "morning,", "and", "nobody", "saw", "which", "way", "it", "went"]


def make_set(root: Path, count: int) -> Path:
    """Write a set of clips of 8 s, and return its table. The audio files of a recording are links to one file."""
    random, home = np.random.default_rng(0), root / store.RECORDINGS / "talks"
    names = [f"clips/talk-{n // CLIPS_PER_RECORDING}/{n % CLIPS_PER_RECORDING * 8000:09}.flac" for n in range(count)]
    texts = [" ".join(words) for words in random.choice(WORDS, (count, 22))]
    entries = [{"text": text, "confidence": round(random.beta(20, 2), 3)} for text in texts]
    for start in range(0, count, CLIPS_PER_RECORDING):
        first, *others = paths = [home / name for name in names[start : start + CLIPS_PER_RECORDING]]
        first.parent.mkdir(parents=True)
        soundfile.write(first, random.normal(0, 0.1, 8 * 24000), 24000)
        for path in others:
            path.hardlink_to(first)
        journal = {path.name: entries[start + index] for index, path in enumerate(paths)}
        first.with_name("journal").write_text(json.dumps(journal))
    with (table := home / "metadata.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows({"file_name": name, **entry} for name, entry in zip(names, entries, strict=True))
    columns = {"id": names, "origin": names, "text": texts, "speaker": [""] * count, "seconds": np.full(count, 8.0)}
    columns |= {"audio_path": [bytes(home / name) for name in names], "clipping": random.exponential(0.0002, count)}
    columns |= {"text_tokens": [[0] * length for length in random.integers(20, 40, count)]}
    clips = store.with_missing_columns(pa.table(columns), store.SCHEMA)
    manifest = {"layout": "raw recordings", "model": {}, "reading": {}, "settings": {}, "text_token_size": 1}
    store.write_set(root, clips, pa.nulls(count, store.VECTOR), manifest)
    files.write_json(root / "data_report.json", {"sources": [{"name": "talks", "path": "", "dropped": {}}]})
    return table


def milliseconds(action: Callable[[], Any], repeats: int = 9) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(root: Path, table: Path) -> dict[str, float]:
    opener, numbers = urllib.request.build_opener(urllib.request.ProxyHandler({})), itertools.count()

    def ask(path: str, body: Any = None) -> bytes:
        request = urllib.request.Request(url + path, body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with opener.open(request) as answer:
            return answer.read()

    def edit(**changes: str) -> None:
        clip.update(
            json.loads(ask("/edit", {"key": clip["key"], "changes": changes, "was": {k: clip[k] for k in changes}}))
        )

    def rewrite() -> None:
        with table.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file))
        rows[-1][1] = f"From a spreadsheet, {next(numbers)}"
        with table.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(rows)
            file.flush()
            os.fsync(file)

    command, start = (
        (sys.executable, "-m", "tunebook", "cosyvoice3", "review", root, "--port", "0"),
        time.perf_counter(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            [url] = re.findall(r"http://\S+", server.stdout.readline())
            clip = json.loads(ask("/clips"))["clips"][0]
            found = {"Start, to the first page (ms)": 1000 * (time.perf_counter() - start)}
            found["A page (ms)"] = milliseconds(lambda: ask("/clips?start=400"))
            found["A search (ms)"] = milliseconds(lambda: ask("/clips?search=nobody+saw"))
            found["A clip's audio (ms)"] = milliseconds(lambda: ask(f"/audio?key={urllib.parse.quote(clip['key'])}"))
            found["The first verdict, which adds a column (ms)"] = milliseconds(lambda: edit(review="checked"), 1)
            found["An edit (ms)"] = milliseconds(lambda: edit(text=f"Take {next(numbers)}"))
            found["Baseline: the same with csv (ms)"] = milliseconds(rewrite, 5)
            found["A page after an edit elsewhere (ms)"] = milliseconds(lambda: ask("/clips"), 1)
            found["Memory (MB)"] = psutil.Process(server.pid).memory_info().rss / 1e6
        finally:
            server.terminate()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="+", default=[500, 50_000])
    counts, results = parser.parse_args().clips, []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), make_set(Path(folder), count)))
    print("| Clips |", " | ".join(f"{count:,}" for count in counts), "|")
    for name in results[0]:
        print(f"| {name} |", " | ".join(f"{found[name]:,.0f}" for found in results), "|")


if __name__ == "__main__":
    main()
