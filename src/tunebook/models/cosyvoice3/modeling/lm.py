"""The language model: a Qwen2 decoder that reads text and speech tokens, and predicts speech tokens."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import Qwen2Config, Qwen2Model, Qwen2PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.data.packing import Segments
from tunebook.device.attention import PACKED, SharedPrefixes
from tunebook.device.losses import linear_cross_entropy
from tunebook.models.cosyvoice3.config.presets import DpoConfig, GrpoConfig
from tunebook.models.cosyvoice3.modeling.policy import policy_loss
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
    tag_ids: torch.Tensor
    accepts_loss_kwargs = True
    metric_formats: ClassVar = {
        "reward_margin": "margin {:.3f}",
        "reward_accuracy": "accuracy {:.3f}",
        "reward": "reward {:.3f}",
        "error_rate": "errors {:.1%}",
    }
    shares_prefixes = False
    """Whether the shared prefix of a row's sequences is computed once, so that the layers see fewer positions."""
    pass_tokens = 0
    """The most tokens in one chunk of the forward pass; see `training.chunked_forward`."""
    dpo = DpoConfig()
    """How a row of pairs is scored."""
    grpo = GrpoConfig()
    """How the readings in a row with `advantages` were drawn."""

    def __init__(self, config: CosyVoice3LMConfig) -> None:
        config._attn_implementation = config._attn_implementation or PACKED
        super().__init__(config)
        vocabulary = config.speech_token_size + CONTROL_ROWS
        self.model = Qwen2Model(config)
        self.speech_embedding = nn.Embedding(vocabulary, config.hidden_size)
        self.llm_decoder = nn.Linear(config.hidden_size, vocabulary, bias=False)
        self.tag_embedding: nn.Module | None = None  # the rows of `tag_ids`; see `tags.add_tag_rows`
        self.post_init()

    @property
    def trained_whole(self) -> tuple[str, ...]:
        """Name the modules that train under LoRA too."""
        return () if self.tag_embedding is None else ("tag_embedding",)

    def embed(self, input_ids: torch.Tensor, is_speech: torch.Tensor) -> torch.Tensor:
        # Both tables are read at every position: ZeRO-3 needs all ranks to call the same modules.
        text = self.model.embed_tokens(input_ids.masked_fill(is_speech, 0))
        if self.tag_embedding is not None:
            matches = input_ids[..., None] == self.tag_ids
            text = torch.where(matches.any(-1, keepdim=True), self.tag_embedding(matches.int().argmax(-1)), text)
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
        advantages: torch.Tensor | None = None,
        **attention_options: Any,
    ) -> CosyVoice3LMOutput:
        """Score one row from `packing.pack`. The summed loss is divided by `num_items_in_batch`, or by the targets.

        The loss needs no whole logits, so by default a caller that gives that number, as Trainer does, gets none.
        A row of `PairSamples` has `breaks` and `reference` too, and gets the preference loss, by default per pair.
        A row of GRPO's readings has `advantages`, and gets the policy loss.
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
        if advantages is not None:
            weights = advantages[0].view(torch.float32).index_select(0, places)
            loss = policy_loss(self.llm_decoder(hidden).float(), targets, weights, self.grpo.top_k, self.grpo.top_p)
            return CosyVoice3LMOutput(loss=loss / (num_items_in_batch or max(1, len(targets))))
        loss, correct = linear_cross_entropy(self.llm_decoder, hidden, targets, smoothing=self.config.label_smoothing)
        with_logits = num_items_in_batch is None if with_logits is None else with_logits
        return CosyVoice3LMOutput(
            loss=loss / (num_items_in_batch or max(1, len(targets))),
            logits=self.llm_decoder(hidden).float() if with_logits else None,
            correct=correct,
        )


def sum_by_reading(
    log_probs: torch.Tensor, places: torch.Tensor, reference: torch.Tensor, segments: Segments, context_group: Any
) -> tuple[torch.Tensor, ...]:
    """Sum each reading's log-probabilities, those of the reference, and its targets. Each result is [pairs, 2].

    `log_probs` are of the targets at `places`. `reference` is the row's column, as `pair_sample` writes it.
    """
    assert segments.inner
    zeros = log_probs.new_zeros(len(reference))
    columns = [zeros.index_copy(0, places, log_probs), reference.view(torch.float32), zeros.index_fill(0, places, 1)]
    row = torch.stack(columns)
    if context_group is not None:
        # Every rank scores the whole row. Only its own slice has a graph, so the ranks' gradients add up.
        slices = [torch.empty_like(row) for _ in range(context_group.size())]
        dist.all_gather(slices, row.detach(), context_group)
        slices[context_group.rank()] = row
        row = torch.cat(slices, 1)
    sums = torch.stack([sequence.sum(1) for sequence in row.split(list(segments.inner.lengths), 1)], 1)
    pairs = len(segments.inner.lengths) - len(segments.lengths)  # a blank sample has one sequence, and comes last
    return sums[:, : 2 * pairs].unflatten(1, (pairs, 2)).unbind()


def preference_loss(
    log_probs: torch.Tensor, reference: torch.Tensor, counts: torch.Tensor, config: DpoConfig, shares: int = 1
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Sum the DPO loss (Rafailov et al., 2023) and its metrics over the pairs. Where `shares` ranks all compute this,
    each reports its share of the values, so that they add up as other losses do."""
    gains = log_probs - reference
    chosen, rejected = (config.beta * (gains / counts if config.log_probs == "mean" else gains)).unbind(1)
    metrics = {
        "dpo_loss": -torch.nn.functional.logsigmoid(chosen - rejected),
        "supervised_loss": -log_probs[:, 0] / counts[:, 0],
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
    }
    loss = (metrics["dpo_loss"] + config.supervised_weight * metrics["supervised_loss"]).sum()
    sums = {name: values.detach().sum() / shares for name, values in metrics.items()}
    return loss - loss.detach() * (1 - 1 / shares), sums
