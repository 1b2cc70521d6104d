"""The checks of accelerator.py, which runs this file once for each. Each imports what it needs, so that a library that
is missing or broken fails only the checks that use it."""

import contextlib
import importlib.metadata
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunebook import __version__
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device import runtime
from tunebook.errors import exit_on_user_error

LIBRARIES = "torch", "torch_npu", "triton", "transformers", "accelerate", "peft", "deepspeed", "onnxruntime"


class Row(NamedTuple):
    name: str
    result: str
    beside: str = ""
    status: str = ""


def within(name: str, error: float, limit: float) -> Row:
    return Row(name, f"{error:.1e}", f"{limit:.0e}", "ok" if error <= limit else "FAIL")


def half_precision(device: Any) -> str:
    return "bf16" if device.type == "cpu" or runtime.resolve_precision("auto", device) == "bf16" else "fp16"


def machine(device: Any, tiny: bool) -> Iterator[Row]:
    torch = runtime.import_torch()
    yield Row("Host", f"{platform.machine()}, {runtime.available_cores()} cores, Python {platform.python_version()}")
    found = [f"tunebook {__version__}"]
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    yield Row("Versions", ", ".join(found))
    if device.type == "cpu":
        yield Row("Device", f"CPU, {torch.backends.cpu.get_cpu_capability()}")
        return
    module = torch.get_device_module(device)
    card = module.get_device_properties(device)
    yield Row("Device", f"{card.name}, {card.total_memory / 2**30:.0f} GiB, one of {module.device_count()}")
    if device.type == "npu":
        yield Row("CANN", module.utils.get_cann_version() or "unknown")
    else:
        driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader").partition("\n")[0]
        yield Row("CUDA", f"{torch.version.cuda}, driver {driver}")


def outputs(device: Any, tiny: bool) -> Iterator[Row]:
    """Compare each network in fp32 with the reference, and in the device's 16 bits with fp32."""
    from benchmarks.accelerator_outputs import load_case, relative_error

    case, half = load_case(Path(tempfile.mkdtemp())), half_precision(device)
    for stage in case.lm_training, case.flow_training, case.decoding, case.flow, case.vocoder, case.stream:
        found, (source, expected) = stage(device, "fp32"), case.reference(stage)
        for name, wanted in expected.items():
            # A rounding error in the pitch adds up in the wave's phase.
            limit = 1e-2 if stage == case.vocoder else 1e-3
            yield within(f"{name}: fp32 against {source}", relative_error(found[name], wanted), limit)
        # The vocoder has no lower precision, synthesis has no fp16, and rounding may choose other tokens.
        if stage in (case.lm_training, case.flow_training) or (stage == case.flow and half == "bf16"):
            for name, value in stage(device, half).items():
                yield within(f"{name}: {half} against fp32", relative_error(value, found[name]), 2e-2)
    if half == "bf16":
        yield within("Greedy tokens: bf16 behind fp32's best", case.regret(device, half), 1e-1)


def runs(device: Any, tiny: bool) -> Iterator[Row]:
    """Train the demo for six steps as a user would: in fp32, again from its third step, and in 16 bits."""
    import torch
    from safetensors.torch import load_file

    from benchmarks.accelerator_outputs import relative_error

    def train(name: str, precision: str, *more: str) -> dict[str, torch.Tensor]:
        flags = f"--num-processes 1 --preset demo --training.device {device.type} --training.precision {precision} "
        flags += "--training.steps 6 --training.log-interval 1 --checkpoint.interval 3 --checkpoint.keep 0 "
        flags += "--model.compile off --evaluation.scores off --evaluation.samples 0 --training.output-dir"
        command = sys.executable, "-m", "tunebook", "cosyvoice3", "train", *flags.split(), str(root / name), *more
        if status := subprocess.run(command).returncode:
            sys.exit(status)
        lines = list(map(json.loads, (root / name / "metrics.jsonl").read_text().splitlines()))
        return {key: torch.tensor([line[key] for line in lines if "loss" in line]) for key in ("loss", "grad_norm")}

    def weights(name: str, step: int) -> torch.Tensor:
        tensors = load_file(root / name / f"checkpoint-{step}/weights.safetensors")
        return torch.cat([tensors[key].flatten() for key in sorted(tensors)])

    with tempfile.TemporaryDirectory() as scratch:
        root, half = Path(scratch), half_precision(device)
        whole = train("whole", "fp32")
        train("resumed", "fp32", "--checkpoint.load", str(root / "whole/checkpoint-3"))
        if json.loads((root / "resumed/run.json").read_text())["resumed_from_step"] != 3:
            sys.exit("the second run did not resume from the first one's third step")
        changes = (weights(name, 6) - weights("whole", 3) for name in ("resumed", "whole"))
        yield within("Resume: steps 4 to 6 against an unbroken run", relative_error(*changes), 1e-2)
        rounded = train("half", half)
        for key, limit in ("loss", 2e-3), ("grad_norm", 2e-2):
            yield within(f"Six steps, {key}: {half} against fp32", relative_error(rounded[key], whole[key]), limit)


def synthesis(device: Any, tiny: bool) -> Iterator[Row]:
    from benchmarks.synthesis import measure

    baseline, *ours = measure(
        device, tiny=tiny, **({"sentences": 2, "seconds": 1} if tiny else {"baseline_sentences": 3})
    )
    for timing in ours:
        parts = f"LM {timing.lm:.3f}, flow {timing.flow:.3f}, vocoder {timing.vocoder:.3f}"
        yield Row(f"Synthesis RTF: {timing.name}", f"{timing.rtf:.3f} ({parts})", f"{baseline.rtf:.3f}")


def extraction(device: Any, tiny: bool) -> Iterator[Row]:
    from benchmarks.extraction import measure

    found = measure(device, tiny)
    yield Row("Extraction: times real time", f"{found['batched']:,.0f}", f"{found['single']:,.0f}")
    # Two runtimes can round a near tie differently.
    yield within(
        f"Extraction: share of {found['tokens']:,} tokens that differ", found["differing"] / found["tokens"], 2e-3
    )


def training(device: Any, tiny: bool) -> Iterator[Row]:
    yield from _train_step("Training", device, tiny, "--steps", "2" if tiny else "40")


def large_updates(device: Any, tiny: bool) -> Iterator[Row]:
    flags = "--accumulation", "16", "--no-baseline", "--steps", "1" if tiny else "20"
    yield from _train_step("Training, 16 batches a step", device, tiny, *flags)


def _train_step(name: str, device: Any, tiny: bool, *flags: str) -> Iterator[Row]:
    import train_step

    found = train_step.measure(["--device", device.type, "--only", "full", *flags, *["--tiny"] * tiny])
    sides = [found["full"][side] for side in ("ours", "baseline") if side in found["full"]]
    speeds = (f"{side['speech_tokens_per_second']:,.0f}" for side in sides)
    yield Row(f"{name}: speech tokens/s in {found['precision']}", *speeds)
    yield Row(f"{name}: peak GB", *(f"{side['peak_gb']:.1f}" for side in sides))
    yield Row(f"{name}: share of the matmul limit", f"{found['full']['fraction_of_peak']:.0%}")
    if len(sides) > 1:
        from train_step_rows import TOLERANCE

        error, limit = found["full"]["largest_disagreement"], TOLERANCE[found["precision"]]
        yield within(f"{name}: against the baseline's steps", error, limit)


@exit_on_user_error
def main(name: str, wanted: str, size: str, path: str) -> None:
    config = TrainingConfig(device=wanted)
    runtime.prepare_environment(RecipeConfig(training=config))
    device = runtime.set_up_device(config, "--device")
    if device.type == "cpu" and wanted == "auto":
        sys.exit("torch sees no accelerator: `tunebook doctor` says why, and --device cpu checks the CPU")
    for row in globals()[name](device, size == "tiny"):
        with Path(path).open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
