"""A DeepSpeed JSON in two parts: the values that are our settings too, and the rest, which goes to DeepSpeed."""

import re
from dataclasses import dataclass, field
from typing import Any

from tunebook.config import accelerate_file
from tunebook.config.file_values import LaunchFile, format_value, is_stated
from tunebook.config.values import convert
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.utils.files import find_file

_COMMENT = re.compile(r"[_#$]|//|comments?(\b|_|\d)", re.IGNORECASE)
_FILLED_BY_TRAINER = "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"
_SETTINGS = {
    "train_micro_batch_size_per_gpu": "training.micro_batch_size",
    "gradient_accumulation_steps": "training.gradient_accumulation_steps",
    "gradient_clipping": "training.max_grad_norm",
    "sequence_parallel_size": "parallelism.context_parallel_degree",
}
_UNUSED_BLOCKS = {
    "activation_checkpointing": "it tunes DeepSpeed's own layers; --training.recompute is the switch",
    "checkpoint": "checkpoints are tunebook's own",
    "compile": "DeepSpeed does not compile the model",
    "amp": "Apex is not used",
}
_NEEDED_VALUES = {
    "zero_optimization.compute_grad_norm": (True, "the norm is logged, and decides whether a step is skipped"),
    "bf16.check_grad_overflow": (True, "a non-finite gradient must be skipped"),
    "bf16.bf16_master_weights_and_grads": (False, "weights are updated in fp32"),
    "bf16.bf16_optimizer_states": (False, "weights are updated in fp32"),
    "fp16.fp16_master_weights_and_grads": (False, "weights are updated in fp32"),
    "compile.deepcompile": (False, "packed batches change shape at every step"),
    "amp.enabled": (False, "DeepSpeed no longer has Apex"),
}

# The optimizer and the scheduler become settings, so that every engine and every resume has the same ones.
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
"""A learning rate, whereas our setting is a share of the peak."""


@dataclass
class DeepSpeedJson(LaunchFile):
    """A DeepSpeed JSON after its values have been read as settings."""

    document: dict[str, Any] = field(default_factory=dict)
    """What is left for DeepSpeed."""
    global_batch: int | None = None
    excluded_precisions: list[str] = field(default_factory=list)

    @property
    def stage(self) -> int:
        return int(self.document["zero_optimization"]["stage"])

    def get(self, key: str) -> Any:
        """Look up a dotted key. "auto" counts as absent."""
        *parents, leaf = key.split(".")
        value = self.block(*parents).get(leaf)
        return value if is_stated(value) else None

    def block(self, *path: str) -> dict[str, Any]:
        node = self.document
        for name in path:
            if not isinstance(node := {} if node.get(name) is None else node[name], dict):
                raise UserError(f"{self.name}: {name} must be an object, not {node!r}")
        return node


def read_json(name: str) -> DeepSpeedJson:
    path = find_file(name)
    file = DeepSpeedJson(str(path), document=_without_comments(read_document(path)))
    document = file.document
    if document.keys() & {"compute_environment", "distributed_type", "deepspeed_config"}:
        raise UserError(
            f"{path} is an accelerate file, not a DeepSpeed JSON such as ds_configs/zero2.json: "
            "give it to `accelerate launch --config_file`"
        )
    if "bfloat16" in document:  # DeepSpeed's older name
        document.setdefault("bf16", document.pop("bfloat16"))
    _read_stage(file)
    for key, setting in _SETTINGS.items():
        file.add(key, document.pop(key, None), setting)
    if is_stated(total := document.pop("train_batch_size", None)):
        file.global_batch = convert(total, int, f"{path}: train_batch_size")
    if degree := file.get("tensor_parallel.autotp_size"):  # 0 is DeepSpeed's "off"
        file.add("tensor_parallel.autotp_size", degree, "parallelism.tensor_parallel_degree")
    _read_precision(file)

    schedule = file.block("scheduler", "params")
    if file.block("optimizer"):
        _read_optimizer(file, file.get("optimizer.type"), file.block("optimizer", "params"), schedule)
    if file.block("scheduler"):
        _read_scheduler(file, file.get("scheduler.type"), schedule)
    _check_other_keys(file)
    for key in "optimizer", "scheduler", "torch_autocast", *_UNUSED_BLOCKS:
        document.pop(key, None)
    file.document = _without_auto(document)
    return file


def _read_stage(file: DeepSpeedJson) -> None:
    section, inline = file.block("zero_optimization"), accelerate_file.inline_stage()
    if not is_stated(stage := section.get("stage")):
        stage = inline if inline is not None else 2 if stage == "auto" else 0  # accelerate's default, or DeepSpeed's
    what = f"{file.name}: zero_optimization.stage"
    if (stage := convert(stage, int, what)) not in range(4):
        raise UserError(f"{what} must be 0, 1, 2 or 3, not {stage}")
    file.document["zero_optimization"] = section = section | {"stage": stage}
    for block, needed in ("offload_optimizer", 1), ("offload_param", 3):
        key = f"zero_optimization.{block}"
        if (device := file.get(f"{key}.device")) in (None, "none"):
            section.pop(block, None)
            if block == "offload_optimizer" and stage:
                file.add(f"{key}.device", device, "training.swap_optimizer", False)
        elif stage < needed:
            file.skip(key, f"DeepSpeed has it only from stage {needed}")
            del section[block]
        elif device == "nvme":
            file.reject(f"{key}.device nvme", "offloading goes only to the host's memory", 'set it to "cpu"')


def _read_precision(file: DeepSpeedJson) -> None:
    for kind in "bf16", "fp16":
        key = f"{kind}.enabled"
        if (enabled := file.get(key)) is None:
            continue
        if convert(enabled, bool, f"{file.name}: {key}"):
            file.add(key, True, "training.precision", kind)
        else:
            file.excluded_precisions.append(kind)
    if "bf16" in file.excluded_precisions:
        file.add("bf16.enabled", False, "training.precision", "fp32", implied=True)
    if file.get("torch_autocast.enabled"):
        dtype = file.get("torch_autocast.dtype") or "float16"
        kind = "bf16" if "bf" in str(dtype) else "fp16"
        file.add("torch_autocast.dtype", dtype, "training.precision", kind, block="the torch_autocast block")
        file.excluded_precisions.clear()  # DeepSpeed asks for both to be off beside it
    if dtype := file.get("communication_data_type"):
        file.add("communication_data_type", dtype, "training.reduce_dtype", "fp32" if dtype == "fp32" else "auto")


def _read_optimizer(file: LaunchFile, kind: Any, parameters: dict[str, Any], scheduler: dict[str, Any]) -> None:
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
            file.skip(key, "the scheduler's warmup_max_lr replaces it, as in DeepSpeed")
        elif parameter in settings:
            file.add(key, value, f"optimizer.{settings[parameter]}")
        elif parameter == "adam_w_mode":
            if not value and str(kind).lower() == "adam" and parameters.get("weight_decay"):
                file.reject(f"{key} false", "weight decay is always AdamW's")
        elif parameter not in _FIXED or _FIXED[parameter] != value:
            file.reject(f"{key} {format_value(value)}", "the optimizer here has no such option")


def _read_scheduler(file: LaunchFile, kind: Any, parameters: dict[str, Any]) -> None:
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


def _check_other_keys(file: DeepSpeedJson) -> None:
    for key, (value, reason) in _NEEDED_VALUES.items():
        if file.get(key) not in (None, value):
            file.reject(key, reason)
    for block, reason in _UNUSED_BLOCKS.items():
        if block in file.document:
            file.skip(block, reason)
    if file.get("zero_force_ds_cpu_optimizer"):
        file.skip("zero_force_ds_cpu_optimizer", "the optimizer is torch's under every engine")
    if "expert_parallel" in file.document:
        file.reject("expert_parallel", "--parallelism.expert-parallel-degree splits the experts, where there are any")
    if file.get("data_types.grad_accum_dtype") and file.stage < 2:
        file.reject("data_types.grad_accum_dtype", "it needs stage 2 or 3")


def _without_comments(document: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in document.items() if not _COMMENT.match(str(key))}
    return {key: _without_comments(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _without_auto(document: dict[str, Any]) -> dict[str, Any]:
    """Leave to DeepSpeed's default each "auto" that neither a setting nor Trainer fills in."""
    kept = {key: value for key, value in document.items() if is_stated(value) or (value and key in _FILLED_BY_TRAINER)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
