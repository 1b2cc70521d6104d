"""Linear layers on the CPU for the few rows of a decoding step."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MOST_ROWS = 64
_LEAST_WIDTH = 512
"""In a narrower model, looking at every call costs more than it saves."""


def few_rows(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make a context for running a model on `x`. With a handful of rows MKL spends most of x @ W.T on rearranging W,
    and it does far less of that for the transposed matmul, W @ x.T."""
    suited = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkl.is_available()
    if suited and x.shape[-1] >= _LEAST_WIDTH and 1 < x.shape[:-1].numel() <= _MOST_ROWS:
        return _WeightFirst()
    return contextlib.nullcontext()


class _WeightFirst(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if function is torch.nn.functional.linear else function)(*args, **kwargs or {})


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output = (weight @ input.reshape(-1, input.shape[-1]).T).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], -1)
