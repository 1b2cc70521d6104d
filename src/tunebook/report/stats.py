"""Confidence intervals and significance tests, for the verdicts on speech and on text.

Each score is a ratio of two sums over independent items, such as errors over words. All draws are seeded.
"""

import math

import numpy as np
import scipy  # loads scipy.stats at its first use, which a run with no scores never reaches

from tunebook.report.judgement import Score

ALPHA = 0.05
"""The highest probability with which two equally good models are called different."""
RESAMPLES = 4000
_BATCH = 500
"""Resamples held in memory at once."""


def t_interval(numerators: np.ndarray, denominators: np.ndarray, alpha: float = ALPHA) -> Score:
    """Estimate the ratio of the sums, with Student's interval around it by the delta method."""
    ratio = float(_ratio_of_sums(numerators, denominators))
    error = scipy.stats.sem(numerators - ratio * denominators) / denominators.mean()
    margin = float(scipy.stats.t.isf(alpha / 2, len(numerators) - 1) * error)
    return Score(ratio, ratio - margin, ratio + margin)


def bootstrap_interval(numerators: np.ndarray, denominators: np.ndarray, alpha: float = ALPHA) -> Score:
    """Estimate the ratio of the sums, with an expanded percentile bootstrap interval around it."""
    # Plain percentiles are too narrow for few items. These are as far out as the ends of Student's interval.
    count = len(numerators)
    tail = scipy.stats.norm.sf(scipy.stats.t.isf(alpha / 2, count - 1) * math.sqrt(count / (count - 1)))
    low, high = scipy.stats.bootstrap(
        (numerators, denominators),
        _ratio_of_sums,
        paired=True,
        method="percentile",
        confidence_level=1 - 2 * tail,
        n_resamples=RESAMPLES,
        batch=_BATCH,
        rng=0,
    ).confidence_interval
    return Score(float(_ratio_of_sums(numerators, denominators)), float(low), float(high))


def permutation_p_value(differences: np.ndarray) -> float:
    """Test whether paired differences sum to more than random signs would give, in either direction.

    Unlike the bootstrap, this test is valid for few items, and where one item makes most of the sum."""
    differences = differences[differences != 0]  # with few left, SciPy tries all signs, and the test is exact
    if len(differences) < 2:
        return 1.0
    result = scipy.stats.permutation_test(
        (differences,),
        lambda values, axis: np.abs(values.sum(axis)),
        permutation_type="samples",
        alternative="greater",
        n_resamples=RESAMPLES,
        batch=_BATCH,
        rng=0,
    )
    return float(result.pvalue)


def _ratio_of_sums(numerators: np.ndarray, denominators: np.ndarray, axis: int = -1) -> np.ndarray:
    return numerators.sum(axis) / denominators.sum(axis)
