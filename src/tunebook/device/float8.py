"""Matmuls in 8-bit floats, forward and backward, through torchao. Weights and their updates keep their precision.

torchao is an extra, since transformers imports it wherever it is installed, which would slow every command's start.
"""

import dataclasses
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from tunebook.device import converters

MULTIPLE = 16
"""Of both sizes of a weight, for CUDA's kernels. The emulation keeps to it, so that it rounds the same layers."""


def obstacle(device: torch.device, precision: str) -> str | None:
    """Say why 8-bit matmuls cannot run here, as the end of a sentence; or return None."""
    if device.type == converters.DEVICE_TYPE:
        return "cannot run on an NPU, as torchao has no 8-bit kernels for one"
    if device.type == "cuda":
        found, needed = torch.cuda.get_device_capability(device), (9, 4) if torch.version.hip else (8, 9)
        if found < needed:
            message = "needs a GPU with FP8, of compute capability {}.{} or more; this one has {}.{}"
            return message.format(*needed, *found)
        if precision != "bf16":
            return f"gives its results in bf16 on a GPU, so it needs --training.precision bf16, not {precision}"
    if importlib.util.find_spec("torchao") is None:
        return "needs torchao: pip install -r requirements-float8.txt, or install tunebook[float8]"
    return None


def fits(*sizes: int) -> bool:
    return not any(size % MULTIPLE for size in sizes)


def convert_linears(module: nn.Module, emulate: bool) -> Any:
    """Turn each linear layer in `module` whose sizes fit into an 8-bit subclass with the same parameters.

    With a scale for each token and each output, a token's result does not depend on the row that it is packed in. The
    length of that row is the inner size of a weight's gradient, and so has to be padded.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=emulate, pad_inner_dim=True)
    return convert_to_float8_training(
        module, config=config, module_filter_fn=lambda layer, _: fits(*layer.weight.shape)
    )


def plain_layers(module: nn.Module) -> list[str]:
    """List the last parts of the names of the linear layers that `convert_linears` has left."""
    return sorted({name.rpartition(".")[2] for name, layer in module.named_modules() if type(layer) is nn.Linear})


def grouped_mm(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Apply the linear layer `weight[e]` to the next `counts[e]` rows, with one 8-bit matmul for each expert e.
    torchao's grouped matmul is a prototype that cannot be emulated, and does not take groups of every length."""
    sizes = [len(rows)] if isinstance(counts, FakeTensor) else counts.tolist()  # when measured, any split will do
    layer = _any_layer(not rows.is_cuda)
    pairs = zip(weight.unbind(), rows.split(sizes), strict=False)
    return torch.cat([torch.func.functional_call(layer, {"weight": matrix}, (x,)) for matrix, x in pairs if len(x)])


@functools.cache
def _any_layer(emulate: bool) -> nn.Module:
    return convert_linears(nn.Linear(MULTIPLE, MULTIPLE, bias=False, device="meta"), emulate)
