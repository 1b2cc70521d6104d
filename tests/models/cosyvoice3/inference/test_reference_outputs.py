"""Each stage of synthesis, and the whole chain, against the reference implementation's outputs."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tunebook.models.cosyvoice3.constants import SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.inference.segmentation import segments
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import read_voices, write_voices
from tunebook.models.cosyvoice3.modeling.loading import empty_vocoder, load_vocoder
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT, load_tokenizer

pytestmark = pytest.mark.golden


def close(ours, theirs, tolerance):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=tolerance, rtol=0)


def facts(golden, name):
    return json.loads((golden / f"golden/{name}.json").read_text())


@pytest.fixture(scope="module")
def lm(golden):
    return load_file(golden / "golden/lm.safetensors")


@pytest.fixture(scope="module")
def hift(golden):
    return load_file(golden / "golden/hift.safetensors")


@pytest.fixture(scope="module")
def chain(golden):
    return load_file(golden / "golden/synthesis.safetensors")


@pytest.fixture(scope="module")
def synth(golden, hift):
    synth = Synthesizer.load(golden / "tiny-model", precision="fp32", flow_steps=10)
    synth.vocoder.noise = hift["noise_table"]
    return synth


@pytest.fixture(scope="module")
def greedy(synth):
    """The reference blocks only the start id before the minimum length."""
    return Sampling(top_k=1, win_size=0, blocked_ids=(synth.folder.speech_token_size,))


def test_vocoder(synth, hift):
    vocoder, mel, source = synth.vocoder, hift["mel"], hift["source"]
    close(vocoder.f0_predictor(mel), hift["f0"], 1e-4)
    close(vocoder.source(hift["f0"]), source, 1e-3)
    close(vocoder.decode(mel, source), hift["wave"], 1e-5)
    close(vocoder(mel), hift["wave"], 1e-3)
    close(vocoder(mel[:, :30], final=False), hift["partial.wave"], 1e-3)
    close(vocoder.decode(hift["loud.mel"], source[: len(hift["loud.wave"])]), hift["loud.wave"], 1e-3)


def test_vocoder_has_the_published_keys_and_shapes(golden, tmp_path):
    shutil.copy(golden / "real-config.yaml", tmp_path / SETTINGS)
    state = empty_vocoder(ModelFolder(tmp_path, tmp_path / "llm.pt")).state_dict()
    published = json.loads((golden / "real-shapes.json").read_text())["hift.pt"]
    assert {name: list(tensor.shape) for name, tensor in state.items()} == published


def test_vocoder_takes_the_older_names(golden, hift, synth, tmp_path):
    shutil.copy(golden / "tiny-model" / SETTINGS, tmp_path)
    old = {
        "generator." + name.replace("parametrizations.weight.original0", "weight_g"): tensor
        for name, tensor in torch.load(golden / "tiny-model/hift.pt").items()
    }
    torch.save(
        {k.replace("parametrizations.weight.original1", "weight_v"): v for k, v in old.items()}, tmp_path / "hift.pt"
    )
    vocoder = load_vocoder(ModelFolder(tmp_path, tmp_path / "llm.pt"), torch.device("cpu"))
    close(vocoder.decode(hift["mel"], hift["source"]), hift["wave"], 1e-5)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_greedy_tokens(synth, lm, greedy, batch_size):
    names, requests = ["zero_shot", "instruct", "max_len", "early_stop"], []
    for name in names:
        prompt, text, speech = (lm[f"greedy.{name}.{part}"] for part in ("prompt_text", "text", "prompt_speech"))
        row = Layout(synth.folder.speech_token_size).build(prompt.numpy(), text.numpy(), speech.numpy())
        requests.append(decoding.Request(row["input_ids"], row["is_speech"], 2 * len(text), 20 * len(text), [0]))
    heard = []
    with synth.lm.llm_decoder.register_forward_hook(lambda _, inputs, output: heard.append(output)):
        next(decoding.steps(synth.decoder, requests, greedy))
    first = heard[0].log_softmax(-1)
    first[:, greedy.blocked_ids] = -1e30
    results = decoding.decode(synth.decoder, requests, greedy, batch_size)
    for name, result, scores in zip(names, results, first, strict=True):
        assert result.tokens == lm[f"greedy.{name}.tokens"].tolist()
        assert (result.stop_id or -1) == lm[f"greedy.{name}.stop_id"].item()
        close(scores, lm[f"greedy.{name}.first_logprob"], 1e-4)


def test_sampling_and_silent_tokens(synth, lm, golden):
    cases = [key.removesuffix(".logprob") for key in lm if key.startswith("sampling.") and key.endswith(".logprob")]
    assert cases
    for case in cases:
        ids, weights = synth.sampling.candidates(lm[f"{case}.logprob"].softmax(-1)[None])
        assert ids[weights > 0].tolist() == lm[f"{case}.candidates"].tolist()
    known = facts(golden, "lm")
    for case in known["repetition_cases"]:
        recent = torch.tensor([case["history"][-synth.sampling.win_size :]])
        assert synth.sampling.repeats(torch.tensor([[case["first_draw"]]]), recent).item() == case["redraws"]
    assert sorted(decoding.SILENT_TOKENS) == known["silent"]["silent_tokens"]
    assert list(decoding.thin_silence(known["silent"]["decoded"])) == known["silent"]["kept"]


def test_long_texts_are_cut_where_cosyvoice_cuts_them(synth, golden):
    tokenizer = load_tokenizer(synth.folder)
    cases = [case for case in facts(golden, "tokenizer")["normalize_cases"] if len(case["segments"]) > 1]
    assert cases
    for case in cases:
        assert segments(case["text"], lambda text: len(tokenizer.encode(text))) == case["segments"]


@pytest.mark.parametrize("mode", ["zero_shot", "stored", "instruct", "cross_lingual", "sft"])
def test_whole_chain(synth, golden, chain, greedy, mode):
    stored, known = read_voices(golden / "golden/spk2info.pt"), facts(golden, "synthesis")
    clip, transcript = golden / "golden/clip.wav", known["zero_shot"]["prompt_text"].partition(END_OF_PROMPT)[2]
    voices = {"stored": stored["cloned_voice"], "sft": stored["sft_voice"], "cross_lingual": synth.clone(clip)}
    voice, mode = voices.get(mode) or synth.clone(clip, transcript), mode.replace("stored", "zero_shot")
    # As a user types it: without the opening and the marker.
    instruct = known[mode]["prompt_text"].partition(". ")[2].removesuffix(END_OF_PROMPT) if mode == "instruct" else None
    [speech] = synth.speak([known[mode]["text"]], voice, instruct=instruct, sampling=greedy, clean=False)
    assert speech.tokens == chain[f"{mode}.tokens"].tolist()
    close(synth.mel(speech.tokens, voice), chain[f"{mode}.mel"], 5e-4)
    close(synth.vocoder(chain[f"{mode}.mel"]), chain[f"{mode}.wave"], 1e-3)
    close(speech.wave, chain[f"{mode}.wave"], 5e-2)
    if "speed" in known[mode]:
        close(synth.mel(speech.tokens, voice, speed=known[mode]["speed"]), chain[f"{mode}.mel_speed"], 5e-4)


def test_streaming(synth, golden, chain, monkeypatch):
    voice, count = synth.clone(golden / "golden/clip.wav"), chain["stream.prompt_len"].item()
    voice = dataclasses.replace(voice, tokens=voice.tokens[:count], mel=voice.mel[: 2 * count])
    monkeypatch.setattr(decoding, "steps", lambda *_: ((0, token) for token in chain["stream.tokens"].tolist()))
    mels = []
    with synth.vocoder.register_forward_pre_hook(lambda _, inputs: mels.append(inputs[0])):
        pieces = [piece.wave for piece in synth.stream("Any text.", voice)]
    assert [len(piece) for piece in pieces] == chain["stream.piece_lengths"].tolist()
    close(mels[-1], chain["stream.mel"], 5e-4)
    close(np.concatenate(pieces), chain["stream.wave"], 5e-2)


def test_voices_are_written_as_the_reference_writes_them(synth, golden, tmp_path):
    theirs = torch.load(golden / "golden/spk2info.pt")
    cloned = synth.clone(golden / "golden/clip.wav", facts(golden, "synthesis")["zero_shot"]["prompt_text"])
    write_voices(tmp_path / "spk2info.pt", read_voices(golden / "golden/spk2info.pt") | {"cloned_voice": cloned})
    torch.testing.assert_close(torch.load(tmp_path / "spk2info.pt"), theirs, atol=2e-3, rtol=0)
