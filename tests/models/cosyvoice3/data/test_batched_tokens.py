"""The accelerators' way of extracting tokens, run on the CPU. onnxruntime, one clip at a time, is the oracle."""

import numpy as np
import onnxruntime
import pytest
import torch

from benchmarks.extraction_graphs import write_tokenizer
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.modeling import frontend, speech_tokenizer
from tunebook.models.cosyvoice3.modeling.frontend import CHECKED_CLIPS, Frontend
from tunebook.models.cosyvoice3.modeling.speech_tokenizer import SpeechTokenizer

CPU = torch.device("cpu")
# Every remainder of 4, clips shorter than the convolution over the values, and the longest.
FRAMES = 150, 37, 402, 99, 3, 4, 5, 6, 61, 3000, 123, 280


@pytest.fixture
def mels():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((128, frames), np.float32) for frames in FRAMES]


@pytest.fixture
def published(model):
    write_tokenizer(model.root / SPEECH_TOKENIZER, width=128, layers=2)
    return model


@pytest.fixture
def accelerate(monkeypatch):
    """Call it to take the CPU for an accelerator. It returns the list that the sizes of torch's batches go to."""

    def start():
        sizes, real = [], SpeechTokenizer._encode
        monkeypatch.setattr(frontend, "ACCELERATORS", ("cpu",))
        monkeypatch.setitem(frontend._PROVIDERS, "cpu", frontend._PROVIDERS["cuda"])
        monkeypatch.setattr(SpeechTokenizer, "_encode", lambda self, mels: sizes.append(len(mels)) or real(self, mels))
        return sizes

    return start


def lists(tokens):
    return [row.tolist() for row in tokens]


def test_a_batch_of_unequal_clips_gives_the_tokens_of_each_alone(published, mels, accelerate, monkeypatch):
    alone, sizes = lists(Frontend(published).tokenize(mels)), accelerate()
    assert len({token for row in alone for token in row}) > 500
    monkeypatch.setattr(speech_tokenizer, "_BATCH_TIE", 0)  # or a second run could hide a fault of the batch
    with torch.autocast("cpu", torch.bfloat16):
        assert lists(Frontend(published, CPU).tokenize(mels)) == alone
    assert sizes == [CHECKED_CLIPS, len(mels) - CHECKED_CLIPS]


def test_a_near_tie_is_decided_by_the_clip_alone(published, mels, monkeypatch):
    def encode(mels):  # a batch rounds the first digit of the clip of 37 frames up
        first = [0.5 + (1e-6 if len(mels) > 1 else -1e-6) if mel.shape[1] == 37 else 0.9 for mel in mels]
        return [np.array([[value, *[-0.9] * 7]]) for value in first]

    network = SpeechTokenizer(published.root / SPEECH_TOKENIZER, CPU)
    monkeypatch.setattr(network, "_encode", encode)
    assert lists(network(mels[:3])) == [[2], [1], [2]]


def test_prompts_move_to_the_device_after_the_first_few(published, accelerate):
    waves = torch.randn(CHECKED_CLIPS + 2, 8000, generator=torch.Generator().manual_seed(0))
    alone, sizes = lists(map(Frontend(published).speech_tokens, waves)), accelerate()
    assert lists(map(Frontend(published, CPU).speech_tokens, waves)) == alone
    assert sizes == [CHECKED_CLIPS, 1, 1]


def test_a_graph_that_torch_does_not_reproduce_gets_no_batches(model, mels, accelerate, monkeypatch, capsys):
    write_tokenizer(model.root / SPEECH_TOKENIZER, width=128, layers=2, rope_theta=100)
    alone, sizes = lists(Frontend(model).tokenize(mels)), accelerate()
    monkeypatch.setattr(frontend, "_SMALL_BYTES", 0)
    assert lists(Frontend(model, CPU).tokenize(mels)) == alone
    assert sizes == [CHECKED_CLIPS]
    assert "torch gives other tokens than its graph): install onnxruntime-gpu" in capsys.readouterr().err


def test_another_network_stays_on_the_cpu_unless_a_device_is_named(model, mels, accelerate, capsys):
    alone, sizes = lists(Frontend(model).tokenize(mels)), accelerate()
    assert lists(Frontend(model, CPU).tokenize(mels)) == alone
    assert not sizes and not capsys.readouterr().err
    with pytest.raises(UserError, match=r"--data.extract-on is cpu, but .*it is not the published network"):
        Frontend(model, CPU, insist=True).tokenize(mels)


def test_another_network_gets_onnxruntimes_provider_on_this_ranks_card(model, mels, monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def start(path, options, providers, **_):
        asked.extend(providers)
        return real(path, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", start)
    with pytest.raises(UserError, match="CUDAExecutionProvider did not start"):
        Frontend(model, torch.device("cuda", 3), insist=True).tokenize(mels)
    assert [(name, options.get("device_id")) for name, options in asked][1:] == [("CUDAExecutionProvider", 3)]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_corpus_is_prepared_as_on_the_cpu(published, make_clips, load, by_id, accelerate, tmp_path, processes):
    clips = make_clips(count=0)
    for number in range(36):
        clips.add(f"{number}.wav", seconds=1.1 + 0.037 * number, rate=(16000, 22050)[number % 2])
    (clips.root / "7.wav").write_bytes(b"no sound")
    plain, sizes = load(clips.root), accelerate()
    batched = load(clips.root, processes=processes, cache_dir=str(tmp_path / "other"))
    assert max(sizes) == 32 - CHECKED_CLIPS
    assert len(by_id(plain)) == 35 and batched.fingerprint == plain.fingerprint
    assert batched.report["dropped"] == plain.report["dropped"]
    for name, wanted in by_id(plain).items():
        np.testing.assert_array_equal(by_id(batched)[name].speech, wanted.speech)
