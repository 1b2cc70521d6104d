"""The Trainer subclass and what it needs: engines, optimizers, LoRA and checkpoints."""

from tunebook.lazy import lazy_exports

__getattr__ = lazy_exports(
    __name__, {"start_run": "run", "add_lora": "lora", "RecipeTrainer": "trainer", "Sketch": "fitting"}
)
