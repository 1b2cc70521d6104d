"""What `synthesize` may replace."""

import json

import numpy as np
import pytest
import soundfile

from tunebook import cli
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.inference.output import (
    SUFFIXES,
    OutputFolder,
    check_replaceable,
    stream_audio,
    write_audio,
)


@pytest.mark.parametrize("flags", ["--text-file a.txt --output out", "--text Hi. --output out/0001.wav"])
def test_a_recording_saved_over_the_speech_survives(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("Hi.")
    command = ["cosyvoice3", "synthesize", "--model.path", DEMO, "--sampling.max-ratio", "3", *flags.split()]
    for _ in range(2):
        cli.main(command)
    path = tmp_path / "out/0001.wav"
    soundfile.write(path, np.zeros(soundfile.info(path).frames), 24000)
    recording = path.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        cli.main(command)
    assert "0001.wav exists and was not written by this command" in capsys.readouterr().err
    assert path.read_bytes() == recording


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_speech_as_it_was_synthesized_is_replaced(tmp_path, suffix):
    path, wave = tmp_path / f"a{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, 30000)
    path.touch()  # as mktemp leaves it
    check_replaceable(path)
    write_audio(path, wave, 24000)
    check_replaceable(path)
    with soundfile.SoundFile(path) as sound:
        tag = sound.comment
    with soundfile.SoundFile(path, "w", 24000, 1) as edited:  # an editor keeps the tags
        edited.comment = tag
        edited.write(wave / 2)
    with pytest.raises(UserError, match="has changed since"):
        check_replaceable(path)


def test_an_interrupted_stream_can_be_replaced(tmp_path):
    def waves():
        yield np.full(100, 0.5)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stream_audio(tmp_path / "a.wav", waves(), 24000)
    check_replaceable(tmp_path / "a.wav")
    assert soundfile.read(tmp_path / "a.wav")[0].tolist() == [0.5] * 100


def test_a_listed_file_with_no_tag_is_known_by_its_length(tmp_path):
    listing = {"format": 1, "files": {"a.wav": {"text": "Hi.", "seconds": 0.04, "cut_off": False}}}
    (tmp_path / "synthesized.json").write_text(json.dumps(listing))
    soundfile.write(tmp_path / "a.wav", np.zeros(960), 24000)
    OutputFolder(tmp_path, ["a.wav"], [])
    soundfile.write(tmp_path / "a.wav", np.zeros(961), 24000)
    with pytest.raises(UserError, match="not written by this command"):
        OutputFolder(tmp_path, ["a.wav"], [])
