"""The routed experts: tokens are sorted by expert, and each projection is then one grouped matmul.

transformers' eager loop indexes the weights once for each expert, and each index makes a gradient of their whole size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

from tunebook.device import fused

GROUPED = "tunebook_grouped"
"""The `experts_implementation` to ask for."""


def permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Make a row for each choice of each token, sorted by expert. Also give the place of each choice's row."""
    choices = indices.flatten().argsort(stable=True)
    places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=choices.device))
    return _Spread.apply(tokens, choices // indices.shape[1], places), places


def unpermute(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's rows, with its routing weights."""
    return (rows.index_select(0, order).unflatten(0, weights.shape) * weights[..., None]).sum(1)


def grouped_mm(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Apply the linear layer `weight[e]` to the next `counts[e]` rows, for each expert e."""
    if isinstance(counts, FakeTensor):  # being measured: any split costs the same
        return _Grouped.apply(rows, weight[:1], [len(rows)])
    aligned = not any(size % 8 for size in weight.shape[1:])
    if rows.is_cuda and rows.dtype == torch.bfloat16 and aligned and torch.cuda.get_device_capability() >= (8, 0):
        return functional.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _Grouped.apply(rows, weight, counts.tolist())


def gate(gate_up: Tensor) -> Tensor:
    first, second = gate_up.chunk(2, -1)
    return fused.swiglu(first, second)


@dataclass(frozen=True)
class Operators:
    """What a converter may replace, in one experts module's `operators`. There is always at least one row, and rows
    and weights have one type. `order` means something only to the two functions that share it."""

    permute: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = permute
    unpermute: Callable[[Tensor, Tensor, Tensor], Tensor] = unpermute
    grouped_mm: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_mm
    gate: Callable[[Tensor], Tensor] = gate


def run_held(experts: Any, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Run this rank's experts. `indices` count from the first expert that it holds."""
    operators: Operators = experts.operators
    chosen = indices.flatten()
    counts = chosen.new_zeros(experts.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    rows, order = operators.permute(tokens, indices)
    rows = operators.gate(operators.grouped_mm(rows, experts.gate_up_proj.to(tokens.dtype), counts))
    rows = operators.grouped_mm(rows, experts.down_proj.to(tokens.dtype), counts)
    return operators.unpermute(rows, order, weights).to(tokens.dtype)


def _forward(experts: Any, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    device = hidden.device.type
    tokens = hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden
    if exchange := getattr(experts, "exchange", None):
        return exchange(tokens, indices, weights).to(hidden.dtype)
    return run_held(experts, tokens, indices, weights).to(hidden.dtype)


class _Spread(torch.autograd.Function):
    """A lookup whose backward pass is one too. torch's own adds rows in an order that varies on an accelerator."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.count = len(tokens)
        return tokens.index_select(0, sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors).unflatten(0, (ctx.count, -1)).sum(1), None, None


class _Grouped(torch.autograd.Function):
    """A grouped matmul in which each expert writes straight into its part of the result. An expert with no rows gets a
    gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.sizes = sizes
        output = rows.new_empty(len(rows), weight.shape[1])
        for matrix, given, made in _by_expert(sizes, weight.mT, rows, output):
            torch.mm(given, matrix, out=made)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = rows.new_empty(rows.shape)
            for matrix, given, made in _by_expert(ctx.sizes, weight, grad, grad_rows):
                torch.mm(given, matrix, out=made)
        if ctx.needs_input_grad[1]:
            grad_weight = (weight.new_empty if all(ctx.sizes) else weight.new_zeros)(weight.shape)
            for made, left, right in _by_expert(ctx.sizes, grad_weight, grad, rows):
                torch.mm(left.T, right, out=made)
        return grad_rows, grad_weight, None


def _by_expert(sizes: list[int], matrices: Tensor, *rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield for each expert that has rows its matrix, and its part of each of `rows`."""
    parts = zip(matrices.unbind(), *(tensor.split(sizes) for tensor in rows), strict=True)
    return (part for part, size in zip(parts, sizes, strict=True) if size)


ExpertsInterface.register(GROUPED, _forward)
