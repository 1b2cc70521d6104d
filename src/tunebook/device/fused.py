"""A decoder's norm, rotation and SwiGLU in plain torch, with few passes over memory and little kept for backward.

Each has a backward pass of its own, and all their arithmetic between products is in the small functions of
`Kernels`. Those are all that torch.compile sees. It meets no module, engine or sequence boundary, and the length of
the row is a symbol to it, so each is compiled once.
"""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu

from tunebook.device.cpu import matmul
from tunebook.errors import first_line


def _norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
    return (x * scale).mul_(weight).to(dtype), scale


def _norm_slopes(slope: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool) -> tuple[Tensor, Any]:
    unit = x * scale
    product = slope * unit
    for_weight = product.sum(0) if trained else None
    along = product.mul_(weight).mean(-1, keepdim=True)
    return unit.mul_(-along).addcmul_(slope, weight).mul_(scale).to(x.dtype), for_weight


def _turn(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = x.shape[-1] // 2
    turned = x * cos
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-sign)
    turned[..., half:].addcmul_(x[..., :half], sin[..., half:], value=sign)
    return turned.to(x.dtype)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _gate_slopes(slope: Tensor, gate: Tensor, up: Tensor, with_output: bool) -> tuple[Tensor, Tensor, Any]:
    """Overwrites `slope`."""
    opened = silu(gate)
    output = opened * up if with_output else None
    for_up = opened.mul_(slope)
    return torch.ops.aten.silu_backward(slope.mul_(up), gate, grad_input=slope), for_up, output


@dataclass(frozen=True)
class Kernels:
    """The first dimension of each tensor, but for a weight, is the positions."""

    norm: Callable[..., Any] = _norm
    norm_slopes: Callable[..., Any] = _norm_slopes
    turn: Callable[..., Any] = _turn
    gate: Callable[..., Any] = _gate
    gate_slopes: Callable[..., Any] = _gate_slopes


EAGER = Kernels()


@functools.cache
def compiled(backend: Any = "inductor") -> Kernels:
    return Kernels(*(_for_any_length(function, backend) for function in astuple(EAGER)))


@functools.cache
def compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile does not work here. It needs a C++ compiler on CPU, and Triton and a C compiler on CUDA."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # each missing part has a type of its own
        return first_line(error)
    return None


def _for_any_length(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    fast = torch.compile(function, backend=backend, dynamic=False)

    def call(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile these lengths apart, and they have nothing to gain
            return function(*arguments)
        # Detached, so that a graph does not depend on what is a parameter, a view or in need of a gradient.
        arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        for x in arguments:
            if isinstance(x, Tensor) and x.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        with torch.autocast(arguments[0].device.type, enabled=False):
            return fast(*arguments)

    return call


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, kernels: Kernels = EAGER) -> Tensor:
    """Keeps only its input. Under autocast the result has the type that the products after it would each cast it to."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return _Norm.apply(x, weight, epsilon, dtype, kernels)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels = EAGER) -> Tensor:
    """`x` is [rows, positions, heads, head size]; the tables have no heads."""
    cos, sin = (table.expand(len(x), -1, -1).flatten(0, 1)[:, None] for table in (cos, sin))
    return _Rotation.apply(x.flatten(0, 1), cos, sin, kernels).view_as(x)


def swiglu(gate: Tensor, up: Tensor, weight: Tensor | None = None, kernels: Kernels = EAGER) -> Tensor:
    """silu(gate) x up, through the linear layer `weight` if there is one. Keeps two wide tensors in place of four."""
    return _SwiGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), weight, kernels).unflatten(0, gate.shape[:-1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype, kernels: Kernels) -> Tensor:
        output, scale = kernels.norm(x.flatten(0, -2), weight, epsilon, dtype)
        ctx.save_for_backward(x, weight, scale)
        ctx.kernels = kernels
        return output.view_as(x).detach()  # FSDP2 warns of a module that returns a view

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        rows = slope.contiguous().flatten(0, -2), x.flatten(0, -2)
        for_x, for_weight = ctx.kernels.norm_slopes(*rows, weight, scale, ctx.needs_input_grad[1])
        return for_x.view_as(x), for_weight, None, None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.turn(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.turn(slope.contiguous(), *ctx.saved_tensors, -1), None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kernels = kernels
        output = kernels.gate(gate, up)
        ctx.mm = matmul.onednn_mm if weight is not None and matmul.suits(output, weight) else torch.mm
        return output if weight is None else ctx.mm(output, weight.to(output.dtype).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        inner = slope.clone() if weight is None else ctx.mm(slope, weight.to(slope.dtype))
        for_gate, for_up, output = ctx.kernels.gate_slopes(inner, gate, up, ctx.needs_input_grad[2])
        return for_gate, for_up, None if output is None else ctx.mm(slope.T, output), None
