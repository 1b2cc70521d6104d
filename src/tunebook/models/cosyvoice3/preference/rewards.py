"""A reading's reward, and its advantage over the other readings of its text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.audio.metrics import ClipScore

FAILED = 0.0
"""The reward of a reading that never ends, is cut off, or cannot be scored."""
_LEAST_SPREAD = 0.01


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a reward function gets."""

    text: str
    tokens: Sequence[int]
    wave: np.ndarray
    """float32, mono."""
    rate: int
    score: ClipScore
    """Whisper's `hypothesis`, its `errors` among the text's `units`, the speaker `similarity` and the `seconds`."""
    pitch_spread: float | None
    """In semitones. None if hardly any of it is voiced."""


Reward = Callable[[Reading], float]
"""Gives a number from 0 to 1, higher being better."""


def intelligibility(reading: Reading) -> float:
    """Give the share of the text that was heard right: 1 less the error rate."""
    return max(0.0, 1 - reading.score.errors / max(reading.score.units, 1))


def advantages(rewards: Sequence[float]) -> np.ndarray:
    """Standardise the rewards of one text's readings (Shao et al., 2024). Equal rewards give exactly 0, and a tiny
    spread is not blown up to that of a misreading."""
    values = np.array(rewards) - rewards[0]  # or the mean of equal values could round to another
    return (values - values.mean()) / max(values.std(), _LEAST_SPREAD)
