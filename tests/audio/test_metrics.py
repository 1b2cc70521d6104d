import numpy as np
import pytest

from tunebook.audio.metrics import (
    aggregate,
    cosine_similarity,
    count_errors,
    score_clip,
    seed_tts_error_rate,
)
from tunebook.text.languages import language_by_script


@pytest.mark.parametrize(
    ("language", "text", "hypothesis", "errors", "units"),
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
        ("de", "Um drei Uhr für zwölf Euro fünfzig", "um 3:00 Uhr für 12,50 €", 0, 7),
        ("de", "Es sind zwölf", "es sind 13", 1, 3),
        ("en", "five kilometers on May third", "5 km on May 3", 0, 5),
        ("de", "1.000 Euro", "1000 Euro", 0, 2),
        ("de", "Die Straße ist schön.", "die STRASSE ist schon", 1, 4),
    ],
)
def test_only_other_speech_is_an_error(language, text, hypothesis, errors, units):
    assert count_errors(text, hypothesis, language, {"colour": "color"})[:2] == (errors, units)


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
    assert aggregate(clips, "seed_tts_error_rate") == 3 / 8
    assert aggregate(clips, "error_rate") == 3 / 5


@pytest.mark.parametrize(
    ("hypothesis", "seconds", "options", "fault"),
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
def test_runaway_and_cut_off_speech(hypothesis, seconds, options, fault):
    options = {"real_seconds": 3, "similarity": 0, **options}
    clip = score_clip("We walked to the old mill and back.", hypothesis, "en", seconds=seconds, **options)
    assert (clip.runaway, clip.cut_off) == (fault == "runaway", fault == "cut_off")


def test_cosine_similarity():
    assert cosine_similarity(np.array([3.0, 0]), np.array([2.0, 2])) == pytest.approx(0.5**0.5)
    assert cosine_similarity(np.zeros(2), np.ones(2)) == 0
