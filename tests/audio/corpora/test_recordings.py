import itertools
import logging
import multiprocessing
import re
import shutil
import time

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.audio.stand_in import SureOfEnglish
from tunebook.audio import decode, slicing, transcribe
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0.1, 4), st.floats(0.1, 19)), max_size=30))
def test_a_plan_keeps_all_speech_once(spans):
    times = list(itertools.accumulate(itertools.chain(*spans)))
    speech = list(zip(times[::2], times[1::2], strict=True))
    clips = slicing.plan_clips(speech, 1000, 3, 20)
    assert all(sum(a <= start and end <= b for a, b in clips) == 1 for start, end in speech)
    assert all(b - a <= 20 for a, b in clips)


@pytest.fixture
def bursts(tmp_path, monkeypatch):
    """Writes recordings of 4 s bursts, which a stand-in detector takes for speech."""

    def speech(wave, rate, longest):
        return (np.flatnonzero(np.diff(wave != 0, prepend=False, append=False)) / rate).reshape(-1, 2).tolist()

    def write(name, count):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "in" / name, np.tile(np.repeat([0, 0.5, 0.5, 0.5, 0.5], 8000), count), 8000)
        return tmp_path / "in" / name

    monkeypatch.setattr(slicing, "_find_speech", speech)
    (tmp_path / "in").mkdir()
    return write


def test_windows_lose_and_repeat_nothing(bursts):
    starts = [start for start, _ in slicing.slice_recording(AudioRef(str(bursts("a.wav", 300))), 3, 20)]
    assert starts == pytest.approx([0.85 + 5 * n for n in range(300)])


def test_resume_edits_and_changed_recordings(tmp_path, bursts, monkeypatch):
    calls = itertools.count()

    class Whisper(SureOfEnglish):
        batch_size = 1

        def __call__(self, clips):
            if (number := next(calls)) == 1:
                raise KeyboardInterrupt
            return [f"=take {number}"]

    def run():
        corpus = read_corpus(str(tmp_path / "in"), CorpusConfig(), tmp_path / "work")
        return corpus.files[0], [clip.problem or clip.text for clip in corpus.clips]

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_, **__: Whisper())
    bursts("a.wav", 3)
    with pytest.raises(KeyboardInterrupt):
        run()
    table, texts = run()
    assert texts == ["=take 0", "=take 2", "=take 3"]
    edited = re.sub(".*take 2.*\n", "", table.read_text("utf-8-sig")).replace("'=take 0", "Mine").replace(",", ";")
    table.write_text(edited, "utf-16")
    bursts("b.wav", 1)
    assert run()[1] == ["Mine", "=take 3", "=take 4"]
    bursts("b.wav", 2)
    assert run()[1] == ["Mine", "=take 3", "recording_changed", "=take 5", "=take 6"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a folder with a Whisper that numbers what it hears. Gives the table and the clips."""
    calls = itertools.count()

    class Whisper(SureOfEnglish):
        batch_size = 1

        def __call__(self, clips):
            return [f"take {next(calls)}"]

    def read(name="in", **flags):
        corpus = read_corpus(str(tmp_path / name), CorpusConfig(**flags), tmp_path / "work")
        return corpus.files[0], list(corpus.clips)

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_, **__: Whisper())
    return read


def edit(table, old, new):
    table.write_text(table.read_text("utf-8-sig").replace(old, new))


@pytest.mark.parametrize("move", [shutil.move, lambda *paths: shutil.copytree(*paths, copy_function=shutil.copy)])
def test_corrections_follow_the_recordings(tmp_path, bursts, read, move):
    bursts("a.wav", 2)
    edit(read()[0], "take 0", "Mine")
    move(tmp_path / "in", tmp_path / "renamed")
    bursts("../renamed/b.wav", 1)
    table, clips = read("renamed")
    assert [clip.text for clip in clips] == ["Mine", "take 1", "take 2"]
    edit(table, "take 1", "Mine too")
    shutil.rmtree(tmp_path / "in", ignore_errors=True)
    move(tmp_path / "renamed", tmp_path / "in")
    assert [clip.text for clip in read()[1]] == ["Mine", "Mine too", "take 2"]


def test_corpora_that_share_one_recording_keep_their_own_tables(bursts, read):
    for name, count in {"one/jingle.wav": 1, "one/a.wav": 2, "two/jingle.wav": 1, "two/a.wav": 3}.items():
        bursts(name, count)
    assert read("in/one")[0] != read("in/two")[0]


@pytest.mark.parametrize("separator", ",;")
def test_a_moved_recording_is_its_new_folders(tmp_path, bursts, read, separator):
    bursts("alice/day1/a.wav", 3), bursts("alice/day2/b.wav", 1), bursts("bob/day1/c.wav", 2)
    table, clips = read()
    assert [clip.speaker for clip in clips] == ["alice"] * 4 + ["bob"] * 2
    edit(table, "take 1,alice", "take 1,guest")
    edit(table, ",", separator)
    edit(table, "take 0", "Well, yes")
    edit(table, "take 2", '"Say ""no"";\nthen go"')
    texts = [clip.text for clip in read()[1]]
    assert texts[0] == "Well, yes"
    (tmp_path / "in/alice/day1/a.wav").rename(tmp_path / "in/bob/a, b.wav")
    for _ in range(2):
        clips = read()[1]
        assert [clip.speaker for clip in clips] == ["bob", "guest", "bob", "alice", "bob", "bob"]
        assert [clip.text for clip in clips] == texts
    (tmp_path / "in/bob/a, b.wav").rename(tmp_path / "in/alice/day1/a.wav")
    assert [clip.speaker for clip in read()[1]][:3] == ["alice", "guest", "alice"]


def test_folders_name_splits(tmp_path, bursts, read):
    def rows(**flags):
        return [(clip.problem or clip.text, clip.split) for clip in read(**flags)[1]]

    bursts("dev/a.wav", 1), bursts("test/b.wav", 3), bursts("train/c.wav", 2)
    other = ("other_split", None)
    usual = [("take 0", "validation"), ("take 1", "train"), ("take 2", "train"), other]
    assert rows() == usual
    assert rows(split="test") == [("take 3", None), ("take 4", None), ("take 5", None), other, other]
    assert rows() == usual
    (tmp_path / "in/dev/a.wav").rename(tmp_path / "in/test/a.wav")
    assert rows() == [("take 1", None), ("take 2", None), other, other]
    with pytest.raises(UserError, match="no folder"):
        read(split="validation")


def test_only_a_folder_that_names_a_speaker_gives_one(tmp_path, bursts, read):
    first, second = bursts("day1/a.wav", 1), bursts("Jose\u0301/b.wav", 2)
    assert [clip.speaker for clip in read()[1]] == ["Jos\u00e9", "Jos\u00e9", ""]
    first.rename(second.with_name("a.wav")), second.rename(first.with_name("b.wav"))
    assert [clip.speaker for clip in read()[1]] == ["", "", "Jos\u00e9"]


@pytest.mark.parametrize("gains", [[4], [0.5, -0.5]])
def test_clips_are_neither_clipped_nor_cancelled(tmp_path, bursts, read, gains):
    tone = np.repeat([0, 1, 0], [8000, 32000, 8000]) * np.sin(np.arange(48000) / 7 + 0.1)
    soundfile.write(tmp_path / "in/a.wav", tone[:, None] * gains, 8000, "FLOAT")
    [clip] = read()[1]
    [samples] = decode.load(clip.audio).samples
    np.testing.assert_allclose(samples, min(gains[0], 0.99) * tone[6800:41200], atol=1e-5)


def test_two_ranks_transcribe_once(tmp_path, bursts, monkeypatch):
    context = multiprocessing.get_context("fork")
    together, calls = context.Barrier(2), context.Value("i", 0)

    class Whisper(SureOfEnglish):
        batch_size = 1

        def __call__(self, clips):
            with calls.get_lock():
                calls.value += 1
            time.sleep(0.1)  # lets the other rank in, if nothing keeps it out
            return ["Heard"]

    def rank():
        together.wait(60)
        corpus = read_corpus(str(tmp_path / "in"), CorpusConfig(), tmp_path / "work")
        assert [clip.text for clip in corpus.clips] == ["Heard"] * 3

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_, **__: Whisper())
    bursts("a.wav", 3)
    ranks = [context.Process(target=rank, daemon=True) for _ in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert ([process.exitcode for process in ranks], calls.value) == ([0, 0], 3)


@pytest.mark.slow
def test_whisper_hears_a_real_recording(tmp_path, prompts_en, caplog, monkeypatch):
    from transformers.generation import utils

    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    utils.logger.warning_once.cache_clear()
    config = CorpusConfig(whisper_model="openai/whisper-tiny", language="en")
    corpus = read_corpus(str(prompts_en / "audio/agent-alreadyon.flac"), config, tmp_path)
    assert "please enter your agent number" in " ".join(clip.text for clip in corpus.clips).lower()
    assert "deprecated" not in caplog.text
    whisper, clips = transcribe.Transcriber(config.whisper_model, "en"), [decode.Audio(np.zeros((1, 8000), "f"), 8000)]
    whisper(2 * clips)
    assert "attention mask" not in caplog.text


@pytest.mark.slow
def test_a_loop_of_whispers_does_not_stay_in_the_transcript(prompts_en, monkeypatch):
    said = decode.load(AudioRef(str(prompts_en / "audio/auth-thankyou.flac")))
    clips, whisper = (
        [decode.Audio(np.tile(said.samples, 12), said.rate), said],
        transcribe.Transcriber("openai/whisper-tiny", "en"),
    )
    repeated, once = (text.split() for text in whisper(clips))
    assert (2 <= len(repeated) <= 24, len(once)) == (True, 2)
    monkeypatch.setattr(transcribe, "_LONGEST_REPEAT", 0)
    assert len(whisper(clips[:1])[0].split()) > 48


@pytest.mark.slow
def test_what_whisper_invents_is_dropped(tmp_path, prompts_en, monkeypatch):
    """The detector is made to pass everything, as it sometimes passes music."""
    speech = decode.load(AudioRef(str(prompts_en / "audio/agent-alreadyon.flac")))
    seconds = np.arange(5 * speech.rate) / speech.rate
    notes = np.random.default_rng(0).choice([262, 330, 392, 523], 20)[(4 * seconds).astype(int)]
    melody = sum(np.sin(2 * np.pi * notes * n * seconds) / n for n in (1, 2, 3)) * np.exp(-12 * (seconds % 0.25)) / 4
    (tmp_path / "in").mkdir()
    for name, samples in {"a": 0 * seconds, "b": melody, "c": speech.mono()}.items():
        soundfile.write(tmp_path / f"in/{name}.wav", samples, speech.rate)
    monkeypatch.setattr(slicing, "_find_speech", lambda wave, rate, _: [(0, len(wave) / rate)])
    corpus = read_corpus(str(tmp_path / "in"), CorpusConfig(whisper_model="openai/whisper-tiny"), tmp_path / "work")
    assert [clip.problem or "agent" in clip.text for clip in corpus.clips] == ["no_speech", "no_speech", True]


def test_a_language_that_the_model_lacks_is_refused_before_its_weights_load(tmp_path, monkeypatch):
    (tmp_path / "generation_config.json").write_text('{"is_multilingual": true, "lang_to_id": {"<|zh|>": 50260}}')
    for name in "Chinese", "zh-CN", "zh_Hant_TW", "cmn":
        assert transcribe.language_code(str(tmp_path), name) == "zh"
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert transcribe.language_code(f"~/{tmp_path.name}", "zh") == "zh"
    with pytest.raises(UserError, match=r"--data.language is yue, .* does not know Cantonese: give --data.whisper"):
        transcribe.Transcriber(str(tmp_path), "yue")
