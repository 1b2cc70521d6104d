"""Which engine a run gets, and the combinations that would not give the right result."""

from dataclasses import dataclass
from typing import Any

from tunebook.config import accelerate_file, zero
from tunebook.config.base import refuse
from tunebook.config.sections import RecipeConfig

_UNSHARDED = "--parallelism.data-parallel-shard-degree 1"


@dataclass(frozen=True)
class EngineChoice:
    """The engine of a run, with its DeepSpeed config or its FSDP2 shard degree."""

    name: str
    """single, ddp, fsdp2, or zero0 to zero3."""
    deepspeed: dict[str, Any] | None = None
    shard_degree: int = 1


def choose_engine(config: RecipeConfig, world_size: int, precision: str | None = None) -> EngineChoice:
    """Pick the engine for settings that hold the launch files' values. `precision` is what `auto` came to, if known."""
    shard_degree = config.parallelism.data_parallel_shard_degree
    shard_degree = world_size if shard_degree == -1 else shard_degree or 1
    if config.deepspeed:
        file = zero.read_json(config.deepspeed)
        choice = EngineChoice(f"zero{file.stage}", _fill_in(file, config, world_size, precision), shard_degree)
    elif shard_degree > 1:
        choice = EngineChoice("fsdp2", None, shard_degree)
    else:
        choice = EngineChoice("ddp" if world_size > 1 else "single")
    refuse(_layout_problems(config, choice, world_size, precision), "this run cannot start")
    return choice


def _fill_in(file: zero.DeepSpeedJson, config: RecipeConfig, world_size: int, precision: str | None) -> dict[str, Any]:
    """Write the settings into what DeepSpeed gets."""
    training, parallelism = config.training, config.parallelism
    count, accumulation = training.samples_per_batch or 1, training.gradient_accumulation_steps
    values: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": count,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": count * accumulation * parallelism.replicas(world_size),
        "gradient_clipping": training.max_grad_norm,
        # Otherwise offloading swaps our optimizer for DeepSpeed's, after minutes of compiling it.
        "zero_force_ds_cpu_optimizer": False,
    }
    if (precision := precision or training.precision) != "auto":
        values |= {f"{kind}.enabled": precision == kind for kind in ("bf16", "fp16")}
    if training.reduce_dtype == "fp32":
        values["communication_data_type"] = "fp32"
    if training.swap_optimizer and file.stage > 0:
        values["zero_optimization.offload_optimizer.device"] = "cpu"
    if parallelism.tensor_parallel_degree > 1:
        values["tensor_parallel.autotp_size"] = parallelism.tensor_parallel_degree
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = file.document
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return file.document


def _switch_to(stage: int, choice: EngineChoice) -> str:
    """Say how this launch gets that ZeRO stage."""
    remedy = f"give --deepspeed ds_configs/zero{stage}.json"
    if choice.shard_degree > 1:
        remedy += f" {_UNSHARDED}"
    if accelerate_file.inline_stage() not in (None, stage):
        remedy += ", and remove zero_stage from the accelerate file"
    return remedy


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
        found.append(
            f"FSDP2 and DeepSpeed exclude each other: give {_UNSHARDED} for DeepSpeed, "
            "or launch with accelerate_configs/fsdp2.yaml and no JSON"
        )
    if tensor > 1:
        if choice.name not in ("zero1", "zero2"):
            found.append(f"tensor parallelism needs ZeRO-1 or ZeRO-2, not {choice.name}: {_switch_to(1, choice)}")
        if context > 1:
            found.append("tensor and context parallelism cannot be combined")
        if config.lora.enabled:
            found.append("tensor parallelism cannot split LoRA adapters")
    if config.parallelism.expert_degree > 1:
        found += _expert_problems(config, choice, precision or config.training.precision)
    if config.optimizer.name == "muon" and choice.name not in ("single", "ddp", "zero0"):
        remedy = f"give {_UNSHARDED}" if choice.name == "fsdp2" else _switch_to(0, choice)
        found.append(f"Muon needs whole matrices, which {choice.name} splits: {remedy}")
    if choice.name == "zero0" and config.training.precision == "fp16":
        found.append(f"in fp16, DeepSpeed's stage 0 unscales gradients that it never scaled: {_switch_to(1, choice)}")
    if config.training.swap_optimizer and choice.name == "fsdp2":
        found.append(f"--training.swap-optimizer does not work under FSDP2: {_switch_to(3, choice)}")
    return found


def _expert_problems(config: RecipeConfig, choice: EngineChoice, precision: str) -> list[str]:
    if choice.name in ("zero0", "fsdp2"):
        return [f"expert parallelism needs DDP or ZeRO 1 to 3, not {choice.name}: {_switch_to(2, choice)}"]
    if choice.name == "ddp" and precision == "fp16":
        return ["under DDP, ranks with different experts would not agree on fp16's loss scale: use bf16, or ZeRO"]
    settings = (choice.deepspeed or {}).get("zero_optimization", {})
    needed = {"reduce_scatter": True, "contiguous_gradients": True, "zero_quantized_gradients": False}
    return [
        f"expert parallelism does not work with zero_optimization.{key} set to {settings[key]}: remove that"
        for key, value in (needed | {"zero_hpz_partition_size": 1}).items()
        if settings.get(key, value) != value
    ]
