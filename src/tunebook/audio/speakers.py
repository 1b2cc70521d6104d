"""Tell voices apart by their speaker vectors."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.cluster import hierarchy

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE, resample

Encoder = Callable[[torch.Tensor], np.ndarray]
"""From 16 kHz speech to its speaker vector."""
FindEncoder = Callable[[], Encoder | None]
"""Loads one when it is first needed, or gives None if speakers cannot be told apart."""
UNCLEAR = -1
BATCH = 1500
"""The most vectors that are clustered at once, so that memory does not grow with the audio."""
ALIKE = 0.52
"""The least cosine between two mean vectors of one person. It holds only for an encoder that `is_discerning`."""
_STRANGE = 0.25  # one vector that is so unlike every voice is someone else's, who says too little to be learnt
_FEWEST_DIMENSIONS = 22  # CAM++ has about 45, and the built-in encoders about 11
_WINDOW_SECONDS, _SHORTEST_SECONDS, _VOICE_SECONDS = 1.5, 1, 5
_RUNNER_UP = 0.8  # a vector whose second voice comes this near its first has both, or neither


def encode_windows(speech: Audio, encoder: Encoder) -> Iterator[tuple[float, float, np.ndarray]]:
    """Divide speech into equal windows, and yield each one's start, end and vector."""
    wave = resample(torch.from_numpy(speech.mono()), speech.rate, WHISPER_RATE)
    if len(wave) < WHISPER_RATE // 10:  # too few frames for an encoder
        return
    start = 0
    for window in wave.tensor_split(max(1, round(len(wave) / WHISPER_RATE / _WINDOW_SECONDS))):
        yield start / WHISPER_RATE, (start := start + len(window)) / WHISPER_RATE, unit(encoder(window))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def is_discerning(vectors: np.ndarray) -> bool:
    """Judge an encoder by its unit vectors of one person's speech.

    One that has learnt thousands of voices scatters them in many directions, and only there is a low cosine no chance.
    A weak one has few directions, and a change of microphone moves it further than a change of person."""
    offsets = unit(vectors - vectors.mean(0))
    cosines = (offsets @ offsets.T)[np.triu_indices(len(offsets), 1)]
    return bool(0 < cosines.var() < 1 / _FEWEST_DIMENSIONS)  # in d dimensions, it is 1/d


class Voices:
    """The voices heard so far, as the sums of their vectors. More speech never changes a voice's number."""

    def __init__(self, sums: np.ndarray | tuple[()] = ()) -> None:
        self.sums = list(sums)

    def label(self, vectors: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Learn the voices of unit vectors that stand for so many seconds each. Give each its number, or UNCLEAR."""
        labels = np.full(len(vectors), UNCLEAR)
        for rows in np.array_split(np.arange(len(vectors)), len(vectors) // BATCH + 1):
            long = rows[seconds[rows] >= _SHORTEST_SECONDS]
            groups = (long[group] for group in _groups(vectors[long]))
            found = {self._learn(vectors[group], seconds[group].sum()) for group in groups} - {UNCLEAR}
            if not (present := np.array(sorted(found) or range(len(self.sums)))).size:
                labels[rows] = 0  # too little speech for even one voice
                continue
            scores = vectors[rows] @ unit(np.array([self.sums[voice] for voice in present])).T
            labels[rows] = present[scores.argmax(1)]
            labels[rows[(scores.max(1) < _STRANGE) & (seconds[rows] >= _SHORTEST_SECONDS)]] = UNCLEAR
            if len(present) > 1:
                second, best = np.sort(scores)[:, -2:].T
                labels[rows[second > _RUNNER_UP * best]] = UNCLEAR
        return labels

    def _learn(self, vectors: np.ndarray, seconds: float) -> int:
        """Add a group to the voice that it is like. If there is none, and it says enough, it is a new one."""
        total, count = vectors.sum(0), len(vectors)
        if self.sums:
            # The length that the sum would have without each vector's noise, which makes a small group seem unlike all.
            length = np.sqrt(max(total @ total - count, 1e-6) * count / (count - 1)) if count > 1 else 1
            cosines = unit(np.array(self.sums)) @ total / length
            if cosines[voice := int(cosines.argmax())] >= ALIKE:
                self.sums[voice] = self.sums[voice] + total
                return voice
            if count < 2 or seconds < _VOICE_SECONDS:
                return UNCLEAR
        self.sums.append(total)
        return len(self.sums) - 1


def _groups(vectors: np.ndarray) -> list[np.ndarray]:
    """Group the rows that surely have one voice, the largest group first. One vector is too noisy to go by, so Ward's
    method makes small groups, and their means are clustered."""
    if len(vectors) < 2:
        return [np.arange(1)] * len(vectors)
    small = hierarchy.fcluster(hierarchy.linkage(vectors, "ward"), max(4, len(vectors) // 5), "maxclust") - 1
    means = unit(np.array([vectors[small == group].mean(0) for group in range(small.max() + 1)]))
    if len(means) > 1:
        distances = (1 - means @ means.T)[np.triu_indices(len(means), 1)].clip(0)
        small = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - ALIKE, "distance")[small]
    return sorted((np.flatnonzero(small == group) for group in np.unique(small)), key=len, reverse=True)
