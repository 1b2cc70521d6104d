"""The LM's training step at the 0.5B size, beside CosyVoice's way and the matmul limit.

    python benchmarks/train_step.py                     the table, for both workloads
    python benchmarks/train_step.py --json              full and LoRA on prompts-en, as one object
    python benchmarks/train_step.py --json --steps 1    the same, from one timed step per side
    python benchmarks/train_step.py --layers 2 --only full --steps 2

docs/benchmarks.md has the method. Progress goes to stderr.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "src"))  # so that a bare checkout is enough

WORKLOADS = "prompts-en", "audiobook"
METHODS = "full", "lora"
EXTRAS = "recompute", "overhead", "scaling", "launch"


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--json", action="store_true", help="print one object; by default of full and lora, on prompts-en")
    add("--layers", type=int, help="in place of the published 24, for a quick run")
    add("--only", nargs="+", choices=METHODS + EXTRAS, help="the rows to measure")
    add("--workload", choices=WORKLOADS, help="this one alone")
    add("--steps", type=int, help="timed steps per side: 2 on a CPU, 100 on an accelerator")
    add("--frames", type=int, default=2000, help="mel frames per batch, padding included; CosyVoice has 2000")
    add("--accumulation", type=int, default=2, help="batches per step; CosyVoice has 2")
    add("--device", choices=("auto", "npu", "cuda", "cpu"), default="auto")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings for our side: optimizer.fused=false")
    add("--no-baseline", action="store_true", help="measure our side and the limit only")
    add("--seed", type=int, default=0)
    add("--tiny", action="store_true", help="a toy model, to check that the benchmark runs")
    options = parser.parse_args(arguments)
    counts = options.layers, options.steps, options.frames, options.accumulation
    if any(count is not None and count < 1 for count in counts):
        parser.error("--layers, --steps, --frames and --accumulation must be at least 1")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes NAME=VALUE")
    return options


def measure(arguments: Sequence[str]) -> dict[str, Any]:
    """Run the benchmark with these command-line arguments, and return what --json prints."""
    setting, results, extras = _run(parse([*arguments, "--json"]))
    ((workload, figures),) = results.items()
    return figures | extras | {"workload": workload} | setting


def _run(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    from train_step_rows import Bench

    rows = options.only or METHODS + (() if options.json else EXTRAS)
    workloads = [options.workload] if options.workload else WORKLOADS[: 1 if options.json else 2]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        bench = Bench(options, Path(scratch))
        results = {name: bench.compare(name, [row for row in METHODS if row in rows]) for name in workloads}
        return bench.setting, results, {row: getattr(bench, row)(workloads[0]) for row in EXTRAS if row in rows}


def main() -> None:
    from train_step_table import table

    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its processes and gigabytes of files go too
    print(json.dumps(measure(sys.argv[1:]), indent=2) if options.json else table(*_run(options)))


if __name__ == "__main__":
    main()
