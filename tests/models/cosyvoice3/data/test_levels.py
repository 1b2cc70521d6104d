"""Channels that would cancel, and floats above full scale."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

from tunebook.audio import decode
from tunebook.config.parse import parse_config
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.data import extract, store
from tunebook.models.cosyvoice3.inference.voices import read_prompt


def inverted(sound):
    return np.stack([sound, np.random.default_rng(0).normal(0, 1e-3, len(sound)) - 0.98 * sound], axis=1)


def test_an_inverted_channel_gives_the_speech(make_clips, prepare):
    clips = make_clips(count=0)
    clips.add("stereo.wav", samples=inverted(clips.sound()))
    left = soundfile.read(clips.root / "stereo.wav", dtype="float32")[0][:, 0]
    output = prepare(clips.root, "--parquet")
    assert store.map_table(output / store.CLIPS)["sound_hash"][0].as_py() == extract.sound_hash(left.copy(), 16000)
    [row] = pq.read_table((output / "parquet/data.list").read_text().strip()).to_pylist()
    np.testing.assert_allclose(soundfile.read(io.BytesIO(row["audio_data"]))[0], left, atol=1e-4)
    np.testing.assert_array_equal(read_prompt(clips.root / "stereo.wav")[0], left)


@pytest.mark.parametrize("gains", [[[1, 0], [1, 0]], [[1, 0], [0, 0]], [[1, 0], [0, 1]], [[1, 0], [-0.1, 0]]])
def test_channels_that_do_not_cancel_are_averaged(gains):
    samples = (gains @ np.random.default_rng(0).normal(0, 0.1, (2, 16000))).astype(np.float32)
    np.testing.assert_array_equal(decode.Audio(samples, 16000).mono(), samples.mean(0))


def test_floats_above_full_scale_are_clipped_only_if_their_tops_are_flat(make_clips, load, by_id):
    clips = make_clips(count=3)
    soundfile.write(clips.root / "0.wav", 12 * clips.sound(), 16000, "FLOAT")
    soundfile.write(clips.root / "1.wav", (12 * clips.sound()).clip(-2, 2), 16000, "FLOAT")
    assert sorted(name[0] for name in by_id(load(clips.root, max_clipping=0.001))) == ["0", "2"]


def test_a_set_whose_channels_were_averaged_still_trains_the_flow(make_clips, prepare, model, tmp_path, monkeypatch):
    """Its tokens are those of the mean, so its mels must be too."""

    def mel(path):
        flags = ["--model.train-module", "flow", "--data.path", path, "--data.cache-dir", tmp_path / path.name / "c"]
        [samples] = load_data(parse_config(PRESETS, list(map(str, flags))), model).train.values()
        return samples.mels[0]

    stereo, mean = make_clips("stereo", count=0), make_clips("mean", count=1)
    stereo.add("0.wav", samples=inverted(stereo.sound()))
    soundfile.write(mean.root / "0.wav", soundfile.read(stereo.root / "0.wav")[0].mean(1), 16000, "FLOAT")
    with monkeypatch.context() as patch:
        patch.setattr(decode.Audio, "channels_cancel", lambda _: False)
        output = prepare(stereo.root)
    manifest = json.loads((output / store.MANIFEST).read_text())
    del manifest["extraction"]
    (output / store.MANIFEST).write_text(json.dumps(manifest))
    np.testing.assert_array_equal(mel(output), mel(prepare(mean.root, output=tmp_path / "mean-set")))
