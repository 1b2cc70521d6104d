"""Fine-tune on two ranks under other trainers' launch files, and compare each update with that of one process.

python -m benchmarks.launch_files --model MODEL --data RECORDINGS --files FOLDER --work out/launch-files

The same command again skips the runs that have ended.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.ranks import ROOT, TRAIN, Result, free_port

STEPS = 4
TOLERANCE = {"fp32": 1e-4, "bf16": 0.05}
MODES = {"full": "", "lora": "--lora.enabled"}
LR = "--optimizer.lr 1e-3"
FP32 = f"{LR} --training.precision fp32"


@dataclass(frozen=True)
class Case:
    engine: str
    typed: str = f"{FP32} --training.micro-batch-size 2"
    """The flags beside the file."""
    alone: str = f"{FP32} --training.micro-batch-size 4"
    """What one process needs for the same update, written out by reading the file."""
    precision: str = "fp32"


CASES = {
    "all-auto-zero2.json": Case("zero2"),
    "fixed-values-zero2.json": Case(
        "zero2",
        typed="",
        alone="--training.micro-batch-size 2 --training.gradient-accumulation-steps 2 --training.max-grad-norm 5 "
        "--training.precision fp32 --optimizer.lr 3e-4 --optimizer.weight-decay 1e-4",
    ),
    "wizard-zero2.yaml": Case(
        "zero2",
        typed=f"{LR} --training.micro-batch-size 2",
        alone=f"{LR} --training.micro-batch-size 4 --training.gradient-accumulation-steps 2 "
        "--training.max-grad-norm 1 --training.precision bf16",
        precision="bf16",
    ),
    "inline-zero3.yaml": Case("zero3"),
    "fsdp1.yaml": Case("fsdp2", typed=f"{LR} --training.micro-batch-size 2"),
    "parallelism-config.yaml": Case("fsdp2", typed=Case.alone),  # both ranks share each row
    "comment-key.json": Case("zero2"),
    "compile-block.json": Case("zero1"),
}


def train(options: argparse.Namespace, name: str, flags: str, file: Path | None = None) -> Result:
    folder = options.work / name
    if not (ended := folder.with_name(f"{name}.log")).exists():
        command: list[object] = [sys.executable, TRAIN]
        if file:
            is_json = file.suffix == ".json"
            command = [Path(sys.executable).with_name("accelerate"), "launch", "--main_process_port", free_port()]
            command += ["--config_file", ROOT / "recipes/cosyvoice3/accelerate.yaml" if is_json else file]
            command += ["--num_processes", 2, TRAIN, *(["--deepspeed", file] if is_json else [])]
        command += ["--model.path", options.model, "--data.path", options.data, "--training.output-dir", folder]
        command += ["--training.steps", STEPS, "--evaluation.samples", 0, *flags.split()]
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout}\n{name} ended with status {done.returncode}")
        ended.write_text(done.stdout)
    return Result(folder, [0], ended.read_text())


def weights(result: Result) -> torch.Tensor:
    return torch.cat([tensor.flatten().double() for _, tensor in sorted(result.tensors().items())])


def differences(ours: Result, alone: Result, start: Result) -> dict[str, float]:
    """Compute the largest relative error of any step's loss and gradient norm, and that of the weights' change."""
    found = {
        name: max(abs(ours.metric(name)[step] / alone.metric(name)[step] - 1) for step in range(1, STEPS + 1))
        for name in ("loss", "grad_norm")
    }
    update = weights(alone) - weights(start)
    return found | {"update": float((weights(ours) - weights(alone)).norm() / update.norm())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "data", "files", "work":
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    failed = 0
    for mode in options.modes:
        start = train(options, f"{mode}-start", f"{MODES[mode]} --optimizer.lr 0 --training.steps 1")
        for name in options.only:
            case = CASES[name]
            first = next(other for other in CASES if CASES[other].alone == case.alone)  # they share one run
            alone = train(options, f"{mode}-alone-{Path(first).stem}", f"{MODES[mode]} {case.alone}")
            ours = train(options, f"{mode}-{Path(name).stem}", f"{MODES[mode]} {case.typed}", options.files / name)
            found = differences(ours, alone, start)
            layout = [ours.run[key] for key in ("engine", "world_size", "precision")]
            # Adam turns bf16's rounding of the smallest gradients into whole steps, so there the update is only shown.
            judged = [value for key, value in found.items() if case.precision == "fp32" or key != "update"]
            same = layout == [case.engine, 2, case.precision] and all(x <= TOLERANCE[case.precision] for x in judged)
            failed += not same
            errors = {key: float(f"{value:.2g}") for key, value in found.items()}
            print(json.dumps({"file": name, "mode": mode, "ran": layout, **errors, "same": same}), flush=True)
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
