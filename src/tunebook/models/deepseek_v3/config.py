"""The recipe's settings, its sizes of model and its presets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tunebook.config.base import Fraction, Settings
from tunebook.config.sections import (
    ExpertParallelismConfig,
    ModelConfig,
    ModelSource,
    OptimizerConfig,
    RecipeConfig,
    TrainingConfig,
)
from tunebook.models.text_lm.config import TextRecipeConfig, for_finetuning, for_lora
from tunebook.text.config import DEMO, TextDataConfig

SMALL = "builtin:small"
BALANCE_RATE = 1e-3

_UNGROUPED = {"n_group": 1, "topk_group": 1}
_PUBLISHED = {
    "max_position_embeddings": 163_840,
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 10_000.0, "factor": 40.0, "original_max_position_embeddings": 4096},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
_FOUR_LAYERS = _PUBLISHED | _UNGROUPED | {"num_hidden_layers": 4}


def _sizes(width: int, layers: int, heads: int, head: int, experts: int, chosen: int, inner: int) -> dict[str, Any]:
    """Make sizes in the published proportions: one dense layer first, and a rotary part of half a head."""
    return _UNGROUPED | {
        **{"vocab_size": 0, "hidden_size": width, "num_hidden_layers": layers, "first_k_dense_replace": 1},
        **{"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": width // 2},
        **{"kv_lora_rank": width // 4, "qk_nope_head_dim": head, "qk_rope_head_dim": head // 2, "v_head_dim": head},
        **{"n_routed_experts": experts, "num_experts_per_tok": chosen},
        **{"intermediate_size": inner * (chosen + 1), "moe_intermediate_size": inner},
    }


FLAVOURS: dict[str, dict[str, Any]] = {
    DEMO: _sizes(width=64, layers=3, heads=4, head=16, experts=8, chosen=2, inner=32),
    SMALL: _sizes(width=256, layers=4, heads=4, head=32, experts=16, chosen=2, inner=128),
    "builtin:debugmodel": _sizes(width=256, layers=6, heads=16, head=128, experts=8, chosen=3, inner=256)
    | _PUBLISHED
    | {"vocab_size": 2048, "q_lora_rank": None, "kv_lora_rank": 512, "n_shared_experts": 2},
    "builtin:671b_debug": _FOUR_LAYERS
    | {"hidden_size": 128, "intermediate_size": 512, "moe_intermediate_size": 128, "n_routed_experts": 8},
    "builtin:671b_debug_16die": _FOUR_LAYERS | {"n_routed_experts": 8},
    "builtin:671b_debug_256experts": _FOUR_LAYERS,
    "builtin:671b": _PUBLISHED,
}
"""The sizes of each new model, where they differ from those of transformers' `DeepseekV3Config`, which are the
published model's. A `vocab_size` of 0 stands for the tokenizer's."""


@dataclass(frozen=True, kw_only=True)
class DeepseekModelConfig(ModelConfig):
    """The model to start from."""

    path: str = SMALL
    """A new model: builtin:NAME (demo, small, debugmodel, 671b_debug, 671b_debug_16die, 671b_debug_256experts, 671b),
    or a config.json of any name. A saved one: a model folder, or a name on the Hugging Face hub."""

    def problems(self) -> list[str]:
        return [] if self.path else ["--model.path is empty"]


@dataclass(frozen=True, kw_only=True)
class DeepseekTrainingConfig(TrainingConfig):
    """The length of the run, its batch size, precision and device, and its extra objectives."""

    num_mtp_modules: Annotated[int, Field(ge=0, le=16)] = 0
    """Multi-token prediction: the number of extra tokens to predict. Each has a layer of its own."""
    mtp_loss_weight: Annotated[float, Field(ge=1e-6, le=100)] = 0.3
    """The weight of the mean loss of the multi-token prediction layers."""
    balance_rate: Fraction | None = None
    """How much each step changes an expert's routing bias, to balance the experts' load. 0 leaves the bias unchanged.
    By default 0.001, or 0 with LoRA."""

    def problems(self) -> list[str]:
        found = super().problems()
        if not self.num_mtp_modules:
            found += self.without_effect("training", "mtp_loss_weight", reason="without --training.num-mtp-modules")
        return found


@dataclass(frozen=True, kw_only=True)
class DeepseekParallelismConfig(ExpertParallelismConfig):
    """How the work is split among ranks. By default, each rank takes different samples (data parallelism)."""

    enable_custom_context_parallel: bool = False
    """torchtitan-npu's switch for Ulysses. It is not needed here: --parallelism.context-parallel-degree alone does the
    same."""

    def problems(self) -> list[str]:
        found = super().problems()
        if self.context_parallel_degree == 1:
            reason = "without --parallelism.context-parallel-degree"
            found += self.without_effect("parallelism", "enable_custom_context_parallel", reason=reason)
        if self.tensor_parallel_degree > 1:
            found.append("this recipe has no tensor parallelism: use --parallelism.expert-parallel-degree, or ZeRO-3")
        return found


@dataclass(frozen=True, kw_only=True)
class DeepseekRecipeConfig(TextRecipeConfig):
    FIXED_ON_RESUME = (*RecipeConfig.FIXED_ON_RESUME, "training.num_mtp_modules")
    RUN_FILES = ("architecture", "expert_load.json")
    ALIASES: ClassVar = {
        "--data": "--data.path",
        "--output": "--training.output-dir",
        "--tokenizer": "--data.tokenizer",
        "--optimizer.swap-optimizer": "--training.swap-optimizer",
    }

    model: DeepseekModelConfig = DeepseekModelConfig()
    training: DeepseekTrainingConfig = DeepseekTrainingConfig()
    parallelism: DeepseekParallelismConfig = DeepseekParallelismConfig()

    @property
    def balance_rate(self) -> float:
        rate = self.training.balance_rate
        return rate if rate is not None else 0 if self.lora.enabled else BALANCE_RATE

    def problems(self) -> list[str]:
        found = super().problems()
        if self.lora.enabled and self.balance_rate:
            found.append("--training.balance-rate must be 0 with --lora.enabled, as an adapter cannot hold the bias")
        if self.training.num_mtp_modules > self.data.max_seq_len - 2:
            found.append(f"--training.num-mtp-modules leaves no target in samples of {self.data.max_seq_len} tokens")
        return found


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write a checkpoint as a model folder in the published layout, or a saved model in another type."""

    checkpoint: str = ""
    """A checkpoint, or a run's output folder for its best one. Without it, --model.path is converted."""
    output: str = ""
    """The folder to write; a LoRA adapter goes beside it, with -adapter added to the name.
    For a checkpoint in fp32, the default is export/ and adapter/ in the run's output folder."""
    dtype: Literal["fp32", "bf16", "fp8"] = "fp32"
    """fp32 is exact. fp8 has the projections in blocks of 128 x 128 with a scale each, and the rest in bf16."""
    partial_blocks: bool = False
    """Also put in FP8 the projections whose sizes are no multiples of 128, as the published model does. transformers
    may then fail on the export, or misread it, on a device without FP8."""
    shard_gb: Annotated[float, Field(ge=1e-6, le=1000)] = 4
    """The size of a file of weights, which is also about the memory that the export takes."""
    model: ModelSource = ModelSource()

    def problems(self) -> list[str]:
        found = []
        if self.dtype != "fp8":
            found += self.without_effect("", "partial_blocks", reason="without --dtype fp8")
        if not self.checkpoint and not self.model.path:
            found.append("--checkpoint is needed, or --model.path to convert a saved model")
        elif not self.output and (self.dtype != "fp32" or not self.checkpoint):
            found.append("--output is needed for anything but a run's own export in fp32")
        return found


def full() -> DeepseekRecipeConfig:
    """A new model with 2 of 16 experts, which a few cores train in minutes."""
    return DeepseekRecipeConfig(
        training=DeepseekTrainingConfig(micro_batch_size=32, log_interval=10),
        optimizer=OptimizerConfig(lr=1e-3, betas=(0.9, 0.95), schedule="cosine", warmup_ratio=0.05),
    )


def finetune() -> DeepseekRecipeConfig:
    """All weights of the saved model that --model.path names."""
    return for_finetuning(full())


def lora() -> DeepseekRecipeConfig:
    """Adapters on the saved model that --model.path names."""
    return for_lora(full())


def demo() -> DeepseekRecipeConfig:
    """A tiny new model with 2 of 8 experts and one multi-token layer, on a few pages of text, with no download."""
    return DeepseekRecipeConfig(
        model=DeepseekModelConfig(path=DEMO),
        data=TextDataConfig(path=(DEMO,), validation_fraction=0.15),
        training=DeepseekTrainingConfig(
            output_dir="out/deepseek_v3-demo",
            epochs=None,
            steps=120,
            micro_batch_size=6,
            log_interval=6,
            num_mtp_modules=1,
        ),
        optimizer=OptimizerConfig(lr=3e-3, schedule="cosine"),
    )


def _debug(flavour: str, length: int = 2048) -> DeepseekRecipeConfig:
    """Make torchtitan-npu's debug run, on the demo's text. Unlike there, the cosine schedule ends at 0."""
    return DeepseekRecipeConfig(
        model=DeepseekModelConfig(path=f"builtin:{flavour}"),
        data=TextDataConfig(path=(DEMO,), max_seq_len=length),
        training=DeepseekTrainingConfig(
            output_dir=f"out/deepseek_v3-{flavour}", epochs=None, steps=20, micro_batch_size=None, token_budget=4096
        ),
        optimizer=OptimizerConfig(lr=2.2e-4, betas=(0.9, 0.95), weight_decay=0.1, schedule="cosine", warmup_ratio=0.2),
    )


def published() -> DeepseekRecipeConfig:
    """The 671B model, new, over 128 accelerators: ZeRO-3, with 4 of each layer's experts to a pair of ranks."""
    base = _debug("671b", 4096)
    return replace(
        base,
        training=replace(
            base.training,
            steps=10_000,
            precision="bf16",
            recompute=True,
            swap_optimizer=True,
            num_mtp_modules=1,
        ),
        parallelism=DeepseekParallelismConfig(world_size=128, expert_parallel_degree=64),
        deepspeed="ds_configs/zero3.json",
    )


PRESETS: dict[str, Callable[[], DeepseekRecipeConfig]] = {
    "demo": demo,
    "full": full,
    "finetune": finetune,
    "lora": lora,
    "debugmodel": lambda: _debug("debugmodel"),
    "671b_debug": lambda: _debug("671b_debug"),
    "671b_debug_16die": lambda: _debug("671b_debug_16die"),
    "671b_debug_256experts": lambda: _debug("671b_debug_256experts"),
    "671b": published,
}
