"""The Trainer subclass and what it needs: engines, optimizers, LoRA and checkpoints."""

from typing import TYPE_CHECKING

from tunebook.lazy import lazy_exports

if TYPE_CHECKING:  # for editors and mypy
    from tunebook.training.context import Sketch as Sketch
    from tunebook.training.lora import add_lora as add_lora
    from tunebook.training.setup import start_run as start_run
    from tunebook.training.trainer import RecipeTrainer as RecipeTrainer
else:
    __getattr__ = lazy_exports(
        __name__, {"start_run": "setup", "add_lora": "lora", "RecipeTrainer": "trainer", "Sketch": "context"}
    )
