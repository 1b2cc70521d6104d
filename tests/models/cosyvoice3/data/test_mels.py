"""What the flow trains on: mels from the audio or a cache, speaker vectors and draws."""

import json
import pickle
import shutil

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file

from tunebook.audio import decode
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.locate import open_folder


@pytest.fixture
def samples(model, tmp_path):
    def samples(path, *flags, folder=model, cache="cache"):
        flags = [*flags, "--model.train-module", "flow", "--data.path", path, "--data.validation-fraction", 0]
        flags += ["--data.cache-dir", tmp_path / cache, "--data.processes", 1]
        return list(load_data(parse_config(PRESETS, list(map(str, flags))), folder).train.values())[-1]

    return samples


@pytest.fixture
def decodes(monkeypatch):
    calls, real = [], decode.load
    monkeypatch.setattr(decode, "load", lambda ref: calls.append(ref) or real(ref))
    return calls


def epoch(samples, column="mel"):
    built = (samples.build(n, np.random.default_rng(n)) for n in range(len(samples.lengths)))
    return np.concatenate([sample[column] for sample in built]).view(np.float32)


@pytest.mark.golden
def test_mels_and_vectors_are_the_references(golden, samples):
    if not (golden / "parquet").is_dir() or not (golden / "golden/batch.json").is_file():
        pytest.skip("this golden set has no parquet sample")
    names = json.loads((golden / "golden/batch.json").read_text(encoding="utf-8"))["utts"]
    batch = load_file(golden / "golden/batch.safetensors")
    ours = samples(golden / "parquet/data.list", folder=open_folder(str(golden / "tiny-model")))
    assert len(ours.lengths) == len(names)
    for index, count in enumerate(ours.lengths):
        row = names.index(ours.name(index))
        np.testing.assert_allclose(ours.mels[index], batch["speech_feat"][row, : 2 * count], atol=1e-2)
        vector = ours.vectors[index]
        np.testing.assert_allclose(vector / np.linalg.norm(vector), batch["utt_embedding"][row], atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--data.trim-to-mel"]])
def test_frames_are_twice_the_tokens_at_any_length_and_rate(make_clips, samples, flags):
    clips, rng = make_clips(count=0), np.random.default_rng(0)
    for number, rate in enumerate([16000, 22050, 24000, 44100] * 2):
        clips.add(f"{number}.wav", seconds=rng.uniform(1, 1.3), rate=rate)
    found = samples(clips.root, *flags)
    assert epoch(found).shape == (found.lengths.sum(), 2 * 80)


def test_audio_is_decoded_once_if_the_mels_fit_and_each_epoch_if_not(clips, prepare, samples, decodes, capsys):
    prepared = prepare(clips.root)
    decodes.clear()
    cached = [epoch(pickle.loads(pickle.dumps(samples(prepared)))) for _ in range(2)]
    assert len(decodes) == 6
    assert "each epoch" not in capsys.readouterr().out
    fresh = [epoch(samples(prepared, "--flow.mel-cache-gb", 0)) for _ in range(2)]
    assert len(decodes) == 6 + 6 + 2 * 6  # one check, and two epochs
    assert "each epoch decodes" in capsys.readouterr().out
    np.testing.assert_array_equal(cached, fresh)


@pytest.mark.parametrize("sources", [1, 2])
def test_a_set_with_mels_needs_no_audio(make_clips, prepare, samples, tmp_path, sources):
    roots = [make_clips(f"voice{n}", seed=n).root for n in range(sources)]
    expected, prepared = epoch(samples(roots[-1])), prepare(*roots, "--mels")
    for root in roots:
        shutil.rmtree(root)
    moved = prepared.rename(tmp_path / "moved")
    np.testing.assert_array_equal(epoch(samples(moved, cache="empty")), expected)


def test_clips_that_a_looser_filter_adds_come_from_the_audio(clips, prepare, samples, decodes):
    clips.add("long.wav", seconds=3)
    expected, prepared = epoch(samples(clips.root)), prepare(clips.root, "--mels", "--data.max-seconds", 2)
    decodes.clear()
    np.testing.assert_array_equal(epoch(samples(prepared, "--data.max-seconds", 4, cache="empty")), expected)
    assert len(decodes) == 1


def test_a_damaged_mel_is_not_trained_on(clips, prepare, samples):
    prepared = prepare(clips.root, "--mels")
    (shard,) = prepared.glob("mels-1/*/*.arrow")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(UserError, match=r"damaged: delete .*mels-1"):
        epoch(samples(prepared))


@pytest.mark.parametrize("limit", [4, 0])
def test_missing_and_changed_audio_is_named_at_the_start(clips, prepare, samples, limit):
    prepared, flags = prepare(clips.root), ["--flow.mel-cache-gb", limit]
    samples(prepared, *flags)
    sound, rate = soundfile.read(clips.root / "2.wav")
    soundfile.write(clips.root / "2.wav", sound + 1e-8, rate, "FLOAT")  # as another decoder might give it
    samples(prepared, *flags)
    soundfile.write(clips.root / "2.wav", clips.sound(), rate)
    with pytest.raises(UserError, match=r"2\.wav .* has changed since"):
        samples(prepared, *flags)
    (clips.root / "2.wav").write_text("not audio")
    with pytest.raises(UserError, match=r"can no longer be read: .*2\.wav"):
        samples(prepared, *flags)
    for name in "1.wav", "4.wav":
        (clips.root / name).unlink()
    with pytest.raises(UserError, match=r"missing: .*1\.wav and 1 more.*--data.audio-dir"):
        samples(prepared, *flags)


def test_the_speaker_setting_gives_each_clip_its_speakers_mean(make_clips, samples):
    clips = make_clips(count=0)
    for number in range(4):
        clips.add(f"{number}.wav", speaker="ab"[number % 2])
    own, shared = (samples(clips.root, "--flow.speaker-vector", kind) for kind in ("utterance", "speaker"))
    np.testing.assert_allclose(shared.vectors, np.tile(own.vectors.reshape(2, 2, -1).mean(0), (2, 1)), atol=1e-9)
    assert not np.array_equal(epoch(own, "speaker"), epoch(shared, "speaker"))


def test_the_draws_have_their_stated_odds(clips, samples):
    found = samples(clips.root, "--flow.prompt-probability", 0.7, "--flow.chunked-probability", 0.1)
    built = [found.build(0, np.random.default_rng(seed)) for seed in range(1000)]
    prompts = np.array([sample["known"].sum() for sample in built])
    assert prompts.max() == int(0.3 * 2 * found.lengths[0])
    odds = [np.mean([sample[name][0] for sample in built]) for name in ("chunked", "conditioned")]
    time = np.mean([sample["time"].view(np.float32)[0] for sample in built])
    assert [*odds, np.mean(prompts > 0), time] == pytest.approx([0.1, 0.8, 0.67, 0.5], abs=0.04)
