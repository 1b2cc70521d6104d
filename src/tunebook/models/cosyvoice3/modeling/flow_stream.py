"""Streaming through the flow. Under the chunked mask no frame depends on a later chunk, so what the new frames need of
the earlier ones can be kept: the keys and values of each block, and the last inputs of each convolution."""

import collections

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention

from tunebook.models.cosyvoice3.modeling.flow_network import Frames, Rotary


class Past:
    """What one stream keeps. Every Euler step has keys and values of its own, so this grows fast: 180 MB for a second
    at the published size, in fp32 with 10 steps. Frames that would take it beyond `max_bytes` are redone each time."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.mel: torch.Tensor | None = None
        """[frames, 80], for the frames that are kept, those of the prompt included."""
        self.tensors: collections.deque[torch.Tensor] = collections.deque()
        """In the order in which the network asks for them."""


class LaterFrames(Frames):
    """The frames from `start` to `end` of a clip, with its conditions and without. With `keep`, they join the past."""

    def __init__(
        self, past: Past, start: int, end: int, chunk: int, keep: bool, rotary: Rotary, device: torch.device
    ) -> None:
        super().__init__([end - start] * 2, [0, 0], rotary, device, start)
        self._tensors, self._start, self._keep = past.tensors, start, keep
        chunks = self.put(np.arange(end) // chunk)
        self._mask = chunks <= chunks[start:, None]
        self.attend = self._attend

    def convolve(self, conv: nn.Module, x: torch.Tensor, left: int = 0, right: int = 0) -> torch.Tensor:
        joined = self._behind_past(x, left)
        return conv(pad(joined.mT, (left + self.lengths[0] - joined.shape[1], right))).mT.flatten(0, 1)

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        whole = q.unflatten(0, (2, -1)), self._behind_past(k), self._behind_past(v)
        query, key, value = (x.transpose(1, 2) for x in whole)
        return scaled_dot_product_attention(query, key, value, self._mask).transpose(1, 2).flatten(0, 1)

    def _behind_past(self, x: torch.Tensor, most: int | None = None) -> torch.Tensor:
        """Put the earlier frames before `x`, as [2, frames, ...]. Only the last `most` frames will be needed again."""
        x = x.unflatten(0, (2, -1))
        if self._start:
            x = torch.cat([self._tensors[0], x], 1)
            self._tensors.rotate(-1)
        if self._keep:
            if self._start:
                self._tensors.pop()
            self._tensors.append(x if most is None else x[:, -most:].clone())
        return x
