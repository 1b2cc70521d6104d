"""The recipe's settings and presets, and `--config` for a file that describes a model."""

import typing
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tunebook.config.sections import (
    CheckpointConfig,
    LoaderConfig,
    ModelConfig,
    OptimizerConfig,
    RecipeConfig,
    TrainingConfig,
)
from tunebook.config.values import convert
from tunebook.errors import UserError
from tunebook.models.text_lm.config import TextRecipeConfig, for_finetuning, for_lora
from tunebook.text.config import DEMO, TextDataConfig
from tunebook.utils.console import warn

FINAL = "model_final.nfv1"
SMALL, SCRIPT = "builtin:small", "builtin:script"
BUILTIN: dict[str, dict[str, int]] = {
    DEMO: {"hidden_size": 64, "num_attention_heads": 4, "gate_window": 8, "active_features": 16},
    SMALL: {"hidden_size": 256, "gate_window": 16},
    SCRIPT: {"vocab_size": 128_000},
}
"""The sizes of each new model, where they differ from those of `model.NeuroFlowConfig`."""

Switch = Literal["on", "off"]

_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_dim": "hidden_size",
    "lm_num_attn_layers": "num_hidden_layers",
    "lm_num_attn_heads": "num_attention_heads",
    "lm_n_kv_heads": "num_key_value_heads",
    "max_seq_len": "max_position_embeddings",
    "causal_window_size": "gate_window",
    "sae_k": "active_features",
    "ntm_memory_slots": "memory_slots",
    "lm_pooling": "pooling",
    **{f"lm_use_{switch}": switch for switch in ("rope", "qk_norm", "swiglu", "bridge", "residuals")},
}
_ABSENT = {"lm_num_attn_layers": 4, "lm_num_attn_heads": 8, "lm_n_kv_heads": 2, "lm_use_residuals": False}
"""What NeuroFlow builds when its file does not say, where our own models differ."""
_OTHER_NETWORK = "d_model", "output_dim", "memory_dim", "memory_slots", "num_layers", "num_associations"


@dataclass(frozen=True, kw_only=True)
class TextModelConfig(ModelConfig):
    """The model to start from. The sizes define a new NeuroFlow model. For a saved model they are only checked."""

    path: str = SMALL
    """A new model: builtin:demo, builtin:small, builtin:script, or the config.json of any causal LM.
    A saved one: a model folder, a name on the Hugging Face hub, or an .nfv1 file."""
    init_weights: Literal["xavier", "kaiming", "zeros"] = "xavier"
    """How a new NeuroFlow model's linear layers are initialised. zeros is refused, as it cannot learn."""
    vocab_size: Annotated[int, Field(ge=4, le=2**22)] | None = None
    """The number of rows in the embedding. It must be at least the tokenizer's size."""
    hidden_size: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The hidden size (the model's width)."""
    num_hidden_layers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of attention layers."""
    num_attention_heads: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of query heads."""
    num_key_value_heads: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of key and value heads."""
    max_position_embeddings: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The most tokens in a sample."""
    gate_window: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of positions that the gate's convolution covers."""
    active_features: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of features that the sparse bottleneck keeps for each token."""
    memory_slots: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of vectors in the learned memory."""
    pooling: Literal["last", "mean"] | None = None
    """Predict from the position itself, or from the mean of all positions so far."""
    residuals: Switch | None = None
    """Use residual connections around the feed-forward block and the bottleneck. The original NeuroFlow has none."""
    rope: Switch | None = None
    """Use rotary position embeddings in attention."""
    qk_norm: Switch | None = None
    """Apply RMSNorm to each head's query and key."""
    swiglu: Switch | None = None
    """Include the SwiGLU feed-forward block."""
    bridge: Switch | None = None
    """Include the first of the two linear layers before the output."""

    def sizes(self) -> dict[str, Any]:
        """Give the sizes that are set, as the model's config holds them."""
        values = {name: getattr(self, name) for name in ARCHITECTURE}
        return {name: {"on": True, "off": False}.get(v, v) for name, v in values.items() if v is not None}

    def problems(self) -> list[str]:
        found = []
        if self.init_weights == "zeros":
            found.append("--model.init-weights zeros cannot learn, as no gradient would pass: use xavier or kaiming")
        if not self.path:
            found.append("--model.path is empty")
        return found


ARCHITECTURE = tuple(field.name for field in fields(TextModelConfig) if field.default is None)


@dataclass(frozen=True, kw_only=True)
class NeuroFlowRecipeConfig(TextRecipeConfig):
    FIXED_ON_RESUME = (*RecipeConfig.FIXED_ON_RESUME, *(f"model.{name}" for name in ("init_weights", *ARCHITECTURE)))
    EXPORTS = (*RecipeConfig.EXPORTS, FINAL)
    WEIGHT_SUFFIXES = (".nfv1",)
    ALIASES: ClassVar = {
        "--tokenizer": "--data.tokenizer",
        "--data": "--data.path",
        "--output": "--training.output-dir",
        "--epochs": "--training.epochs",
        "--batch-size": "--training.micro-batch-size",
        "--lr": "--optimizer.lr",
        "--grad-clip": "--training.max-grad-norm",
        "--grad-accum": "--training.gradient-accumulation-steps",
        "--seed": "--training.seed",
        "--log-interval": "--training.log-interval",
        "--save-interval": "--checkpoint.interval",
        "--replay-buffer": "--loader.replay-buffer",
        "--replay-ratio": "--loader.replay-ratio",
        "--init-weights": "--model.init-weights",
        "--max-seq-len": "--data.max-seq-len",
        "--max-samples": "--data.max-samples",
    }

    model: TextModelConfig = TextModelConfig()

    def problems(self) -> list[str]:
        degrees = "context_parallel_degree", "tensor_parallel_degree"
        reason = "in this recipe, which gives each rank whole samples and whole layers"
        return super().problems() + self.parallelism.without_effect("parallelism", *degrees, reason=reason)


def full() -> NeuroFlowRecipeConfig:
    """A new model of 4 million parameters, which a few cores train in minutes."""
    return NeuroFlowRecipeConfig(
        training=TrainingConfig(micro_batch_size=32, log_interval=10),
        optimizer=OptimizerConfig(lr=1e-3),
    )


def script() -> NeuroFlowRecipeConfig:
    """The numbers of NeuroFlow's train_optimized.sh, and the sizes of its config.json."""
    return NeuroFlowRecipeConfig(
        model=TextModelConfig(path=SCRIPT),
        data=TextDataConfig(max_samples=5_000_000),
        loader=LoaderConfig(replay_ratio=0.25),
        training=TrainingConfig(
            epochs=20, micro_batch_size=64, gradient_accumulation_steps=4, max_grad_norm=4.0, log_interval=50
        ),
        optimizer=OptimizerConfig(lr=3e-5),
        checkpoint=CheckpointConfig(interval=5000),
    )


def finetune() -> NeuroFlowRecipeConfig:
    """All weights of the saved model that --model.path names."""
    return for_finetuning(full())


def lora() -> NeuroFlowRecipeConfig:
    """Adapters on the saved model that --model.path names."""
    return for_lora(full())


def demo() -> NeuroFlowRecipeConfig:
    """A tiny new model on a few pages of text, with no download."""
    return NeuroFlowRecipeConfig(
        model=TextModelConfig(path=DEMO),
        data=TextDataConfig(path=(DEMO,), validation_fraction=0.15),
        training=TrainingConfig(
            output_dir="out/neuroflow-demo", epochs=None, steps=60, micro_batch_size=6, log_interval=6
        ),
        optimizer=OptimizerConfig(lr=5e-3, schedule="cosine"),
    )


PRESETS: dict[str, Callable[[], NeuroFlowRecipeConfig]] = {
    "demo": demo,
    "full": full,
    "finetune": finetune,
    "lora": lora,
    "script": script,
}


@dataclass(frozen=True)
class ArchitectureFile:
    values: dict[str, Any]
    name: str
    unused: tuple[str, ...] = ()

    def settle(self, config: Any) -> Any:
        if (path := self.values["model"].get("path")) and config.model.path != path:
            raise UserError(f"--config {self.name} describes a new model, so it has no effect with --model.path")
        if self.unused:
            warn(f"the language model does not use these keys of {self.name}, which can go: {', '.join(self.unused)}")
        return config


def import_config(document: dict[str, Any], name: str) -> ArchitectureFile | None:
    """Read NeuroFlow's architecture JSON, or a config.json of transformers. Return None for our own settings."""
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in document.items()}
    if "model_type" in values and not values.keys() & _FIELDS.keys() - {"vocab_size", "max_seq_len"}:
        return ArchitectureFile({"model": {"path": str(Path(name).expanduser().absolute())}}, name)
    if not values.keys() & {*_FIELDS, *_OTHER_NETWORK}:
        return None
    if len(values) < len(document):
        raise UserError(f"{name} gives a key twice, in two spellings")
    kinds, given = typing.get_type_hints(TextModelConfig), _ABSENT | values
    model = {
        field: convert(given[key], kinds[field], f"{name}: {key}") for key, field in _FIELDS.items() if key in given
    }
    return ArchitectureFile({"model": model}, name, tuple(key for key in values if key not in _FIELDS))
