"""Named converters, which give one decoder fused operators in place of its plain arithmetic; and those for Qwen2.

A converter sets attributes on each module that it fits. Parameters and their names stay, so LoRA, the engines and
checkpoints meet the model that they know, and other models in the process are untouched.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.models.qwen2 import modeling_qwen2 as qwen2

from tunebook.device import fused, npu_kernels
from tunebook.device.cpu import matmul
from tunebook.errors import UserError, nearest
from tunebook.utils.console import warn

DEVICE_TYPE = "npu"
"""Where the operators of `CONVERTERS` exist. Those of `PORTABLE` run anywhere."""


@dataclass(frozen=True)
class Converter:
    target: type
    change: Callable[[Any, fused.Kernels], None]
    needs: str = ""
    fits: Callable[[Any], bool] = lambda sizes: True
    """Whether a model's config has what the operator `needs`."""
    obstacle: Callable[[torch.device, str], str | None] = lambda device, precision: None
    """Why it cannot run on a device in a precision, as the end of a sentence that starts with its name."""


@dataclass(frozen=True)
class ConverterSet:
    """The converters for one family of models, by name. They are applied in this order."""

    npu: Mapping[str, Converter]
    portable: Mapping[str, Converter]
    on_request: Mapping[str, Converter] = field(default_factory=dict)
    """Those that change the results, and so are never part of `auto`."""

    @property
    def every(self) -> dict[str, Converter]:
        return {**self.npu, **self.portable, **self.on_request}


def choose_converters(
    names: Sequence[str], device: torch.device, sizes: Any, family: ConverterSet | None = None, precision: str = "fp32"
) -> list[str]:
    """Resolve `--model.converters` on this device, for a model whose config is `sizes`; by default a Qwen2."""
    family = family or QWEN2
    on_npu, every = device.type == DEVICE_TYPE, family.every
    for name in names:
        if name == "auto":
            continue
        if name not in every:
            raise UserError(f"--model.converters: there is no converter {name}. {nearest(name, ['auto', *every])}")
        if name in family.npu and not on_npu:
            raise UserError(f"--model.converters: {name} needs an Ascend NPU, but this run is on {device.type}")
        if obstacle := every[name].obstacle(device, precision):
            raise UserError(f"--model.converters: {name} {obstacle}")
        if not every[name].fits(sizes):
            raise UserError(f"--model.converters: {name} needs a model with {every[name].needs}")
        if f"npu_{name}" in names:
            raise UserError(f"--model.converters: {name} and npu_{name} replace the same code, so name only one")
    defaults = (family.npu if on_npu else family.portable) if "auto" in names else {}
    automatic = [name for name in defaults if every[name].fits(sizes) and name.removeprefix("npu_") not in names]
    return [name for name in every if name in names or name in automatic]


def choose_kernels(wanted: str, device: torch.device, names: Sequence[str]) -> fused.Kernels:
    """Resolve `--model.compile` on this device, for the converters in `names`."""
    if wanted == "off" or (wanted == "auto" and device.type != "cuda"):
        return fused.EAGER
    if not any(name in PORTABLE for name in names):
        if wanted == "on":
            raise UserError(f"--model.compile on needs one of these in --model.converters: {', '.join(PORTABLE)}")
        return fused.EAGER
    if (fault := fused.compile_error(device)) is None:
        return fused.compiled()
    message = f"torch.compile does not work here ({fault}). Install a compiler, or add --model.compile off."
    if wanted == "on":
        raise UserError(message)
    warn(f"{message} This run goes on uncompiled.")
    return fused.EAGER


def convert(
    model: torch.nn.Module,
    names: Sequence[str],
    kernels: fused.Kernels = fused.EAGER,
    family: ConverterSet | None = None,
) -> None:
    for name in names:
        converter = (family or QWEN2).every[name]
        modules = [module for module in model.modules() if type(module) is converter.target]
        if not modules:
            raise UserError(f"--model.converters: {name} is for {converter.target.__name__}, which this model lacks")
        for module in modules:
            converter.change(module, kernels)


def _norm(self: Any, norm: Callable[..., torch.Tensor], hidden_states: torch.Tensor) -> torch.Tensor:
    return norm(hidden_states, self.weight, self.variance_epsilon)


def _feed_forward(self: Any, swiglu: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    # The two projections stay apart, as adapters and tensor parallelism replace each by its name.
    gate, up = self.gate_proj(x), self.up_proj(x)
    if vars(self.down_proj).get("takes_gate"):  # not so once either has replaced it
        return self.down_proj(gate, up)
    return self.down_proj(swiglu(gate, up))


def _gated_linear(self: Any, swiglu: Callable[..., torch.Tensor], x: torch.Tensor, up: Any = None) -> torch.Tensor:
    """Run SwiGLU inside the last projection's `forward`, as ZeRO-3 makes a weight whole only in its module's call."""
    return matmul.linear_forward(self, x) if up is None else swiglu(x, up, self.weight)


def _fuse_feed_forward(module: Any, kernels: fused.Kernels) -> None:
    portable_forward(_feed_forward, fused.swiglu)(module, kernels)
    portable_forward(_gated_linear, fused.swiglu)(module.down_proj, kernels)
    module.down_proj.takes_gate = True
    _choose_matmuls(module.gate_proj, module.up_proj)


def _fuse_attention(module: Any, kernels: fused.Kernels) -> None:
    portable_forward(_attention, fused.rotate)(module, kernels)
    _choose_matmuls(module.q_proj, module.k_proj, module.v_proj, module.o_proj)


def _choose_matmuls(*layers: Any) -> None:
    for layer in layers if matmul.mkl_is_slow() else ():
        layer.forward = functools.partial(matmul.linear_forward, layer)


def _attention(
    self: Any,
    rotate: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    attention_mask: torch.Tensor | None,
    cache: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run Qwen2's attention with this `rotate`. transformers' own uses a function that all models share."""
    if cache is not None:  # generation
        return type(self).forward(self, hidden_states, position_embeddings, attention_mask, cache, **options)
    q, k, v = (
        projection(hidden_states).unflatten(-1, (-1, self.head_dim))
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    q, k = (rotate(x, *position_embeddings) for x in (q, k))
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


def replace_forward(forward: Callable[..., Any], operator: Callable[..., Any]) -> Callable[[Any, Any], None]:
    """Make a `change` that gives a module this `forward`, which takes the `operator` after the module."""
    return lambda module, _: setattr(module, "forward", functools.partial(forward, module, operator))


def portable_forward(forward: Callable[..., Any], operator: Callable[..., Any]) -> Callable[[Any, Any], None]:
    """Make a `change` as `replace_forward` does, for an operator of `fused`, which also gets the run's kernels."""

    def change(module: Any, kernels: fused.Kernels) -> None:
        module.forward = functools.partial(forward, module, functools.partial(operator, kernels=kernels))

    return change


def _has_silu(sizes: Any) -> bool:
    return sizes.hidden_act in ("silu", "swish")


def _head_size(sizes: Any) -> int:
    return getattr(sizes, "head_dim", None) or sizes.hidden_size // sizes.num_attention_heads


def _fits_rotation(sizes: Any) -> bool:
    # Some scaled kinds of RoPE have tables beyond [-1, 1].
    plain = sizes.rope_parameters["rope_type"] == "default"
    return plain and _head_size(sizes) < 896 and sizes.num_attention_heads < 1000


CONVERTERS = {
    "npu_rms_norm": Converter(qwen2.Qwen2RMSNorm, replace_forward(_norm, npu_kernels.rms_norm)),
    "npu_rope": Converter(
        qwen2.Qwen2Attention,
        replace_forward(_attention, npu_kernels.rotate),
        "unscaled RoPE and under 1000 heads, of a size under 896",
        _fits_rotation,
    ),
    "npu_swiglu": Converter(
        qwen2.Qwen2MLP, replace_forward(_feed_forward, npu_kernels.swiglu), "the SiLU activation", _has_silu
    ),
    "npu_fusion_attention": Converter(
        qwen2.Qwen2Attention,
        lambda module, _: setattr(module, "packed_kernel", npu_kernels.fusion_attention),
        "at most 256 heads, of a size up to 768",
        lambda sizes: sizes.num_attention_heads <= 256 and _head_size(sizes) <= 768,
    ),
}
PORTABLE = {
    "rms_norm": Converter(qwen2.Qwen2RMSNorm, portable_forward(_norm, fused.rms_norm)),
    "rope": Converter(qwen2.Qwen2Attention, _fuse_attention),
    "swiglu": Converter(qwen2.Qwen2MLP, _fuse_feed_forward, "the SiLU activation", _has_silu),
}
QWEN2 = ConverterSet(CONVERTERS, PORTABLE)
