"""Load balancing without an auxiliary loss. A router chooses by score plus bias, and weighs by the score alone."""

from typing import Any

import numpy as np
import torch

from tunebook.models.deepseek_v3.model import BIAS
from tunebook.report.experts import write_load
from tunebook.training.metrics import StepRecord
from tunebook.training.run import Run


def bias_change(tokens: np.ndarray, rate: float) -> np.ndarray:
    """Up by `rate` for each expert under its layer's mean, and down for each above it; then centred, so that the
    biases do not drift together. `tokens` is [layers, experts]."""
    change = rate * np.sign(tokens.sum(1, keepdims=True) - tokens * tokens.shape[1])
    return change - change.mean(1, keepdims=True)


class Balancer:
    """A `lifecycle.Follower`. After each update it moves the biases by the step's tokens on all ranks. It keeps nothing
    from one step to the next but what it logs, so a checkpoint needs only the biases."""

    def __init__(self, run: Run, model: Any) -> None:
        config: Any = run.config
        self.run, self.rate, self.blocks = run, config.balance_rate, model.moe_blocks()
        self._loads: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._logged_step = run.resume.progress.step if run.resume else 0
        self._tokens = np.zeros((len(self.blocks), model.config.n_routed_experts), np.int64)
        self._step_losses: list[float] = []

    def see(self, output: Any) -> None:
        self._loads.append(output.load)
        if output.mtp_loss is not None:
            self._losses.append(output.mtp_loss)

    def end_step(self, record: StepRecord) -> None:
        own = torch.stack(self._loads).sum(0).flatten().tolist()
        loss, *totals = self.run.topology.total([float(sum(self._losses)), *own])
        predicts = bool(self._losses)
        self._loads, self._losses = [], []
        if record.skipped:
            return
        tokens = np.array(totals, np.int64).reshape(self._tokens.shape)
        self._tokens += tokens
        self._step_losses += [loss] * predicts
        if self.rate:
            changes = torch.from_numpy(bias_change(tokens, self.rate).astype(np.float32)).to(self.run.device)
            for block, change in zip(self.blocks.values(), changes, strict=True):
                getattr(block.gate, BIAS).add_(change)

    def measures(self, step: int) -> dict[str, float]:
        """`expert_load` is the busiest expert's tokens over its layer's mean, in the layer where that is most."""
        tokens, losses, steps = self._tokens, self._step_losses, range(self._logged_step + 1, step + 1)
        self._tokens, self._step_losses, self._logged_step = np.zeros_like(tokens), [], step
        if not tokens.any():
            return {}
        by_layer = dict(zip(self.blocks, tokens.tolist(), strict=True))
        self.run.topology.on_main(lambda: write_load(self.run.output_dir, steps, by_layer))
        line = {"mtp_loss": sum(losses) / len(losses)} if losses else {}
        return line | {"expert_load": max(float(layer.max() / layer.mean()) for layer in tokens if layer.any())}
