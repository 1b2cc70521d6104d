"""How sure the scores are, and whether one system is better than another on the same clips."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from tunebook.audio.metrics.scores import ClipScore, shown, terms, total

Outcome = Literal["better", "worse", "not distinguishable", "not measured"]
ALPHA = 0.05
"""The most often that two equally good systems are called different."""
DRAWS = 4000
_WORTH_A_WORD = 0.01
"""A weightier score that is this much worse is named beside a win, even if that could be chance."""


class _Criterion(NamedTuple):
    name: str
    direction: int
    least: float
    """A smaller change does not count, however steady it is."""


CRITERIA = {
    "error_rate": _Criterion("the error rate", -1, 0.001),
    "failure_rate": _Criterion("runaway or cut-off speech", -1, 0.001),
    "similarity": _Criterion("speaker similarity", 1, 0.01),
}
"""In order of weight: a voice that cannot be understood is of no use, however like the speaker it sounds."""
FEWEST_CLIPS = math.ceil(math.log2(2 * len(CRITERIA) / ALPHA))
"""With fewer, even a win on every clip could be chance."""


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def estimate(clips: Sequence[ClipScore], metric: str) -> Estimate | None:
    """The metric with a 95% bootstrap interval."""
    above, below = terms(clips, metric)
    return _bootstrap(above, below, ALPHA)


def change(clips: Sequence[ClipScore], base: Sequence[ClipScore], metric: str, comparisons: int = 1) -> Estimate | None:
    """The metric's change from `base`, with a paired bootstrap interval. The verdict is read off these intervals, so
    the criteria share ALPHA, as do several `comparisons`."""
    (above, below), alpha = terms(clips, metric), ALPHA / len(CRITERIA) / comparisons
    found = _bootstrap(above - terms(base, metric)[0], below, alpha)
    if found is None or found.low is None or found.high is None or chance(clips, base, metric) <= alpha:
        return found
    # Where few clips changed, all one way, the bootstrap never draws a change the other way and is too sure.
    return Estimate(found.value, min(found.low, 0.0), max(found.high, 0.0))


def chance(clips: Sequence[ClipScore], base: Sequence[ClipScore], metric: str) -> float:
    """How often swapping the two systems' results on random clips gives as large a difference. Unlike the bootstrap,
    this test holds for few clips, and for errors that mostly come from one of them."""
    changes = terms(clips, metric)[0] - terms(base, metric)[0]
    changes = changes[changes != 0]
    count, seen = len(changes), abs(changes.sum()) - 1e-9
    if 2**count <= DRAWS:
        swaps = np.arange(2**count)[:, None] >> np.arange(count) & 1
        return float(np.mean(np.abs((2 * swaps - 1) @ changes) >= seen))
    as_large = sum(int((np.abs((2 * swaps - 1) @ changes) >= seen).sum()) for swaps in _draws(2, count))
    return (as_large + 1) / (DRAWS + 1)


def judge(clips: Sequence[ClipScore], base: Sequence[ClipScore], comparisons: int = 1) -> Verdict:
    """The weightiest criterion decides whose interval of `change` leaves out 0."""
    if len(clips) < FEWEST_CLIPS:
        return Verdict("not measured", f"a verdict needs at least {FEWEST_CLIPS} clips, not {len(clips)}")

    def span(metric: str) -> str:
        return f"from {shown(metric, total(base, metric) or 0)} to {shown(metric, total(clips, metric) or 0)}"

    gains, losses, doubts, slight = list[str](), list[str](), list[str](), list[str]()
    better = None
    for metric, (name, direction, least) in CRITERIA.items():
        value, low, high = change(clips, base, metric, comparisons) or (0.0, None, None)
        clear = low is not None and high is not None and not low <= 0 <= high
        words = f"{name} {'rose' if value > 0 else 'fell'} {span(metric)}"
        if clear and abs(value) >= least:
            (gains if value * direction > 0 else losses).append(words)
            better = bool(gains) if better is None else better
        elif clear:
            slight.append(f"{words}, which is too little to count")
        elif better is None and -value * direction >= _WORTH_A_WORD:
            doubts.append(f"{words}, which may be chance")
    start = f"on {len(clips):,} clips, "
    if better is None:
        same = f"no score differs clearly (the error rate went {span('error_rate')})"
        return Verdict("not distinguishable", start + (" and ".join(slight) or same))
    reasons, others = (gains, losses + doubts) if better else (losses, gains)
    though = f", though {' and '.join(others)}" if others else ""
    return Verdict("better" if better else "worse", start + " and ".join(reasons) + though)


def _bootstrap(above: np.ndarray, below: np.ndarray, alpha: float) -> Estimate | None:
    above, below = above[below > 0], below[below > 0]
    if not (count := len(above)):
        return None
    value = float(above.sum() / below.sum())
    if count < FEWEST_CLIPS:
        return Estimate(value, None, None)
    drawn = np.concatenate([above[rows].sum(1) / below[rows].sum(1) for rows in _draws(count, count)])
    # Plain percentiles are too narrow for few clips. These are as wide as Student's interval (to first order).
    z = NormalDist().inv_cdf(1 - alpha / 2)
    tail = NormalDist().cdf(-(z + (z**3 + z) / (4 * (count - 1))) * math.sqrt(count / (count - 1)))
    return Estimate(value, *np.quantile(drawn, [tail, 1 - tail]).tolist())


def _draws(choices: int, count: int) -> Iterator[np.ndarray]:
    """DRAWS rows of `count` numbers under `choices`, the same each time, in blocks that bound the memory."""
    rng = np.random.default_rng(0)
    return (rng.integers(choices, size=(DRAWS // 8, count)) for _ in range(8))
