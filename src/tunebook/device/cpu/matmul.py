"""Large fp32 products on AMD CPUs, where torch's own MKL takes about half as long again as the oneDNN beside it.

The choice goes by the CPU's maker and never by a timing, so that a resumed run rounds as the first did.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

LEAST_ROWS, LEAST_WIDTH = 256, 512
"""Below these, transposing for the backward pass costs what oneDNN saves."""
_STRIP = 64


@functools.cache
def mkl_is_slow() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        return has_both and "AuthenticAMD" in file.read(200)
    return False


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether a linear layer's three products should be oneDNN's. Sharded and merely measured tensors are not plain."""
    plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in (x, weight))
    large = plain and x.shape[:-1].numel() >= LEAST_ROWS and min(weight.shape) >= LEAST_WIDTH
    return large and mkl_is_slow() and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def onednn_mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right, with no gradient. torch offers oneDNN's fp32 product only as this operator of its compiler."""
    return torch.ops.mkldnn._linear_pointwise(_by_rows(left), _by_rows(right.T), bias, "none", [], "")


def linear_forward(layer: Any, x: Tensor) -> Tensor:
    """In place of a linear layer's own."""
    if not suits(x, layer.weight):
        return type(layer).forward(layer, x)
    return _Linear.apply(x.flatten(0, -2), layer.weight, layer.bias).unflatten(0, x.shape[:-1])


def _by_rows(matrix: Tensor) -> Tensor:
    """In strips that fit the cache, which is quicker than `contiguous`."""
    return matrix if matrix.is_contiguous() else torch.cat(matrix.split(_STRIP, 1), 1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_mm(x, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_mm(slope, weight) if for_x else None,
            onednn_mm(slope.T, x) if for_weight else None,
            slope.sum(0) if for_bias else None,
        )
