"""Quicker fp32 matmuls on the CPU: large ones on AMD, and those of a decoding step's few rows.

torch's own MKL does not use AVX-512 on AMD, and the oneDNN beside it does. With AVX2 alone MKL is the quicker, as it
needs no transposed copies. The choice goes by the CPU and never by a timing, so that a resumed run rounds as the first
did.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

LEAST_ROWS, LEAST_WIDTH = 256, 512
"""Below these, transposing for the backward pass costs what oneDNN saves. Inference gains with any rows."""
_STRIP, _FEW_ROWS = 64, 64


@functools.cache
def mkl_is_slow() -> bool:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in file.read(200)
    return False


def suits(x: Tensor, weight: Tensor, inference: bool = False) -> bool:
    """Tell whether oneDNN should run a linear layer's three matmuls. It cannot take sharded or fake tensors."""
    plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in (x, weight))
    large = plain and x.shape[:-1].numel() >= (1 if inference else LEAST_ROWS) and min(weight.shape) >= LEAST_WIDTH
    return large and mkl_is_slow() and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def onednn_mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute left @ right, with no gradient. torch offers oneDNN's fp32 matmul only as this operator of its
    compiler."""
    return torch.ops.mkldnn._linear_pointwise(_row_major(left), _row_major(right.T), bias, "none", [], "")


def linear_forward(layer: Any, x: Tensor, inference: bool = False) -> Tensor:
    """Run a linear layer through oneDNN where that is quicker, and else through its own `forward`."""
    if not suits(x, layer.weight, inference):
        return type(layer).forward(layer, x)
    return _Linear.apply(x.flatten(0, -2), layer.weight, layer.bias).unflatten(0, x.shape[:-1])


def _row_major(matrix: Tensor) -> Tensor:
    """Make a matrix contiguous, in strips that fit the cache, which is quicker than `contiguous`."""
    return matrix if matrix.is_contiguous() else torch.cat(matrix.split(_STRIP, 1), 1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_mm(x, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_mm(grad, weight) if needs_x else None,
            onednn_mm(grad.T, x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def few_rows(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make a context for running a model on `x`. With a handful of rows MKL spends most of x @ W.T on rearranging W,
    and it does far less of that for the transposed matmul, W @ x.T. In a narrow model, looking at every call costs more
    than it saves."""
    suited = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkl.is_available()
    if suited and x.shape[-1] >= LEAST_WIDTH and 1 < x.shape[:-1].numel() <= _FEW_ROWS:
        return _WeightFirst()
    return contextlib.nullcontext()


class _WeightFirst(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_weight_first if function is torch.nn.functional.linear else function)(*args, **kwargs or {})


def _weight_first(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output = (weight @ input.reshape(-1, input.shape[-1]).T).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], -1)
