"""The flow's velocity network, a diffusion transformer. Its modules are named and nested as in `flow.pt`.

Clips lie side by side in one row of frames, and convolution and attention stay inside each clip.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import layer_norm, mish, silu
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from tunebook.device.attention import LengthGroups, send
from tunebook.device.cpu.convolution import GroupedConv1d

MEL_BINS = 80
_TIME_WIDTH = 256
_POSITION_KERNEL = 31
POSITION_GROUPS = 16

Chunks = Sequence[int] | torch.Tensor
"""Each clip's chunk size in frames, or 0."""


class FlowConfig(PreTrainedConfig):
    """The flow's sizes. The defaults are the published model's."""

    model_type = "cosyvoice3_flow"

    vocab_size: int = 6561
    speaker_size: int = 192
    lookahead: int = 3
    lookahead_width: int = 1024
    hidden_size: int = 1024
    num_hidden_layers: int = 22
    num_attention_heads: int = 16
    head_dim: int = 64
    intermediate_size: int = 2048
    chunk_frames: int = 50
    sigma_min: float = 1e-6
    unconditional_rate: float = 0.2
    guidance: float = 0.7
    dropout: float = 0.0


class Clips:
    """Where the clips of a row lie. All is worked out on the host, so the device is never waited for.

    Not a dataclass or a tuple: FSDP2 would reach into one, and round its tensors."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.starts = np.cumsum([0, *self.lengths[:-1]])
        self.owners = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.positions = np.arange(len(self.owners)) - self.starts[self.owners]
        self._membership: torch.Tensor | None = None

    def put(self, values: np.ndarray) -> torch.Tensor:
        return send(torch.from_numpy(values), self.device)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Expand [clips, n] to [frames, n]. A matmul's gradient is quick, and summed in fp32 in a fixed order."""
        if len(values) == 1 and not torch.is_grad_enabled():  # in synthesis, all clips are at one time
            return values.expand(len(self.owners), -1)
        if self._membership is None or self._membership.dtype != values.dtype:
            self._membership = self.put(self.owners[:, None] == np.arange(len(self.lengths))).to(values.dtype)
        return self._membership @ values

    def convolve(self, conv: nn.Module, x: torch.Tensor, left: int = 0, right: int = 0) -> torch.Tensor:
        """Apply `conv` to each clip of `x` [frames, channels] in one call, with gaps of zeros as their padding."""
        gap = left + right
        places = self.put(np.arange(len(x)) + gap * self.owners)
        spaced = x.new_zeros(len(x) + gap * len(self.lengths), x.shape[1]).index_copy(0, places + left, x)
        return conv(spaced.T[None])[0].T.index_select(0, places)


class ClipAttention(LengthGroups):
    """Each frame sees its whole clip or, in a clip with a chunk size, no further than the end of its own chunk.

    A CPU takes one clip at a time and wastes nothing. On an accelerator calls cost more than arithmetic, so clips are
    `batched`."""

    def __init__(self, clips: Clips, chunks: Chunks, batched: bool | None = None) -> None:
        """Plan the calls and their masks. Chunk sizes on an accelerator are not read, which would be a wait, so every
        call then has a mask."""
        super().__init__(clips.lengths, clips.device, clips.device.type != "cpu" if batched is None else batched)
        known = None if self.batched and isinstance(chunks, torch.Tensor) else torch.as_tensor(chunks).numpy()
        sizes = torch.as_tensor(chunks) if known is None else clips.put(known)
        self.masks: list[torch.Tensor | None] = []
        for group, (_, longest) in zip(self.groups, self.shapes, strict=True):
            length = np.array(clips.lengths)[group, None]
            hides = known is None or length.min() < longest or any(0 < size < longest for size in known[group])
            self.masks.append(_mask(sizes[clips.put(np.array(group))], clips.put(length), longest) if hides else None)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return self.attend(q, k, v, self.masks)


def _mask(sizes: torch.Tensor, lengths: torch.Tensor, longest: int) -> torch.Tensor:
    """Tell which frames each frame sees, as [clips, 1, frames, frames]."""
    frame, size = torch.arange(longest, device=sizes.device), sizes.masked_fill(sizes == 0, longest)[:, None]
    return frame < torch.minimum((frame // size + 1) * size, lengths)[:, None, :, None]


class Frames(Clips):
    """A row of clips with what every block needs to know of it."""

    def __init__(
        self, lengths: Sequence[int], chunks: Chunks, rotary: "Rotary", device: torch.device, start: int = 0
    ) -> None:
        super().__init__(lengths, device)
        self.positions += start
        self.attend: Callable[..., torch.Tensor] = ClipAttention(self, chunks)
        angles = self.put(self.positions.astype(np.float32))[:, None] * self.put(rotary.frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        """Apply RoPE in fp32. As published, only the first head turns, in pairs of neighbouring channels."""
        first, others = x.split([1, x.shape[1] - 1], dim=1)
        a, b = first[:, 0].float().unflatten(1, (-1, 2)).unbind(2)
        turned = torch.stack([a * self.cos - b * self.sin, a * self.sin + b * self.cos], dim=2)
        return torch.cat([turned.flatten(1)[:, None].to(x.dtype), others], dim=1)


class Rotary(nn.Module):
    inv_freq: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, size, 2, device="cpu").float() / size))
        self._copy_frequencies()
        self.register_load_state_dict_post_hook(Rotary._copy_frequencies)

    def _copy_frequencies(self, *_: Any) -> None:
        """Copy the frequencies for the network to read, as DeepSpeed rounds buffers to 16 bits with the weights."""
        self.frequencies = self.inv_freq.float().cpu().numpy().copy()


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Linear(_TIME_WIDTH, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        half = _TIME_WIDTH // 2
        rates = (torch.arange(half, device=time.device).float() * -(math.log(10000) / (half - 1))).exp()
        angles = 1000 * time[:, None] * rates
        return self.time_mlp(torch.cat([angles.sin(), angles.cos()], dim=1).to(dtype))


class InputEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(4 * MEL_BINS, width)
        convs = {
            name: nn.Sequential(GroupedConv1d(width, _POSITION_KERNEL, POSITION_GROUPS)) for name in ("conv1", "conv2")
        }
        self.conv_pos_embed = nn.ModuleDict(convs)

    def forward(self, inputs: torch.Tensor, frames: Frames) -> torch.Tensor:
        hidden = position = self.proj(inputs)
        for conv in self.conv_pos_embed.values():
            position = mish(frames.convolve(conv, position, left=_POSITION_KERNEL - 1))
        return hidden + position


class Modulation(nn.Module):
    """Vectors that depend on each clip's time, to shift, scale or gate its frames."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.linear, self.count = nn.Linear(width, count * width), count

    def forward(self, time: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.linear(silu(time)).chunk(self.count, dim=1)


def _modulate(hidden: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor, frames: Frames) -> torch.Tensor:
    normal = layer_norm(hidden, hidden.shape[1:], eps=1e-6)
    return torch.addcmul(frames.spread(shift), normal, frames.spread(1 + scale))


class Attention(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        width, inner = config.hidden_size, self.heads * config.head_dim
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, inner) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(inner, width), nn.Dropout(config.dropout))

    def forward(self, x: torch.Tensor, frames: Frames) -> torch.Tensor:
        q, k, v = (layer(x).unflatten(1, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
        return self.to_out(frames.attend(frames.rotate(q), frames.rotate(k), v).flatten(1))


class FlowBlock(GradientCheckpointingLayer):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attn_norm = Modulation(width, 6)
        self.attn = Attention(config)
        widen = nn.Sequential(nn.Linear(width, inner), nn.GELU(approximate="tanh"))
        self.ff = nn.ModuleDict({"ff": nn.Sequential(widen, nn.Dropout(config.dropout), nn.Linear(inner, width))})

    def forward(self, hidden: torch.Tensor, time: torch.Tensor, frames: Frames) -> torch.Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.attn_norm(time)
        hidden = hidden.addcmul(frames.spread(gate1), self.attn(_modulate(hidden, shift1, scale1, frames), frames))
        return hidden.addcmul(frames.spread(gate2), self.ff["ff"](_modulate(hidden, shift2, scale2, frames)))


class DiffusionTransformer(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.time_embed = TimeEmbedding(config.hidden_size)
        self.input_embed = InputEmbedding(config.hidden_size)
        self.rotary_embed = Rotary(config.head_dim)
        self.transformer_blocks = nn.ModuleList(FlowBlock(config) for _ in range(config.num_hidden_layers))
        self.norm_out = Modulation(config.hidden_size, 2)
        self.proj_out = nn.Linear(config.hidden_size, MEL_BINS)

    def forward(self, x: torch.Tensor, conditions: torch.Tensor, time: torch.Tensor, frames: Frames) -> torch.Tensor:
        """Predict the velocity [frames, 80] at `x`, from the known mel, tokens and speaker. `time` is per clip, or
        with no gradients one for all."""
        time = self.time_embed(time, conditions.dtype)
        hidden = self.input_embed(torch.cat([x.to(conditions.dtype), conditions], dim=1), frames)
        for block in self.transformer_blocks:
            hidden = block(hidden, time, frames)
        scale, shift = self.norm_out(time)
        return self.proj_out(_modulate(hidden, shift, scale, frames))
