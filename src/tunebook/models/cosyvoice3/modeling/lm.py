"""The language model: a Qwen2 decoder that reads text and speech tokens, and predicts speech tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import Qwen2Config, Qwen2Model, Qwen2PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.data.packing import Segments
from tunebook.device.attention import PACKED, SharedPrefixes
from tunebook.device.losses import linear_cross_entropy
from tunebook.models.cosyvoice3.config.presets import DpoConfig
from tunebook.models.cosyvoice3.modeling.dpo_loss import preference_loss, sum_by_reading
from tunebook.models.cosyvoice3.modeling.sequence import CONTROL_ROWS


class CosyVoice3LMConfig(Qwen2Config):
    model_type = "cosyvoice3_lm"

    speech_token_size: int = 6561
    label_smoothing: float = 0.0


@dataclass
class CosyVoice3LMOutput(ModelOutput):
    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    """[targets, speech vocabulary], for the positions of `target_index` only."""
    correct: torch.Tensor | None = None
    """How many targets had the largest logit."""
    log_probs: torch.Tensor | None = None
    """For a row of pairs: [pairs, 2], the summed log-probabilities of the chosen and the rejected reading."""
    sums: dict[str, torch.Tensor] | None = None
    """For a row of pairs: the terms of the loss, the rewards, the margin and the accuracy, summed over them."""


class CosyVoice3LM(Qwen2PreTrainedModel):
    """CosyVoice3's LM. It has no text head: the published one is tied to the embedding, and speech never uses it."""

    config: CosyVoice3LMConfig
    accepts_loss_kwargs = True
    metric_formats: ClassVar = {"reward_margin": "margin {:.3f}", "reward_accuracy": "accuracy {:.3f}"}
    shares_prefixes = False
    """Whether the shared prefix of a row's sequences is computed once, so that the layers see fewer positions."""
    pass_tokens = 0
    """The most tokens in one chunk of the forward pass; see `training.chunked_forward`."""
    dpo = DpoConfig()
    """How a row of pairs is scored."""

    def __init__(self, config: CosyVoice3LMConfig) -> None:
        config._attn_implementation = config._attn_implementation or PACKED
        super().__init__(config)
        vocabulary = config.speech_token_size + CONTROL_ROWS
        self.model = Qwen2Model(config)
        self.speech_embedding = nn.Embedding(vocabulary, config.hidden_size)
        self.llm_decoder = nn.Linear(config.hidden_size, vocabulary, bias=False)
        self.post_init()

    def embed(self, input_ids: torch.Tensor, is_speech: torch.Tensor) -> torch.Tensor:
        # Both tables are read at every position: ZeRO-3 needs all ranks to call the same modules.
        text = self.model.embed_tokens(input_ids.masked_fill(is_speech, 0))
        speech = self.speech_embedding(input_ids.masked_fill(~is_speech, 0))
        return torch.where(is_speech[..., None], speech, text)

    def forward(
        self,
        input_ids: torch.Tensor,
        is_speech: torch.Tensor,
        position_ids: torch.Tensor,
        segments: Segments,
        labels: torch.Tensor,
        target_index: torch.Tensor,
        num_items_in_batch: float | None = None,
        with_logits: bool | None = None,
        breaks: torch.Tensor | None = None,
        reference: torch.Tensor | None = None,
        **attention_options: Any,
    ) -> CosyVoice3LMOutput:
        """Score one row from `packing.pack`. The summed loss is divided by `num_items_in_batch`, or by the targets.

        The loss needs no whole logits, so by default a caller that gives that number, as Trainer does, gets none.
        A row of `PairSamples` has `breaks` and `reference` too, and gets the preference loss, by default per pair.
        """
        targets, row, places = labels[0].index_select(0, target_index), segments, target_index
        segments = row.inner or row
        if self.shares_prefixes and (sharing := SharedPrefixes.find(segments, input_ids.device)):
            input_ids, is_speech, position_ids = (x[:, sharing.kept] for x in (input_ids, is_speech, position_ids))
            target_index, attention_options["sharing"] = sharing.spread[target_index], sharing
        hidden = self.model(
            inputs_embeds=self.embed(input_ids, is_speech),
            position_ids=position_ids,
            use_cache=False,
            segments=segments,
            **attention_options,
        ).last_hidden_state
        hidden = hidden.squeeze(0).index_select(0, target_index)
        if reference is not None:
            # A token's weight in the gradient is known only once its whole pair is scored, so no chunks here.
            losses = nn.functional.cross_entropy(self.llm_decoder(hidden).float(), targets, reduction="none")
            group = attention_options.get("context_group")
            log_probs, before, counts = sum_by_reading(-losses, places, reference[0], row, group)
            loss, sums = preference_loss(log_probs, before, counts, self.dpo, shares=group.size() if group else 1)
            loss = loss / (num_items_in_batch or max(1, len(log_probs)))
            return CosyVoice3LMOutput(loss=loss, log_probs=log_probs.detach(), sums=sums)
        loss, correct = linear_cross_entropy(self.llm_decoder, hidden, targets, smoothing=self.config.label_smoothing)
        with_logits = num_items_in_batch is None if with_logits is None else with_logits
        return CosyVoice3LMOutput(
            loss=loss / (num_items_in_batch or max(1, len(targets))),
            logits=self.llm_decoder(hidden).float() if with_logits else None,
            correct=correct,
        )
