"""A small decoder's output and gradients, so that two ways of computing them can be compared on a real device."""

import math
from collections.abc import Iterable, Sequence

import torch
from transformers import Qwen2Config, Qwen2Model

from tunebook.data.packing import Segments
from tunebook.device import npu_kernels
from tunebook.device.attention import PACKED, Kernel, per_sequence
from tunebook.device.converters import convert
from tunebook.device.fused import EAGER, Kernels
from tunebook.device.runtime import dtype_of

LENGTHS = (37, 1, 2100, 130)
"""One is longer than the mask of the NPU's attention operator."""
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2}
"""Well above rounding, and well below what a wrong mask, scale or order gives."""
EXPERT_CONVERTERS = "npu_permute", "npu_gmm"


def trial(
    device: torch.device,
    precision: str,
    converters: Sequence[str] = (),
    kernel: Kernel = per_sequence,
    kernels: Kernels = EAGER,
) -> dict[str, torch.Tensor]:
    """Run a small decoder forward and backward, on the same weights and packed row each time. Return its output and
    gradients on the host."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen2Model(Qwen2Config(vocab_size=1, num_hidden_layers=1, attn_implementation=PACKED, **sizes))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        # Larger than a fresh model's, so that every part moves the result.
        torch.nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 1 / 16, generator=generator)
    model.layers[0].self_attn.packed_kernel = kernel
    convert(model.to(device), converters, kernels)

    inputs, direction = torch.randn(2, 1, sum(LENGTHS), sizes["hidden_size"], generator=generator).to(device)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(device)
    with torch.autocast(device.type, dtype_of(precision), enabled=precision != "fp32"):
        output = model(inputs_embeds=inputs, position_ids=positions, use_cache=False, segments=Segments(LENGTHS))[0]
    output.backward(direction)
    return _on_host(output, model.named_parameters())


def expert_trial(device: torch.device, precision: str, converters: Sequence[str] = ()) -> dict[str, torch.Tensor]:
    """Run a layer of linear experts as `trial` runs a decoder. The first, the last and one between get no token."""
    generator, dtype = torch.Generator().manual_seed(0), dtype_of(precision)
    shapes = {"tokens": (300, 256), "routing weights": (300, 2), "experts": (8, 128, 256)}
    inputs = {name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()}
    direction = torch.randn(300, 128, generator=generator).to(device)
    indices = torch.tensor([0.0, 1, 2, 4, 0, 1, 1, 0]).expand(300, -1).multinomial(2, generator=generator).to(device)
    tokens, weights, experts = (tensor.requires_grad_().to(dtype) for tensor in inputs.values())

    counts = torch.nn.functional.one_hot(indices.flatten(), 8).sum(0)
    choices = indices.flatten().float().argsort(stable=True)
    fused = "npu_permute" in converters
    rows, order = npu_kernels.permute(tokens, indices) if fused else (tokens[choices // 2], choices.float().argsort())
    if "npu_gmm" in converters:
        rows = npu_kernels.grouped_mm(rows, experts, counts)
    else:
        rows = torch.cat([x @ matrix.T for x, matrix in zip(rows.split(counts.tolist()), experts, strict=True)])
    if fused:
        output = npu_kernels.unpermute(rows, order, weights)
    else:
        output = (rows[order].unflatten(0, weights.shape) * weights[..., None]).sum(1)
    output.backward(direction.to(dtype))
    return _on_host(output, inputs.items())


def _on_host(output: torch.Tensor, inputs: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    gradients = {f"gradient of {name}": x.grad for name, x in inputs if x.grad is not None}
    return {name: tensor.detach().float().cpu() for name, tensor in {"output": output, **gradients}.items()}


def largest_error(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> tuple[float, str]:
    """Find the largest error relative to its tensor's norm, with that tensor's name. A missing gradient or a NaN counts
    as infinite."""
    errors = {
        name: float((found.get(name, math.nan) - right).norm() / right.norm()) for name, right in expected.items()
    }
    return max((math.inf if math.isnan(error) else error, name) for name, error in errors.items())
