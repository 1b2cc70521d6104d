"""The settings that the recipes for text share."""

from dataclasses import dataclass, replace
from typing import TypeVar

from tunebook.config.sections import LoraConfig, RecipeConfig, ValidationConfig
from tunebook.text.config import TextDataConfig

C = TypeVar("C", bound=RecipeConfig)


@dataclass(frozen=True, kw_only=True)
class TextLoraConfig(LoraConfig):
    """LoRA: train small low-rank adapters instead of the model's weights."""

    target_modules: tuple[str, ...] = ("all-linear",)
    """The linear layers that get adapters, by the last part of their names. all-linear is all but the output layer."""


@dataclass(frozen=True, kw_only=True)
class TextValidationConfig(ValidationConfig):
    """When validation runs. It always runs at the first and the last step."""

    patience: int = 0
    """Stop after this many validations in a row without a new best score. 0 never stops early."""


@dataclass(frozen=True, kw_only=True)
class TextRecipeConfig(RecipeConfig):
    FORMER_DEFAULTS = (("optimizer.lr", 1e-3),)  # for saved models too
    REPORTS_PERPLEXITY = True

    data: TextDataConfig = TextDataConfig()
    lora: TextLoraConfig = TextLoraConfig()
    validation: TextValidationConfig = TextValidationConfig()


def for_finetuning(base: C) -> C:
    """Lower the learning rate of a preset for a new model, which would undo what a saved one has learned."""
    return replace(base, optimizer=replace(base.optimizer, lr=5e-5))


def for_lora(base: C) -> C:
    """Change a preset for a new model to suit adapters on a saved one."""
    return replace(
        base,
        training=replace(base.training, micro_batch_size=8),
        optimizer=replace(base.optimizer, lr=2e-4),
        lora=replace(base.lora, enabled=True),
    )
