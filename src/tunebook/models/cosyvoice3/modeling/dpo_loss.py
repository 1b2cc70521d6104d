"""The loss of direct preference optimisation (Rafailov et al., 2023), from a packed row of pairs."""

from typing import Any

import torch
import torch.distributed as dist

from tunebook.data.packing import Segments
from tunebook.models.cosyvoice3.config.presets import DpoConfig


def sum_by_reading(
    log_probs: torch.Tensor, places: torch.Tensor, reference: torch.Tensor, segments: Segments, context_group: Any
) -> tuple[torch.Tensor, ...]:
    """Sum each reading's log-probabilities, those of the reference, and its targets. Each result is [pairs, 2].

    `log_probs` are of the targets at `places`. `reference` is the row's column, as `pair_sample` writes it.
    """
    assert segments.inner
    zeros = log_probs.new_zeros(len(reference))
    columns = [zeros.index_copy(0, places, log_probs), reference.view(torch.float32), zeros.index_fill(0, places, 1)]
    row = torch.stack(columns)
    if context_group is not None:
        # Every rank scores the whole row. Only its own slice has a graph, so the ranks' gradients add up.
        slices = [torch.empty_like(row) for _ in range(context_group.size())]
        dist.all_gather(slices, row.detach(), context_group)
        slices[context_group.rank()] = row
        row = torch.cat(slices, 1)
    sums = torch.stack([sequence.sum(1) for sequence in row.split(list(segments.inner.lengths), 1)], 1)
    pairs = len(segments.inner.lengths) - len(segments.lengths)  # a blank sample has one sequence, and comes last
    return sums[:, : 2 * pairs].unflatten(1, (pairs, 2)).unbind()


def preference_loss(
    log_probs: torch.Tensor, reference: torch.Tensor, counts: torch.Tensor, config: DpoConfig, shares: int = 1
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Sum the loss and its metrics over the pairs. Where `shares` ranks all compute this, each reports its share of
    the values, so that they add up as other losses do."""
    gains = log_probs - reference
    chosen, rejected = (config.beta * (gains / counts if config.log_probs == "mean" else gains)).unbind(1)
    metrics = {
        "dpo_loss": -torch.nn.functional.logsigmoid(chosen - rejected),
        "supervised_loss": -log_probs[:, 0] / counts[:, 0],
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
    }
    loss = (metrics["dpo_loss"] + config.supervised_weight * metrics["supervised_loss"]).sum()
    sums = {name: values.detach().sum() / shares for name, values in metrics.items()}
    return loss - loss.detach() * (1 - 1 / shares), sums
