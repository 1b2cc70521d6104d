"""`tunebook doctor`: does training work on this machine, and if not, what would mend it?"""

import contextlib
import functools
import importlib.metadata
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.cli import RECIPES
from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import DeviceName, TrainingConfig
from tunebook.device import runtime
from tunebook.errors import UserError, first_line

if TYPE_CHECKING:
    import torch

_REINSTALL = "install the tested versions: pip install -r requirements.txt (on Ascend, requirements-npu.txt)"
_UNSEEN = {
    "npu": "pip install -r requirements-npu.txt, source CANN's set_env.sh, and see that `npu-smi info` works for "
    "this user and that ASCEND_RT_VISIBLE_DEVICES hides nothing",
    "cuda": "install a build of torch for the CUDA version that `nvidia-smi` shows, or an older one (PyPI's needs "
    "driver 580), and see that CUDA_VISIBLE_DEVICES hides nothing",
}
_LIBRARIES = "use the driver and the CANN or CUDA release that this torch and torch_npu were built for"
_TIMEOUT_SECONDS = 900


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """Check this machine's devices and libraries."""

    device: DeviceName = "auto"
    """The device to check. auto is the one that training would use."""


class Findings:
    """Prints each check as it ends, so that a crash inside a driver leaves the earlier ones on the screen."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def check(self, name: str, action: Callable[[], str], fix: str) -> bool:
        """Run `action`, and print what it returns, or what it raises together with `fix`."""
        try:
            print(f"ok    {name}: {action()}", flush=True)
        except Exception as error:  # whatever a driver or a library raises is a finding
            reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            details = textwrap.indent(f"{reason}\nfix: {fix}", " " * 6).lstrip()
            print(f"FAIL  {name}: {details}", flush=True)
            self.failed.append(name)
            return False
        return True


def main(argv: list[str]) -> None:
    wanted = parse_flags(DoctorSettings(), argv, "tunebook doctor").device
    findings = Findings()
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, at {sys.executable}")
    findings.check("packages", _versions, _REINSTALL)
    if findings.check("import torch", _try_import, f"unless the message names another, {_REINSTALL}"):
        _check_machine(findings, wanted)
    if findings.failed:
        print(f"Failed: {', '.join(findings.failed)}")
        raise SystemExit(1)
    print("All checks passed.")


def _check_machine(findings: Findings, wanted: DeviceName) -> None:
    for kind in _UNSEEN:
        if wanted == kind or (wanted == "auto" and (runtime.device_count(kind) or runtime.has_card(kind))):
            seen = findings.check(kind, functools.partial(_describe, kind), _UNSEEN[kind])
            if not seen and wanted == kind:
                return
    if not findings.check("device", functools.partial(_start_device, wanted), _LIBRARIES):
        return
    device = runtime.best_device(wanted)
    if findings.check("import transformers", _import_kernels, _REINSTALL):
        _check_kernels(findings, device)
    for recipe in RECIPES:
        step = functools.partial(_demo_step, recipe, device.type)
        works = findings.check(f"{recipe} demo", step, "mend what failed above, or else what these lines name")
        if works and (count := runtime.device_count(device.type)) > 1:
            links = f"see that {runtime.BACKENDS[device.type].upper()} connects the cards, and that no job holds one"
            findings.check(f"{recipe} demo on {count} devices", functools.partial(step, count), links)


def _versions() -> str:
    needs = [line for line in importlib.metadata.requires("tunebook") or () if "extra ==" not in line]
    names = ["tunebook", *(re.split(r"[^\w.-]", line)[0] for line in needs), *["torch_npu"] * runtime.has_torch_npu()]
    listed = ", ".join(f"{name}=={importlib.metadata.version(name)}" for name in names)
    return textwrap.fill(listed, 100, subsequent_indent=" " * 6, break_on_hyphens=False)


def _try_import() -> str:
    """Import torch, in another process first: with the wrong libraries, the import can crash the interpreter."""
    imports = "from tunebook import errors; from tunebook.device import runtime"
    _python("-c", f"{imports}; errors.exit_on_user_error(runtime.import_torch)()")
    torch = runtime.import_torch()
    return f"{torch.__version__}, built {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"


def _describe(kind: str) -> str:
    if not (count := runtime.device_count(kind)):
        raise UserError(f"torch sees no {kind} device")
    module = runtime.import_torch().get_device_module(kind)
    cards = [module.get_device_properties(index) for index in range(count)]
    names = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
    found = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return f"{found}, CANN {module.utils.get_cann_version() or 'of unknown version'}" if kind == "npu" else found


def _start_device(wanted: DeviceName) -> str:
    device = runtime.set_up_device(TrainingConfig(device=wanted), "--device")
    return f"{device}, {runtime.resolve_precision('auto', device)} by default, {runtime.available_cores()} host cores"


def _import_kernels() -> str:
    importlib.import_module("tunebook.device.comparison")
    return importlib.import_module("transformers").__version__


def _check_kernels(findings: Findings, device: "torch.device") -> None:
    import torch

    from tunebook.device import attention, converters
    from tunebook.device.comparison import EXPERT_CONVERTERS, TOLERANCES, expert_trial, largest_error, trial

    plain = functools.cache(trial)
    half = "bf16" if runtime.resolve_precision("auto", device) == "bf16" else "fp16"
    precisions = ["fp32"] if device.type == "cpu" else ["fp32", half]

    def compare(candidate: Callable, reference: Callable, precisions: list[str]) -> str:
        errors = {name: largest_error(candidate(device, name), reference(device, name)) for name in precisions}
        for name, (error, tensor) in errors.items():
            if error > TOLERANCES[name]:
                raise UserError(f"in {name}, the {tensor} is off by {error:.1e}; the limit is {TOLERANCES[name]:.0e}")
        return "largest relative error " + ", ".join(f"{error:.0e} in {name}" for name, (error, _) in errors.items())

    def check(name: str, candidate: Callable, fix: str, reference: Callable = plain, only: str = "") -> None:
        findings.check(name, lambda: compare(candidate, reference, [only] if only else precisions), fix)

    if device.type != "cpu":
        check("plain path against the CPU", plain, _LIBRARIES, lambda *_: plain(torch.device("cpu"), "fp32"))
    if device.type == "cuda":
        check("batched attention", functools.partial(trial, kernel=attention.batched), _LIBRARIES)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        fix = f"train with --training.precision fp32, which does without it, or {_LIBRARIES}"
        check("variable-length attention", functools.partial(trial, kernel=attention.flash_varlen), fix, only=half)
    if device.type == converters.DEVICE_TYPE:
        for name in converters.CONVERTERS:
            check(name, functools.partial(trial, converters=[name]), f"train without it (see below), or {_LIBRARIES}")
        passed = [name for name in converters.CONVERTERS if name not in findings.failed]
        if len(passed) < len(converters.CONVERTERS):
            print(f"      To train with only the converters that passed: {' '.join(['--model.converters', *passed])}")
        for name in EXPERT_CONVERTERS:
            fix = f"for a mixture of experts, name the others in --model.converters, or {_LIBRARIES}"
            check(f"experts' {name}", functools.partial(expert_trial, converters=[name]), fix, expert_trial)


def _demo_step(recipe: str, kind: str, processes: int = 1) -> str:
    with tempfile.TemporaryDirectory(prefix="tunebook-doctor-") as folder:
        output = Path(folder, "out")
        flags = f"--num-processes {processes} --preset demo --training.steps 1 --training.device {kind}".split()
        _python("-m", "tunebook", recipe, "train", *flags, "--training.output-dir", str(output))
        run = json.loads((output / "run.json").read_text())
        step = next(
            line for line in map(json.loads, (output / "metrics.jsonl").read_text().splitlines()) if "loss" in line
        )
    if not all(math.isfinite(step.get(name) or math.nan) for name in ("loss", "grad_norm")):
        raise UserError(f"the step gave a loss of {step['loss']} and a gradient norm of {step.get('grad_norm')}")
    return f"one step as {run['engine']} in {run['precision']}, loss {step['loss']:.2f}"


def _python(*arguments: str) -> None:
    command = [sys.executable, *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as process:
            try:
                ending = f"ended with status {process.wait(_TIMEOUT_SECONDS)}"
            except subprocess.TimeoutExpired:
                process.terminate()  # a launcher passes this on to its ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
                ending = f"did not end in {_TIMEOUT_SECONDS} seconds"
            else:
                if not process.returncode:
                    return
        log.seek(0)
        raise UserError("\n".join([ending, *log.read().strip().splitlines()[-12:]]))
