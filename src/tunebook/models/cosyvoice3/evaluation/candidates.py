"""The rule that chooses, by their speech on the same few clips, between a base and the models tuned from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tunebook.audio.metrics import ClipScore, aggregate, ratio_terms
from tunebook.models.cosyvoice3.evaluation.verdict import CRITERIA, MOSTLY_WRONG

T = TypeVar("T")

_FAULTS = "error_rate", "failure_rate"
_Z = 1.645
"""One-sided, at 5%."""
_MOST_CLIPS = 0.75
"""Among a few clips, the noisy vector of one short clip hides a real gain from any test of their sum."""
_MOST_TOLERATED = 0.1
"""Few clips can hide a large loss in their noise. So no more is tolerated than this share of the words or clips."""


def choose_candidate(similarity: Mapping[T, Sequence[float]], transcribe: Callable[[T], Sequence[ClipScore]]) -> T:
    """Choose the most similar candidate that speaks no worse than the base. A near tie goes to the lower error rate.

    `similarity` has each candidate's value on each clip. The base comes first, and an exact tie goes to the earlier.
    `transcribe` scores a candidate, and is called only for those that could win."""
    base, *_ = order = list(similarity)

    def score(candidate: T) -> list[ClipScore]:
        return [clip.capped() for clip in transcribe(candidate)]

    def is_eligible(candidate: T) -> bool:
        has_gained = _is_more_similar(similarity[candidate], similarity[base])
        return not any(_is_worse(score(candidate), score(base), metric, has_gained) for metric in _FAULTS)

    def faults(candidate: T) -> list[float]:
        return [aggregate(score(candidate), metric) or 0 for metric in _FAULTS]

    top = next(filter(is_eligible, sorted(order, key=lambda candidate: -np.mean(similarity[candidate]))))
    near = (candidate for candidate in order if not _is_more_similar(similarity[top], similarity[candidate]))
    winner = min(filter(is_eligible, near), key=faults)
    if faults(winner)[0] > MOSTLY_WRONG:  # as in a new language: likeness is of no use until the words are understood
        clearest = min(filter(is_eligible, order), key=faults)
        if _is_worse(score(winner), score(clearest), "error_rate", tolerant=True):
            return clearest
    return winner


def _is_more_similar(values: Sequence[float], others: Sequence[float]) -> bool:
    gains = np.subtract(values, others)
    is_steady = _is_beyond_chance(gains) or np.mean(gains > 0) >= _MOST_CLIPS
    return bool(gains.mean() >= CRITERIA["similarity"].min_change and is_steady)


def _is_worse(clips: Sequence[ClipScore], others: Sequence[ClipScore], metric: str, tolerant: bool) -> bool:
    counts, units = ratio_terms(clips, metric)
    excess = counts - ratio_terms(others, metric)[0]
    if not tolerant:
        return bool(excess.sum() > 0)
    return _is_beyond_chance(excess) or bool(excess.sum() > max(1, _MOST_TOLERATED * units.sum()))


def _is_beyond_chance(differences: np.ndarray) -> bool:
    """Tell whether paired differences sum to more than they would with random signs."""
    return bool(differences.sum() > _Z * np.linalg.norm(differences))
