"""Clips side by side in one row of frames: convolution and attention that stay inside each clip."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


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
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Expand [clips, n] to [frames, n]. A matmul's gradient is quick, and summed in fp32 in a fixed order."""
        if self._membership is None or self._membership.dtype != values.dtype:
            self._membership = self.put(self.owners[:, None] == np.arange(len(self.lengths))).to(values.dtype)
        return self._membership @ values

    def convolve(self, conv: nn.Module, x: torch.Tensor, left: int = 0, right: int = 0) -> torch.Tensor:
        """Apply `conv` to each clip of `x` [frames, channels] in one call, with gaps of zeros as their padding."""
        gap = left + right
        places = self.put(np.arange(len(x)) + gap * self.owners)
        spaced = x.new_zeros(len(x) + gap * len(self.lengths), x.shape[1]).index_copy(0, places + left, x)
        return conv(spaced.T[None])[0].T.index_select(0, places)


class ClipAttention:
    """Each frame sees its whole clip or, in a clip with a chunk size, no further than the end of its own chunk.

    A CPU takes one clip at a time and wastes nothing. On an accelerator calls cost more than arithmetic, so clips
    within a factor of two in length are `batched` into one call, padded inside this operation only."""

    def __init__(self, clips: Clips, chunks: Sequence[int], batched: bool | None = None) -> None:
        """Plan the calls and their masks. `chunks` has each clip's chunk size in frames, or 0."""
        self.batched = clips.device.type != "cpu" if batched is None else batched
        lengths, sizes = np.array(clips.lengths), np.array(chunks)
        groups = [[clip] for clip in range(len(lengths))]
        if self.batched:
            order = np.argsort(lengths, kind="stable").tolist()
            groups = [list(group) for _, group in itertools.groupby(order, lambda n: clips.lengths[n].bit_length())]
        self.shapes = [(len(group), int(lengths[group].max())) for group in groups]
        self.masks: list[torch.Tensor | None] = []
        sources, places, offset = [], np.empty(len(clips.owners), np.int64), 0
        for group, (count, longest) in zip(groups, self.shapes, strict=True):
            frame, length, size = np.arange(longest), lengths[group, None], sizes[group, None]
            size = np.where(size, size, longest)
            seen = np.minimum((frame // size + 1) * size, length)
            hides = seen.min() < longest
            self.masks.append(clips.put(frame) < clips.put(seen)[:, None, :, None] if hides else None)
            source = clips.starts[group, None] + np.minimum(frame, length - 1)
            places[source[frame < length]] = offset + np.flatnonzero(frame < length)
            sources.append(source.ravel())
            offset += count * longest
        if self.batched:
            self.sources, self.places = clips.put(np.concatenate(sources)), clips.put(places)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Attend within each clip. The inputs and the result are [frames, heads, head size]."""
        sizes = [count * longest for count, longest in self.shapes]
        pieces = [(x.index_select(0, self.sources) if self.batched else x).split(sizes) for x in (q, k, v)]
        outputs = []
        for shape, mask, *group in zip(self.shapes, self.masks, *pieces, strict=True):
            query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in group)
            outputs.append(scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs)
        return joined.index_select(0, self.places) if self.batched else joined
