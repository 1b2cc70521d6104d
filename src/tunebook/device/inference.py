"""Running a network with no gradients: its weights in a lower precision, and a step of it as a captured graph."""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from tunebook.device.cpu import matmul

_WEIGHT_LEVELS, _INPUT_LEVELS = 63, 127
"""AVX2 adds pairs of products in 16 bits, which weights of 8 full bits would overflow."""
_INPUT_ZERO = 128
_WARM_UP_STEPS = 3


def for_inference(network: Any, precision: str, inside: Collection[str]) -> Any:
    """Copy a network in eval mode, with the linear layers of the submodules named in `inside` in `precision`: fp32,
    bf16 or int8. All else is fp32. Tensors that need no conversion are shared, and the network is left as it was."""

    def convert(module: Any, lower: bool) -> Any:
        clone = copy.copy(module)
        vars(clone).pop("forward", None)  # a converter's, which is bound to the original
        lower_this = lower and type(module) is nn.Linear
        dtype = torch.bfloat16 if lower_this and precision == "bf16" else torch.float32
        clone.training = False
        clone._parameters = {
            name: None if value is None else nn.Parameter(value.detach().to(dtype), requires_grad=False)
            for name, value in module._parameters.items()
        }
        clone._modules = {
            name: None if child is None else convert(child, lower or name in inside)
            for name, child in module._modules.items()
        }
        if lower_this and precision != "fp32":
            clone.forward = (_bf16_linear if precision == "bf16" else _int8_linear)(clone.weight, clone.bias)
        elif lower_this and matmul.mkl_is_slow():
            layer = copy.copy(clone)  # no cycle to keep it alive
            clone.forward = functools.partial(matmul.linear_forward, layer, inference=True)
        return clone

    # peft's adapters are inside the layers of the model that it wraps.
    return convert(network.get_base_model() if hasattr(network, "get_base_model") else network, False)


def _bf16_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: nn.functional.linear(x.to(weight.dtype), weight, bias)


def _int8_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """Multiply in integers on the CPU, with a scale for each row of the weight and for each row of the input.

    torch's dynamic quantization has one scale for the whole input, so a row's result would depend on its batch.
    oneDNN's kernel is offered only as this operator of torch's compiler."""
    scales = _scales(weight, _WEIGHT_LEVELS)
    levels = (weight / scales).round_()
    product = functools.partial(
        torch.ops.onednn.qlinear_pointwise,
        x_scale=1.0,
        x_zero_point=0,  # taking it off through the bias is quicker for a few rows
        qw=torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None),
        w_scale=scales[:, 0],
        w_zero_point=torch.zeros(len(weight), dtype=torch.long),
        bias=-_INPUT_ZERO * levels.sum(1) * scales[:, 0],
        output_scale=1.0,
        output_zero_point=0,
        output_dtype=torch.float32,
        post_op_name="none",
        post_op_args=[],
        post_op_algorithm="",
    )

    def forward(x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        scale = _scales(rows, _INPUT_LEVELS)
        output = product((rows / scale).add_(_INPUT_ZERO + 0.5).to(torch.uint8)).mul_(scale)
        return (output if bias is None else output.add_(bias)).unflatten(0, x.shape[:-1])

    return forward


def _scales(matrix: torch.Tensor, levels: int) -> torch.Tensor:
    return matrix.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(levels)


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None] | None:
    """Record `step` as a CUDA graph, and return what replays it, or None on other devices. The step must work in place
    on tensors that outlive the graph, and must not wait for the device. It runs a few times first."""
    # Deterministic indexing sorts and checks its indices, which torch does not promise to capture.
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return None
    with torch.cuda.device(device), contextlib.ExitStack() as stack:
        if gc.isenabled():  # a collection could destroy an unused graph, and CUDA would then fail the capture
            gc.disable()
            stack.callback(gc.enable)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        # In a training run, the threads of NCCL and of the data loader go on calling CUDA.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph.replay
