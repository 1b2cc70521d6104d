import dataclasses

import numpy as np
import pytest

from tunebook.report.stats import bootstrap_interval, permutation_p_value, t_interval


def test_students_interval_is_that_of_the_tables():
    values = np.array([2.0, 4, 4, 4, 5, 5, 7, 9])
    margin = 2.3646 * (32 / 7 / 8) ** 0.5  # t at 7 degrees of freedom
    found = t_interval(3 * values, np.full(8, 3.0))
    assert dataclasses.astuple(found) == pytest.approx((5, 5 - margin, 5 + margin), abs=1e-4)


@pytest.mark.parametrize("interval", [t_interval, bootstrap_interval])
def test_an_interval_holds_a_true_ratio_95_times_in_100(interval):
    rng = np.random.default_rng(0)
    found = [interval(rng.binomial(words, 0.3), words) for words in rng.integers(5, 60, (400, 8))]
    assert 0.92 <= np.mean([score.low <= 0.3 <= score.high for score in found]) <= 0.98


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([], 1),
        ([0, 0, 5], 1),
        ([1, -1], 1),
        ([0.1] * 10 + [0] * 30, 2 / 2**10),
        ([-3, -2, 1], 4 / 8),
        ([9] * 40, 1 / 4001),
    ],
)
def test_the_permutation_test_counts_the_signs_that_give_as_large_a_sum(differences, expected):
    assert permutation_p_value(np.array(differences, float)) == pytest.approx(expected)
