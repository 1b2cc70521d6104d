"""The language model: a Qwen2 decoder that reads text and speech tokens, and predicts speech tokens."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import Qwen2Config, Qwen2Model, Qwen2PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.data.packing import Segments
from tunebook.device.attention import PACKED
from tunebook.models.cosyvoice3.sequence import CONTROL_ROWS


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


class CosyVoice3LM(Qwen2PreTrainedModel):
    """It has no text head: the published one is tied to the text table, and speech never uses it."""

    config: CosyVoice3LMConfig
    accepts_loss_kwargs = True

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
        **attention_options: Any,
    ) -> CosyVoice3LMOutput:
        """Takes one row from `packing.pack`. The summed loss is divided by `num_items_in_batch`, or by the targets."""
        hidden = self.model(
            inputs_embeds=self.embed(input_ids, is_speech),
            position_ids=position_ids,
            use_cache=False,
            segments=segments,
            **attention_options,
        ).last_hidden_state
        logits = self.llm_decoder(hidden[0].index_select(0, target_index)).float()
        targets = labels[0].index_select(0, target_index)
        loss = summed_loss(logits, targets, self.config.label_smoothing) / (num_items_in_batch or max(1, len(targets)))
        return CosyVoice3LMOutput(loss=loss, logits=logits, correct=(logits.argmax(-1) == targets).sum())


def summed_loss(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    """The KL divergence from a distribution with 1 - smoothing on the target and the rest spread evenly over the
    other tokens, without building that distribution. This is not torch's smoothed cross-entropy."""
    log_probabilities = logits.log_softmax(-1)
    miss = nn.functional.nll_loss(log_probabilities, targets, reduction="sum")
    if not smoothing:
        return miss
    right, other = 1 - smoothing, smoothing / (logits.shape[-1] - 1)
    entropy = -(right * math.log(right) + smoothing * math.log(other))
    return (right - other) * miss - other * log_probabilities.sum() - entropy * len(targets)
