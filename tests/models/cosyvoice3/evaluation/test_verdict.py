import dataclasses

import numpy as np
import pytest

from tunebook.audio.metrics import ClipScore
from tunebook.models.cosyvoice3.evaluation.verdict import (
    CRITERIA,
    FEWEST_CLIPS,
    decide_verdict,
    estimate_change,
    estimate_metric,
)


def simulate(rng, units, rate=0.05, similarity=0.7, failures=0.03):
    """Like real results: most clips are right, and a few go badly wrong."""
    failed = rng.random(len(units)) < failures
    errors = np.where(failed, 3 * units, rng.binomial(units, rate))
    fixed = {"hypothesis": "", "seconds": 1, "seed_tts_error_rate": None, "cut_off": False}
    return [
        ClipScore(errors=e, units=n, similarity=s, runaway=f, **fixed)
        for e, n, s, f in zip(errors, units, rng.normal(similarity, 0.08, len(units)), failed, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("count", [FEWEST_CLIPS, 12, 40])
def test_equal_models_are_seldom_told_apart(count):
    rng = np.random.default_rng(count)
    lengths = rng.integers(4, 25, (200, count))
    outcomes = [decide_verdict(simulate(rng, units), simulate(rng, units)).outcome for units in lengths]
    assert outcomes.count("not distinguishable") / len(outcomes) >= 0.95


@pytest.mark.slow
def test_the_intervals_never_contradict_the_verdict():
    rng, seen = np.random.default_rng(0), set()
    for units in rng.integers(4, 25, (100, 14)):
        tuned, base = simulate(rng, units, 0.01, 0.74), simulate(rng, units, failures=0.2)
        clear = any(
            not change.low <= 0 <= change.high
            for change in (estimate_change(tuned, base, metric) for metric in CRITERIA)
        )
        assert clear == (decide_verdict(tuned, base).outcome != "not distinguishable")
        seen.add(clear)
    assert seen == {True, False}
    # Five wins and no loss are a run of five heads.
    right = simulate(rng, np.full(30, 10), 0, failures=0)
    wrong = [dataclasses.replace(clip, errors=int(index < 5)) for index, clip in enumerate(right)]
    assert estimate_change(right, wrong, "error_rate").high == 0


def test_a_win_in_likeness_does_not_hide_clips_that_went_wrong():
    base = simulate(np.random.default_rng(0), np.full(10, 10), 0, failures=0)
    tuned = [dataclasses.replace(c, similarity=c.similarity + 0.05, errors=10 * (i < 3)) for i, c in enumerate(base)]
    assert decide_verdict(tuned, base).reason.endswith(
        "though the error rate rose from 0.0% to 30.0%, which may be random variation"
    )


def test_a_real_change_is_found_and_errors_outweigh_likeness():
    rng = np.random.default_rng(0)
    units = rng.integers(4, 25, 30)
    base, alike, garbled = (simulate(rng, units, r, s, 0) for r, s in ((0.05, 0.6), (0.05, 0.75), (0.3, 0.75)))
    assert (decide_verdict(alike, base).outcome, decide_verdict(base, alike).outcome) == ("better", "worse")
    verdict = decide_verdict(garbled, base)
    assert verdict.outcome == "worse"
    assert verdict.reason.startswith("on 30 clips, the error rate rose from")
    assert "though speaker similarity rose" in verdict.reason
    assert decide_verdict(garbled[: FEWEST_CLIPS - 1], base[: FEWEST_CLIPS - 1]).outcome == "not measured"
    for gain, outcome in (0.002, "not distinguishable"), (0.02, "better"):
        nudged = [dataclasses.replace(clip, similarity=clip.similarity + gain) for clip in base]
        assert decide_verdict(nudged[:FEWEST_CLIPS], base[:FEWEST_CLIPS]).outcome == outcome


def test_intervals_hold_the_truth_and_use_the_pairing():
    rng = np.random.default_rng(0)
    units = np.full(12, 10)
    found = [estimate_metric(simulate(rng, units), "similarity") for _ in range(400)]
    assert 0.92 <= np.mean([score.low <= 0.7 <= score.high for score in found]) <= 0.98
    base = simulate(rng, units)
    nudged = [dataclasses.replace(clip, similarity=clip.similarity + 0.02) for clip in base]
    assert dataclasses.astuple(estimate_change(nudged, base, "similarity")) == pytest.approx((0.02, 0.02, 0.02))
    assert estimate_metric(base, "similarity") == estimate_metric(base, "similarity")
    assert estimate_metric(base[:3], "similarity").low is None
