"""Load balancing without an auxiliary loss. A router chooses by score plus bias, and weighs by the score alone."""

from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from tunebook.models.deepseek_v3.config import DeepseekRecipeConfig
from tunebook.models.deepseek_v3.model import BIAS
from tunebook.models.deepseek_v3.report import write_load
from tunebook.training.context import Run
from tunebook.training.trainer import RecipeTrainer


def bias_change(tokens: np.ndarray, rate: float) -> np.ndarray:
    """Compute the step of each bias: up by `rate` under its layer's mean load, and down above it. The steps are
    centred, so that the biases do not drift together. `tokens` is [layers, experts]."""
    change = rate * np.sign(tokens.sum(1, keepdims=True) - tokens * tokens.shape[1])
    return change - change.mean(1, keepdims=True)


class Balancer(TrainerCallback):
    """Moves the biases after each update, by the step's tokens on all ranks. It keeps nothing from one step to the
    next but what it logs, so a checkpoint needs only the biases."""

    def __init__(self, trainer: RecipeTrainer) -> None:
        self.trainer = trainer
        self.run: Run[DeepseekRecipeConfig] = trainer.run
        self.rate = self.run.config.balance_rate
        self.blocks = trainer.model.moe_blocks()
        self._loads: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._tokens = np.zeros((len(self.blocks), trainer.model.config.n_routed_experts), np.int64)
        self._step_losses: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._logged_step = state.global_step
        self._hook = model.register_forward_hook(self._count_tokens)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._hook.remove()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        own = torch.stack(self._loads).sum(0).flatten().tolist()
        loss, *totals = self.run.topology.all_reduce_sum([float(sum(self._losses)), *own])
        predicts = bool(self._losses)
        self._loads, self._losses = [], []
        if self.trainer.record.skipped:
            return
        tokens = np.array(totals, np.int64).reshape(self._tokens.shape)
        self._tokens += tokens
        self._step_losses += [loss] * predicts
        if self.rate:
            changes = torch.from_numpy(bias_change(tokens, self.rate).astype(np.float32)).to(self.run.device)
            for block, change in zip(self.blocks.values(), changes, strict=True):
                getattr(block.gate, BIAS).add_(change)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """Add `expert_load`: the busiest expert's tokens over its layer's mean, in the layer where that is most."""
        if "lr" not in logs:  # not a line of training steps
            return
        tokens, losses, steps = self._tokens, self._step_losses, range(self._logged_step + 1, state.global_step + 1)
        self._tokens, self._step_losses, self._logged_step = np.zeros_like(tokens), [], state.global_step
        if not tokens.any():
            return
        by_layer = dict(zip(self.blocks, tokens.tolist(), strict=True))
        self.run.topology.on_main(lambda: write_load(self.run.output_dir, steps, by_layer))
        logs |= {"mtp_loss": sum(losses) / len(losses)} if losses else {}
        logs["expert_load"] = max(float(layer.max() / layer.mean()) for layer in tokens if layer.any())

    def _count_tokens(self, model: torch.nn.Module, _inputs: Any, output: Any) -> None:
        if model.training:
            self._loads.append(output.load)
            if output.mtp_loss is not None:
                self._losses.append(output.mtp_loss)
