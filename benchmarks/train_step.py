"""The LM's training step at the 0.5B size, beside the published recipe's way and the matmul limit.

    python benchmarks/train_step.py                     the table, for both workloads
    python benchmarks/train_step.py --json              full and LoRA on prompts-en, as one object
    python benchmarks/train_step.py --layers 2 --only full --steps 2

docs/benchmarks.md has the method. Progress goes to stderr.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "src"))  # so that a bare checkout is enough

WORKLOADS = "prompts-en", "audiobook"
METHODS = "full", "lora"
EXTRAS = "recompute", "overhead", "scaling", "launch"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--json", action="store_true", help="print one object; by default of full and lora, on prompts-en")
    add("--layers", type=int, help="in place of the published 24, for a quick run")
    add("--only", nargs="+", choices=METHODS + EXTRAS, help="the rows to measure")
    add("--workload", choices=WORKLOADS, help="this one alone")
    add("--steps", type=int, help="timed steps per side: 4 on a CPU (2 of audiobook), 100 on an accelerator")
    add("--batch-size", type=int, default=16, help="the published recipe's 16 leave a large card waiting for the host")
    add("--accumulation", type=int, default=2, help="batches per step; the published recipe has 2")
    add("--device", choices=("auto", "npu", "cuda", "cpu"), default="auto")
    add("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings for our side: optimizer.fused=false")
    add("--no-baseline", action="store_true", help="measure our side and the limit only")
    add("--seed", type=int, default=0)
    add("--tiny", action="store_true", help="a toy model, to check that the benchmark runs")
    options = parser.parse_args()
    counts = options.layers, options.steps, options.batch_size, options.accumulation
    if any(count is not None and count < 1 for count in counts):
        parser.error("--layers, --steps, --batch-size and --accumulation must be at least 1")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes NAME=VALUE")
    return options


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its processes and gigabytes of files go too
    from train_step_rows import Bench
    from train_step_table import table

    rows = options.only or METHODS + (() if options.json else EXTRAS)
    workloads = [options.workload] if options.workload else WORKLOADS[: 1 if options.json else 2]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        bench = Bench(options, Path(scratch))
        results = {name: bench.compare(name, [row for row in METHODS if row in rows]) for name in workloads}
        extras = {row: getattr(bench, row)(workloads[0]) for row in EXTRAS if row in rows}
    if options.json:
        print(json.dumps(results[workloads[0]] | extras | {"workload": workloads[0]} | bench.setting, indent=2))
    else:
        print(table(bench.setting, results, extras))


if __name__ == "__main__":
    main()
