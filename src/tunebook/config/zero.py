"""Choosing the DeepSpeed JSON, and making it agree with the settings, which own every value that both could hold."""

import os
from typing import Any

from tunebook.bundled import find_file
from tunebook.config.documents import read_document
from tunebook.config.launcher import is_set
from tunebook.config.sections import RecipeConfig
from tunebook.errors import UserError

_REFUSED_BLOCKS = {
    "activation_checkpointing": "use --training.recompute",
    "checkpoint": "checkpoints are tunebook's own, and resume on any layout",
    "expert_parallel": "use --parallelism.expert-parallel-degree, in a recipe that has it",
    "sequence_parallel_size": "use --parallelism.context-parallel-degree",
    "torch_autocast": "use --training.precision",
}
_NEEDED_VALUES = {
    "zero_force_ds_cpu_optimizer": (False, "it would swap in another optimizer"),
    "zero_optimization.compute_grad_norm": (True, "the norm is logged, and decides whether a step is skipped"),
    "bf16.check_grad_overflow": (True, "a non-finite gradient must be skipped"),
    "bf16.bf16_master_weights_and_grads": (False, "weights are updated in fp32"),
    "bf16.bf16_optimizer_states": (False, "weights are updated in fp32"),
    "fp16.fp16_master_weights_and_grads": (False, "weights are updated in fp32"),
}


def choose_json(config: RecipeConfig) -> str | None:
    """Our flag if given, else the accelerate file's JSON, else none."""
    if config.deepspeed:
        return str(find_file(config.deepspeed))
    if not is_set("ACCELERATE_USE_DEEPSPEED"):
        return None
    name = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if name == "none":
        raise UserError(
            "the accelerate file asks for DeepSpeed but names no JSON: "
            "set deepspeed_config_file in it, or pass --deepspeed ds_configs/zero2.json"
        )
    return str(find_file(name))


def load_json(config: RecipeConfig, world_size: int, precision: str | None = None) -> dict[str, Any] | None:
    """The chosen JSON with our values written in. `precision` is what `auto` came to, once that is known."""
    if (name := choose_json(config)) is None:
        return None
    document = read_document(find_file(name))
    if document.keys() & {"compute_environment", "distributed_type", "deepspeed_config"}:
        raise UserError(
            f"{name} is an accelerate file, not a DeepSpeed JSON such as ds_configs/zero2.json: "
            "give it to `accelerate launch --config_file`"
        )
    problems = []
    for key, (value, owner) in _owned_values(config, document, name, world_size, precision).items():
        *parents, leaf = key.split(".")
        node = document
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise UserError(f"{name}: {parent} must be an object, not {node!r}")
        if node.get(leaf, "auto") not in ("auto", value):
            problems.append(f'{key} is {node[leaf]}, but {owner} gives {value}; write "auto" there')
        node[leaf] = value
    problems += _unsupported(config, document)
    if problems:
        raise UserError("\n  - ".join([f"{name} contradicts the settings:", *problems]))
    # Otherwise offloading swaps our optimizer for DeepSpeed's, after minutes of compiling it.
    document.setdefault("zero_force_ds_cpu_optimizer", False)
    return document


def zero_stage(document: dict[str, Any], name: str = "the DeepSpeed JSON") -> int:
    section = document.get("zero_optimization", {})
    stage = section.get("stage", 0) if isinstance(section, dict) else section
    if not isinstance(section, dict) or type(stage) is not int or not 0 <= stage <= 3:
        raise UserError(f"{name}: zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}")
    return stage


def _owned_values(
    config: RecipeConfig, document: dict[str, Any], name: str, world_size: int, precision: str | None
) -> dict[str, tuple[Any, str]]:
    """Each key that the settings decide, with its value and the flag behind it."""
    training, stage = config.training, zero_stage(document, name)
    count, accumulation = training.samples_per_row or 1, training.gradient_accumulation_steps
    tensor_degree = config.parallelism.tensor_parallel_degree
    owned: dict[str, tuple[Any, str]] = {
        "train_micro_batch_size_per_gpu": (count, "--training.micro-batch-size"),
        "gradient_accumulation_steps": (accumulation, "--training.gradient-accumulation-steps"),
        "train_batch_size": (count * accumulation * world_size // tensor_degree, "size x accumulation x ranks"),
        "gradient_clipping": (training.max_grad_norm, "--training.max-grad-norm"),
    }
    if (precision := precision or training.precision) != "auto":
        owned |= {f"{kind}.enabled": (precision == kind, "--training.precision") for kind in ("bf16", "fp16")}
    if training.reduce_dtype == "fp32":
        owned["communication_data_type"] = ("fp32", "--training.reduce-dtype")
    if training.swap_optimizer and stage > 0:
        owned["zero_optimization.offload_optimizer.device"] = ("cpu", "--training.swap-optimizer")
    if tensor_degree > 1 or "tensor_parallel" in document:
        owned["tensor_parallel.autotp_size"] = (tensor_degree, "--parallelism.tensor-parallel-degree")
    return owned


def _unsupported(config: RecipeConfig, document: dict[str, Any]) -> list[str]:
    found = []
    for block, flags in ("optimizer", "--optimizer.name and --optimizer.lr"), ("scheduler", "--optimizer.schedule"):
        if block in document:
            params = document[block].get("params") if isinstance(document[block], dict) else None
            rate = params.get("lr", "auto") if isinstance(params, dict) else "auto"
            clash = "" if rate == "auto" else f" (its rate is {rate}, and --optimizer.lr is {config.optimizer.lr})"
            found.append(f"remove the {block} block{clash}: {flags} decide that under every engine")
    found += [f"remove {block}: {remedy}" for block, remedy in _REFUSED_BLOCKS.items() if block in document]
    for key, (value, reason) in _NEEDED_VALUES.items():
        if _lookup(document, key) not in (None, value):
            found.append(f"remove {key}: {reason}")
    if _lookup(document, "data_types.grad_accum_dtype") and zero_stage(document) < 2:
        found.append("data_types.grad_accum_dtype needs stage 2 or 3")
    for block in "offload_optimizer", "offload_param":
        offload = document.get("zero_optimization", {}).get(block)
        device = offload.get("device", "none") if isinstance(offload, dict) else "none"
        if device == "nvme":
            found.append(f"{block} to NVMe is not supported; use cpu")
        elif device != "none" and zero_stage(document) < (needed := 1 if block == "offload_optimizer" else 3):
            found.append(f"{block} has no effect below stage {needed}")
    return found


def _lookup(document: dict[str, Any], key: str) -> Any:
    node: Any = document
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node
