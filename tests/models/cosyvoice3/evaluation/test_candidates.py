import numpy as np
import pytest

from tests.models.cosyvoice3.evaluation.test_verdict import simulate
from tunebook.audio.metrics import ClipScore
from tunebook.models.cosyvoice3.evaluation.candidates import choose_candidate

SWING = np.array([0.1, -0.1] * 5)


def clips(similarity, errors=(), failures=0):
    """Ten clips of ten words. `errors` are those of the first few."""
    fixed = {"hypothesis": "", "seconds": 1, "seed_tts_error_rate": None, "cut_off": False, "units": 10}
    return [
        ClipScore(errors=[*errors, *[0] * 10][i], similarity=value, runaway=i < failures, **fixed)
        for i, value in enumerate(np.broadcast_to(similarity, 10))
    ]


def choose(**candidates):
    """The winner, and those that were transcribed."""
    heard = set()
    similarity = {name: [clip.similarity for clip in own] for name, own in candidates.items()}
    return choose_candidate(similarity, lambda name: heard.add(name) or candidates[name]), heard


@pytest.mark.parametrize(
    ("tuned", "wins"),
    [
        pytest.param(clips(0.5, [1]), False, id="unchanged"),
        pytest.param(clips(0.7, [1]), True, id="more similar"),
        pytest.param(clips(0.7, [0, 2, 1], failures=1), True, id="more similar, with chance errors"),
        pytest.param(clips(0.7, [2, 1, 1, 1, 1]), False, id="a few more errors in many clips"),
        pytest.param(clips(0.7, [1, 10, 10]), False, id="two clips ruined"),
        pytest.param(clips(0.7, [1, 200]), True, id="Whisper loops on one clip"),
        pytest.param(clips(0.7, [1], failures=2), False, id="two runaways"),
        pytest.param(clips(0.505, [2]), False, id="no gain to speak of, and one more error"),
        pytest.param(clips(0.52 + SWING, [2]), False, id="a gain that may be chance, and one more error"),
        pytest.param(clips([0.56] * 9 + [0.3], [2]), True, id="a gain on all but an outlier, and one more error"),
        pytest.param(clips(0.495), True, id="as similar, with fewer errors"),
        pytest.param(clips(0.3), False, id="less similar"),
    ],
)
def test_a_tuned_model_against_its_base(tuned, wins):
    assert choose(base=clips(0.5, [1]), tuned=tuned)[0] == ("tuned" if wins else "base")


def test_only_those_that_could_win_are_transcribed():
    base, lm, flow = clips(0.5, [1]), clips(0.51), clips(0.7, [1])
    assert choose(base=base, lm=lm, flow=flow, both=clips(0.8, [1])) == ("both", {"base", "both"})
    assert choose(base=base, lm=lm, flow=flow, both=clips(0.8, [5] * 10)) == ("flow", {"base", "both", "flow"})


@pytest.mark.parametrize(("errors", "winner"), [([2], "flow"), ([1], "flow"), ([], "both")])
def test_a_near_tie_goes_to_the_lower_error_rate_and_then_to_fewer_networks(errors, winner):
    assert choose(base=clips(0.5, [2]), flow=clips(0.7, [1]), both=clips(0.705, errors))[0] == winner


def test_being_understood_comes_before_likeness():
    assert choose(base=clips(0.5, [9] * 10), flow=clips(0.8, [9] * 10), both=clips(0.7, [1] * 10))[0] == "both"


@pytest.mark.parametrize("count", [8, 25])
def test_noise_seldom_costs_a_good_model_and_never_passes_a_garbled_one(count):
    rng, good = np.random.default_rng(count), []
    for units in rng.integers(8, 25, (100, count)):
        base, alike, garbled = (simulate(rng, units, r, s, 0) for r, s in ((0.1, 0.5), (0.1, 0.7), (0.5, 0.9)))
        good.append(choose(base=base, alike=alike, garbled=garbled)[0])
    assert "garbled" not in good
    assert good.count("alike") >= 90
