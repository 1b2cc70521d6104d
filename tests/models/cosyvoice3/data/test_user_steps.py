"""A user's own steps give what the same edit of the corpus would give."""

import json
import shutil

import numpy as np
import pytest
from datasets import concatenate_datasets

from tests.ranks import ROOT, TRAIN, assert_same_run, refusal, train
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.sources import open_run_sources
from tunebook.models.cosyvoice3.data.splits import data_fingerprint
from tunebook.models.cosyvoice3.locate import open_folder


def reword(clips):
    return clips.map(lambda clip: {"text": clip["text"].replace("is 1", "was 1")})


def no_twos(clips):
    return clips.filter(lambda clip: "2" not in clip["text"])


def tokens(corpus):
    [source] = corpus.sources
    utterances = *source.train, *source.validation, *source.test
    return {utterance.id: [part.tolist() for part in utterance[1:]] for utterance in utterances}


def set_column(**values):
    return lambda clips: clips.map(lambda clip: values if clip["id"] == "3.wav" else {})


@pytest.fixture(params=["corpus", "prepared set", "parquet"])
def source(request, clips, prepare):
    if request.param == "corpus":
        return clips.root
    if request.param == "parquet":  # whose texts would be as spoken
        return prepare(clips.root, "--parquet", "--data.no-spell-numbers") / "parquet/data.list"
    return prepare(clips.root)


def test_steps_equal_an_edit_of_the_corpus(source, clips, load):
    stepped = load(source, steps=[reword, no_twos])
    assert stepped.report["dropped"] == {"step:no_twos": ["2.wav"]}
    assert "step reword: changed the text of 1\n  step no_twos: dropped 1\n" in stepped.summary
    assert load(source).report["kept"] == 6

    clips.rows["1.wav"]["text"] = "This was 1.wav"
    del clips.rows["2.wav"]
    clips.save()
    assert tokens(stepped) == tokens(load(clips.root))
    if source.name != "data.list":  # the shards hold the clips in another order
        assert stepped.fingerprint == load(clips.root).fingerprint


def test_a_step_is_never_served_an_earlier_result(source, load, tmp_path):
    def from_file(clips):
        return clips.filter(lambda clip: clip["id"] != (tmp_path / "unwanted").read_text())

    for name in "0.wav", "4.wav", "0.wav":
        (tmp_path / "unwanted").write_text(name)
        assert load(source, steps=[from_file]).report["dropped"] == {"step:from_file": [name]}
    assert load(source, steps=[from_file, lambda clips: clips]).fingerprint != load(source).fingerprint
    assert load(source, steps=[lambda clips: clips.shuffle(seed=1)]).fingerprint == load(source).fingerprint


def test_steps_extract_only_the_clips_that_they_keep_and_each_once(clips, load, extractions):
    load(clips.root, steps=[no_twos])
    assert extractions() == 5
    clips.add("new.wav")
    load(clips.root, steps=[no_twos, reword])
    assert extractions() == 1


def test_a_step_sees_the_usable_clips_and_the_columns_of_earlier_steps(clips, prepare, load):
    clips.add("mute.wav", text=" ")
    clips.add("long.wav", "Be sad.<|endofprompt|>Hello.", seconds=3, speaker="Ann")
    seen = []

    def longest(dataset):
        seen.append(list(dataset))
        return dataset.filter(lambda clip: clip["minutes"] > 0.04)

    steps = [lambda dataset: dataset.map(lambda clip: {"minutes": clip["seconds"] / 60}), longest]
    for path in clips.root, prepare(clips.root):
        assert load(path, steps=steps).report["kept"] == 1  # dropping most clips is no fault of the corpus
    assert seen[0] == seen[1]
    assert [clip["row"] for clip in seen[0]] == [0, 1, 2, 3, 4, 5, 7]
    assert seen[0][-1] == {
        **{"row": 7, "id": "long.wav", "audio_path": str(clips.root / "long.wav"), "seconds": 3, "sample_rate": 16000},
        **{"text": "Hello.", "instruct": "Be sad.", "speaker": "Ann", "split": None, "minutes": 0.05},
    }


def test_what_a_step_writes_is_treated_as_a_corpus_would_be(clips, prepare, load):
    output = prepare(clips.root, "--data.instruct", "Read.", "--data.max-text-tokens", 50)
    for text, reason in (
        ("", "empty_text"),
        (None, "empty_text"),
        ("#NAME?", "invalid_text"),
        ("a" * 99, "text_too_long"),
    ):
        assert load(output, steps=[set_column(text=text)]).report["dropped"] == {reason: ["3.wav"]}
    edits = {"text": "Sing.<|endofprompt|>La la.", "speaker": "Bo", "split": "validation"}
    stepped = load(output, steps=[set_column(**edits)], speaker_template="As {speaker}.")
    assert [utterance.id for utterance in stepped.sources[0].validation] == ["3.wav"]
    clips.rows["3.wav"] = edits
    clips.save()
    assert tokens(stepped) == tokens(load(clips.root, instruct="Read.", speaker_template="As {speaker}."))
    assert len({load(output, steps=[lambda d, n=n: d.map(lambda _: {"speaker": n})]).fingerprint for n in "AB"}) == 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda clips: None, "step 1 returned NoneType"),
        (lambda clips: clips.remove_columns("text"), "removed text"),
        (lambda clips: clips.with_transform(dict), "sets a transform"),
        (lambda clips: concatenate_datasets([clips, clips]), "added or repeated"),
        (lambda clips: clips.map(lambda clip: {"row": clip["row"] + 1}), "added or repeated"),
        (lambda clips: clips.map(lambda clip: {"audio_path": "other.wav"}), "changed audio_path"),
        (lambda clips: clips.map(lambda clip: {"text": [clip["text"]]}), "must hold strings"),
        (lambda clips: clips.map(lambda clip: {"split": "test"}), "gave the split 'test'"),
        (lambda clips: clips.filter(lambda clip: False), r"no usable clip.*\n  6 step:1 "),
    ],
)
def test_a_step_that_cannot_work_is_refused_before_extraction(clips, load, extractions, step, message):
    with pytest.raises(UserError, match=message):
        load(clips.root, steps=[step, reword])
    assert extractions() == 0


@pytest.mark.parametrize(
    ("name", "flags"), [("with_mels", ["--model.train-module", "flow"]), ("pairs", ["--preset", "dpo"])]
)
def test_a_released_set_keeps_its_mels_and_pairs(name, flags, tmp_path):
    root = shutil.copytree(ROOT / "tests/stored/1" / name, tmp_path / name)
    flags = [*flags, "--data.path", str(root), "--data.cache-dir", str(tmp_path / "cache")]
    config, folder = parse_config(PRESETS, [*flags, "--data.validation-fraction", "0"]), open_folder(DEMO)
    [whole] = load_data(config, folder).train.values()
    [rest] = load_data(config, folder, [lambda d: d.filter(lambda clip: clip["id"] != whole.name(0))]).train.values()
    np.testing.assert_array_equal(rest.lengths, whole.lengths[1:])
    if name == "pairs":
        assert rest.pairs == whole.pairs[1:]
    else:
        assert not list((tmp_path / "cache").rglob("mels-1/**/*.arrow"))
        np.testing.assert_array_equal(rest.mels[0], whole.mels[1])


def test_a_run_finds_its_edited_clips_from_any_folder(make_clips, prepare, load, model, tmp_path, monkeypatch):
    corpus, several = make_clips("one").root, prepare(make_clips("two", seed=1).root, make_clips("three", seed=2).root)
    monkeypatch.chdir(tmp_path)
    stepped = load(corpus.name, several.name, steps=[reword, no_twos])
    (tmp_path / "data_report.json").write_text(json.dumps(stepped.report))
    monkeypatch.chdir(corpus)

    def reopen(*paths):
        config = SpeechDataConfig(path=tuple(map(str, paths)), cache_dir=str(tmp_path / "cache"))
        return data_fingerprint(open_run_sources(config, model, tmp_path))

    assert reopen(corpus, several) == stepped.fingerprint
    with pytest.raises(UserError, match=r"Run its train\.py again"):
        reopen(shutil.copytree(corpus, tmp_path / "other"), several)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=r"Run its train\.py again"):
        reopen(corpus, several)


def script_with(step, path):
    """Copy train.py, and give it a step."""
    script, call = TRAIN.read_text(), "load_data(config, folder"
    assert script.count(call) == 1
    path.write_text(
        f"import os\n\ndef own(clips):\n    return {step}\n\n{script.replace(call, f'{call}, steps=[own]')}"
    )
    return path


@pytest.mark.launch
def test_a_copy_of_train_py_with_a_step(make_clips, tmp_path):
    clips, run, cache = make_clips(count=10), tmp_path / "run", tmp_path / "cache"
    flags = ["--preset", "demo", "--data.path", clips.root, "--data.cache-dir", cache, "--training.steps", 2]
    step = "clips.filter(lambda clip: clip['id'] != '2.wav').map(lambda clip: {'text': clip['text'] + ' then'})"
    stepped = train(run, *flags, "--evaluation.samples", 1, ranks=2, script=script_with(step, tmp_path / "own.py"))
    assert json.loads((run / "data_report.json").read_text())["dropped"] == {"step:own": ["2.wav"]}
    [spoken] = json.loads((run / "judgement.json").read_text())["examples"]
    assert spoken["text"].endswith(".wav then")
    other = script_with(step.replace("then", "now"), tmp_path / "other.py")
    assert "other data" in refusal(run, *flags, "--training.steps", 3, script=other)
    by_rank = script_with("clips.select(range(5 + int(os.environ['RANK'])))", tmp_path / "by_rank.py")
    assert "on one rank than on another" in refusal(tmp_path / "by_rank", *flags, ranks=2, script=by_rank)

    clips.rows = {name: {"text": row["text"] + " then"} for name, row in clips.rows.items() if name != "2.wav"}
    clips.save()
    assert_same_run(stepped, train(tmp_path / "edited", *flags, ranks=2), tolerance=0)
