"""The scores of one clip of speech, and of a set of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.audio.metrics.error_rate import count_errors, seed_tts_error_rate


@dataclass(frozen=True, kw_only=True)
class ClipScore:
    heard: str
    seconds: float
    errors: int
    units: int
    """The text's words; in a script without spaces, its characters."""
    seed_tts_error_rate: float | None
    similarity: float
    runaway: bool
    cut_off: bool


def score_clip(
    text: str,
    heard: str,
    language: str,
    *,
    seconds: float,
    similarity: float,
    real_seconds: float | None = None,
    hit_limit: bool = False,
    spellings: Mapping[str, str] | None = None,
) -> ClipScore:
    """Speech runs away if its model had to be stopped, or it lasts over twice the real recording plus a second.
    It is cut off if it is empty, or is shorter than the recording and lacks the last quarter of the text."""
    counts = count_errors(text, heard, language, spellings)
    runaway = hit_limit or (real_seconds is not None and seconds > 2 * real_seconds + 1)
    lacks_end = counts.missing_end >= max(2, counts.units / 4) and (real_seconds is None or seconds < real_seconds)
    return ClipScore(
        heard=heard,
        seconds=seconds,
        errors=counts.errors,
        units=counts.units,
        seed_tts_error_rate=seed_tts_error_rate(text, heard, language),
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
"""Each is the sum of the clips' first numbers over the sum of their second."""


def terms(clips: Sequence[ClipScore], metric: str) -> np.ndarray:
    """[2, clips]"""
    return np.array([METRICS[metric](clip) for clip in clips], float).reshape(-1, 2).T


def total(clips: Sequence[ClipScore], metric: str) -> float | None:
    above, below = terms(clips, metric).sum(axis=1)
    return float(above / below) if below else None


def shown(metric: str, value: float) -> str:
    return format(value, ".3f" if metric == "similarity" else ".1%")
