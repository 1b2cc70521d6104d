"""Variables that the device's libraries read once, as they start."""

from tunebook.config.sections import RecipeConfig


def prepare_environment(config: RecipeConfig) -> None:
    """Call this before torch is imported."""
