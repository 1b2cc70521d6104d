"""transformers' DeepSeek-V3 for packed rows, with its multi-token layers and a count of each expert's tokens."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import xxhash
from torch import Tensor, nn
from transformers.modeling_layers import MtpLayer
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as stock
from transformers.utils import ModelOutput

from tunebook.data.packing import IGNORE, Segments
from tunebook.device.attention import PACKED
from tunebook.device.losses import linear_cross_entropy
from tunebook.models.deepseek_v3.experts import GROUPED, Operators

BIAS = "e_score_correction_bias"
_FEED_FORWARD = "gate_proj", "up_proj", "down_proj"


@dataclass
class TrainingOutput(ModelOutput):
    loss: Tensor | None = None
    """The next token's. Its gradient is that of the whole objective, with the weighted `mtp_loss`."""
    correct: Tensor | None = None
    mtp_loss: Tensor | None = None
    """The mean over the depths, with the divisor of `loss`."""
    load: Tensor | None = None
    """[routers, experts]: how many of the row's tokens chose each."""


class DeepseekV3ForTraining(stock.DeepseekV3PreTrainedModel):
    """Its weights have the names of `DeepseekV3ForCausalLM`, and those of the multi-token layers start with `mtp`."""

    accepts_loss_kwargs = True
    mtp_loss_weight = 0.3
    metric_formats: ClassVar = {"mtp_loss": "mtp {:.4f}", "expert_load": "load {:.2f}"}
    _tied_weights_keys = stock.DeepseekV3ForCausalLM._tied_weights_keys
    _no_split_modules = ["DeepseekV3DecoderLayer", "MtpLayer"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = stock.DeepseekV3Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        first, kinds = config.num_hidden_layers, (stock.DeepseekV3DecoderLayer, stock.DeepseekV3RMSNorm)
        self.mtp = nn.ModuleList(MtpLayer(config, *kinds, first + depth) for depth in range(config.num_mtp_layers))
        self.post_init()
        # post_init has gathered the decoder's names too. Of the engines, only ZeRO-3 could keep a parameter in fp32.
        self._keep_in_fp32_modules_strict = self.model._keep_in_fp32_modules_strict = {BIAS}
        config._attn_implementation, config._experts_implementation = PACKED, GROUPED
        self._choices = _Choices()
        for block in self.moe_blocks().values():
            block.gate.forward = functools.partial(_route, block.gate, self._choices)
            block.gate.trained_buffers = (BIAS,)
            block.experts.operators = Operators()
            block.experts.matrix_rows = {"gate_up_proj": config.moe_intermediate_size, "down_proj": config.hidden_size}

    def moe_blocks(self) -> dict[int, Any]:
        """Find the expert blocks by layer number, in running order. Multi-token layers follow the last."""
        layers: list[Any] = [*self.model.layers, *(layer.mtp_block for layer in self.mtp)]
        return {number: layer.mlp for number, layer in enumerate(layers) if hasattr(layer.mlp, "experts")}

    def lora_targets(self, names: list[str]) -> list[str]:
        """Qualify the names of feed-forward projections, or peft would adapt every routed expert too."""
        owners = {name: ("mlp.", "shared_experts.") if name in _FEED_FORWARD else ("",) for name in names}
        return [owner + name for name in owners for owner in owners[name]]

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        segments: Segments,
        labels: Tensor,
        target_index: Tensor,
        later_labels: Tensor | None = None,
        num_items_in_batch: float | None = None,
        **attention_options: Any,
    ) -> TrainingOutput:
        """Compute the losses of one row from `packing.pack`. Summed losses are divided by `num_items_in_batch`, or by
        the targets.

        `later_labels` is [1, positions, depths], from `data.LaterLabels`. Without it no multi-token layer runs.
        """
        divisor = num_items_in_batch or max(1, len(target_index))
        options = {"position_ids": position_ids, "segments": segments, **attention_options}
        # Depth k reads the token that depth k - 1 predicts. Padding, whose columns are zeros, has no target at all.
        targets = [labels[0]]
        if later_labels is not None:
            targets += later_labels[0].masked_fill(labels[0, :, None] == IGNORE, IGNORE).unbind(1)
        embedded = self.model.embed_tokens(torch.stack([input_ids[0], *targets[:-1]]).clamp(min=0)).split(1)

        with self._choices as choices:
            hidden = self.model(inputs_embeds=embedded[0], use_cache=False, **options).last_hidden_state
            scored = hidden.squeeze(0).index_select(0, target_index)
            loss, correct = linear_cross_entropy(self.lm_head, scored, targets[0].index_select(0, target_index))
            load = [self._count(indices, targets[0]) for indices in choices.take()]
            later_losses = []
            rotation = self.model.rotary_emb(embedded[0], position_ids) if embedded[1:] else None
            for layer, tokens, target in zip(self.mtp, embedded[1:], targets[1:], strict=False):
                hidden = layer(tokens, hidden, rotation, attention_mask=None, cache=None, **options)
                places = (target != IGNORE).nonzero().squeeze(1)
                scored = hidden.squeeze(0).index_select(0, places)
                later_losses.append(linear_cross_entropy(self.lm_head, scored, target.index_select(0, places))[0])
                load += [self._count(indices, target) for indices in choices.take()]

        loss, mtp_loss = loss / divisor, None
        if later_losses:
            later = torch.stack(later_losses).mean() / divisor
            mtp_loss = later.detach()
            loss = loss + self.mtp_loss_weight * (later - mtp_loss)
        return TrainingOutput(loss=loss, correct=correct, mtp_loss=mtp_loss, load=torch.stack(load))

    def _count(self, indices: Tensor, targets: Tensor) -> Tensor:
        """Count each expert's tokens. Only positions with a target count, so that padding cannot change the load."""
        counted = (targets != IGNORE).long().repeat_interleave(indices.shape[1])
        return indices.new_zeros(self.config.n_routed_experts).scatter_add_(0, indices.flatten(), counted)


def empty_model(config: Any, held: range | None = None) -> DeepseekV3ForTraining:
    """Build the model on the meta device, with a copy of `config` and only the `held` experts of each layer."""
    with torch.device("meta"):
        model = DeepseekV3ForTraining(copy.deepcopy(config))
    for block in model.moe_blocks().values() if held is not None else ():
        block.experts.num_experts = len(held or ())
        for name, whole in list(block.experts.named_parameters()):
            setattr(block.experts, name, nn.Parameter(whole[: block.experts.num_experts].clone()))
    return model.train()


@torch.no_grad()
def new_model(
    config: Any, seed: int, held: range | None = None, draw: Callable[[str], bool] = lambda name: True
) -> DeepseekV3ForTraining:
    """Build a model with random fp32 weights on the host. Each weight and each expert has a random stream of its own,
    so a rank draws only what it holds, and gets the same as under any other layout. A weight that is not to `draw` is
    left uninitialised."""
    model = empty_model(config, held).float().to_empty(device="cpu")
    model.tie_weights()
    model.model.rotary_emb = stock.DeepseekV3RotaryEmbedding(model.config)
    for block in model.moe_blocks().values():
        getattr(block.gate, BIAS).zero_()
    for name, weight in model.named_parameters():
        if not draw(name):
            continue
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith(".bias") else 1)
            continue
        for number, matrix in enumerate(weight if weight.ndim == 3 else [weight]):
            number += held.start if held and weight.ndim == 3 else 0
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name} {number}".encode()))
            matrix.normal_(0, config.initializer_range, generator=generator)
    return model


class _Choices:
    """The experts that the routers choose during a forward pass. Recomputation comes later, and is not recorded."""

    def __init__(self) -> None:
        self._recorded: list[Tensor] | None = None

    def __enter__(self) -> "_Choices":
        self._recorded = []
        return self

    def __exit__(self, *_: object) -> None:
        self._recorded = None

    def add(self, indices: Tensor) -> None:
        if self._recorded is not None:
            self._recorded.append(indices)

    def take(self) -> list[Tensor]:
        recorded, self._recorded = self._recorded or [], []
        return recorded


def _route(router: Any, choices: _Choices, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(hidden.device.type, enabled=False):  # which would round the scores that are meant to be fp32
        logits, weights, indices = type(router).forward(router, hidden)
    choices.add(indices)
    return logits, weights, indices
