"""Running a long micro-batch in chunks. Its loss is a sum over sequences, so the gradient is the same.

A CPU's matmuls are at full speed from a few hundred tokens on. Beyond that a longer pass only takes more memory, and
time to fault it in. A model asks for this with a `pass_tokens` attribute. An accelerator waits for the host unless a
pass is long, so there a model asks for the opposite with `joins_micro_batches`.
"""

import math
from typing import Any

import numpy as np
import torch

from tunebook.config.engine import choose_engine
from tunebook.config.launcher import Ranks
from tunebook.config.sections import RecipeConfig
from tunebook.data.packing import pack
from tunebook.errors import UserError

_LEAST_TOKENS, _TOKENS_PER_THREAD = 768, 256
_LEAST_TOKENS_WITH_LORA = 512
"""Activations are then a larger part of the memory, and a further pass has no large gradients to add up."""


def choose_pass_tokens(wanted: int | None, config: RecipeConfig, device: torch.device) -> int:
    """Resolve `--model.pass-tokens` for this run. 0 leaves micro-batches whole."""
    ranks, degrees = Ranks.from_environment().world_size, config.parallelism
    sharded = choose_engine(config, ranks).name in ("zero2", "zero3", "fsdp2")
    in_step = ranks > 1 and (sharded or degrees.context_parallel_degree * degrees.tensor_parallel_degree > 1)
    if wanted and in_step:
        raise UserError(
            "--model.pass-tokens cannot work where ranks wait for each other in every pass: with ZeRO-2, ZeRO-3, "
            "FSDP2, or context or tensor parallelism. Use --training.token-budget and gradient accumulation."
        )
    if wanted is not None:
        return wanted
    # A sharding engine copies every gradient in every pass, which is cheap only for adapters.
    if device.type != "cpu" or in_step or (sharded and not config.lora.enabled):
        return 0
    least = _LEAST_TOKENS_WITH_LORA if config.lora.enabled else _LEAST_TOKENS
    return max(least, _TOKENS_PER_THREAD * torch.get_num_threads())


def joins_micro_batches(wanted: int | None, config: RecipeConfig, device: torch.device) -> bool:
    """Tell whether a step's micro-batches should share passes, given `--model.pass-tokens`. A mean of means needs them
    apart. How many are joined depends on the free memory, so a deterministic run could round differently."""
    return wanted is None and device.type != "cpu" and not (config.loss.mean_of_means or config.training.deterministic)


def split_into_chunks(model: Any, inputs: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a packed row into rows of whole sequences and about equal length, on average within the model's limit."""
    lengths = np.array(inputs["segments"].lengths)
    owners = chunk_numbers(model, lengths)
    if owners[0] == owners[-1]:
        return [inputs]
    ends = lengths.cumsum()
    names = [name for name, x in inputs.items() if isinstance(x, torch.Tensor)]
    columns = {name: inputs[name][0].cpu().numpy() for name in names if name not in ("position_ids", "target_index")}
    samples = [{name: x[end - n : end] for name, x in columns.items()} for end, n in zip(ends, lengths, strict=True)]
    return [inputs | pack([samples[n] for n in np.flatnonzero(owners == owner)]) for owner in np.unique(owners)]


def chunk_numbers(model: Any, lengths: np.ndarray) -> np.ndarray:
    """Assign each sequence of a packed row to the chunk in which its middle lies."""
    total = lengths.sum()
    count = math.ceil(total / (getattr(model, "pass_tokens", 0) or total))
    return (2 * lengths.cumsum() - lengths) * count // (2 * total)
