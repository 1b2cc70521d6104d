"""The Trainer subclass and what it needs: engines, optimizers, LoRA and checkpoints."""
