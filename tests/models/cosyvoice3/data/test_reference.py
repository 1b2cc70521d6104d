"""Against the reference implementation's outputs."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from safetensors.numpy import load_file

from tunebook.audio import features
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.transcripts import encode
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer

pytestmark = pytest.mark.golden


@pytest.fixture
def model(golden):
    return open_folder(str(golden / "tiny-model"))


@pytest.fixture
def batch(golden):
    if not (golden / "parquet").is_dir() or not (golden / "golden/batch.json").is_file():
        pytest.skip("this golden set has no parquet sample")
    names = json.loads((golden / "golden/batch.json").read_text(encoding="utf-8"))["utts"]
    tensors = load_file(golden / "golden/batch.safetensors")
    return {
        name: {
            key: value[row][: tensors[f"{key}_len"][row]] for key, value in tensors.items() if f"{key}_len" in tensors
        }
        for row, name in enumerate(names)
    }


def test_text_tokens(golden, model):
    expected = json.loads((golden / "golden/tokenizer.json").read_text(encoding="utf-8"))
    tokenizer, cases = load_tokenizer(model), expected["cases"]
    assert len(tokenizer) == expected["total_size"]
    assert {tag: tokenizer.convert_tokens_to_ids(tag) for tag in expected["special_ids"]} == expected["special_ids"]
    assert encode([case["text"] for case in cases], tokenizer).to_pylist() == [case["ids"] for case in cases]
    assert [tokenizer.decode(case["ids"], skip_special_tokens=True) for case in cases] == [c["decoded"] for c in cases]


def test_tokens_and_speaker_vector_of_a_recording(golden, model, tmp_path):
    (tmp_path / "metadata.csv").write_text(f"file_name,text\n{golden / 'golden/clip.wav'},Some words.\n")
    [source] = open_sources(SpeechDataConfig(path=(str(tmp_path),), processes=1), model)
    expected = load_file(golden / "golden/frontend.safetensors")
    assert source.clips["speech_tokens"][0].as_py() == expected["speech_tokens"].ravel().tolist()
    np.testing.assert_allclose(source.prepared.speaker_vectors()[0].as_py(), expected["embedding"].ravel(), atol=5e-4)


@pytest.mark.parametrize("reuse", [True, False])
def test_the_batch_made_of_the_parquet_sample(golden, batch, load, by_id, extractions, reuse):
    corpus = load(golden / "parquet/data.list", reuse_tokens=reuse)
    found = by_id(corpus)
    assert set(found) == set(batch)
    assert list(corpus.report["dropped"]) == ["too_short"]
    assert (extractions() == 0) == reuse
    for name, expected in batch.items():
        for part in "instruct", "text", "speech":
            assert getattr(found[name], part).tolist() == expected[f"{part}_token"].tolist()


def test_the_features_of_that_batch(golden, batch):
    for name, expected in batch.items():
        samples, rate = soundfile.read(golden / f"parquet/wav/{name}.wav", dtype="float32", always_2d=True)
        wave = features.resample(torch.from_numpy(samples.mean(1)), rate, 24000)
        wave = torch.nn.functional.pad(wave / max(1, wave.abs().max()), (0, -len(wave) % 960))
        np.testing.assert_allclose(features.log_mel_24k(wave), expected["speech_feat"], atol=1e-2)
        whisper = features.whisper_log_mel(features.resample(wave, 24000, 16000))
        np.testing.assert_allclose(whisper.T, expected["whisper_feat"], atol=1e-2)


def test_written_parquet_equals_the_references(golden, batch, prepare):
    flags = "--parquet", "--data.no-reuse-tokens", "--data.min-seconds", 0.1, "--data.validation-fraction", 0
    [shard] = (prepare(golden / "parquet/data.list", *flags) / "parquet/data.list").read_text().split()
    found, expected = pq.read_table(shard), pq.read_table(golden / "parquet/parquet_000000000.tar")
    assert {field.name: field.type for field in found.schema} == {field.name: field.type for field in expected.schema}
    for name in "utt", "audio_data", "text", "spk", "speech_token", "instruct":
        assert found[name].to_pylist() == expected[name].to_pylist()
    for name in "utt_embedding", "spk_embedding":
        np.testing.assert_allclose(found[name].to_pylist(), expected[name].to_pylist(), atol=5e-4)
