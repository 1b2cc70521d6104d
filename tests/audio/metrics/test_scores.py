import dataclasses

import numpy as np
import pytest

from tunebook.audio.metrics.error_rate import count_errors, language_by_script, seed_tts_error_rate
from tunebook.audio.metrics.scores import ClipScore, cosine_similarity, score_clip, total
from tunebook.audio.metrics.verdict import CRITERIA, FEWEST_CLIPS, chance, change, estimate, judge


@pytest.mark.parametrize(
    ("language", "text", "heard", "errors", "units"),
    [
        ("en", "Dr. Lee won’t pay twenty-five dollars (in cash).", "doctor Lee will not pay $25 in cash", 0, 8),
        ("en", "The colour is fine", "the color is wine today", 2, 4),
        ("en", "Nothing was said", "", 3, 3),
        ("zh", "这个问题很难。", "這個問題很難", 0, 6),
        ("zh", "二〇二四年涨了百分之十五，卖了两千个", "2024年涨了15%,卖了2,000个", 0, 17),
        ("zh", "请拨打幺幺零", "请拨打110", 0, 6),
        ("zh", "我有三十五本书", "我有36本书", 1, 7),
        ("zh", "用 iPhone 打电话", "用iphone打电画", 1, 5),
        ("ja", "コーヒーを飲む。", "コーヒーを読む", 1, 7),
        ("th", "น้ำดี", "น้ำ ดี", 0, 3),
        ("hi", "नमस्ते दुनिया", "नमस्ते, दुनियो", 1, 2),
        ("en", "Press 1 2 3, OK?", "press one two three okay", 0, 5),
        ("en", "Café & bar open at 10:30 a.m.", "cafe and bar open at ten thirty AM", 0, 8),
        ("en", "a < b and c > d", "a b and c d", 0, 5),
        ("en", "I owe 125", "I owe 126", 1, 3),
        ("zh", "我有35本书", "", 6, 6),
        ("zh", "我有35本书", "我有三十五本书", 0, 6),
        ("ja", "ネコが105匹、1,000円", "ねこが百五匹、千円", 0, 8),
        ("ko", "안녕 하세요", "안녕하세오", 1, 5),
        ("th", "ปี ๒๕๖๗", "ปี2567 [เพลง]", 0, 2),
        ("hi", "हूँ ज़रूर। १२ कि", "हूं जरूर 12 का", 1, 4),
        ("ar", "مَرْحَبًا أنا", "مرحبا انا", 0, 2),
        ("ru", "Ещё за́мок мой", "еще замок мои", 1, 3),
        ("tr", "İstanbul IŞIK", "istanbul ışık", 0, 2),
        ("de", "1.000 Euro", "1000 Euro", 0, 2),
        ("de", "Die Straße ist schön.", "die STRASSE ist schon", 1, 4),
    ],
)
def test_only_other_speech_is_an_error(language, text, heard, errors, units):
    assert count_errors(text, heard, language, {"colour": "color"})[:2] == (errors, units)


def test_the_script_names_the_language_only_where_it_can():
    assert list(map(language_by_script, ["你好 ok", "漢字です", "안녕", "The word 道 means a way", "привет"])) == [
        "zh",
        "ja",
        "ko",
        None,
        None,
    ]


def test_seed_tts_counts_numbers_as_written_and_averages_over_clips():
    assert seed_tts_error_rate("It's twenty well-kept, old books.", "it's 20 wellkept old books", "en") == 1 / 5
    assert seed_tts_error_rate("这是三本书。", "這是3本書", "zh") == 1 / 5
    assert seed_tts_error_rate("Guten Tag", "Guten Tag", "de") is None
    clips = [score_clip(text, "red", "en", seconds=1, similarity=0) for text in ("red", "red green blue pink")]
    assert total(clips, "seed_tts_error_rate") == 3 / 8
    assert total(clips, "error_rate") == 3 / 5


@pytest.mark.parametrize(
    ("heard", "seconds", "options", "fault"),
    [
        ("we walked to the old mill and back", 6.9, {}, None),
        ("we walked to the old mill and back", 7.1, {}, "runaway"),
        ("we walked", 2, {"hit_limit": True}, "runaway"),
        ("we walked to the old mill", 2, {}, "cut_off"),
        ("we walked to the old mill", 2, {"real_seconds": None}, "cut_off"),
        ("we walked to the old mill", 3.2, {}, None),
        ("to the old mill and back", 2, {}, None),
        ("we walked to the old hill in black", 2, {}, None),
        ("", 0, {}, "cut_off"),
    ],
)
def test_runaway_and_cut_off_speech(heard, seconds, options, fault):
    options = {"real_seconds": 3, "similarity": 0, **options}
    clip = score_clip("We walked to the old mill and back.", heard, "en", seconds=seconds, **options)
    assert (clip.runaway, clip.cut_off) == (fault == "runaway", fault == "cut_off")


def test_cosine_similarity():
    assert cosine_similarity(np.array([3.0, 0]), np.array([2.0, 2])) == pytest.approx(0.5**0.5)
    assert cosine_similarity(np.zeros(2), np.ones(2)) == 0


def system(rng, units, rate=0.05, similarity=0.7, failures=0.03):
    """Like real results: most clips are right, and a few go badly wrong."""
    failed = rng.random(len(units)) < failures
    errors = np.where(failed, 3 * units, rng.binomial(units, rate))
    fixed = {"heard": "", "seconds": 1, "seed_tts_error_rate": None, "cut_off": False}
    return [
        ClipScore(errors=e, units=n, similarity=s, runaway=f, **fixed)
        for e, n, s, f in zip(errors, units, rng.normal(similarity, 0.08, len(units)), failed, strict=True)
    ]


@pytest.mark.parametrize("count", [FEWEST_CLIPS, 12, 40])
def test_equal_systems_are_seldom_told_apart(count):
    rng = np.random.default_rng(count)
    lengths = rng.integers(4, 25, (200, count))
    outcomes = [judge(system(rng, units), system(rng, units)).outcome for units in lengths]
    assert outcomes.count("not distinguishable") / len(outcomes) >= 0.95


def test_the_intervals_never_contradict_the_verdict():
    rng, seen = np.random.default_rng(0), set()
    for units in rng.integers(4, 25, (100, 14)):
        tuned, base = system(rng, units, 0.01, 0.74), system(rng, units, failures=0.2)
        clear = any(not low <= 0 <= high for _, low, high in (change(tuned, base, metric) for metric in CRITERIA))
        assert clear == (judge(tuned, base).outcome != "not distinguishable")
        seen.add(clear)
    assert seen == {True, False}
    # Five wins and no loss are a run of five heads.
    right = system(rng, np.full(30, 10), 0, failures=0)
    wrong = [dataclasses.replace(clip, errors=int(index < 5)) for index, clip in enumerate(right)]
    assert change(right, wrong, "error_rate").high == 0


def test_a_win_in_likeness_does_not_hide_clips_that_went_wrong():
    base = system(np.random.default_rng(0), np.full(10, 10), 0, failures=0)
    tuned = [dataclasses.replace(c, similarity=c.similarity + 0.05, errors=10 * (i < 3)) for i, c in enumerate(base)]
    assert judge(tuned, base).reason.endswith("though the error rate rose from 0.0% to 30.0%, which may be chance")


def test_a_real_change_is_found_and_errors_outweigh_likeness():
    rng = np.random.default_rng(0)
    units = rng.integers(4, 25, 30)
    base, alike, garbled = (system(rng, units, r, s, 0) for r, s in ((0.05, 0.6), (0.05, 0.75), (0.3, 0.75)))
    assert (judge(alike, base).outcome, judge(base, alike).outcome) == ("better", "worse")
    verdict = judge(garbled, base)
    assert verdict.outcome == "worse"
    assert verdict.reason.startswith("on 30 clips, the error rate rose from")
    assert "though speaker similarity rose" in verdict.reason
    assert judge(garbled[: FEWEST_CLIPS - 1], base[: FEWEST_CLIPS - 1]).outcome == "not measured"
    for gain, outcome in (0.002, "not distinguishable"), (0.02, "better"):
        nudged = [dataclasses.replace(clip, similarity=clip.similarity + gain) for clip in base]
        assert judge(nudged[:FEWEST_CLIPS], base[:FEWEST_CLIPS]).outcome == outcome
    assert chance(nudged[:10], base[:10], "similarity") == 2 / 2**10


def test_intervals_hold_the_truth_and_use_the_pairing():
    rng = np.random.default_rng(0)
    units = np.full(12, 10)
    found = [estimate(system(rng, units), "similarity") for _ in range(400)]
    assert 0.92 <= np.mean([low <= 0.7 <= high for _, low, high in found]) <= 0.98
    base = system(rng, units)
    nudged = [dataclasses.replace(clip, similarity=clip.similarity + 0.02) for clip in base]
    assert change(nudged, base, "similarity") == pytest.approx((0.02, 0.02, 0.02))
    assert estimate(base, "similarity") == estimate(base, "similarity")
    assert estimate(base[:3], "similarity").low is None
