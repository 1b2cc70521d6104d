"""A decoder's norm, rotation and SwiGLU in plain torch, with few passes over memory and little kept for backward.

Each has a backward pass of its own, and all their arithmetic between matmuls is in the small functions of `Kernels`.
They can be compiled one by one, which works under any engine. Inside a larger graph, such as those of
`compiled_layer`, each operator is plain arithmetic, and the compiler writes the backward pass.
"""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from tunebook.device.cpu import matmul
from tunebook.errors import first_line


def _norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
    return (x * scale).mul_(weight).to(dtype), scale


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool) -> tuple[Tensor, Any]:
    unit = x * scale
    product = grad * unit
    grad_weight = product.sum(0) if trained else None
    along = product.mul_(weight).mean(-1, keepdim=True)
    return unit.mul_(-along).addcmul_(grad, weight).mul_(scale).to(x.dtype), grad_weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = x.shape[-1] // 2
    rotated = x * cos
    rotated[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-sign)
    rotated[..., half:].addcmul_(x[..., :half], sin[..., half:], value=sign)
    return rotated.to(x.dtype)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _gate_backward(grad: Tensor, gate: Tensor, up: Tensor, with_output: bool) -> tuple[Tensor, Tensor, Any]:
    """Compute the gradients of `gate` and `up`, and the output again if it is needed. This overwrites `grad`."""
    activated = silu(gate)
    output = activated * up if with_output else None
    grad_up = activated.mul_(grad)
    return torch.ops.aten.silu_backward(grad.mul_(up), gate, grad_input=grad), grad_up, output


@dataclass(frozen=True)
class Kernels:
    """The first dimension of each tensor, but for a weight, is the positions."""

    norm: Callable[..., Any] = _norm
    norm_backward: Callable[..., Any] = _norm_backward
    rotate: Callable[..., Any] = _rotate
    gate: Callable[..., Any] = _gate
    gate_backward: Callable[..., Any] = _gate_backward


EAGER = Kernels()


@functools.cache
def compiled(backend: Any = "inductor") -> Kernels:
    return Kernels(*(_for_any_length(function, backend) for function in astuple(EAGER)))


@functools.cache
def compile_error(device: torch.device) -> str | None:
    """Say why torch.compile does not work here, or return None. It needs a C++ compiler on CPU, and Triton and a C
    compiler on CUDA."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # each missing part has a type of its own
        return first_line(error)
    return None


def compile_once(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Compile a function whose caller marks the length of the row as dynamic. Inductor would fuse a norm's two
    backward sums only above some length, and compile again when a row crosses it."""
    options: Any = {"triton.mix_order_reduction": False} if backend == "inductor" else None
    return torch.compile(function, backend=backend, dynamic=False, options=options)


def _for_any_length(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    fast = compile_once(function, backend)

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
    """Apply RMSNorm, keeping only its input for the backward pass. Under autocast the result has the autocast type, to
    which each later matmul would cast it."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    if torch.compiler.is_compiling():
        x = x.float()
        return (x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(dtype)
    return _Norm.apply(x, weight, epsilon, dtype, kernels)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels = EAGER) -> Tensor:
    """Apply RoPE to `x` of shape [rows, positions, heads, head size]. The tables have no heads."""
    if torch.compiler.is_compiling():
        first, second = x.chunk(2, -1)
        return (x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]).to(x.dtype)
    cos, sin = (table.expand(len(x), -1, -1).flatten(0, 1)[:, None] for table in (cos, sin))
    return _Rotation.apply(x.flatten(0, 1), cos, sin, kernels).view_as(x)


def swiglu(gate: Tensor, up: Tensor, weight: Tensor | None = None, kernels: Kernels = EAGER) -> Tensor:
    """Compute silu(gate) x up, and then the linear layer `weight` if given. It keeps two wide tensors, not four."""
    if torch.compiler.is_compiling() and weight is None:  # left to itself, the compiler would keep the product too
        return checkpoint(lambda gate, up: silu(gate) * up, gate, up, use_reentrant=False)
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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        rows = grad.contiguous().flatten(0, -2), x.flatten(0, -2)
        grad_x, grad_weight = ctx.kernels.norm_backward(*rows, weight, scale, ctx.needs_input_grad[1])
        return grad_x.view_as(x), grad_weight, None, None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.rotate(grad.contiguous(), *ctx.saved_tensors, -1), None, None, None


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        inner = grad.clone() if weight is None else ctx.mm(grad, weight.to(grad.dtype))
        grad_gate, grad_up, output = ctx.kernels.gate_backward(inner, gate, up, ctx.needs_input_grad[2])
        return grad_gate, grad_up, None if output is None else ctx.mm(grad.T, output), None
