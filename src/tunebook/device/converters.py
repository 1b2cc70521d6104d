"""Named converters, which give one Qwen2 decoder fused operators in place of its plain arithmetic.

A converter sets one attribute on each module that it fits. Classes, submodules and parameters stay, so LoRA, the
engines and checkpoints meet the model that they know, and other models in the process are untouched.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.models.qwen2 import modeling_qwen2 as qwen2

from tunebook.device import npu_kernels
from tunebook.errors import UserError, nearest

DEVICE_TYPE = "npu"
"""Where the converters' operators exist."""


@dataclass(frozen=True)
class Converter:
    target: type
    change: Callable[[Any], None]
    needs: str = ""
    fits: Callable[[Any], bool] = lambda sizes: True
    """Whether a model's config has what the operator `needs`."""


def choose_converters(names: Sequence[str], device: torch.device, sizes: Any) -> list[str]:
    """What `--model.converters` means on this device, for a model whose config is `sizes`."""
    for name in names:
        if name not in (known := ["auto", *CONVERTERS]):
            raise UserError(f"--model.converters: there is no converter {name}. {nearest(name, known)}")
        if name != "auto" and device.type != DEVICE_TYPE:
            raise UserError(f"--model.converters: {name} needs an Ascend NPU, but this run is on {device.type}")
        if name != "auto" and not CONVERTERS[name].fits(sizes):
            raise UserError(f"--model.converters: {name} needs a model with {CONVERTERS[name].needs}")
    automatic = "auto" in names and device.type == DEVICE_TYPE
    return [name for name, converter in CONVERTERS.items() if name in names or (automatic and converter.fits(sizes))]


def convert(model: torch.nn.Module, names: Sequence[str]) -> None:
    for name in names:
        converter = CONVERTERS[name]
        modules = [module for module in model.modules() if type(module) is converter.target]
        if not modules:
            raise UserError(f"--model.converters: {name} is for {converter.target.__name__}, which this model lacks")
        for module in modules:
            converter.change(module)


def _norm(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return npu_kernels.rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _feed_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    # The two projections stay apart, as adapters and tensor parallelism replace each by its name.
    return self.down_proj(npu_kernels.swiglu(self.gate_proj(x), self.up_proj(x)))


def _attention(
    self: Any,
    hidden_states: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    attention_mask: torch.Tensor | None,
    cache: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """transformers rotates through a function that all models share, so one model's own way needs its own forward."""
    if cache is not None:  # generation
        return type(self).forward(self, hidden_states, position_embeddings, attention_mask, cache, **options)
    q, k, v = (
        projection(hidden_states).unflatten(-1, (-1, self.head_dim))
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = (npu_kernels.rotate(x, *position_embeddings) for x in (q, k))
    attend = AttentionInterface().get_interface(self.config._attn_implementation, qwen2.eager_attention_forward)
    output, weights = attend(
        self,
        *(x.transpose(1, 2) for x in (q, k, v)),
        attention_mask,
        dropout=self.attention_dropout if self.training else 0.0,
        scaling=self.scaling,
        sliding_window=self.sliding_window,
        **options,
    )
    return self.o_proj(output.flatten(2).contiguous()), weights


def _forward_by(function: Callable[..., Any]) -> Callable[[Any], None]:
    return lambda module: setattr(module, "forward", functools.partial(function, module))


def _head_size(sizes: Any) -> int:
    return getattr(sizes, "head_dim", None) or sizes.hidden_size // sizes.num_attention_heads


def _fits_rotation(sizes: Any) -> bool:
    # Some scaled kinds of RoPE have tables beyond [-1, 1].
    plain = sizes.rope_parameters["rope_type"] == "default"
    return plain and _head_size(sizes) < 896 and sizes.num_attention_heads < 1000


CONVERTERS = {
    "npu_rms_norm": Converter(qwen2.Qwen2RMSNorm, _forward_by(_norm)),
    "npu_rope": Converter(
        qwen2.Qwen2Attention,
        _forward_by(_attention),
        "unscaled RoPE and under 1000 heads, of a size under 896",
        _fits_rotation,
    ),
    "npu_swiglu": Converter(
        qwen2.Qwen2MLP,
        _forward_by(_feed_forward),
        "the SiLU activation",
        lambda sizes: sizes.hidden_act in ("silu", "swish"),
    ),
    "npu_fusion_attention": Converter(
        qwen2.Qwen2Attention,
        lambda module: setattr(module, "packed_kernel", npu_kernels.fusion_attention),
        "at most 256 heads, of a size up to 768",
        lambda sizes: sizes.num_attention_heads <= 256 and _head_size(sizes) <= 768,
    ),
}
