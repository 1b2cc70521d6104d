"""Qwen2's decoder layer as two compiled graphs: all that comes before the attention kernel, and all that follows it.

Only that kernel knows where the sequences of a row end. So the graphs depend on nothing but the row's length, which is
a symbol to them, and they serve every layer, every row and every kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2 import modeling_qwen2 as qwen2

from tunebook.device import fused
from tunebook.device.attention import SharedPrefixes, attend


def compile_layers(model: torch.nn.Module, backend: Any = "inductor") -> None:
    """Make the model's layers run packed rows as graphs, which do the work of the portable converters. Parameters and
    their names stay. ZeRO-3 and tensor parallelism cannot use this, as they communicate inside a layer."""
    # DDP would cut each graph at its buckets, so that gradients are sent early. A graph here is under a layer long.
    torch._dynamo.config.optimize_ddp = False
    for module in model.modules():
        if type(module) is qwen2.Qwen2DecoderLayer:
            module.__class__ = Qwen2DecoderLayer
            vars(module)["graphs"] = _graphs(backend)


class Qwen2DecoderLayer(qwen2.Qwen2DecoderLayer):
    """A subclass, as transformers adds recomputation to a class's `forward`. FSDP2 finds the layers by this name."""

    graphs: tuple[Callable[..., Any], Callable[..., Any]]

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if "segments" not in options or options.get("use_cache"):  # generation
            return super().forward(hidden_states, *arguments, **options)
        (before, after), attention = self.graphs, self.self_attn
        tables, sharing = options["position_embeddings"], options.get("sharing")
        _mark_length(1, hidden_states, *tables)
        _mark_length(0, *sharing or ())
        q, k, v = before(self, hidden_states, *tables, sharing)
        attended = attend(attention, q, k, v, options["segments"], attention.scaling, options.get("context_group"))
        _mark_length(0, attended)
        return after(self, hidden_states, attended, sharing)


@functools.cache
def _graphs(backend: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return fused.compile_once(_before_attention, backend), fused.compile_once(_after_attention, backend)


def _mark_length(dimension: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, sharing: SharedPrefixes | None) -> Any:
    attention, x = layer.self_attn, _norm(layer.input_layernorm, hidden)
    q, k, v = (
        projection(x).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    q, k, v = (x.squeeze(0) for x in (fused.rotate(q, cos, sin), fused.rotate(k, cos, sin), v))
    return (q, k, v) if sharing is None else sharing.expand(q, k, v)


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor, sharing: SharedPrefixes | None) -> Tensor:
    attended = attended if sharing is None else attended.index_select(0, sharing.kept)
    hidden = hidden + layer.self_attn.o_proj(attended.flatten(1)[None])
    mlp, x = layer.mlp, _norm(layer.post_attention_layernorm, hidden)
    return hidden + mlp.down_proj(fused.swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _norm(module: Any, x: Tensor) -> Tensor:
    return fused.rms_norm(x, module.weight, module.variance_epsilon)
