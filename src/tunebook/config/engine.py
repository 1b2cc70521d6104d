"""Which engine a run gets, and the combinations that would not give the right result."""

import os
from dataclasses import dataclass
from typing import Any

from tunebook.config import zero
from tunebook.config.base import refuse
from tunebook.config.launcher import is_set
from tunebook.config.sections import RecipeConfig

_LAUNCHER_VALUES = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", "no", "--training.precision"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (
        "gradient_accumulation_steps",
        "auto",
        "--training.gradient-accumulation-steps",
    ),
    "ACCELERATE_GRADIENT_CLIPPING": ("gradient_clipping", "auto", "--training.max-grad-norm"),
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": ("zero_stage", None, "--deepspeed with one of ds_configs/"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("offload_optimizer_device", "none", "the DeepSpeed JSON"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("offload_param_device", "none", "the DeepSpeed JSON"),
}


@dataclass(frozen=True)
class EngineChoice:
    name: str
    """single, ddp, fsdp2, or zero0 to zero3."""
    deepspeed: dict[str, Any] | None = None
    shard_degree: int = 1


def choose_engine(config: RecipeConfig, world_size: int, precision: str | None = None) -> EngineChoice:
    """Needs no torch, so a launcher can call it first. `precision` is what `auto` came to, if known."""
    shard_degree = config.parallelism.data_parallel_shard_degree
    if shard_degree is None and is_set("ACCELERATE_USE_FSDP"):
        shard_degree = -1
    document = zero.load_json(config, world_size, precision)
    shard_degree = world_size if shard_degree == -1 else shard_degree or 1
    if document is not None:
        choice = EngineChoice(f"zero{zero.zero_stage(document)}", document, shard_degree)
    elif shard_degree > 1:
        choice = EngineChoice("fsdp2", None, shard_degree)
    else:
        choice = EngineChoice("ddp" if world_size > 1 else "single")
    problems = _launcher_problems(config) + _layout_problems(config, choice, world_size, precision)
    refuse(problems, "this run cannot start")
    return choice


def _launcher_problems(config: RecipeConfig) -> list[str]:
    training = config.training
    agreeing = {
        "mixed_precision": str(training.precision),
        "gradient_accumulation_steps": str(training.gradient_accumulation_steps),
        "gradient_clipping": str(training.max_grad_norm),
    }
    found = [
        f"the launcher sets {key} to {value}: remove that and use {owner}"
        for variable, (key, neutral, owner) in _LAUNCHER_VALUES.items()
        if (value := os.environ.get(variable, neutral)) not in (neutral, agreeing.get(key, neutral))
    ]
    if is_set("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "2") != "2":
        found.append("only FSDP2 is supported: set fsdp_version: 2 in the accelerate file")
    if is_set("FSDP_OFFLOAD_PARAMS"):
        found.append("fsdp_offload_params is not supported: to offload, use ds_configs/zero3_offload.json")
    if is_set("FSDP_ACTIVATION_CHECKPOINTING"):
        found.append("the launcher sets fsdp_activation_checkpointing: remove that and use --training.recompute")
    if os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP") != "TRANSFORMER_BASED_WRAP":
        found.append("FSDP2 always shards layer by layer here: remove fsdp_auto_wrap_policy")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        found.append("the launcher sets dynamo_backend, but packed rows change shape at every step: remove it")
    return found


def _layout_problems(config: RecipeConfig, choice: EngineChoice, world_size: int, precision: str | None) -> list[str]:
    context, tensor = config.parallelism.context_parallel_degree, config.parallelism.tensor_parallel_degree
    degrees = {"data-parallel-shard": choice.shard_degree, "context-parallel": context, "tensor-parallel": tensor}
    degrees["expert-parallel"] = config.parallelism.expert_degree
    found = [
        f"--parallelism.{name}-degree {degree} does not divide the number of processes, {world_size}"
        for name, degree in degrees.items()
        if world_size % degree
    ]
    if choice.deepspeed is not None and choice.shard_degree > 1:
        found.append("FSDP2 and DeepSpeed exclude each other: launch with accelerate_configs/fsdp2.yaml and no JSON")
    if tensor > 1:
        if choice.name not in ("zero1", "zero2"):
            found.append(
                f"tensor parallelism needs ZeRO-1 or ZeRO-2, not {choice.name}: add --deepspeed ds_configs/zero1.json"
            )
        if context > 1:
            found.append("tensor and context parallelism cannot be combined")
        if config.lora.enabled:
            found.append("tensor parallelism cannot split LoRA adapters")
    if config.parallelism.expert_degree > 1:
        found += _expert_problems(config, choice, precision or config.training.precision)
    if config.optimizer.name == "muon" and choice.name not in ("single", "ddp", "zero0"):
        found.append(
            f"Muon needs whole matrices, which {choice.name} splits: "
            "use ds_configs/zero0.json, or DDP (accelerate_configs/multi_gpu.yaml, or for `tunebook` and the "
            "scripts --parallelism.data-parallel-shard-degree 1)"
        )
    if choice.name == "zero0" and config.training.precision == "fp16":
        found.append("in fp16, DeepSpeed's stage 0 unscales gradients that it never scaled: use DDP or another stage")
    if config.training.swap_optimizer and choice.name == "fsdp2":
        found.append("--training.swap-optimizer does not work under FSDP2: use a ZeRO config or DDP")
    return found


def _expert_problems(config: RecipeConfig, choice: EngineChoice, precision: str) -> list[str]:
    if choice.name in ("zero0", "fsdp2"):
        return [f"expert parallelism needs DDP or ZeRO 1 to 3, not {choice.name}: use another of ds_configs/"]
    if choice.name == "ddp" and precision == "fp16":
        return ["under DDP, ranks with different experts would not agree on fp16's loss scale: use bf16, or ZeRO"]
    settings = (choice.deepspeed or {}).get("zero_optimization", {})
    needed = {"reduce_scatter": True, "contiguous_gradients": True, "zero_quantized_gradients": False}
    return [
        f"expert parallelism does not work with zero_optimization.{key} set to {settings[key]}: remove that"
        for key, value in (needed | {"zero_hpz_partition_size": 1}).items()
        if settings.get(key, value) != value
    ]
