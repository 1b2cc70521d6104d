"""Prove a card in 8 minutes, with no network and no published weights, and print a table for a bug report.

    python benchmarks/accelerator.py
    python benchmarks/accelerator.py --device cpu --tiny     a rehearsal, with toy models

Each check has its own process, so a crash or a hang costs only its own rows. docs/devices.md explains the rows.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS = "outputs", "runs", "synthesis", "extraction", "training", "large_updates"
HEADINGS = "Check", "Result", "Limit or baseline", "Status"
RESERVED_SECONDS = 30
"""For each check that is still to come, so that one hang does not use up their time."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", choices=("auto", "npu", "cuda", "cpu"), default="auto")
    add("--only", nargs="+", choices=CHECKS, default=CHECKS, help="the checks to run")
    add("--minutes", type=float, default=8, help="a check is stopped if it would take the whole past this time")
    add("--tiny", action="store_true", help="toy models in place of the 0.5B size, to check that the benchmark runs")
    return parser.parse_args()


def run_check(name: str, command: Sequence[str], seconds: float, scratch: Path) -> Iterator[list[str]]:
    """Run a command that appends rows to the file named after its other arguments. Yield them, and then its failure."""
    rows, log, failure = scratch / f"{name}.jsonl", scratch / f"{name}.log", None
    rows.touch()
    paths = os.pathsep.join(filter(None, (str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH"))))
    env = {"PYTHONPATH": paths, "TMPDIR": str(scratch), "TUNEBOOK_CACHE": str(scratch), "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen([*command, rows], stdout=file, stderr=file, env=os.environ | env, process_group=0)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status, failure = 1, f"not finished after {seconds:.0f} s; --minutes gives more time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own processes too, which would keep the card busy
            process.wait()
    yield from map(json.loads, rows.read_text().splitlines())
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        print(*lines[-40:], sep="\n", file=sys.stderr)
        last = lines[-1][:200] if lines and status > 0 else ""
        yield [name, failure or f"ended with status {status} {last}".strip(), "", "FAIL"]


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay the rows out as Markdown that also reads well in a terminal."""
    cells = [[cell.replace("|", "/") for cell in row] for row in (HEADINGS, *rows)]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def main() -> None:
    options, start, rows = parse(), time.monotonic(), list[list[str]]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names, size = ["machine", *options.only], "tiny" if options.tiny else "published"
    with tempfile.TemporaryDirectory(prefix="tunebook-") as scratch:
        try:
            for number, name in enumerate(names, 1):
                print(f"[{time.monotonic() - start:3.0f} s] {name}", file=sys.stderr, flush=True)
                left, later = start + 60 * options.minutes - time.monotonic(), len(names) - number
                command = sys.executable, str(ROOT / "benchmarks/accelerator_checks.py"), name, options.device, size
                rows += run_check(
                    name, command, max(left - RESERVED_SECONDS * later, left / (later + 1)), Path(scratch)
                )
        except KeyboardInterrupt:
            rows.append([name, "interrupted", "", "FAIL"])
    print(table([*rows, ["Time", f"{time.monotonic() - start:.0f} s, at the {size} size", "", ""]]))
    sys.exit(any(row[-1] == "FAIL" for row in rows))


if __name__ == "__main__":
    main()
