import csv
import shutil

import numpy as np
import pytest
import soundfile
import torch

from tests.ranks import refusal, train
from tunebook import cli
from tunebook.models.cosyvoice3.commands import synthesize
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.inference.voices import clone_voice, read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer

pytestmark = pytest.mark.launch

RUN = ["--preset", "demo", "--training.steps", 1, "--data.validation-fraction", 0]


def write_clips(folder):
    """Of one unnamed speaker. Only the last is clean and of a good length."""
    folder.mkdir()
    with (demo_clips() / "metadata.csv").open() as file:
        rows = list(csv.DictReader(file))[:8:2]
    texts, waves = [row["text"] for row in rows], [soundfile.read(demo_clips() / row["file_name"]) for row in rows]
    rate, waves = waves[0][1], [wave for wave, _ in waves]
    clips = {
        "short": (texts[0], waves[0][: 2 * rate]),
        "clipped": (f"{texts[0]} {texts[1]}", np.clip(20 * np.concatenate(waves[:2]), -1, 1)),
        "tagged": (f"{texts[1]} [gasp] {texts[2]}", 0.5 * np.concatenate(waves[1:3])),
        "good": (f"{texts[2]} {texts[3]}", 0.5 * np.concatenate(waves[2:])),
    }
    for name, (text, wave) in clips.items():
        soundfile.write(folder / f"{name}.wav", wave, rate)
        (folder / f"{name}.txt").write_text(text)


def test_a_voice_has_the_mean_vector_and_the_best_clip_also_once_the_recordings_have_gone(tmp_path):
    write_clips(clips := tmp_path / "alice")
    folder = open_folder(DEMO)
    tools = Frontend(folder), load_tokenizer(folder)
    cloned = {
        path.stem: clone_voice(path, path.with_suffix(".txt").read_text(), *tools) for path in clips.glob("*.wav")
    }

    def check(model, name):
        voices = read_voices(model / "spk2info.pt")
        assert list(voices) == [name]
        voice, mean = voices[name], torch.stack([clip.speaker for clip in cloned.values()]).mean(0)
        assert (voice.trained, voice.prompt, voice.tokens) == (True, cloned["good"].prompt, cloned["good"].tokens)
        torch.testing.assert_close((voice.speaker, voice.mel), (mean, cloned["good"].mel), atol=1e-4, rtol=1e-4)

    prepared = tmp_path / "bob"
    cli.main(["cosyvoice3", "prepare", "--model.path", DEMO, "--data.path", str(clips), "--output", str(prepared)])
    flags = [*RUN, "--data.path", prepared, "--lora.enabled"]
    run = train(tmp_path / "out", *flags).folder
    check(run / "export", "bob")
    check(run / "adapter", "bob")

    shutil.rmtree(clips)
    train(run, *flags, "--training.steps", 2, "--export.voice-name", "Alice B.", "--export.vllm")
    check(run / "export", "Alice B.")
    assert (run / "export/vllm/model.safetensors").is_file()
    assert "only the speaker vector is stored" in train(tmp_path / "bare", *flags).output
    assert not read_voices(tmp_path / "bare/export/spk2info.pt")["bob"].tokens

    shutil.rmtree(prepared)
    cli.main(["cosyvoice3", "export", "--checkpoint", str(run), "--voice-name", "艾丽丝"])
    check(run / "export", "艾丽丝")
    speak = ["--model.path", run / "export", "--voice", "艾丽丝", "--text", "Hi.", "--output", tmp_path / "a.wav"]
    synthesize.main(list(map(str, speak)))
    assert soundfile.info(tmp_path / "a.wav").duration > 0


def test_the_most_heard_speakers_keep_the_prompt_that_names_them(tmp_path):
    assert "this one has 2" in refusal(tmp_path / "out", *RUN, "--export.voice-name", "me")
    result = train(tmp_path / "out", *RUN, "--export.max-voices", 1, "--data.speaker-template", "You are {speaker}.")
    assert "Of 2 speakers" in result.output
    ((name, voice),) = read_voices(result.folder / "export/spk2info.pt").items()
    assert name == "synthetic-low"
    assert "You are synthetic-low.<|endofprompt|>" in load_tokenizer(open_folder(DEMO)).decode(voice.prompt)
