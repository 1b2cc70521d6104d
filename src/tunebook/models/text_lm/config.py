"""The settings that the recipes for text share."""

from dataclasses import dataclass

from tunebook.config.sections import RecipeConfig
from tunebook.text.config import TextDataConfig, TextLoraConfig, TextValidationConfig


@dataclass(frozen=True, kw_only=True)
class TextRecipeConfig(RecipeConfig):
    FORMER_DEFAULTS = (("optimizer.lr", 1e-3),)  # for saved models too
    REPORTS_PERPLEXITY = True

    data: TextDataConfig = TextDataConfig()
    lora: TextLoraConfig = TextLoraConfig()
    validation: TextValidationConfig = TextValidationConfig()
