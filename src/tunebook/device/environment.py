"""Variables that the device's libraries read once, as they start. A value that the user has set always stays."""

import contextlib
import os
from pathlib import Path

from tunebook.config.launcher import Ranks
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device.cpu import cores
from tunebook.device.runtime import has_driver, has_torch_npu, import_torch
from tunebook.utils.console import warn

_OTHER_NAMES = {
    "PYTORCH_NPU_ALLOC_CONF": "PYTORCH_ALLOC_CONF",  # torch_npu refuses to have both
    "TORCH_HCCL_ASYNC_ERROR_HANDLING": "HCCL_ASYNC_ERROR_HANDLING",
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}


def prepare_environment(config: RecipeConfig) -> None:
    """Set the device's variables, and bind a CPU rank to its cores. Call this before torch is imported."""
    training = config.training
    ascend = has_torch_npu()  # it runs only beside a torch without CUDA
    if training.device == "cpu" or not (ascend or has_driver()):
        cores.settle()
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
