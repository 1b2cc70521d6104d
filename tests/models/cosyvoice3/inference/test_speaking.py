"""The Python API on the demo model, which has no vocoder."""

import contextlib
import copy
import dataclasses
import shutil

import numpy as np
import pytest
import torch

from tests.dispatch_guard import Guard
from tunebook.audio import decode
from tunebook.audio.features import MEL_RATE, log_mel_24k, resample
from tunebook.audio.griffin_lim import griffin_lim
from tunebook.device.inference import for_inference
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import Sampling, Synthesizer, Voice, open_folder
from tunebook.models.cosyvoice3.config.synthesis import synthesis_precision
from tunebook.models.cosyvoice3.inference import decoding, synthesizer
from tunebook.models.cosyvoice3.inference.prompter import Prompter
from tunebook.models.cosyvoice3.inference.voices import read_prompt, read_voices, write_voices
from tunebook.models.cosyvoice3.modeling.flow import Utterance
from tunebook.models.cosyvoice3.modeling.flow_stream import Past
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder, VocoderConfig

BRIEF = Sampling(max_ratio=3)
USUAL, MARKER = "You are a helpful assistant.", "<|endofprompt|>"


def test_a_text_sounds_the_same_alone_and_in_a_batch_but_not_with_another_seed(demo, clip):
    voices, texts = [demo.clone(clip, "Some words."), demo.voice(), demo.voice()], ["Good day.", "?!", "Fine, thanks."]
    together = demo.speak(texts, voices, sampling=BRIEF)
    for text, voice, speech in zip(texts, voices, together, strict=True):
        [alone] = demo.speak(text, voice, sampling=BRIEF)
        assert np.array_equal(alone.wave, speech.wave) and len(speech.wave) == 960 * len(speech.tokens)
    assert [bool(speech.seconds) for speech in together] == [True, False, True]
    assert demo.decode(texts[:1], voices[0], sampling=BRIEF, seed=1) != [together[0].segments]
    assert len(demo.render(together[0].tokens, voices[0], speed=2)) == len(together[0].wave) // 2


@pytest.mark.parametrize(
    ("text", "instruct", "prompt", "hears_clip"),
    [
        ("Hi.", None, f"{USUAL}{MARKER}Said.Hi.", True),
        (f"{USUAL}{MARKER}Hi.", None, f"{USUAL}{MARKER}Said.Hi.", True),
        ("Hi.", "Be sad.", f"{USUAL} Be sad.{MARKER}Hi.", False),
        ("Hi.", f"{USUAL} Be sad.", f"{USUAL} Be sad.{MARKER}Hi.", False),
        ("Hi.", f"Be sad.{MARKER}", f"Be sad.{MARKER}Hi.", False),
        (f"Be sad.{MARKER}Hi.", None, f"Be sad.{MARKER}Hi.", False),
    ],
)
def test_the_prefix_holds_one_instruction_however_it_is_given(demo, clip, text, instruct, prompt, hears_clip):
    prompter, voice = Prompter(demo.folder), demo.clone(clip, "Said.")
    [request] = prompter.requests(text, voice, instruct, 0, BRIEF, True)
    assert prompter.tokenizer.decode(request.input_ids[~request.is_speech]) == prompt
    assert tuple(request.input_ids[request.is_speech][2:]) == voice.tokens * hears_clip


def test_each_segment_of_a_long_text_has_the_instruction(demo):
    prompter, sentence = Prompter(demo.folder), "This one goes on [breath] for a while."
    requests = prompter.requests(f"Be sad.{MARKER}" + f"{sentence} " * 20, demo.voice(), None, 0, BRIEF, True)
    prompts = [prompter.tokenizer.decode(request.input_ids[~request.is_speech]) for request in requests]
    assert len(prompts) > 2 and "".join(prompts).count(sentence) == 20
    assert all(prompt.startswith(f"Be sad.{MARKER}{sentence}") and prompt.endswith(sentence) for prompt in prompts)


def test_pieces_arrive_while_the_lm_is_decoding(demo, monkeypatch):
    sampling, drawn, steps = Sampling(min_ratio=30, max_ratio=30), [], decoding.steps
    [whole] = demo.decode("Hello.", demo.voice(), sampling=sampling)
    monkeypatch.setattr(decoding, "steps", lambda *given: (drawn.append(step) or step for step in steps(*given)))
    pieces = [(len(drawn), piece) for piece in demo.stream("Hello.", demo.voice(), sampling=sampling)]
    assert [count for count, _ in pieces][:2] == [28, 78] and len(drawn) > 78
    assert pieces[-1][1].segments == whole and pieces[-1][1].hit_limit
    assert sum(len(piece.wave) for _, piece in pieces) == 960 * len(whole[0].tokens)


def test_griffin_lim_gives_the_mel_back_whole_and_streamed(clip):
    mel = log_mel_24k(resample(*read_prompt(clip), MEL_RATE))[:80].T
    first = griffin_lim(mel[:, :40], final=False)
    whole, streamed = griffin_lim(mel), griffin_lim(mel, known=first)
    assert len(first) and torch.equal(streamed[: len(first)], first)
    assert torch.equal(whole, griffin_lim(mel)) and not torch.equal(whole, griffin_lim(mel, seed=1))
    for wave in whole, streamed:
        assert (log_mel_24k(wave).T.exp() - mel.exp()).norm() < 0.08 * mel.exp().norm()
    assert len(griffin_lim(mel[:, :1])) == 480


def test_only_a_model_that_describes_a_vocoder_is_said_to_lack_it(demo, tmp_path, capsys):
    synthesizer._mention_griffin_lim.cache_clear()
    assert Synthesizer(demo.folder).vocoder is griffin_lim and not capsys.readouterr().err
    root = shutil.copytree(demo.folder.root, tmp_path / "model")
    with (root / "cosyvoice3.yaml").open("a") as file:
        file.write("hift:\n    base_channels: 512\n")
    assert Synthesizer(open_folder(str(root))).vocoder is griffin_lim and "has no hift.pt" in capsys.readouterr().err


def test_the_vocoder_streams_the_same_samples_and_keeps_transforms_off_the_device():
    torch.manual_seed(0)
    vocoder, mel = Vocoder(VocoderConfig(base_channels=16, cond_channels=8)), torch.randn(80, 20)
    whole, early = vocoder.place(torch.device("cpu"))(mel), vocoder(mel[:, :15], final=False)
    assert whole.std() > 1e-3
    torch.testing.assert_close(early, whole[: 480 * 7], atol=1e-5, rtol=0)

    with Guard() as guard:
        vocoder.spectrum(mel, torch.zeros(18, 20 * 120 + 1))
    assert any("conv" in name for name in guard.seen)
    vocoder.place(torch.device("meta"))
    on_host = {name.partition(".")[0] for name, parameter in vocoder.named_parameters() if parameter.is_cpu}
    assert on_host == {"f0_predictor", "m_source"}


def test_the_vocoder_streams_without_its_past_and_pads_without_effect(monkeypatch):
    torch.manual_seed(0)
    vocoder, mel = Vocoder(VocoderConfig(base_channels=16, cond_channels=8)), torch.randn(80, 130)
    vocoder.f0_predictor.classifier.weight.data *= 1000  # some frames are then voiced
    whole, wave, pitches, lengths = vocoder.place(torch.device("cpu"))(mel), None, [], []
    monkeypatch.setattr("tunebook.models.cosyvoice3.modeling.vocoder._padding", lambda mel: 5)
    for module in vocoder.f0_predictor, vocoder.conv_pre:
        module.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    for end in 6, 50, 70, 90, 110, 130:
        wave = vocoder(mel[:, :end], final=end == 130, known=wave, pitches=pitches)
    torch.testing.assert_close(wave, whole, atol=1e-5, rtol=0)
    assert (torch.cat(pitches) > 10).any() and lengths[-2:] == lengths[-4:-2] and max(lengths) < 70


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.01), ("int8", 0.02)])
def test_segments_share_rows_of_the_flow_in_any_precision(demo, clip, precision, error):
    voices, tokens = [demo.clone(clip), demo.voice(), demo.voice(), demo.voice()], [[7, 8], [], [9] * 30, [5] * 190]
    exact, ours = (Synthesizer(demo.folder, precision=each, flow_steps=2) for each in ("fp32", precision))
    exact.vocoder = ours.vocoder = torch.flatten
    ours._row_tokens, rows = 200, []
    with ours.flow.decoder.estimator.register_forward_pre_hook(lambda _, given: rows.append(given[3].lengths)):
        together = list(ours.render_batch(tokens, voices))
    assert [len(lengths) // 2 for lengths in rows[::2]] == [2, 1]
    together, alone = np.concatenate(together), np.concatenate(list(map(exact.render, tokens, voices)))
    assert np.linalg.norm(together - alone) < error * np.linalg.norm(alone)
    assert precision == "fp32" or not np.allclose(together, alone, atol=1e-5, rtol=0)


def test_the_flow_stays_on_its_device_in_bf16(demo, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    flow = for_inference(copy.deepcopy(demo.flow).to("meta"), "bf16", ("attn", "ff"))
    utterances, past = [Utterance([7] * count, [], [], np.ones(192)) for count in (28, 53)], Past(1 << 30)
    mels = flow.generate_batch(utterances, steps=1)
    mels += [flow.generate(*each, chunked=True, final=False, steps=1, past=past) for each in utterances]
    assert [(mel.is_meta, mel.dtype, mel.shape[1]) for mel in mels] == [
        (True, torch.float32, n) for n in (56, 106, 50, 100)
    ]
    assert {tensor.dtype for tensor in past.tensors if tensor.ndim == 4} == {torch.bfloat16}


def test_a_network_that_was_passed_in_speaks_with_its_newest_weights(demo):
    lm = copy.deepcopy(demo.lm)
    synth = Synthesizer(demo.folder, lm=lm, precision="int8")
    before = synth.decode("Hi.", demo.voice(), sampling=BRIEF)
    lm.model.layers[0].mlp.down_proj.weight.data *= 100
    assert synth.decode("Hi.", demo.voice(), sampling=BRIEF) != before
    assert demo.decoder is demo.decoder


@pytest.mark.parametrize(
    ("wanted", "has_bf16", "expected"),
    [
        ("auto", True, "bf16"),
        ("auto", False, "fp32"),
        ("fp32", True, "fp32"),
        ("bf16", False, None),
        ("int8", True, None),
    ],
)
def test_a_card_speaks_in_bf16_if_it_can(wanted, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    with contextlib.nullcontext() if expected else pytest.raises(UserError, match="does not run on this cuda"):
        assert synthesis_precision(wanted, torch.device("cuda")) == expected


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"flow_steps": 0}, {"flow_steps": 2.5}])
def test_a_useless_setting_is_refused(demo, options):
    with pytest.raises(UserError, match="must be"):
        Synthesizer(demo.folder, **options)


def test_the_flow_generates_with_nothing_that_an_npu_lacks(demo, clip):
    voice = demo.clone(clip)
    assert demo.flow is not None  # loaded outside the guard
    with Guard():
        assert demo.mel([7, 8, 9], voice).shape == (80, 6)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.full((1, 32000), 0.1), 16000, "is silent"),
        (np.sin(np.arange(16000 * 31))[None], 16000, "lasts 31.00 s"),
        (np.sin(np.arange(100))[None], 16000, "lasts 0.01 s"),
        (np.sin(np.arange(16000))[None], 8000, "8000 Hz"),
    ],
)
def test_a_useless_prompt_is_refused(demo, samples, rate, message):
    with pytest.raises(UserError, match=message):
        demo.clone(decode.Audio(samples.astype(np.float32), rate))


def test_stored_voices(demo, clip, tmp_path):
    path, vector = tmp_path / "spk2info.pt", np.arange(192.0)
    torch.save({"theirs": {"embedding": torch.ones(1, 192), "extra": torch.ones(1)}}, path)
    prompter = Prompter(demo.folder)
    voices = {
        "alice": dataclasses.replace(demo.clone(clip, f"As Alice.{MARKER}Said."), speaker=vector, trained=True),
        "bare": Voice(speaker=vector, prompt=tuple(prompter.tokenizer.encode(f"As Alice.{MARKER}")), trained=True),
        "copy": demo.clone(clip, "Said."),
    }
    write_voices(path, voices, keep=path)
    entries = torch.load(path, weights_only=True)
    assert entries["alice"].keys() == {"embedding", *entries["copy"]} and "extra" in entries["theirs"]

    synth = Synthesizer(demo.folder)
    synth.voices = read_voices(path)
    plain, prompted = synth.voice("alice"), synth.voice("alice", reference=True)
    bare = synth.voice("bare")
    assert (plain.prompt, plain.speaker.tolist()) == (bare.prompt, vector.tolist())
    heard = [prompter.requests("Hi.", v, None, 0, BRIEF, True)[0].input_ids.tolist() for v in (plain, bare, prompted)]
    mels = [synth.mel([7, 8], voice) for voice in (plain, prompted, bare)]
    assert heard[0] == heard[1] != heard[2] and mels[0].equal(mels[1]) and not mels[0].equal(mels[2])
    assert prompted.prompt == voices["alice"].prompt and torch.equal(prompted.mel, synth.voice("copy").mel)
    for arguments, message in [(["alise"], "mean alice"), ([], "alice, bare, copy"), (["bare", True], "no clip")]:
        with pytest.raises(UserError, match=message):
            synth.voice(*arguments)
    torch.save({"odd": {"pitch": torch.ones(1)}}, path)
    with pytest.raises(UserError, match="odd is neither"):
        read_voices(path)
