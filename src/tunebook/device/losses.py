"""An output layer and its cross-entropy in one, so that the logits of a batch never exist all at once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

CHUNK_LOGITS = 1 << 27
"""The most logits at a time (512 MB). With a large vocabulary, fewer rows would make the matmuls wait for memory."""
CHUNK_ROWS = 2048
_ALIGNMENT = 64
"""In 16 bits the vocabulary is padded to a multiple of this, as the fast matmul kernels need aligned rows."""

Result = tuple[torch.Tensor, torch.Tensor]


def linear_cross_entropy(
    head: nn.Module, hidden: torch.Tensor, targets: torch.Tensor, *, softcap: float | None = None, smoothing: float = 0
) -> Result:
    """Compute the summed fp32 loss of `head(hidden)`, and count the `targets` that had the largest logit.

    `hidden` is [targets, width], and may have no rows. `head` is a Linear, bare or inside peft's LoRA or trained copy.
    `softcap` bounds the logits by a tanh. With `smoothing`, the loss is the KL divergence from a distribution that
    spreads that much evenly over the wrong tokens.
    """

    def visit(module: Any, x: torch.Tensor, adapter: tuple[torch.Tensor, ...] = ()) -> Result:
        if isinstance(module, nn.Linear):
            options = torch.is_grad_enabled(), softcap, smoothing
            return _Chunked.apply(targets, options, module.bias, x, module.weight, *adapter)
        if hasattr(module, "modules_to_save"):
            return enter(module.modules_to_save[module.active_adapters[0]], x)
        if not hasattr(module, "lora_B"):
            raise TypeError(f"the output layer must be linear, not {type(module).__name__}")
        if module.merged or module.disable_adapters:
            return enter(module.base_layer, x)
        (name,) = module.active_adapters
        down, up = module.lora_A[name], module.lora_B[name]
        inner = down(module.lora_dropout[name](x.to(down.weight.dtype))) * module.scaling[name]
        return _call_as(up, lambda inner: enter(module.base_layer, x, (inner, up.weight)), inner)

    def enter(module: nn.Module, x: torch.Tensor, adapter: tuple[torch.Tensor, ...] = ()) -> Result:
        return _call_as(module, lambda x: visit(module, x, adapter), x)

    return enter(head, hidden)


def _call_as(module: nn.Module, forward: Callable[[torch.Tensor], Result], x: torch.Tensor) -> Result:
    """Call `module` with another `forward`. ZeRO-3 and FSDP2 make a weight whole only inside its module's call."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        return module(x)
    finally:
        del module.forward
        if own is not None:
            module.forward = own


class _Chunked(torch.autograd.Function):
    """The logits are `bias` plus a matmul for each (input, weight) in `factors`. Each chunk's gradients are made while
    its logits exist, so no matmul is repeated; the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, targets: torch.Tensor, options: tuple, bias: Any, *factors: torch.Tensor) -> Result:
        training, softcap, smoothing = options
        device, vocabulary = targets.device, len(factors[1])
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else factors[1].dtype
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (bias, *factors)]
        ctx.gradients = bias_gradient, *gradients = [
            torch.zeros(tensor.shape, device=device) if training and needed else None
            for tensor, needed in zip((bias, *factors), ctx.needs_input_grad[2:], strict=True)
        ]
        inputs, weights = ([tensor.to(dtype) for tensor in factors[first::2]] for first in (0, 1))
        chunks = math.ceil(len(targets) / max(1, min(CHUNK_ROWS, CHUNK_LOGITS // vocabulary)))
        size = math.ceil(len(targets) / chunks) if chunks else 1
        ctx.boost = _fp16_boost(inputs, weights, size) if training and chunks and dtype == torch.float16 else None
        if spare := -vocabulary % _ALIGNMENT * (dtype.itemsize == 2):
            weights = [pad(weight, (0, 0, 0, spare)) for weight in weights]
        buffer = torch.empty(size, vocabulary + spare, dtype=dtype, device=device)
        loss, correct = torch.zeros((), device=device), torch.zeros((), dtype=torch.int64, device=device)

        with torch.autocast(device.type, enabled=False):
            for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
                padded = torch.mm(inputs[0][rows], weights[0].T, out=buffer[: len(targets[rows])])
                for x, weight in zip(inputs[1:], weights[1:], strict=True):
                    padded.addmm_(x[rows], weight.T)
                logits = padded[:, :vocabulary]
                if bias is not None:
                    logits += bias
                logits = logits.float()
                correct += (logits.max(-1).indices == targets[rows]).sum()
                loss += _score(logits, targets[rows], training, softcap, smoothing)
                if not training:
                    continue
                if ctx.boost is not None:
                    logits *= ctx.boost
                if bias_gradient is not None:
                    bias_gradient += logits.sum(0)
                if logits.dtype != dtype:  # else they are the buffer's own; its padding is zero, like the weights'
                    padded[:, :vocabulary] = logits
                for x, weight, grad_x, grad_weight in zip(
                    inputs, weights, gradients[::2], gradients[1::2], strict=True
                ):
                    if grad_x is not None:
                        _add_matmul(grad_x[rows], padded, weight)
                    if grad_weight is not None:
                        _add_matmul(grad_weight, padded.T, x[rows])
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
        if (gradients := vars(ctx).pop("gradients", None)) is None:  # they are handed over, not copied
            raise RuntimeError("linear_cross_entropy can be differentiated only once")
        scale = scale if ctx.boost is None else scale / ctx.boost
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return None, None, *(None if gradient is None else gradient.mul_(scale).to(dtype) for gradient, dtype in pairs)


def _score(
    logits: torch.Tensor, targets: torch.Tensor, training: bool, softcap: float | None, smoothing: float
) -> torch.Tensor:
    """Compute the summed loss. In training, overwrite `logits` with their gradient."""
    squashed = (logits / softcap).tanh_() if softcap else None
    if softcap and squashed is not None:
        torch.mul(squashed, softcap, out=logits)
    torch.log_softmax(logits, -1, out=logits)
    right, other = 1 - smoothing, smoothing / max(1, logits.shape[1] - 1)
    picked = logits.gather(1, targets[:, None])
    loss = (other - right) * picked.sum()
    if smoothing:
        loss += len(targets) * (right * math.log(right) + smoothing * math.log(other)) - other * logits.sum()
    if training:
        logits.exp_().scatter_(1, targets[:, None], picked.exp() + (other - right))
        if smoothing:
            logits -= other
        if squashed is not None:
            logits *= squashed.square_().neg_().add_(1)
    return loss


def _add_matmul(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += (left @ right)[: len(total)]


def _fp16_boost(inputs: list[torch.Tensor], weights: list[torch.Tensor], size: int) -> torch.Tensor:
    """Find the largest factor with which no fp16 matmul can overflow. It stands in for the loss scale, which is not
    known until the backward pass."""
    bounds = [chunk.abs().sum(0, dtype=torch.float32).max() for x in inputs for chunk in x.split(size)]
    bounds += [2 * torch.linalg.vector_norm(weight, math.inf).float() for weight in weights]
    return 2**15 / torch.stack(bounds).max().clamp(min=1)
