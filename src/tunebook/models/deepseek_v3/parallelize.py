"""This model's choices for the device and the ranks: its converters, and experts that are split among ranks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as stock

from tunebook.config.sections import ParallelismConfig
from tunebook.device import converters, float8, fused, npu_kernels
from tunebook.device.converters import CONVERTERS, PORTABLE, Converter, ConverterSet, portable_forward, replace_forward
from tunebook.device.memory import keep_freed_memory
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import DeepseekRecipeConfig
from tunebook.models.deepseek_v3.experts import run_held
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import distribute_experts
from tunebook.utils.console import log_info

LINEAR_FLOAT8, GROUPED_FLOAT8 = "quantize.linear.float8", "quantize.grouped_mm.float8"
"""torchtitan's names."""


def check_degrees(sizes: Any, config: ParallelismConfig) -> None:
    for kind, degree, count, what in (
        ("context", config.context_parallel_degree, sizes.num_attention_heads, "attention heads"),
        ("expert", config.expert_degree, sizes.n_routed_experts, "routed experts"),
    ):
        if count % degree:
            possible = ", ".join(str(n) for n in range(1, count + 1) if not count % n)
            raise UserError(
                f"--parallelism.{kind}-parallel-degree {degree} must divide the model's {count} {what}: "
                f"it can be {possible}"
            )


def adapt_model(model: Any, run: Run[DeepseekRecipeConfig]) -> Any:
    """Apply the converters, and split the experts among the ranks. Adapters and the engine come after this."""
    model.mtp_loss_weight = run.config.training.mtp_loss_weight
    _convert(model, run)
    if run.topology.expert_degree > 1:
        for block in model.moe_blocks().values():
            distribute_experts(block.experts, functools.partial(run_held, block.experts), run.topology)
    if run.device.type == "cpu":
        keep_freed_memory()
    return model


def choose_converters(names: Sequence[str], device: torch.device, config: Any, precision: str) -> list[str]:
    return converters.choose_converters(names, device, config, converters_for(device), precision)


def _convert(model: Any, run: Run) -> None:
    names = choose_converters(run.config.model.converters, run.device, model.config, run.precision)
    if not names:
        return
    converters.convert(model, names, family=converters_for(run.device))
    log_info(f"Converters: {', '.join(names)}")
    if LINEAR_FLOAT8 in names and (left := float8.plain_layers(model.model.layers)):
        log_info(f"Not in 8 bits, as their sizes are no multiples of {float8.MULTIPLE}: {', '.join(left)}")
    if run.device.type == "cpu" and {LINEAR_FLOAT8, GROUPED_FLOAT8} & set(names):
        log_info("On a CPU, 8-bit matmuls are emulated: they round as on a GPU, and are slower than plain ones")


def _attention(
    self: Any,
    rotate: Callable[..., Tensor],
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    cache: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Compute latent attention, with `rotate` for each query's rotary part and for the key that all heads share."""
    if cache is not None:  # generation
        return type(self).forward(self, hidden_states, position_embeddings, attention_mask, cache, **options)
    if self.q_lora_rank is None:
        q = self.q_proj(hidden_states)
    else:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
    q, q_rope = q.unflatten(-1, (-1, self.qk_head_dim)).split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
    latent, k_rope = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
    pair = [q_rope, k_rope[:, :, None]]
    if self.config.rope_interleave:
        # Neighbours become halves, which is also the order that transformers leaves. The NPU's own mode for
        # neighbours cannot give each row its own positions.
        pair = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in pair]
    q_rope, k_rope = (rotate(x, *position_embeddings).to(q.dtype) for x in pair)
    k, v = self.expand_kv(self.kv_a_layernorm(latent)[:, None], k_rope.transpose(1, 2))
    attend = AttentionInterface().get_interface(self.config._attn_implementation, stock.eager_attention_forward)
    dropout = self.attention_dropout if self.training else 0.0
    q = torch.cat([q, q_rope], -1).transpose(1, 2)
    output, weights = attend(self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **options)
    return self.o_proj(output.flatten(2).contiguous()), weights


def _npu_rope(module: Any, kernels: fused.Kernels) -> None:
    gain = stock.DeepseekV3RotaryEmbedding(module.config).attention_scaling
    replace_forward(_attention, functools.partial(npu_kernels.rotate, gain=gain))(module, kernels)


def _operators(**functions: Callable[..., Any]) -> Callable[[Any, Any], None]:
    return lambda experts, _: setattr(experts, "operators", replace(experts.operators, **functions))


def _fits_grouped(sizes: Any) -> bool:
    return sizes.n_routed_experts <= 1024 and max(sizes.hidden_size, 2 * sizes.moe_intermediate_size) < 65536


_NPU = {
    "npu_rms_norm": replace(CONVERTERS["npu_rms_norm"], target=stock.DeepseekV3RMSNorm),
    "npu_rope": Converter(
        stock.DeepseekV3Attention,
        _npu_rope,
        "under 1000 heads, with a rotary part under 896",
        lambda sizes: sizes.num_attention_heads < 1000 and sizes.qk_rope_head_dim < 896,
    ),
    "npu_swiglu": replace(CONVERTERS["npu_swiglu"], target=stock.DeepseekV3MLP),
    "npu_fusion_attention": replace(
        CONVERTERS["npu_fusion_attention"],
        target=stock.DeepseekV3Attention,
        fits=lambda sizes: sizes.num_attention_heads <= 256 and max(sizes.qk_head_dim, sizes.v_head_dim) <= 768,
    ),
    "npu_permute": Converter(
        stock.DeepseekV3Experts,
        _operators(permute=npu_kernels.permute, unpermute=npu_kernels.unpermute),
        "at most 512 experts for a token",
        lambda sizes: sizes.num_experts_per_tok <= 512,
    ),
    "npu_gmm": Converter(
        stock.DeepseekV3Experts,
        _operators(grouped_mm=npu_kernels.grouped_mm, gate=npu_kernels.joined_swiglu),
        "at most 1024 experts, with a width under 65536 and an inner size under 32768",
        _fits_grouped,
    ),
}
_PORTABLE = {
    "rms_norm": replace(PORTABLE["rms_norm"], target=stock.DeepseekV3RMSNorm),
    "rope": Converter(stock.DeepseekV3Attention, portable_forward(_attention, fused.rotate)),
    "swiglu": replace(PORTABLE["swiglu"], target=stock.DeepseekV3MLP),
}


def converters_for(device: torch.device) -> ConverterSet:
    """List the converters for `device`. The model is still on the host when it is converted, so it cannot tell."""
    in_float8 = {
        LINEAR_FLOAT8: Converter(
            stock.DeepseekV3DecoderLayer,
            lambda layer, _: float8.convert_linears(layer, emulate=device.type == "cpu"),
            f"a width that is a multiple of {float8.MULTIPLE}",
            lambda sizes: float8.fits(sizes.hidden_size),
            float8.obstacle,
        ),
        GROUPED_FLOAT8: Converter(
            stock.DeepseekV3Experts,
            _operators(grouped_mm=float8.grouped_mm),
            f"experts whose sizes are multiples of {float8.MULTIPLE}",
            lambda sizes: float8.fits(sizes.hidden_size, sizes.moe_intermediate_size),
            float8.obstacle,
        ),
    }
    return ConverterSet(_NPU, _PORTABLE, in_float8)
