"""`tunebook cosyvoice3 synthesize`, from training runs to audio files."""

import io
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from tests.ranks import train
from tunebook import cli
from tunebook.config.parse import with_document
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models import cosyvoice3
from tunebook.models.cosyvoice3 import Sampling, Synthesizer
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.prompter import Prompter
from tunebook.models.cosyvoice3.modeling.sequence import Layout

LORA = "--preset", "demo", "--training.steps", 2, "--data.validation-fraction", 0, "--lora.enabled"


def synthesize(*flags, model=DEMO):
    source = ["--model.path", model] if model else []
    cli.main(["cosyvoice3", "synthesize", "--sampling.max-ratio", "3", *map(str, [*source, *flags])])


@pytest.fixture(scope="module")
def runs(tmp_path_factory, clip):
    root = tmp_path_factory.mktemp("runs")
    (root / "a.csv").write_text(f"file_name,text,speaker\n{clip},Good morning to you.,alice\n")
    prompts = "--data.instruct", "Read aloud.", "--data.speaker-template", "Speak as {speaker}."
    flags = *LORA, "--data.path", root / "a.csv", "--optimizer.lr", 0.05, *prompts
    lm = train(root / "llm", *flags, "--lora.train-speech-head")
    return lm.folder, train(root / "flow", *flags[:-4], "--model.train-module", "flow").folder


@pytest.mark.launch
def test_a_trained_voice_is_prompted_as_in_training(runs):
    synth = Synthesizer.load(runs[0] / "export")
    config = with_document(CosyVoice3Config(), read_document(runs[0] / "config.yaml"), "config.yaml")
    [source] = open_sources(config.data, cosyvoice3.open_folder(DEMO))
    clip = source.utterances(source.selection.train)[0]
    trained = Layout(6561).build(clip.instruct, clip.text, [])["input_ids"]
    prompter = Prompter(synth.folder)
    [request] = prompter.requests("Good morning to you.", synth.voice("alice"), None, 0, synth.sampling, True)
    assert request.input_ids.tolist() == trained.tolist()
    assert "Read aloud. Speak as alice.<|endofprompt|>" in prompter.tokenizer.decode(trained[1:-1])
    assert synth.voice("alice", reference=True).tokens[:20] == tuple(clip.speech[:20])


@pytest.mark.launch
def test_adapters_equal_their_merged_exports_and_need_their_own_base(runs, demo, tmp_path):
    both = Synthesizer.load(DEMO, [run / "adapter" for run in runs])
    lm, flow = (Synthesizer.load(run / "export") for run in runs)
    voice, options = both.voice(), {"sampling": Sampling(max_ratio=3)}
    assert voice.prompt == lm.voice().prompt != flow.voice().prompt
    assert Synthesizer.load(runs[0] / "export", runs[1] / "adapter").voice().prompt == voice.prompt
    decoded = [synth.decode("Hello.", voice, **options) for synth in (both, lm, demo)]
    assert decoded[0] == decoded[1] != decoded[2]
    mels = [synth.mel([5, 6, 7], voice) for synth in (both, flow, demo)]
    assert torch.allclose(mels[0], mels[1], atol=1e-5) and not torch.allclose(mels[0], mels[2], atol=1e-3)
    for run in runs:
        with pytest.raises(UserError, match=r"was made for builtin:demo, and .* has other weights"):
            Synthesizer.load(run / "export", run / "adapter")

    synthesize("--text", "Hello.", "--output", tmp_path / "a.wav", model=runs[0] / "export")
    synthesize("--text", "Hello.", "--output", tmp_path / "b.wav", "--adapter", runs[0], "--voice", "alice", model=None)
    synthesize("--text", "Hello.", "--output", tmp_path / "c.wav", "--reference", model=runs[0] / "export")
    assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes() != (tmp_path / "c.wav").read_bytes()


@pytest.mark.launch
def test_the_folders_of_a_run_are_told_apart(runs, tmp_path, capsys):
    def speak(*flags, model=None):
        synthesize("--text", "Hi.", "--output", tmp_path / "a.wav", *flags, model=model)

    def move_base(base):
        mark = json.loads((later / "tunebook.json").read_text())
        (later / "tunebook.json").write_text(json.dumps(mark | {"base_model": str(base)}))

    for name, hint in (".", "llm/export"), ("adapter", "as --adapter"), ("checkpoint-2", "export --checkpoint"):
        with pytest.raises(SystemExit, match="2"):
            speak(model=runs[0] / name)
        assert hint in capsys.readouterr().err
    later = shutil.copytree(runs[1] / "adapter", tmp_path / "later")
    move_base(runs[0] / "export")
    speak("--adapter", later, runs[0])
    move_base(tmp_path / "gone")
    with pytest.raises(SystemExit, match="2"):
        speak("--adapter", later)
    assert "which has gone: give that model as --model.path" in capsys.readouterr().err


def test_the_flags_reach_the_synthesizer(demo, clip, tmp_path):
    flags = "--seed", 4, "--speed", 1.5, "--sampling.top-k", 3, "--no-clean", "--prompt-audio", clip
    voice, sampling = demo.clone(clip, "Said."), Sampling(top_k=3, max_ratio=3)
    for extra, instruct in (["--prompt-text", "Said."], None), (["--instruct", "Be sad."], "Be sad."):
        synthesize("--text", "At 5", "--output", tmp_path / "a.flac", *flags, *extra)
        [speech] = demo.speak("At 5", voice, instruct=instruct, seed=4, speed=1.5, sampling=sampling, clean=False)
        wave, rate = soundfile.read(tmp_path / "a.flac")
        assert rate == 24000 and wave == pytest.approx(speech.wave, abs=5e-3)


def test_the_steps_and_the_precision_reach_the_synthesizer(tmp_path):
    synthesize("--text", "At 5", "--output", tmp_path / "a.wav", "--flow-steps", 2, "--precision", "int8")
    wave, same = soundfile.read(tmp_path / "a.wav")[0], []
    for steps, precision in (2, "int8"), (3, "int8"), (2, "fp32"):
        synth = Synthesizer.load(DEMO, flow_steps=steps, precision=precision)
        [speech] = synth.speak("At 5", synth.voice(), sampling=Sampling(max_ratio=3))
        same.append(wave == pytest.approx(speech.wave, abs=1e-4))
    assert same == [True, False, False]


def test_a_stream_is_the_same_in_a_file_and_on_standard_output(tmp_path, capfdbinary):
    flags = "--text", "A sentence of some length, to come in pieces.", "--stream"
    synthesize(*flags, "--output", "-")
    piped = capfdbinary.readouterr().out
    synthesize(*flags, "--output", tmp_path / "a.wav")
    wave, _ = soundfile.read(tmp_path / "a.wav")
    assert len(wave) > 28 * 960 and piped.count(b"Synthetic speech") == 2
    assert np.array_equal(soundfile.read(io.BytesIO(piped))[0], wave)


def test_a_file_of_texts(tmp_path, capsys):
    texts, output = tmp_path / "texts.csv", tmp_path / "out"
    texts.write_text("id;text\n../../up;Hello, you.\nquiet;...\nlast.wav;Bye.\n")
    for _ in range(2):
        synthesize("--text-file", texts, "--output", output, "--batch-size", 2)
    assert "line 3: the text has nothing to say" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*.wav")) == ["last.wav", "up.wav"]
    assert json.loads((output / "synthesized.json").read_text())["files"]["up.wav"]["text"] == "Hello, you."
    synthesize("--text", "Bye.", "--output", output / "mine.wav")
    assert (output / "mine.wav").read_bytes() == (output / "last.wav").read_bytes()

    texts.write_text("id;text\nmine;Other words.\n")
    with pytest.raises(SystemExit):
        synthesize("--text-file", texts, "--output", output)
    assert "mine.wav exists and was not written by this command" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text ?! --output a.wav", "nothing to say"),
        ("--text Hi --output a.wav", "yields no speech"),
        ("--text Hi --output a.wav --stream", "yields no speech"),
        ("--text Hi --output a.wav --voice bob", "no voice bob"),
        ("--text Hi --output a.wav --prompt-audio lost.wav", "lost.wav"),
        ("--text Hi --output a.wav --prompt-text Hi", "--prompt-text has no effect without"),
        ("--text Hi --output a.wav --reference --instruct Sad", "--reference has no effect"),
        ("--text Hi --output a.wav --stream --speed 2", "--speed has no effect"),
        ("--text Hi --output a.wav --sampling.top-p 2", "--sampling.top-p must be"),
        ("--text Hi --output a.wav --flow-steps 0", "--flow-steps must be at least 1"),
        ("--text Hi --output a.wav --adapter .", "lacks adapter_config.json"),
        ("--text Hi --output a.txt", "must be a file whose name ends"),
        ("--text Hi --output link.ogg --prompt-audio mine.ogg", "would replace an input"),
        ("--text Hi --output mine.ogg/a.wav", "cannot write"),
        ("--output a.wav", "give --text or --text-file"),
    ],
)
def test_mistakes(flags, message, clip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "steps", lambda *_: iter([(0, 6562)]))
    (tmp_path / "link.ogg").symlink_to(shutil.copy(clip, "mine.ogg"))
    with pytest.raises(SystemExit, match="2"):
        synthesize(*flags.split())
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.ogg", "mine.ogg"]
    assert (tmp_path / "mine.ogg").read_bytes() == clip.read_bytes()
