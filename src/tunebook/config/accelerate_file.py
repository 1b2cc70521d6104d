"""An accelerate file as settings. The launcher merges it with its own flags, and leaves both in the environment."""

import os

from tunebook.config.file_values import LaunchFile, is_stated
from tunebook.config.launcher import Ranks, is_set, launch_options
from tunebook.config.values import convert

_SHARDS = "parallelism.data_parallel_shard_degree"
_STAGE = "ACCELERATE_DEEPSPEED_ZERO_STAGE"
_SETTINGS = {
    "gradient_accumulation_steps": "training.gradient_accumulation_steps",
    "gradient_clipping": "training.max_grad_norm",
}
_STRATEGIES = "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"
_CONSUMED = (
    *("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_DEEPSPEED_", "ACCELERATE_CONFIG_DS_FIELDS", "ACCELERATE_GRADIENT_"),
    *("ACCELERATE_USE_FSDP", "FSDP_", "ACCELERATE_USE_PARALLELISM_CONFIG", "PARALLELISM_CONFIG_"),
)


def read_accelerate_file() -> LaunchFile:
    options = launch_options()
    file = LaunchFile(str(options.get("config_file") or "the options of accelerate launch"))
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "fp8":
        file.reject("mixed_precision", "there is no fp8 training", "set it to bf16")
    elif precision != "no":
        file.add("mixed_precision", precision, "training.precision")
    elif options.get("mixed_precision") == "no":  # the wizard writes it unasked, and Trainer's flags win over it too
        file.add("mixed_precision", "no", "training.precision", "fp32", implied=True)
    for key, setting in _SETTINGS.items():
        file.add(key, _option(f"ACCELERATE_{key.upper()}"), setting)
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        file.reject("dynamo_backend", "packed batches change shape at every step")
    if is_set("ACCELERATE_USE_MEGATRON_LM"):
        file.reject("distributed_type", "Megatron-LM is not among the engines", "set it to DEEPSPEED")

    degrees = {kind: _degree(kind) for kind in ("dp_replicate", "dp_shard", "cp", "sp", "tp")}
    for kind, setting in ("cp", "context"), ("sp", "context"), ("tp", "tensor"):
        if degrees[kind] > 1:
            file.add(f"parallelism_config_{kind}_size", degrees[kind], f"parallelism.{setting}_parallel_degree")
    if is_set("ACCELERATE_USE_DEEPSPEED"):
        _read_deepspeed(file)
    elif is_set("ACCELERATE_USE_FSDP"):
        _read_fsdp(file, degrees)
    return file


def inline_stage() -> int | None:
    stage = _option(_STAGE)
    return None if stage is None else convert(stage, int, "the accelerate file's zero_stage")


def inline_offload(what: str) -> str | None:
    """Name the device that takes the "optimizer" or each "param"."""
    return _option(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what.upper()}_DEVICE")


def named_json() -> str | None:
    return _option("ACCELERATE_DEEPSPEED_CONFIG_FILE") if is_set("ACCELERATE_USE_DEEPSPEED") else None


def reshards_after_forward() -> bool:
    kept = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() in ("false", "0")
    return not kept and _fsdp_strategy()[1] not in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2")


def hide_from_libraries() -> None:
    """Clear what the settings now hold. accelerate would apply it again, as FSDP1 or as a mesh of its own, and
    transformers would load weights on the first rank alone. The two options that no setting holds are kept."""
    reshards = reshards_after_forward()
    for variable in [name for name in os.environ if name.startswith(_CONSUMED) and name != _STAGE]:
        del os.environ[variable]
    if not reshards:
        os.environ["FSDP_RESHARD_AFTER_FORWARD"] = "false"


def _read_deepspeed(file: LaunchFile) -> None:
    stage = 2 if (written := inline_stage()) is None else written  # accelerate's default
    if stage not in range(4):
        file.reject("zero_stage", f"there is no stage {stage}", "set it to 0, 1, 2 or 3")
        return
    for what in "optimizer", "param":
        if inline_offload(what) not in (None, "cpu"):
            file.reject(f"offload_{what}_device", "offloading goes only to the host's memory", "set it to cpu")
    if inline_offload("optimizer") == "cpu":
        file.add("offload_optimizer_device", "cpu", "training.swap_optimizer", True)
    if named_json():
        return
    offloads = inline_offload("param") == "cpu"
    if offloads and stage < 3:
        file.skip("offload_param_device", "DeepSpeed offloads weights only at stage 3")
    name = f"ds_configs/zero{stage}{'_offload' * (offloads and stage == 3)}.json"
    file.add("zero_stage", stage, "deepspeed", name, implied=True)


def _read_fsdp(file: LaunchFile, degrees: dict[str, int]) -> None:
    if is_set("FSDP_ACTIVATION_CHECKPOINTING"):
        file.add("fsdp_activation_checkpointing", True, "training.recompute")
    if is_set("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        file.skip("fsdp_activation_checkpointing_offload", "activations stay on the device")
    if os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP") != "TRANSFORMER_BASED_WRAP":
        file.skip("fsdp_auto_wrap_policy", "each layer is sharded on its own")
    if _option("FSDP_IGNORED_MODULES"):
        file.skip("fsdp_ignored_modules", "every module is sharded")

    key, strategy = _fsdp_strategy()
    # Only DeepSpeed splits layers and offloads weights here. The result is the same.
    if degrees["tp"] > 1:
        file.add("parallelism_config_tp_size", degrees["tp"], "deepspeed", "ds_configs/zero2.json", implied=True)
    elif is_set("FSDP_OFFLOAD_PARAMS"):
        file.add("fsdp_offload_params", True, "deepspeed", "ds_configs/zero3_offload.json", implied=True)
    elif degrees["dp_replicate"] > 1 or degrees["dp_shard"] > 1:
        shards = degrees["dp_shard"] * degrees["cp"] * degrees["sp"]  # ranks that split a sequence shard too
        file.add("parallelism_config_dp_shard_size", degrees["dp_shard"], _SHARDS, shards, block="parallelism_config")
    elif strategy == "NO_SHARD":
        file.add(key, strategy, _SHARDS, 1)
    elif strategy.startswith("HYBRID"):
        file.add(key, strategy, _SHARDS, Ranks.from_environment().local_size)
    else:
        file.add("distributed_type", "FSDP", _SHARDS, -1, implied=True)


def _fsdp_strategy() -> tuple[str, str]:
    """Find FSDP1's strategy, with its key. There are two keys, and either may hold a name or a number."""
    names = {word: name for number, name in enumerate(_STRATEGIES, 1) for word in (name, str(number))}
    for key in "fsdp_sharding_strategy", "fsdp_reshard_after_forward":
        if (name := names.get(os.environ.get(key.upper(), "").upper(), "FULL_SHARD")) != "FULL_SHARD":
            break
    return key, name


def _degree(kind: str) -> int:
    key = f"parallelism_config_{kind}_size"
    return convert(_option(key.upper()) or 1, int, f"the accelerate file's {key}")


def _option(variable: str) -> str | None:
    value = os.environ.get(variable)
    return value if is_stated(value) and str(value).lower() != "none" else None
