"""The scores of one clip of speech, and of a set of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebook.audio.metrics.error_rate import count_errors, seed_tts_error_rate


@dataclass(frozen=True, kw_only=True)
class ClipScore:
    hypothesis: str
    """What Whisper transcribed."""
    seconds: float
    errors: int
    units: int
    """The text's words; in a script without spaces, its characters."""
    seed_tts_error_rate: float | None
    similarity: float
    runaway: bool
    cut_off: bool

    def to_json(self) -> dict[str, Any]:
        """Give the fields under their stored names."""
        return {"heard" if name == "hypothesis" else name: value for name, value in vars(self).items()}


def score_clip(
    text: str,
    hypothesis: str,
    language: str,
    *,
    seconds: float,
    similarity: float,
    real_seconds: float | None = None,
    hit_limit: bool = False,
    spellings: Mapping[str, str] | None = None,
) -> ClipScore:
    """Score one clip of speech against its text.

    Speech runs away if its model had to be stopped, or it lasts over twice the real recording plus a second.
    It is cut off if it is empty, or is shorter than the recording and lacks the last quarter of the text."""
    counts = count_errors(text, hypothesis, language, spellings)
    runaway = hit_limit or (real_seconds is not None and seconds > 2 * real_seconds + 1)
    lacks_end = counts.missing_end >= max(2, counts.units / 4) and (real_seconds is None or seconds < real_seconds)
    return ClipScore(
        hypothesis=hypothesis,
        seconds=seconds,
        errors=counts.errors,
        units=counts.units,
        seed_tts_error_rate=seed_tts_error_rate(text, hypothesis, language),
        similarity=similarity,
        runaway=runaway,
        cut_off=not runaway and (not seconds or lacks_end),
    )


def cosine_similarity(a: np.ndarray, b: np.ndarray) -> float:
    scale = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / scale if scale else 0.0


METRICS: dict[str, Callable[[ClipScore], tuple[float, float]]] = {
    "error_rate": lambda clip: (clip.errors if clip.units else 0, clip.units),
    "similarity": lambda clip: (clip.similarity, 1),
    "runaway_rate": lambda clip: (clip.runaway, 1),
    "cut_off_rate": lambda clip: (clip.cut_off, 1),
    "failure_rate": lambda clip: (clip.runaway or clip.cut_off, 1),
    "seed_tts_error_rate": lambda clip: (clip.seed_tts_error_rate or 0, clip.seed_tts_error_rate is not None),
}
"""Each gives a clip's numerator and denominator. The metric of a set is the ratio of their sums."""


def ratio_terms(clips: Sequence[ClipScore], metric: str) -> np.ndarray:
    """Collect the clips' numerators and denominators, as an array of shape [2, clips]."""
    return np.array([METRICS[metric](clip) for clip in clips], float).reshape(-1, 2).T


def aggregate(clips: Sequence[ClipScore], metric: str) -> float | None:
    """Compute a metric over a set of clips. Returns None if it applies to none of them."""
    numerator, denominator = ratio_terms(clips, metric).sum(axis=1)
    return float(numerator / denominator) if denominator else None


def format_metric(metric: str, value: float) -> str:
    return format(value, ".3f" if metric == "similarity" else ".1%")
