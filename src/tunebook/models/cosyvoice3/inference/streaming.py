"""Rendering one segment piece by piece, while its tokens still arrive."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tunebook.models.cosyvoice3.inference.decoding import thin_silence
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder

_LONGEST_HOP = 4
"""The longest piece, in the flow's chunks."""


class PieceRenderer:
    """Renders pieces that end where a chunk of the flow ends, so that later tokens cannot change them.

    `make_mel(tokens, final)` runs the flow, which has this `config`. The methods take all the tokens so far."""

    def __init__(
        self,
        make_mel: Callable[[list[int], bool], torch.Tensor],
        vocoder: Callable[..., torch.Tensor],
        config: Any,
        voice: Voice,
    ) -> None:
        self._make_mel = make_mel
        self._vocode = functools.partial(vocoder, pitches=[]) if isinstance(vocoder, Vocoder) else vocoder
        self._chunk = self._hop = max(1, config.chunk_frames // FRAMES_PER_TOKEN)
        self._due = self._chunk + -len(voice.tokens) % self._chunk + config.lookahead
        self._mel, self._wave = voice.mel.T[:, :0], torch.zeros(0)

    def is_due(self, tokens: Sequence[int]) -> bool:
        """Tell whether there are enough tokens for the next piece."""
        return len(tokens) >= self._due and len(self._ready(tokens)) == self._due

    def render(self, tokens: Sequence[int]) -> np.ndarray:
        """Render the next piece or, if none is due, the last."""
        ready, emitted = self._ready(tokens), len(self._wave)
        if ready:
            final = len(ready) < self._due
            self._mel = torch.cat([self._mel, self._make_mel(ready, final)[:, self._mel.shape[1] :]], 1)
            self._wave = self._vocode(self._mel, final=final, known=self._wave)
        self._hop = min(2 * self._hop, _LONGEST_HOP * self._chunk)
        self._due += self._hop
        return self._wave[emitted:].numpy().copy()

    def _ready(self, tokens: Sequence[int]) -> list[int]:
        return list(itertools.islice(thin_silence(tokens), self._due))
