"""Which texts a GRPO run trains on and holds out, and how they are put to the LM."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.docs.manual import files
from tests.models.cosyvoice3.evaluation import hearing
from tests.ranks import ROOT
from tunebook.audio.metrics import score_clip
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Reading, Voice, load_texts, write_voices
from tunebook.models.cosyvoice3.constants import DEMO, SMALL
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation import scorer
from tunebook.models.cosyvoice3.evaluation.text_run import TextRunEvaluator
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.preference import rollouts
from tunebook.models.cosyvoice3.preference.grpo_data import is_text_file
from tunebook.utils.files import write_json

CPU = torch.device("cpu")
TEXTS = [f"The {one} {other}." for one in ("red", "old", "wet", "big") for other in ("cat", "dog", "hen", "fox", "owl")]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "Transcriber", hearing.Whisper)

    def read(*files, flags=(), model=SMALL):
        for number, lines in enumerate(files):
            (tmp_path / f"{number}.txt").write_text("\n".join(lines))
        paths = [tmp_path / f"{number}.txt" for number in range(len(files))] or [DEMO]
        argv = ["--preset", "grpo", "--model.path", model, "--data.path", *paths, "--data.validation-fraction", 0.2]
        config = parse_config(PRESETS, list(map(str, [*argv, *flags])))
        return config, load_texts(SimpleNamespace(config=config, device=CPU, deferred_writes=[]), open_folder(model))

    return read


def words(text):
    return "".join(filter(str.isalpha, text.lower()))


def test_no_held_out_words_are_trained_on_in_another_source_or_spelling(load):
    _, data = load([*TEXTS, *map(str.upper, TEXTS[:7])], [text.replace(".", "!") for text in TEXTS[3:14]])
    trained = {words(script.example.text) for part in data.train.values() for script in part.scripts}
    validated, tested = (
        {words(held["text"]) for source in data.report["sources"] for held in source[key]}
        for key in ("validation_texts", "test_texts")
    )
    assert trained and validated and tested
    assert sorted([*trained, *validated, *tested]) == sorted(map(words, TEXTS))


def test_a_source_that_is_all_held_out_is_refused(load):
    with pytest.raises(UserError, match=r"0\.txt has no text to train on"):
        load(["Oh, no.", "Oh no!", "OH NO"])


@pytest.mark.parametrize("source", ["lines", "flag", "column", "corpus"])
def test_validation_prompts_the_lm_as_training_does(load, tmp_path, monkeypatch, source):
    model = shutil.copytree(open_folder(DEMO).root, tmp_path / "model")
    tokenizer = load_tokenizer(folder := open_folder(str(model)))
    own = tuple(tokenizer.encode("Speak as Anna.<|endofprompt|>"))
    write_voices(model / "spk2info.pt", {"anna": Voice(speaker=torch.ones(192), prompt=own, trained=True)})
    files = {"corpus": [], "column": [["id|instruct|text", *(f"{n}|Whisper.|{t}" for n, t in enumerate(TEXTS))]]}
    flags = ["--data.instruct", "Shout."] * (source == "flag")
    config, data = load(*files.get(source, [TEXTS]), flags=flags, model=str(model))
    [part] = data.validation.values()
    expected = {"flag": "Shout.", "column": "Whisper."}.get(source, "Speak as Anna.") + "<|endofprompt|>"
    assert {tuple(script.instruct_ids) for script in part.scripts} == {tuple(tokenizer.encode(expected))}

    asked = []
    monkeypatch.setattr(decoding, "decode", lambda _, some, *__: asked.extend(some) or [decoding.Decoded()] * len(some))
    write_json(tmp_path / "data_report.json", data.report)
    evaluator = TextRunEvaluator(config, folder, tmp_path, CPU)
    evaluator.context(tmp_path / "audio").speak(evaluator.base, evaluator.validation_examples(9))
    trained = [part.layout.build(script.instruct_ids, script.text_ids, ()) for script in part.scripts]
    assert [request.input_ids.tolist() for request in asked] == [row["input_ids"].tolist() for row in trained]


def test_the_files_of_a_corpus_are_not_read_aloud(tmp_path):
    (tmp_path / "data.list").write_text("parquet/part_0.tar\n")
    (tmp_path / "wav.scp").write_text("clip01 wavs/clip01.wav\n")
    (tmp_path / "text").write_text("clip01 Hello.\n")
    assert not any(is_text_file(str(path)) for path in (*tmp_path.iterdir(), next(demo_clips().rglob("*.ogg"))))
    assert is_text_file(str(demo_clips() / "metadata.csv"))


def test_a_reading_that_never_ends_does_not_hide_that_no_other_can_be_scored():
    sound = rollouts._Outcome(decoding.Decoded(), score_clip("Hi.", "Hi.", "en", seconds=1, similarity=0))
    endless, broken = replace(sound, score=replace(sound.score, runaway=True)), replace(sound, error="a typo")
    rollouts._report_errors(1, [endless, endless])
    rollouts._report_errors(1, [endless, broken, sound])
    with pytest.raises(UserError, match="no reading of step 1 could be scored: a typo"):
        rollouts._report_errors(1, [endless, broken])


def test_the_reward_in_the_docs_weighs_the_words_and_the_pitch():
    exec(files(ROOT / "docs/preference.md")["reward.py"], names := {})
    score = score_clip("The red fox ran.", "the red box ran", "en", seconds=1, similarity=0)
    reading = Reading(text="", tokens=(), wave=None, rate=24_000, score=score, pitch_spread=1.5)
    assert names["lively"](reading) == pytest.approx(0.9 * 0.75 + 0.1 * 0.5)
