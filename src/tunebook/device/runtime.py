"""The one place that picks NPU, CUDA or CPU, and sets the process up for it."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.config.launcher import Ranks, is_set
from tunebook.config.sections import TrainingConfig
from tunebook.device.cpu import cores
from tunebook.errors import UserError, first_line

if TYPE_CHECKING:
    import torch

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_ISAS_WITHOUT_BF16 = "SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"


def available_cores() -> int:
    """Count the cores that this process may use, under its affinity and its container's quota."""
    found = cores.machine()
    return found.within_quota(len(found.cpus))


def has_driver() -> bool:
    """Tell whether there may be an accelerator, as far as can be told without torch."""
    return any(any(Path("/dev").glob(pattern)) for pattern in ("nvidia*", "davinci*", "dxg", "kfd"))


def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def import_torch() -> Any:
    """Import torch, with `torch.npu` where torch_npu is installed. torch loads that by itself, and fails with it."""
    if not has_torch_npu():
        return importlib.import_module("torch")
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch_npu")  # turning autoloading off is no way round it: transformers imports it too
    except Exception as error:  # torch_npu raises the bare class too
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"torch_npu is installed, but does not load ({cause}). {_npu_remedy(cause)} "
            "On a machine with no NPU, run `pip uninstall torch-npu`."
        ) from error
    return torch


def _npu_remedy(cause: str) -> str:
    if "Two accelerators" in cause or "undefined symbol" in cause:
        return "It needs a matching CANN and CPU build of torch: pip install -r requirements-npu.txt."
    return "Install the Ascend driver and CANN, then run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."


def device_count(kind: str) -> int:
    module = getattr(import_torch(), kind, None)
    return module.device_count() if module and module.is_available() else 0


def best_device(wanted: str = "auto", flag: str = "--training.device") -> "torch.device":
    """Choose this rank's device. `flag` is how the user asked for it."""
    torch = import_torch()
    if wanted == "auto":
        kinds = ["cpu"] if is_set("ACCELERATE_USE_CPU") else BACKENDS
        wanted = next(kind for kind in kinds if device_count(kind))
    if wanted == "cpu":
        return torch.device("cpu")
    ranks, count = Ranks.from_environment(), device_count(wanted)
    if not count:
        raise UserError(f"{flag} is {wanted}, but torch sees no such device; `tunebook doctor` says why")
    if ranks.local_size > count:
        raise UserError(f"{ranks.local_size} processes were started on a machine with {count} {wanted} device(s)")
    return torch.device(wanted, ranks.local_rank)


def resolve_precision(wanted: str, device: "torch.device") -> str:
    """Resolve `auto`, which is bf16 only where the hardware has it: emulated, it is several times slower than fp32."""
    import torch

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "npu":
        native = torch.get_device_module("npu").is_bf16_supported()
    else:
        native = cpu_has_bf16()
    if wanted == "fp16" and device.type == "cpu":
        raise UserError("--training.precision fp16 needs an accelerator; on CPU use fp32 or bf16")
    if wanted == "bf16" and device.type != "cpu" and not native:
        raise UserError(f"--training.precision is bf16, which this {device.type} device lacks; use fp16 or fp32")
    return wanted if wanted != "auto" else "bf16" if native else "fp32"


def dtype_of(precision: str) -> "torch.dtype":
    """Give the torch type of a precision other than `auto`."""
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def set_up_device(config: TrainingConfig, flag: str = "--training.device") -> "torch.device":
    """Make this rank's device current, and apply the settings for its arithmetic."""
    torch = import_torch()
    device = best_device(config.device, flag)
    if device.type == "cpu":
        if config.flight_recorder:
            raise UserError("--training.flight-recorder records HCCL or NCCL calls, and a run on CPU makes none")
        torch.set_num_threads(cores.threads())
    else:
        torch.get_device_module(device).set_device(device)
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.allow_tf32
    elif device.type == "npu":
        npu = torch.get_device_module("npu")
        npu.matmul.allow_hf32 = npu.conv.allow_hf32 = config.allow_tf32
        npu.set_compile_mode(jit_compile=False)  # or each new batch length would compile its operators anew
    elif config.allow_tf32:
        raise UserError("--training.allow-tf32 has no effect on CPU")
    torch.use_deterministic_algorithms(config.deterministic)
    return device


def cpu_has_bf16() -> bool:
    """Tell whether torch may use the CPU's bf16 instructions. ONEDNN_MAX_CPU_ISA can forbid them."""
    import torch

    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISAS_WITHOUT_BF16
    return not capped and any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
