"""The flow: from speech tokens, a speaker vector and perhaps a prompt to a log-mel spectrogram."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import leaky_relu, normalize, pad
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.data.packing import IGNORE, Segments
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS, Clips, DiffusionTransformer, FlowConfig, Frames

FRAMES_PER_TOKEN = 2
MAX_FRAMES = 15_000
"""The length of the fixed noise that synthesis starts from: 300 s, prompt included."""
_STEPS = 10

Values = torch.Tensor | np.ndarray | Sequence[Any]


@dataclass
class FlowOutput(ModelOutput):
    loss: torch.Tensor | None = None
    velocity: torch.Tensor | None = None
    """[frames, 80]"""


def flow_sample(
    tokens: np.ndarray,
    mel: np.ndarray,
    speaker: np.ndarray,
    *,
    noise: np.ndarray,
    time: float,
    known_frames: int,
    conditioned: bool,
    chunked: bool,
) -> dict[str, np.ndarray]:
    """Lay out a clip and its random draws for `packing.pack`, by token. `mel` and `noise` are [2 x tokens, 80]."""
    count = len(tokens)

    def bits(values: np.ndarray) -> np.ndarray:
        """View floats as integers, as 16-bit engines round every floating input and the target must stay exact."""
        return np.ascontiguousarray(values, np.float32).view(np.int32)

    return {
        "labels": tokens.astype(np.int64),
        "mel": bits(mel).reshape(count, FRAMES_PER_TOKEN * MEL_BINS),
        "noise": bits(noise).reshape(count, FRAMES_PER_TOKEN * MEL_BINS),
        "known": (np.arange(len(mel)) < known_frames).reshape(count, FRAMES_PER_TOKEN),
        "speaker": bits(np.tile(speaker, (count, 1))),
        "time": bits(np.full(count, time)),
        "conditioned": np.full(count, conditioned),
        "chunked": np.full(count, chunked),
    }


class Lookahead(nn.Module):
    """Mixes each token with the few that follow it."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.reach = config.lookahead
        self.conv1 = nn.Conv1d(MEL_BINS, config.lookahead_width, self.reach + 1)
        self.conv2 = nn.Conv1d(config.lookahead_width, MEL_BINS, 3)

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        ahead = leaky_relu(clips.convolve(self.conv1, x, right=self.reach))
        return x + clips.convolve(self.conv2, ahead, left=2)


class Flow(PreTrainedModel):
    """The flow-matching model. Its state dict is `flow.pt`, key for key."""

    config: FlowConfig
    main_input_name = "labels"
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    _no_split_modules = ["FlowBlock"]  # noqa: RUF012

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.input_embedding = nn.Embedding(config.vocab_size, MEL_BINS)
        self.spk_embed_affine_layer = nn.Linear(config.speaker_size, MEL_BINS)
        self.pre_lookahead_layer = Lookahead(config)
        self.decoder: Any = nn.ModuleDict({"estimator": DiffusionTransformer(config)})
        self.post_init()

    def forward(
        self,
        labels: torch.Tensor,
        mel: torch.Tensor,
        noise: torch.Tensor,
        known: torch.Tensor,
        speaker: torch.Tensor,
        time: torch.Tensor,
        conditioned: torch.Tensor,
        chunked: torch.Tensor,
        segments: Segments,
        position_ids: torch.Tensor | None = None,
        target_index: torch.Tensor | None = None,
        num_items_in_batch: float | None = None,
    ) -> FlowOutput:
        """Score a packed row of `flow_sample`s. Only dropout is random here. Each token's loss is the mean squared
        error of its two frames; their sum is divided by `num_items_in_batch`, or by the tokens."""
        clips = Clips(segments.lengths, labels.device)
        first = clips.put(clips.starts)
        frames = self._frames(segments.lengths, chunked[0, first].tolist())
        mel, noise = (x.view(torch.float32).reshape(-1, MEL_BINS) for x in (mel, noise))
        speaker, time = speaker[0, first].view(torch.float32), time[0].view(torch.float32)

        conditions = self._conditions(labels[0].clamp(min=0), mel * known.reshape(-1, 1), speaker, clips)
        conditions = conditions * _per_frame(conditioned[0, :, None])
        t, shrink = _per_frame(time[:, None]), 1 - self.config.sigma_min
        velocity = self.decoder.estimator((1 - shrink * t) * noise + t * mel, conditions, time[first], frames)
        errors = (velocity.float() - (mel - shrink * noise)).square().reshape(labels.shape[1], -1).mean(1)
        loss = (errors * (labels[0] != IGNORE)).sum() / (num_items_in_batch or len(errors))
        return FlowOutput(loss=loss, velocity=velocity)

    @torch.no_grad()
    def generate(
        self,
        tokens: Values,
        prompt_tokens: Values,
        prompt_mel: Values,
        speaker: Values,
        *,
        chunked: bool = False,
        final: bool = True,
    ) -> torch.Tensor:
        """Make the log-mel [80, frames] of `tokens`, in fp32 on the device. `prompt_mel` is [frames, 80], and both
        prompts may be empty. `chunked` is the streaming mask. Unless `final`, the last few tokens are only looked at.
        """
        put = functools.partial(torch.as_tensor, device=self.device)
        ids = torch.cat([put(part, dtype=torch.long).flatten() for part in (prompt_tokens, tokens)])
        prompt = put(prompt_mel, dtype=torch.float32).reshape(-1, MEL_BINS)
        count = len(ids) - (0 if final else self.config.lookahead)
        length = FRAMES_PER_TOKEN * count
        if length > MAX_FRAMES:
            raise UserError(f"the flow makes at most {MAX_FRAMES // 50} s at a time, its prompt included")
        if length <= len(prompt):
            return prompt.new_zeros(MEL_BINS, 0)

        known = pad(prompt, (0, 0, 0, FRAMES_PER_TOKEN * len(ids) - len(prompt)))
        voice = put(speaker, dtype=torch.float32).reshape(1, -1)
        conditions = self._conditions(ids, known, voice, Clips([len(ids)], self.device))[:length]
        # Guidance needs the velocity with the conditions and without: a row of two clips.
        conditions = torch.cat([conditions, torch.zeros_like(conditions)])
        frames, guidance = self._frames([count] * 2, [chunked] * 2), self.config.guidance
        x = _fixed_noise()[:length].to(self.device)
        grid = 1 - torch.cos(torch.linspace(0, 1, _STEPS + 1) * 0.5 * math.pi)
        for now, then in itertools.pairwise(grid.tolist()):
            velocity = self.decoder.estimator(x.repeat(2, 1), conditions, x.new_full((2,), now), frames)
            guided, free = velocity.float().chunk(2)
            x = x + (then - now) * ((1 + guidance) * guided - guidance * free)
        return x[len(prompt) :].T.contiguous()

    def get_input_embeddings(self) -> nn.Module:
        return self.input_embedding

    def _conditions(self, ids: torch.Tensor, known: torch.Tensor, speaker: torch.Tensor, clips: Clips) -> torch.Tensor:
        """Join the known mel, the tokens and each clip's speaker vector into [frames, 240], in the weights' dtype."""
        embedded = self.input_embedding(ids)
        voice = self.spk_embed_affine_layer(normalize(speaker, dim=1).to(embedded.dtype))
        per_token = torch.cat([self.pre_lookahead_layer(embedded, clips), clips.spread(voice).to(embedded.dtype)], 1)
        return torch.cat([known.to(embedded.dtype), _per_frame(per_token)], dim=1)

    def _frames(self, token_counts: Sequence[int], chunked: Sequence[bool]) -> Frames:
        lengths = [FRAMES_PER_TOKEN * count for count in token_counts]
        chunks = [self.config.chunk_frames * flag for flag in chunked]
        return Frames(lengths, chunks, self.decoder.estimator.rotary_embed, self.device)

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, as weights always come from a file; `write_random_flow` makes one to start from."""


def _per_frame(per_token: torch.Tensor) -> torch.Tensor:
    return per_token[:, None].expand(-1, FRAMES_PER_TOKEN, -1).flatten(0, 1)


@functools.cache
def _fixed_noise() -> torch.Tensor:
    """Draw the published model's noise, [frames, 80]. Any other shape or length would give other values."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, MEL_BINS, MAX_FRAMES, generator=generator, device="cpu")[0].T.contiguous()
