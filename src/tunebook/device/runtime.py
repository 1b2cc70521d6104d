"""The one place that picks NPU, CUDA or CPU, and sets the process up for it."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.config.launcher import Ranks, is_set
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device.cpu import cores
from tunebook.device.versions import check_versions
from tunebook.errors import UserError, first_line
from tunebook.utils.console import warn

if TYPE_CHECKING:
    import torch

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
DEVICE_FILES = Path("/dev")
_CARDS = {"npu": ("davinci[0-9]*", "ASCEND_RT_VISIBLE_DEVICES"), "cuda": ("nvidia[0-9]*", "CUDA_VISIBLE_DEVICES")}
_WSL_DRIVER = Path("/usr/lib/wsl/lib/nvidia-smi")  # there a card has no file of its own
_TRAINING_FLAG = "--training.device"
_ISAS_WITHOUT_BF16 = "SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"
_OTHER_NAMES = {
    "PYTORCH_NPU_ALLOC_CONF": "PYTORCH_ALLOC_CONF",  # torch_npu refuses to have both
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": "HCCL_ASYNC_ERROR_HANDLING",
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}
_chosen: "torch.device | None" = None


def available_cores() -> int:
    """Count the cores that this process may use, under its affinity and its container's quota."""
    found = cores.machine()
    return found.within_quota(len(found.cpus))


def has_driver() -> bool:
    """Tell whether there may be an accelerator, as far as can be told without torch."""
    return any(any(DEVICE_FILES.glob(pattern)) for pattern in ("nvidia*", "davinci*", "dxg", "kfd"))


def has_card(kind: str) -> bool:
    """Tell whether the machine has such a card, whether or not torch can use it."""
    return any(DEVICE_FILES.glob(_CARDS[kind][0])) or (kind == "cuda" and _WSL_DRIVER.exists())


def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def import_torch() -> Any:
    """Import torch, with `torch.npu` where torch_npu is installed. torch loads that by itself, and fails with it."""
    check_versions("torch", "transformers")
    if not has_torch_npu():
        return importlib.import_module("torch")
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch_npu")  # turning autoloading off is no way round it: transformers imports it too
    except Exception as error:  # torch_npu raises the bare class too
        cause = first_line(error.__cause__ or error)
        remedy = "Install the Ascend driver and CANN, then run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
        if "Two accelerators" in cause or "undefined symbol" in cause:
            remedy = "It needs a matching CANN and CPU build of torch: pip install -r requirements-npu.txt."
        raise UserError(
            f"torch_npu is installed, but does not load ({cause}). {remedy} "
            "On a machine with no NPU, run `pip uninstall torch-npu`."
        ) from error
    return torch


def device_count(kind: str) -> int:
    module = getattr(import_torch(), kind, None)
    return module.device_count() if module and module.is_available() else 0


def best_device(wanted: str = "auto", flag: str = _TRAINING_FLAG) -> "torch.device":
    """Find this rank's device. `flag` is how the user asked for it."""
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
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def choose_device(wanted: str = "auto", flag: str = _TRAINING_FLAG) -> "torch.device":
    """Make this rank's device current, and the one for every model that the command loads from here on."""
    global _chosen
    torch, device = import_torch(), best_device(wanted, flag)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    elif wanted == "auto" and not is_set("ACCELERATE_USE_CPU"):
        _check_no_card_is_unused(flag)
    expect_changing_shapes(device)
    _chosen = device
    return device


def expect_changing_shapes(device: "torch.device") -> None:
    """Turn off what would compile or plan its operators anew for each new shape, as every batch has one."""
    torch = import_torch()
    if device.type == "npu":
        torch.get_device_module("npu").set_compile_mode(jit_compile=False)
    elif device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


def current_device() -> "torch.device":
    """Return the device that the command has chosen, or else the best one."""
    return _chosen or best_device()


def _check_no_card_is_unused(flag: str) -> None:
    """Refuse to train on the CPU beside a card that the user has not hidden. Other commands are short, and go on."""
    for kind, (_, variable) in _CARDS.items():
        if has_card(kind) and os.environ.get(variable) not in ("", "-1"):
            problem = f"this machine has a card that torch cannot use ({kind}); `tunebook doctor` says why"
            if flag == _TRAINING_FLAG:
                raise UserError(f"{problem}. To train on the CPU, give {flag} cpu")
            warn(f"{problem}. Running on the CPU")


def set_up_device(config: TrainingConfig, flag: str = _TRAINING_FLAG) -> "torch.device":
    """Choose this rank's device, and apply the settings for its arithmetic."""
    torch, device = import_torch(), choose_device(config.device, flag)
    if device.type == "cpu":
        if config.flight_recorder:
            raise UserError("--training.flight-recorder records HCCL or NCCL calls, and a run on CPU makes none")
        if config.allow_tf32:
            raise UserError("--training.allow-tf32 has no effect on CPU")
        torch.set_num_threads(cores.threads())
    for owner, name in _tf32_switches(device):
        setattr(owner, name, config.allow_tf32)
    torch.use_deterministic_algorithms(config.deterministic)
    return device


@contextlib.contextmanager
def full_precision(device: "torch.device") -> Iterator[None]:
    """Compute in true fp32 inside the block, whatever the command has set."""
    import torch

    with contextlib.ExitStack() as stack, torch.autocast(device.type, enabled=False):
        for owner, name in _tf32_switches(device):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        yield


def _tf32_switches(device: "torch.device") -> list[tuple[Any, str]]:
    """List the attributes that allow TF32, or on an NPU HF32, in matmuls and convolutions."""
    import torch

    if device.type == "npu":
        npu = torch.get_device_module("npu")
        return [(npu.matmul, "allow_hf32"), (npu.conv, "allow_hf32")]
    return [(torch.backends.cuda.matmul, "allow_tf32"), (torch.backends.cudnn, "allow_tf32")] * (device.type == "cuda")


def cpu_has_bf16() -> bool:
    """Tell whether torch may use the CPU's bf16 instructions. ONEDNN_MAX_CPU_ISA can forbid them."""
    import torch

    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISAS_WITHOUT_BF16
    return not capped and any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def prepare_environment(config: RecipeConfig) -> None:
    """Set the device's variables, and bind a CPU rank to its cores. Call this before torch is imported, as the
    libraries read them once. A value that the user has set always stays."""
    check_versions("torch", "transformers")
    training = config.training
    ascend = has_torch_npu()  # it runs only beside a torch without CUDA
    if training.device == "cpu" or not (ascend or has_driver()):
        cores.bind_rank()
    if ascend:
        _set_defaults(_ascend_defaults(training))
    if training.deterministic:
        repeatable = {"HCCL_DETERMINISTIC": "true"} if ascend else {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        _set_defaults(repeatable, "--training.deterministic")
    if training.flight_recorder:
        _set_defaults(_flight_recorder(training, ascend), "--training.flight-recorder")
        ranks = Ranks.from_environment()
        if ranks.rank != ranks.local_rank and not config.dry_run:
            with contextlib.suppress(OSError):  # only the first machine makes the folder, and it may not be shared
                Path(training.output_dir).mkdir(parents=True, exist_ok=True)
    if ascend:
        import_torch()  # here, a missing CANN ends in a message


def _ascend_defaults(training: TrainingConfig) -> dict[str, str]:
    # HCCL logs the cause only if it gives up before torch's watchdog, which in turn writes the flight record.
    timeout = training.timeout + 120 if training.flight_recorder else max(1, training.timeout - 10)
    return {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # batches of changing length would fragment fixed ones
        "TASK_QUEUE_ENABLE": "2",
        "CPU_AFFINITY_CONF": "1",
        "HCCL_CONNECT_TIMEOUT": str(min(max(training.timeout, 120), 7200)),  # the range that HCCL accepts
        "HCCL_EXEC_TIMEOUT": str(timeout),
    }


def _flight_recorder(training: TrainingConfig, ascend: bool) -> dict[str, str]:
    entries, prefix = str(training.flight_recorder), str(Path(training.output_dir, "flight_recorder_rank_"))
    if ascend:
        return {
            "TORCH_HCCL_TRACE_BUFFER_SIZE": entries,
            "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": prefix,
            "TORCH_HCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_HCCL_ENABLE_MONITORING": "1",
            "TORCH_HCCL_ASYNC_ERROR_HANDLING": "1",
        }
    return {
        "TORCH_FR_BUFFER_SIZE": entries,
        "TORCH_FR_DUMP_TEMP_FILE": prefix,
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "1",
    }


def _set_defaults(values: dict[str, str], flag: str | None = None) -> None:
    """Set each variable that the user has not. If a `flag` asked for another value than theirs, say which one holds."""
    for name, value in values.items():
        theirs = next((known for known in (name, _OTHER_NAMES.get(name, name)) if known in os.environ), None)
        if theirs is None:
            os.environ[name] = value
        elif flag and os.environ[theirs] != value:
            warn(f"{theirs}={os.environ[theirs]} stays as you set it; {flag} would make it {value}")
