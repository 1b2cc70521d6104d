"""A DeepSpeed JSON's optimizer and scheduler as settings, so that every engine and every resume has the same ones."""

from typing import Any

from tunebook.config.file_values import LaunchFile, is_stated, shown
from tunebook.config.values import convert

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd", "muon": "muon"}
_PARAMETERS = {name: name for name in ("lr", "weight_decay", "betas", "eps")}
_MUON_PARAMETERS = {"momentum": "muon_momentum", "muon_lr": "muon_lr"}
_KERNEL_CHOICES = "torch_adam", "fused", "foreach"
_FIXED = {"bias_correction": True, "fp32_optimizer_states": True, "amsgrad": False, "nesterov": False, "momentum": 0}

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SCHEDULE_PARAMETERS = {
    "warmup_max_lr": "lr",
    "warmup_num_steps": "warmup_steps",
    "warmup_type": "warmup_type",
    "warmup_min_ratio": "warmup_min_ratio",
    "total_num_steps": "decay_steps",
    "cos_min_ratio": "min_lr_ratio",
}
_SCHEDULE_DEFAULTS = {"warmup_num_steps": 1000, "warmup_type": "log", "cos_min_ratio": 1e-4}

WARMUP_FLOOR = "scheduler.params.warmup_min_lr"
"""A rate, where the setting is a share of the peak rate."""


def read_optimizer(file: LaunchFile, kind: Any, parameters: dict[str, Any], scheduler: dict[str, Any]) -> None:
    """Add the optimizer's values to `file`. `scheduler` has the parameters of that block."""
    name = _OPTIMIZERS.get(str(kind).lower())
    if name is None and is_stated(kind):
        file.reject(f"optimizer.type {kind}", "there are only AdamW, SGD and Muon", "remove the optimizer block")
        return
    file.add("optimizer.type", kind, "optimizer.name", name, block="the optimizer block")
    if name == "muon":
        file.add("optimizer.type", kind, "optimizer.muon_adjust_lr_fn", "original", implied=True)
    settings = _PARAMETERS | (_MUON_PARAMETERS if name == "muon" else {})
    for parameter, value in parameters.items():
        key = f"optimizer.params.{parameter}"
        if not is_stated(value) or parameter in _KERNEL_CHOICES:
            continue
        if parameter == "lr" and is_stated(peak := scheduler.get("warmup_max_lr")) and peak != value:
            file.pass_over(key, "the scheduler's warmup_max_lr replaces it, as in DeepSpeed")
        elif parameter in settings:
            file.add(key, value, f"optimizer.{settings[parameter]}")
        elif parameter == "adam_w_mode":
            if not value and str(kind).lower() == "adam" and parameters.get("weight_decay"):
                file.reject(f"{key} false", "weight decay is always AdamW's")
        elif parameter not in _FIXED or _FIXED[parameter] != value:
            file.reject(f"{key} {shown(value)}", "the optimizer here has no such option")


def read_scheduler(file: LaunchFile, kind: Any, parameters: dict[str, Any]) -> None:
    if (schedule := _SCHEDULES.get(str(kind))) is None:
        file.reject(f"scheduler.type {kind}", f"there are only {', '.join(_SCHEDULES)}", "remove the scheduler block")
        return
    file.add("scheduler.type", kind, "optimizer.schedule", schedule, block="the scheduler block")
    lacking = {"constant": ("total_num_steps", "cos_min_ratio"), "linear": ("cos_min_ratio",), "cosine": ()}[schedule]
    for parameter, value in (_SCHEDULE_DEFAULTS | parameters).items():
        key, implied = f"scheduler.params.{parameter}", parameter not in parameters
        if key == WARMUP_FLOOR:
            floor = convert(value, float, f"{file.name}: {key}") if is_stated(value) else None
            file.add(key, floor, "optimizer.warmup_min_ratio")
            if schedule == "linear":  # it falls back to where it started
                file.add(key, floor, "optimizer.min_lr_ratio")
        elif parameter in _SCHEDULE_PARAMETERS and parameter not in lacking:
            file.add(key, value, f"optimizer.{_SCHEDULE_PARAMETERS[parameter]}", implied=implied)
        elif not implied and is_stated(value) and (parameter, value) != ("last_batch_iteration", -1):
            file.reject(key, f"{kind} has no such option here")
