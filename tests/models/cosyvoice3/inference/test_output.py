"""What `synthesize` may replace."""

import json

import av
import numpy as np
import pytest
import soundfile
import xxhash

from tunebook import cli
from tunebook.audio.encode import encode_to
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.inference.output import (
    SUFFIXES,
    OutputFolder,
    check_replaceable,
    write_audio,
    write_pieces,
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
    with av.open(path) as sound:
        tags = {name.lower(): value for name, value in (sound.metadata | sound.streams[0].metadata).items()}
    assert tags["comment"].startswith("Synthetic speech") and tags["genre"] == "Synthetic speech"
    assert soundfile.info(path).frames == len(wave)
    with path.open("wb") as edited:  # an editor keeps the tags
        encode_to(edited, [wave / 2], 24000, suffix[1:], {"comment": tags["comment"]})
    with pytest.raises(UserError, match="has changed since"):
        check_replaceable(path)
    path.write_text("Not audio.")
    with pytest.raises(UserError, match="not written by this command"):
        check_replaceable(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_with_the_first_version_of_the_comment_is_replaced(tmp_path, suffix):
    def write(comment, level=0.5):
        with soundfile.SoundFile(path, "w", 24000, 1) as sound:
            sound.comment = comment
            sound.write(level * np.sin(np.arange(5000) / 9))

    path = tmp_path / f"a{suffix}"
    write("tunebook ")
    with soundfile.SoundFile(path) as sound:
        comment = f"tunebook {xxhash.xxh3_64_hexdigest(sound.read(sound.frames, 'int16').tobytes(), seed=24000)}"
    write(comment)
    check_replaceable(path)
    write(comment, level=0.25)
    with pytest.raises(UserError, match="has changed since"):
        check_replaceable(path)


def test_an_interrupted_stream_can_be_replaced(tmp_path):
    def waves():
        yield np.full(100, 0.5)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_pieces(tmp_path / "a.wav", waves(), 24000, live=True)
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


def test_speech_of_no_length_is_a_file_too(tmp_path):  # as evaluation writes it
    write_audio(tmp_path / "a.wav", np.zeros(0, np.float32), 24000)
    check_replaceable(tmp_path / "a.wav")
    assert soundfile.info(tmp_path / "a.wav").frames == 0
