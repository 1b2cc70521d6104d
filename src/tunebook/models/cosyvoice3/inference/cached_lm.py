"""The LM's forward pass for decoding, over a key-value cache of a fixed size."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from tunebook.device.cpu.matmul import few_rows
from tunebook.device.inference import for_inference
from tunebook.models.cosyvoice3.modeling.sequence import CONTROL_ROWS


class CachedLM:
    """A CosyVoice3LM, or peft's wrapper of one, in a precision. The residual stream, the norms and the head stay fp32.

    It does not use transformers' static cache, whose rows all have one length. Here each row starts at position 0 and
    has its own, so that no padding enters its arithmetic."""

    def __init__(self, lm: Any, precision: str = "fp32") -> None:
        self.network = for_inference(lm, precision, inside=("self_attn", "mlp"))
        self.config, self.device = self.network.config, next(self.network.parameters()).device
        self.vocabulary = self.config.speech_token_size + CONTROL_ROWS
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._head_size = self.network.model.layers[0].self_attn.head_dim

    def new_cache(self, rows: int, span: int) -> torch.Tensor:
        """Make a cache: [layers, rows, heads of the keys and then of the values, positions, head size]."""
        shape = self.config.num_hidden_layers, rows, 2 * self.config.num_key_value_heads, span, self._head_size
        return torch.zeros(shape, dtype=self._dtype, device=self.device)

    def prefill(self, input_ids: torch.Tensor, is_speech: torch.Tensor, cache: torch.Tensor) -> None:
        """Write the keys and values of one sequence into its `cache`, which has one row."""
        x, positions = (
            self.network.embed(input_ids[None], is_speech[None]),
            torch.arange(len(input_ids), device=self.device),
        )
        with _arithmetic_for(x):
            self._run_layers(x, positions[None], cache[..., : len(input_ids), :])

    def scores(self, tokens: torch.Tensor, positions: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """Add a speech token to each row of `cache`, and score the next. `tokens` and `positions` are [rows, 1]."""
        x = self.network.speech_embedding(tokens)
        with _arithmetic_for(x):
            x = self._run_layers(x, positions, cache)
            return self.network.llm_decoder(_norm(self.network.model.norm, x[:, 0]))

    def _run_layers(self, x: torch.Tensor, positions: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        model, (rows, length), size = self.network.model, positions.shape, self._head_size
        heads, shared = self.config.num_attention_heads, self.config.num_key_value_heads
        cos, sin = (table[:, None] for table in model.rotary_emb(x, positions))
        sin = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
        places = positions[:, None, :, None].expand(rows, 2 * shared, length, size)
        # The query heads of one key head go in as more positions: the fused kernels take no mask with grouped heads.
        mask = (
            torch.arange(cache.shape[3], device=self.device) <= positions.repeat(1, heads // shared)[:, None, :, None]
        )
        for layer, stored in zip(model.layers, cache, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            normal = _norm(layer.input_layernorm, x).to(self._dtype)
            qkv = torch.cat([attention.q_proj(normal), attention.k_proj(normal), attention.v_proj(normal)], -1)
            qkv = qkv.view(rows, length, -1, size).transpose(1, 2)
            turning = qkv[:, : heads + shared]
            turning.copy_((turning * cos).addcmul_(turning.roll(size // 2, -1), sin))
            stored.scatter_(2, places, qkv[:, heads:])
            query, (keys, values) = qkv[:, :heads].reshape(rows, shared, -1, size), stored.chunk(2, 1)
            mixed = scaled_dot_product_attention(query, keys, values, mask).reshape(rows, heads, length, size)
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            normal = _norm(layer.post_attention_layernorm, x).to(self._dtype)
            x = x + mlp.down_proj(mlp.act_fn(mlp.gate_proj(normal)) * mlp.up_proj(normal))
        return x


@contextlib.contextmanager
def _arithmetic_for(x: torch.Tensor) -> Iterator[None]:
    """Choose the CPU's matmul, and keep a caller's autocast from changing the precision."""
    with few_rows(x), torch.autocast(x.device.type, enabled=False):
        yield


def _norm(module: Any, x: torch.Tensor) -> torch.Tensor:
    return rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)
