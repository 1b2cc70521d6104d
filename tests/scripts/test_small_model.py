"""The parts of the small model's build and proofs on which its labels and its figures rest."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.speech.judges import divide
from benchmarks.speech.scores import estimate
from scripts.small_model.phones import PAUSE, TOKENS, Phone, read_ipa, respell, to_tokens
from scripts.small_model.texts import read_texts, words
from tunebook.audio.metrics import score_clip
from tunebook.models.cosyvoice3.inference.decoding import SILENT_TOKENS

quick = settings(derandomize=True, deadline=None, max_examples=50)
phones = st.lists(st.builds(Phone, st.sampled_from(["aa", "b", "s"]), seconds=st.floats(0, 0.3)), min_size=1)


def test_ipa_becomes_arpabet():
    found = [phone for phone, _ in read_ipa("ðə tʃˈɔɪs, wˈɔːɾɚ.")]
    assert " ".join(phone.name for phone in found) == "dh ax ch oy s pau w ao t er pau"
    assert [phone.name for phone in found if phone.stressed] == ["oy", "ao"]
    assert [name for name, token in TOKENS.items() if token in SILENT_TOKENS] == [PAUSE]
    assert len(set(TOKENS.values())) == len(TOKENS)


@quick
@given(phones)
def test_no_phone_is_lost_however_short(spoken):
    tokens = to_tokens(spoken)
    runs = [[key for key, _ in itertools.groupby(side)] for side in (tokens, (TOKENS[phone.name] for phone in spoken))]
    assert runs[0] == runs[1]
    assert len(tokens) >= max(len(spoken), 25 * sum(phone.seconds for phone in spoken) - 0.51)


@quick
@given(phones, phones)
def test_another_spelling_keeps_the_length(timed, wanted):
    timed, wanted = ([Phone(PAUSE, seconds=0.1), *side] for side in (timed, wanted))
    result = respell(timed, wanted)
    assert [phone.name for phone in result] == [phone.name for phone in wanted]
    assert sum(phone.seconds for phone in result) == pytest.approx(sum(phone.seconds for phone in timed))


def test_no_test_sentence_is_inside_a_training_sentence(tmp_path):
    rng, vocabulary = np.random.default_rng(0), ["red", "old", "cat", "sees", "the"]
    text = " ".join(" ".join(rng.choice(vocabulary, rng.integers(5, 9))) + "." for _ in range(3000))
    (tmp_path / "state_union").mkdir()
    (tmp_path / "state_union/a.txt").write_text(text)
    texts = read_texts(tmp_path)
    trained = [" ".join(words(sentence)) for sentence in texts.train + texts.tune]
    assert len(texts.test) > 50
    assert not any(" ".join(words(sentence)) in other for sentence in texts.test for other in trained)


def test_a_windows_words_go_to_their_own_sentences():
    texts = ["It is late.", "We go home now.", "Good night."]
    assert divide("It is late, we go um home. Good light.", texts) == ["It is late,", "we go um home.", "Good light."]
    assert divide("It is late. Good night.", texts) == ["It is late.", "", "Good night."]
    assert divide("", texts) == ["", "", ""]


def test_seeds_are_averaged_and_a_change_is_paired():
    def run(wrong):
        heard = ("red cat sees dog" if index < wrong else "red cat sees you" for index in range(10))
        return [score_clip("red cat sees you", words, "en", seconds=1, similarity=0) for words in heard]

    assert estimate([run(2), run(6)], "error_rate").value == pytest.approx(4 / 40)
    change = estimate([run(9), run(9)], "error_rate", base=[run(1)])
    assert (change.value, change.excludes_zero) == (pytest.approx(8 / 40), True)
