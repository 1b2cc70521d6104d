"""The flow: from speech tokens, a speaker vector and perhaps a prompt to a log-mel spectrogram."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import leaky_relu, normalize, pad
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.data.packing import IGNORE, Segments
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS, Clips, DiffusionTransformer, FlowConfig, Frames
from tunebook.models.cosyvoice3.modeling.flow_stream import LaterFrames, Past

FRAMES_PER_TOKEN = 2
MAX_FRAMES = 15_000
"""The length of the fixed noise that synthesis starts from: 300 s, prompt included."""

Values = torch.Tensor | np.ndarray | Sequence[Any]


class Utterance(NamedTuple):
    """The first four arguments of `Flow.generate`."""

    tokens: Values
    prompt_tokens: Values
    prompt_mel: Values
    speaker: Values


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
        frames = self._frames(segments.lengths, chunked[0, first])
        mel, noise = (x.view(torch.float32).reshape(-1, MEL_BINS) for x in (mel, noise))
        speaker, time = speaker[0, first].view(torch.float32), time[0].view(torch.float32)

        conditions = self._conditions(labels[0].clamp(min=0), mel * known.reshape(-1, 1), speaker, clips)
        conditions = conditions * _per_frame(conditioned[0, :, None])
        t, shrink = _per_frame(time[:, None]), 1 - self.config.sigma_min
        velocity = self.decoder.estimator((1 - shrink * t) * noise + t * mel, conditions, time[first], frames)
        errors = (velocity.float() - (mel - shrink * noise)).square().reshape(labels.shape[1], -1).mean(1)
        loss = (errors * (labels[0] != IGNORE)).sum() / (num_items_in_batch or len(errors))
        return FlowOutput(loss=loss, velocity=velocity)

    def generate(
        self,
        tokens: Values,
        prompt_tokens: Values,
        prompt_mel: Values,
        speaker: Values,
        *,
        chunked: bool = False,
        final: bool = True,
        steps: int = FLOW_STEPS,
        past: Past | None = None,
    ) -> torch.Tensor:
        """Make the log-mel [80, frames] of `tokens`, in fp32 on the device. `prompt_mel` is [frames, 80], and both
        prompts may be empty. `chunked` is the streaming mask. Unless `final`, the last few tokens are only looked at.

        A stream gives one `past` to all its chunked calls, each with more tokens. Earlier frames are then not redone.
        """
        utterance = Utterance(tokens, prompt_tokens, prompt_mel, speaker)
        if past is None or not chunked:
            return self.generate_batch([utterance], chunked=chunked, final=final, steps=steps)[0]
        conditions, [(first, last)] = self._prepare([utterance], final)
        mel = conditions.new_zeros(0, MEL_BINS).float() if past.mel is None else past.mel
        if last > max(first, len(mel)):
            chunk = self.config.chunk_frames  # a frame is settled once its chunk is whole
            keep = not final and not last % chunk and last * steps * self._bytes_kept() <= past.max_bytes
            frames = LaterFrames(past, len(mel), last, chunk, keep, self.decoder.estimator.rotary_embed, self.device)
            mel = torch.cat([mel, self._solve(conditions[len(mel) :], frames, steps)])
            past.mel = mel if keep else past.mel
        return mel[first:last].T.contiguous()

    def generate_batch(
        self, utterances: Sequence[Utterance], *, chunked: bool = False, final: bool = True, steps: int = FLOW_STEPS
    ) -> list[torch.Tensor]:
        """Do what `generate` does for several utterances, side by side in one row."""
        conditions, bounds = self._prepare(utterances, final)
        lengths, mel = [last for _, last in bounds], conditions[:, :MEL_BINS].float()
        if counts := [length // FRAMES_PER_TOKEN for length in lengths if length]:
            mel = self._solve(conditions, self._frames(counts * 2, [chunked] * 2 * len(counts)), steps)
        return [part[first:].T.contiguous() for part, (first, _) in zip(mel.split(lengths), bounds, strict=True)]

    @torch.no_grad()
    def _prepare(self, utterances: Sequence[Utterance], final: bool) -> tuple[torch.Tensor, list[tuple[int, int]]]:
        """Join the conditions of the frames to be made. Also give the frames of each utterance's prompt, and of it all:
        none if nothing follows the prompt."""
        host = functools.partial(torch.as_tensor, device="cpu")
        ids, known, speakers, bounds = [], [], [], []
        for tokens, prompt_tokens, prompt_mel, speaker in utterances:
            ids.append(torch.cat([host(part, dtype=torch.long).flatten() for part in (prompt_tokens, tokens)]))
            prompt = host(prompt_mel, dtype=torch.float32).reshape(-1, MEL_BINS)
            length = FRAMES_PER_TOKEN * (len(ids[-1]) - (0 if final else self.config.lookahead))
            if length > MAX_FRAMES:
                raise UserError(f"the flow makes at most {MAX_FRAMES // 50} s at a time, its prompt included")
            known.append(pad(prompt, (0, 0, 0, FRAMES_PER_TOKEN * len(ids[-1]) - len(prompt))))
            speakers.append(host(speaker, dtype=torch.float32).reshape(1, -1))
            bounds.append((len(prompt), length if length > len(prompt) else 0))
        if not any(last for _, last in bounds):
            return torch.zeros(0, 3 * MEL_BINS, device=self.device), bounds
        clips = Clips([len(part) for part in ids], self.device)
        row, mel, vectors = (clips.put(torch.cat(parts).numpy()) for parts in (ids, known, speakers))
        parts = self._conditions(row, mel, vectors, clips).split([len(part) for part in known])
        return torch.cat([part[:last] for part, (_, last) in zip(parts, bounds, strict=True)]), bounds

    @torch.no_grad()
    def _solve(self, conditions: torch.Tensor, frames: Frames, steps: int) -> torch.Tensor:
        """Take Euler steps from the fixed noise to a mel. Guidance needs the velocity with the conditions and without,
        so `frames` holds all the clips twice."""
        x, guidance = frames.put(_fixed_noise().numpy()[frames.positions[: len(conditions)]]), self.config.guidance
        conditions = torch.cat([conditions, torch.zeros_like(conditions)])
        grid = 1 - torch.cos(torch.linspace(0, 1, steps + 1) * 0.5 * math.pi)
        for now, then in itertools.pairwise(grid.tolist()):
            velocity = self.decoder.estimator(x.repeat(2, 1), conditions, x.new_full((1,), now), frames)
            guided, free = velocity.float().chunk(2)
            x = x + (then - now) * ((1 + guidance) * guided - guidance * free)
        return x

    def get_input_embeddings(self) -> nn.Module:
        return self.input_embedding

    def _conditions(self, ids: torch.Tensor, known: torch.Tensor, speaker: torch.Tensor, clips: Clips) -> torch.Tensor:
        """Join the known mel, the tokens and each clip's speaker vector into [frames, 240], in the weights' dtype."""
        embedded = self.input_embedding(ids)
        voice = self.spk_embed_affine_layer(normalize(speaker, dim=1).to(embedded.dtype))
        per_token = torch.cat([self.pre_lookahead_layer(embedded, clips), clips.spread(voice).to(embedded.dtype)], 1)
        return torch.cat([known.to(embedded.dtype), _per_frame(per_token)], dim=1)

    def _frames(self, token_counts: Sequence[int], chunked: Sequence[bool] | torch.Tensor) -> Frames:
        lengths = [FRAMES_PER_TOKEN * count for count in token_counts]
        size = self.config.chunk_frames
        chunks = size * chunked if isinstance(chunked, torch.Tensor) else [size * flag for flag in chunked]
        return Frames(lengths, chunks, self.decoder.estimator.rotary_embed, self.device)

    def _bytes_kept(self) -> int:
        """Count the bytes of a frame's keys and values at one Euler step, with the conditions and without."""
        size = next(self.decoder.estimator.transformer_blocks[0].attn.to_k.parameters()).element_size()
        return 4 * self.config.num_hidden_layers * self.config.num_attention_heads * self.config.head_dim * size

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, as weights always come from a file; `write_random_flow` makes one to start from."""


def _per_frame(per_token: torch.Tensor) -> torch.Tensor:
    return per_token[:, None].expand(-1, FRAMES_PER_TOKEN, -1).flatten(0, 1)


@functools.cache
def _fixed_noise() -> torch.Tensor:
    """Draw the published model's noise, [frames, 80]. Any other shape or length would give other values."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, MEL_BINS, MAX_FRAMES, generator=generator, device="cpu")[0].T.contiguous()
