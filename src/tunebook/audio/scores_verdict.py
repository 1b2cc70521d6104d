"""How sure the scores are, and whether one system is better than another on the same clips."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from tunebook.audio.scores import ClipScore, shown, terms, total

Outcome = Literal["better", "worse", "not distinguishable", "not measured"]
ALPHA = 0.05
"""The most often that two equally good systems are called different."""
DRAWS = 4000


class _Criterion(NamedTuple):
    name: str
    direction: int
    least: float
    """A smaller change does not count, however steady it is."""


_CRITERIA = {
    "error_rate": _Criterion("the error rate", -1, 0.001),
    "failure_rate": _Criterion("runaway or cut-off speech", -1, 0.001),
    "similarity": _Criterion("speaker similarity", 1, 0.01),
}
"""In order of weight: a voice that cannot be understood is of no use, however like the speaker it sounds."""
FEWEST_CLIPS = math.ceil(math.log2(2 * len(_CRITERIA) / ALPHA))
"""With fewer, even a win on every clip could be chance."""


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def estimate(clips: Sequence[ClipScore], metric: str, base: Sequence[ClipScore] | None = None) -> Estimate | None:
    """The metric with a 95% bootstrap interval. With `base`, its change from there, each clip drawn with its pair."""
    above, below = terms(clips, metric)
    if not below.sum():
        return None
    if base is not None:
        above = above - terms(base, metric)[0]
    above, below = above[below > 0], below[below > 0]
    value, count = float(above.sum() / below.sum()), len(above)
    if count < FEWEST_CLIPS:
        return Estimate(value, None, None)
    drawn = np.concatenate([above[rows].sum(1) / below[rows].sum(1) for rows in _draws(count, count)])
    # Plain percentiles are too narrow for few clips. These are as wide as Student's interval (to first order).
    z = NormalDist().inv_cdf(1 - ALPHA / 2)
    tail = NormalDist().cdf(-(z + (z**3 + z) / (4 * (count - 1))) * math.sqrt(count / (count - 1)))
    return Estimate(value, *np.quantile(drawn, [tail, 1 - tail]).tolist())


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
    """The weightiest criterion that differs beyond chance decides. They share ALPHA, as do several `comparisons`."""
    if len(clips) < FEWEST_CLIPS:
        return Verdict("not measured", f"a verdict needs at least {FEWEST_CLIPS} clips, not {len(clips)}")
    changes = []
    for metric, criterion in _CRITERIA.items():
        before, after = total(base, metric) or 0, total(clips, metric) or 0
        if (
            abs(after - before) >= criterion.least
            and chance(clips, base, metric) * len(_CRITERIA) * comparisons <= ALPHA
        ):
            verb = "rose" if after > before else "fell"
            words = f"{criterion.name} {verb} from {shown(metric, before)} to {shown(metric, after)}"
            changes.append(((after - before) * criterion.direction > 0, words))
    if not changes:
        return Verdict("not distinguishable", f"on {len(clips):,} clips, no score differs clearly")
    better = changes[0][0]
    reasons, others = (" and ".join(words for good, words in changes if good == side) for side in (better, not better))
    though = f", though {others}" if others else ""
    return Verdict("better" if better else "worse", f"on {len(clips):,} clips, {reasons}{though}")


def _draws(choices: int, count: int) -> Iterator[np.ndarray]:
    """DRAWS rows of `count` numbers under `choices`, the same each time, in blocks that bound the memory."""
    rng = np.random.default_rng(0)
    return (rng.integers(choices, size=(DRAWS // 8, count)) for _ in range(8))
