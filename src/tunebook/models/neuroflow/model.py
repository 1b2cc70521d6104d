"""The NeuroFlow language model, made causal at every position. It works like any causal LM of transformers."""

import math
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers import PreTrainedConfig as Config
from transformers import initialization as init
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, eager_attention_forward

from tunebook.data.packing import Segments

EPSILON = 1e-5


class NeuroFlowConfig(Config):
    model_type = "neuroflow"

    format: int = 1
    vocab_size: int = 128_000
    hidden_size: int = 2048
    num_hidden_layers: int = 2
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    max_position_embeddings: int = 512
    gate_window: int = 64
    active_features: int = 64
    memory_slots: int = 16
    pooling: str = "last"
    rope: bool = True
    qk_norm: bool = True
    swiglu: bool = True
    bridge: bool = True
    residuals: bool = True
    initializer: str = "xavier"
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None


def angles(positions: torch.Tensor, size: int) -> torch.Tensor:
    """Compute the angles [..., size / 2] of the position table and of RoPE."""
    return positions[..., None].float() / 10_000 ** (torch.arange(0, size, 2, device=positions.device) / size)


def sinusoids(positions: torch.Tensor, size: int) -> torch.Tensor:
    phases = angles(positions, size)
    return torch.stack([phases.sin(), phases.cos()], -1).flatten(-2)


class NeuroFlowAttention(GradientCheckpointingLayer):
    is_causal = True

    def __init__(self, config: NeuroFlowConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, width = config, layer_idx, config.hidden_size
        self.head_dim = width // config.num_attention_heads
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj, self.v_proj = (nn.Linear(width, config.num_key_value_heads * self.head_dim) for _ in "kv")
        self.o_proj = nn.Linear(width, width)
        self.q_norm, self.k_norm = (nn.RMSNorm(self.head_dim, EPSILON) if config.qk_norm else None for _ in "qk")
        self.norm = nn.LayerNorm(width, EPSILON)

    def forward(self, x: torch.Tensor, rotation: Any, mask: Any, cache: Cache | None, **options: Any) -> torch.Tensor:
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.config.rope:
            q, k = apply_rotary_pos_emb(q, k, *rotation)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q.to(x.dtype)), self.k_norm(k.to(x.dtype))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = AttentionInterface().get_interface(self.config._attn_implementation, eager_attention_forward)
        mixed, _ = attend(self, q, k, v, mask, scaling=self.head_dim**-0.5, **options)
        return self.norm(x + self.o_proj(mixed.flatten(2)))


class NeuroFlowGate(GradientCheckpointingLayer):
    """Gates each channel by a causal depthwise convolution."""

    def __init__(self, config: NeuroFlowConfig) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(config.hidden_size, config.gate_window))  # by lag: 0 is the present
        self.mix_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, x: torch.Tensor, history: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Gate `x`. `history` holds `x`, and each position's window starts at its entry in `places`."""
        kernel = self.kernel.flip(1)[:, None, :, None]
        # As a column of pixels with its channels last, which is the order in memory. For a row, oneDNN has no
        # depthwise kernel that gives a wide window's gradient, and falls back to one matmul for each channel.
        sums = nn.functional.conv2d(history[:, :, None].permute(0, 3, 1, 2), kernel, groups=len(kernel))
        return x * self.mix_proj(sums[..., 0].transpose(1, 2).index_select(1, places)).sigmoid()


class NeuroFlowMixer(GradientCheckpointingLayer):
    """Applies the position-wise layers: the feed-forward block, the sparse bottleneck and the read from memory."""

    def __init__(self, config: NeuroFlowConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        if config.swiglu:
            self.gate_proj, self.up_proj = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
            self.down_proj = nn.Linear(4 * width, width)
        self.encode_proj, self.decode_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.read_proj = nn.Linear(width, config.memory_slots, bias=False)
        self.memory = nn.Parameter(torch.empty(config.memory_slots, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.config.swiglu:
            x = self._join(x, self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)))
        features = self.encode_proj(x)
        if self.config.active_features < features.shape[-1]:
            kept = features.detach().abs().topk(self.config.active_features, sorted=False).indices
            features = features * torch.zeros_like(features, dtype=torch.bool).scatter_(-1, kept, True)
        x = self._join(x, self.decode_proj(features))
        return x + self.read_proj(x).softmax(-1) @ self.memory

    def _join(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        return before + after if self.config.residuals else after.to(before.dtype)


class NeuroFlowPreTrainedModel(PreTrainedModel):
    config: NeuroFlowConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["NeuroFlowAttention", "NeuroFlowGate", "NeuroFlowMixer"]  # noqa: RUF012
    _supports_sdpa = True
    _supports_attention_backend = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            {"xavier": init.xavier_uniform_, "kaiming": init.kaiming_normal_}[self.config.initializer](module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -(bound := self.config.hidden_size**-0.5), bound)
        elif isinstance(module, NeuroFlowGate):
            init.uniform_(module.kernel, -(bound := math.sqrt(2 / self.config.gate_window)), bound)
        elif isinstance(module, NeuroFlowMixer):
            init.normal_(module.memory, std=0.02)  # at zero, the read would get no gradient
        else:
            super()._init_weights(module)


class NeuroFlowModel(NeuroFlowPreTrainedModel):
    def __init__(self, config: NeuroFlowConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width, _weight=torch.empty(config.vocab_size, width))
        self.layers = nn.ModuleList(NeuroFlowAttention(config, index) for index in range(config.num_hidden_layers))
        self.gate = NeuroFlowGate(config)
        self.mixer = NeuroFlowMixer(config)
        self.norm = nn.LayerNorm(width, EPSILON)
        self.bridge_proj = nn.Linear(width, width) if config.bridge else nn.Identity()
        self.out_proj = nn.Linear(width, width)
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        segments: Segments | None = None,
    ) -> BaseModelOutputWithPast:
        """Run the decoder. With `segments`, the one row holds packed samples, and no stage looks across their
        borders."""
        config, count = self.config, input_ids.shape[1]
        if use_cache and cache is None:
            cache = DynamicCache(config=config)
        past = 0 if cache is None else cache.get_seq_length()
        real = torch.ones_like(input_ids[:, :1]).expand(-1, past + count) if attention_mask is None else attention_mask
        if position_ids is None:
            position_ids = (real.cumsum(1) - 1).clamp(min=0)[:, past:]
        x = self.embed_tokens(input_ids) * math.sqrt(config.hidden_size)
        x = x + sinusoids(position_ids, config.hidden_size).to(x.dtype)
        phases = angles(position_ids, config.hidden_size // config.num_attention_heads).repeat(1, 1, 2)
        rotation = phases.cos().to(x.dtype), phases.sin().to(x.dtype)
        mask = create_causal_mask(config=config, inputs_embeds=x, attention_mask=attention_mask, cache=cache)
        for layer in self.layers:
            x = layer(x, rotation, mask, cache, **{"segments": segments} if segments else {})

        gap, places = config.gate_window - 1, torch.arange(count, device=x.device)
        if segments:  # a window's worth of zeros before each sample
            places = places + gap * ((position_ids[0] == 0).cumsum(0) - 1)
            history = x.new_zeros(1, count + gap * len(segments.lengths), x.shape[2]).index_copy(1, places + gap, x)
        else:
            history = nn.functional.pad(self._with_history(x, real, cache, 0), (0, 0, gap, 0))[:, past:]
        x = self.norm(self.mixer(self.gate(x, history, places)))

        if config.pooling == "mean":
            pieces = x.split(list(segments.lengths), 1) if segments else [self._with_history(x, real, cache, 1)]
            sums = torch.cat([piece.cumsum(1, dtype=torch.float32) for piece in pieces], 1)[:, past:]
            x = (sums / (position_ids[..., None] + 1)).to(x.dtype)
        return BaseModelOutputWithPast(last_hidden_state=self.out_proj(self.bridge_proj(x)), cache=cache)

    def _with_history(self, x: torch.Tensor, real: torch.Tensor, cache: Cache | None, slot: int) -> torch.Tensor:
        """Give all positions up to now, with zeros for padding. The cache holds them in layers after those of
        attention."""
        if cache is not None:
            if len(cache.layers) == (index := len(self.layers) + slot):
                cache.layers.append(DynamicLayer())
            x = cache.update(x[:, None], x[:, None], index)[0][:, 0]
        return x * real[..., None].to(x.dtype)


class NeuroFlowForCausalLM(NeuroFlowPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: NeuroFlowConfig) -> None:
        super().__init__(config)
        self.model = NeuroFlowModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device="meta")  # about to be tied
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        output = self.model(input_ids, attention_mask, position_ids, cache, use_cache)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=output.cache)


AutoConfig.register(NeuroFlowConfig.model_type, NeuroFlowConfig)
AutoModelForCausalLM.register(NeuroFlowConfig, NeuroFlowForCausalLM)
