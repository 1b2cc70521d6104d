"""Numbers are trained on as they are spoken, and the language goes with the set, the export and the voice."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from tests.ranks import train
from tunebook import cli
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import Synthesizer, Voice
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.preference.texts import file_scripts
from tunebook.utils.files import digest

STEPS = "--training.steps", 2
GERMAN = {
    "Das Buch kostet 12,50 €.": "Das Buch kostet zwölf Euro fünfzig.",
    "Seite 5": "Seite fünf",
    "Wir treffen uns heute um 9:30 Uhr.": "Wir treffen uns heute um neun Uhr dreißig.",
    "Guten Morgen, wie geht es dir?": "Guten Morgen, wie geht es dir?",
    "I would like to have 3 of these, please.": "I would like to have three of these, please.",
    "Nimm die Version 2.0.1 von gestern.": "Nimm die Version 2.0.1 von gestern.",
}


@pytest.fixture
def corpus(make_clips):
    def make(texts, name="voice"):
        clips = make_clips(name, count=0, seed=len(name))
        for number, text in enumerate(texts):
            clips.add(f"{number}.wav", text, seconds=2)
        return clips.root

    return make


@pytest.fixture
def trained_texts(model, by_id):
    return lambda loaded: [load_tokenizer(model).decode(clip.text) for _, clip in sorted(by_id(loaded).items())]


def digits(loaded):
    return next(finding for finding in loaded.report["findings"] if finding["kind"] == "digits")


def test_a_set_holds_its_language_and_its_texts_as_spoken(corpus, prepare, load, trained_texts):
    prepared = prepare(corpus(GERMAN), "--parquet")
    loaded = load(prepared)
    assert trained_texts(loaded) == list(GERMAN.values())
    assert json.loads((prepared / "prepared.json").read_text())["language"] == "de"
    assert "wrote out the numbers of 4 (language: de)" in loaded.summary
    assert digits(loaded)["ids"] == ["5.wav"]
    shards = [text for path in prepared.glob("parquet/*.tar") for text in pq.read_table(path)["text"].to_pylist()]
    assert set(shards) <= set(GERMAN.values())
    assert shards

    edited = load(prepared, steps=[lambda clips: clips.map(lambda clip: {"text": clip["text"].replace("e 5", "e 6")})])
    assert trained_texts(edited)[1] == "Seite sechs"
    assert load(prepared, language="German").fingerprint == loaded.fingerprint
    for settings in {"language": "fr"}, {"spell_numbers": False}:
        with pytest.raises(UserError, match="is prepared already"):
            load(prepared, **settings)


def test_a_given_language_decides_and_one_without_rules_keeps_its_digits(corpus, load, trained_texts):
    path = corpus(["Seite 5", "I would like to have 3 of these, please.", "[a1] only"])
    assert trained_texts(load(path, language="fr"))[:2] == [
        "Seite cinq",
        "I would like to have trois of these, please.",
    ]
    bengali = load(path, language="bn")
    assert trained_texts(bengali)[0] == "Seite 5"
    assert digits(bengali)["ids"] == ["0.wav", "1.wav"]
    assert "2 clips with digits that no rule of the language bn reads" in bengali.summary


@pytest.mark.launch
def test_the_export_the_adapter_and_each_voice_read_numbers_in_their_language(corpus, tmp_path, capsys):
    french = corpus(["Il y a 3 chats dans la maison.", "Bonjour tout le monde.", "Nous sommes très contents."], "fr")
    run = train(tmp_path / "run", "--preset", "demo", "--data.path", corpus(GERMAN), french, "--lora.enabled", *STEPS)

    def printed(*flags):
        cli.main(["cosyvoice3", "synthesize", "--print-text", "--text", "21", *map(str, flags)])
        return capsys.readouterr().out.strip()

    for model in ("--model.path", run.folder / "export"), ("--adapter", run.folder / "adapter"):
        assert printed(*model) == "einundzwanzig"
        assert printed(*model, "--voice", "fr") == "vingt-et-un"
    assert printed(*model, "--voice", "fr", "--language", "es") == "veintiuno"
    assert printed(*model, "--language", "digits") == "21"

    speaker = Synthesizer.load(run.folder / "export")
    voice, sampling = speaker.voice("fr"), replace(speaker.sampling, max_ratio=2)
    typed, spoken = speaker.decode(["3 chats", "trois chats"], voice, sampling=sampling)
    assert typed[0].tokens == spoken[0].tokens


def test_an_instruction_keeps_its_digits_and_a_clip_s_transcript_does_not(clips):
    speaker = Synthesizer.load(DEMO, language="en")
    voice = speaker.clone(clips.root / "0.wav", "Speaker 7.<|endofprompt|>I have 2.")
    assert speaker.prompter.tokenizer.decode(voice.prompt) == "Speaker 7.<|endofprompt|>I have two."
    assert speaker.prompter.segments("Speaker 7.<|endofprompt|>I have 2.") == ["I have two."]


@pytest.mark.launch
def test_a_run_from_before_numbers_were_written_out_resumes_with_its_digits(corpus, tmp_path):
    flags = "--preset", "demo", "--data.path", corpus(GERMAN), "--checkpoint.interval", 1, "--checkpoint.keep", 0
    whole = train(tmp_path / "whole", *flags, *STEPS, "--data.no-spell-numbers")
    first = whole.folder / "checkpoint-1"
    settings, manifest = first / "config.yaml", json.loads((first / "checkpoint.json").read_text())
    settings.write_text(settings.read_text().replace("  spell_numbers: false\n", ""))
    assert "spell_numbers" not in settings.read_text()
    manifest["files"]["config.yaml"] = digest(settings)
    (first / "checkpoint.json").write_text(json.dumps(manifest))
    resumed = train(tmp_path / "resumed", *flags, *STEPS, "--checkpoint.load", first)
    assert resumed.metric("loss")[2] == pytest.approx(whole.metric("loss")[2])
    assert Synthesizer.load(resumed.folder / "export").voice().language == "digits"


@pytest.mark.parametrize(
    ("stored", "settings", "spoken"),
    [("de", {}, "Seite fünf"), ("de", {"language": "fr"}, "Seite cinq"), ("de", {"spell_numbers": False}, "Seite 5")],
)
def test_a_file_of_texts_for_pairs_or_grpo_is_read_in_the_voice_s_language(model, tmp_path, stored, settings, spoken):
    (path := tmp_path / "texts.txt").write_text("Seite 5\n")
    voice = Voice(speaker=None, language=stored)
    [script] = file_scripts(path, "texts", SpeechDataConfig(**settings), model, voice)
    assert load_tokenizer(model).decode(script.text_ids) == spoken
