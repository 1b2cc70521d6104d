import itertools
import logging
import multiprocessing
import re
import time

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.audio import slicing, transcribe
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0.1, 4), st.floats(0.1, 19)), max_size=30))
def test_a_plan_keeps_all_speech_once(stretches):
    times = list(itertools.accumulate(itertools.chain(*stretches)))
    speech = list(zip(times[::2], times[1::2], strict=True))
    clips = slicing.plan(speech, 1000, 3, 20)
    assert all(sum(a <= start and end <= b for a, b in clips) == 1 for start, end in speech)
    assert all(b - a <= 20 for a, b in clips)


@pytest.fixture
def bursts(tmp_path, monkeypatch):
    """Writes recordings of 4 s bursts, which a stand-in detector takes for speech."""

    def speech(wave, rate, longest):
        return (np.flatnonzero(np.diff(wave != 0, prepend=False, append=False)) / rate).reshape(-1, 2).tolist()

    def write(name, count):
        soundfile.write(tmp_path / "in" / name, np.tile(np.repeat([0, 0.5, 0.5, 0.5, 0.5], 8000), count), 8000)
        return tmp_path / "in" / name

    monkeypatch.setattr(slicing, "_speech", speech)
    (tmp_path / "in").mkdir()
    return write


def test_windows_lose_and_repeat_nothing(bursts):
    starts = [start for start, _ in slicing.slice_recording(AudioRef(str(bursts("a.wav", 300))), 3, 20)]
    assert starts == pytest.approx([0.85 + 5 * n for n in range(300)])


def test_resume_edits_and_changed_recordings(tmp_path, bursts, monkeypatch):
    calls = itertools.count()

    class Whisper:
        batch_size = 1

        def __call__(self, clips):
            if (number := next(calls)) == 1:
                raise KeyboardInterrupt
            return [f"=take {number}"]

    def run():
        corpus = read_corpus(str(tmp_path / "in"), CorpusConfig(), tmp_path / "work")
        return corpus.files[0], [clip.problem or clip.text for clip in corpus.clips]

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_: Whisper())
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


def test_two_ranks_transcribe_once(tmp_path, bursts, monkeypatch):
    context = multiprocessing.get_context("fork")
    together, calls = context.Barrier(2), context.Value("i", 0)

    class Whisper:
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

    monkeypatch.setattr(transcribe, "Transcriber", lambda *_: Whisper())
    bursts("a.wav", 3)
    ranks = [context.Process(target=rank, daemon=True) for _ in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert ([process.exitcode for process in ranks], calls.value) == ([0, 0], 3)


def test_whisper_hears_a_real_recording(tmp_path, prompts_en, caplog, monkeypatch):
    from transformers.generation import utils

    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    utils.logger.warning_once.cache_clear()
    config = CorpusConfig(whisper_model="openai/whisper-tiny", language="en")
    corpus = read_corpus(str(prompts_en / "audio/agent-alreadyon.flac"), config, tmp_path)
    assert "please enter your agent number" in " ".join(clip.text for clip in corpus.clips).lower()
    assert "deprecated" not in caplog.text
