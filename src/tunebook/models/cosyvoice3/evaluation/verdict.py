"""Confidence intervals of speech scores, and whether a model is better than its base on the same clips."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tunebook.audio.metrics import ClipScore, aggregate, format_metric, ratio_terms
from tunebook.report import Score, Verdict
from tunebook.report.stats import ALPHA, bootstrap_interval, permutation_p_value

MOSTLY_WRONG = 0.5
"""Above this error rate, speech is not understood."""
_NOTABLE_LOSS = 0.01
"""A more important score that is this much worse is named beside a win, even if the loss is not significant."""


class Criterion(NamedTuple):
    name: str
    direction: int
    """1 if higher is better, -1 if lower is."""
    min_change: float
    """A smaller change does not count, however significant it is."""


CRITERIA = {
    "error_rate": Criterion("the error rate", -1, 0.001),
    "failure_rate": Criterion("runaway or cut-off speech", -1, 0.001),
    "similarity": Criterion("speaker similarity", 1, 0.01),
}
"""In order of importance: a voice that cannot be understood is of no use, however like the speaker it sounds."""
FEWEST_CLIPS = math.ceil(math.log2(2 * len(CRITERIA) / ALPHA))
"""With fewer, even a win on every clip is not significant."""


def estimate_metric(clips: Sequence[ClipScore], metric: str) -> Score | None:
    """Estimate a metric with a 95% bootstrap interval. Returns None if it applies to no clip."""
    numerators, denominators = ratio_terms(clips, metric)
    return _estimate(numerators, denominators, ALPHA)


def estimate_change(
    clips: Sequence[ClipScore], base: Sequence[ClipScore], metric: str, comparisons: int = 1
) -> Score | None:
    """Estimate a metric's change from `base`, with a paired bootstrap interval.

    The verdict is read from these intervals, so ALPHA is divided among the criteria and the `comparisons`."""
    numerators, denominators = ratio_terms(clips, metric)
    differences, alpha = numerators - ratio_terms(base, metric)[0], ALPHA / len(CRITERIA) / comparisons
    change = _estimate(differences, denominators, alpha)
    # If few clips changed, all one way, no resample changes the other way, and the interval is too narrow.
    if change and change.excludes_zero and permutation_p_value(differences) > alpha:
        return Score(change.value, min(change.low or 0.0, 0.0), max(change.high or 0.0, 0.0))
    return change


def decide_verdict(clips: Sequence[ClipScore], base: Sequence[ClipScore], comparisons: int = 1) -> Verdict:
    """Compare a model's clips with its base's. The most important criterion that changed significantly decides."""
    if len(clips) < FEWEST_CLIPS:
        return Verdict("not measured", f"a verdict needs at least {FEWEST_CLIPS} clips, not {len(clips)}")

    def span(metric: str) -> str:
        before, after = (format_metric(metric, aggregate(scores, metric) or 0) for scores in (base, clips))
        return f"from {before} to {after}"

    gains, losses, doubts, slight = list[str](), list[str](), list[str](), list[str]()
    better = None
    for metric, (name, direction, min_change) in CRITERIA.items():
        change = estimate_change(clips, base, metric, comparisons) or Score(0.0)
        words = f"{name} {'rose' if change.value > 0 else 'fell'} {span(metric)}"
        if change.excludes_zero and abs(change.value) >= min_change:
            (gains if change.value * direction > 0 else losses).append(words)
            better = bool(gains) if better is None else better
        elif change.excludes_zero:
            slight.append(f"{words}, which is too little to count")
        elif better is None and -change.value * direction >= _NOTABLE_LOSS:
            doubts.append(f"{words}, which may be random variation")
    opening = f"on {len(clips):,} clips, "
    if better is None:
        same = f"no score differs clearly (the error rate went {span('error_rate')})"
        return Verdict("not distinguishable", opening + (" and ".join(slight) or same))
    reasons, others = (gains, losses + doubts) if better else (losses, gains)
    though = f", though {' and '.join(others)}" if others else ""
    return Verdict("better" if better else "worse", opening + " and ".join(reasons) + though)


def _estimate(numerators: np.ndarray, denominators: np.ndarray, alpha: float) -> Score | None:
    numerators, denominators = numerators[denominators > 0], denominators[denominators > 0]
    if len(numerators) >= FEWEST_CLIPS:
        return bootstrap_interval(numerators, denominators, alpha)
    return Score(float(numerators.sum() / denominators.sum())) if len(numerators) else None
