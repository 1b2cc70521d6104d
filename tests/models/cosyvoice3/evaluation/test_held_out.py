"""A verdict uses no clip that was trained on, whatever the ids and the sources."""

import csv
import json
import os
import shutil

import pytest

from tests.models.cosyvoice3.evaluation import hearing
from tests.ranks import train
from tunebook.config.parse import read_saved
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.report import read_judgement

pytestmark = pytest.mark.launch

RUN = ["--preset", "demo", "--training.steps", 1, "--lora.enabled", "--data.validation-fraction", 0.1]


def write_table(path, clips):
    """The ids go from 1 to 4 for each speaker."""
    rows = [(n % 4 + 1, file, text, f"speaker{n // 4}") for n, (text, file) in enumerate(clips)]
    with path.open("w", newline="") as table:
        csv.writer(table).writerows([("id", "file_name", "text", "speaker"), *rows])
    return path


def clips_of(run, *splits):
    """The source, text and file of each clip in these parts of a run's data."""
    config = read_saved(CosyVoice3Config(), run / "config.yaml")
    return [
        (source.name, row["text"], os.fsdecode(row["audio_path"]))
        for source in open_sources(config.data, open_folder(DEMO))
        for split in splits
        for row in source.clips.take(getattr(source.selection, split)).to_pylist()
    ]


def held_out(run):
    _, texts, files = zip(*clips_of(run, "train", "validation"), strict=True)
    return {text for _, text, file in clips_of(run, "test") if text not in texts and file not in files}


def texts(scores):
    return sorted(clip["text"] for clip in scores["clips"])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Two sources share eight recordings, half of them under other words."""
    root, clips = tmp_path_factory.mktemp("first"), [(text, row[0]) for text, row in hearing.recordings().items()]
    shared = clips[8:12] + [(f"Well, {text}", file) for text, file in clips[12:16]]
    tables = write_table(root / "a.csv", clips[:16]), write_table(root / "b.csv", shared + clips[16:])
    flags = ["--data.path", *tables, "--data.test-fraction", 0.4, "--evaluation.scores", "on"]
    return train(root / "out", *RUN, *flags, before=hearing.install).folder


def test_repeated_ids_and_shared_clips_bring_no_trained_clip_in(first):
    judged = texts(json.loads((first / "evaluation/scores.json").read_text()))
    files = {file for _, text, file in clips_of(first, "test") if text in held_out(first)}
    assert set(judged) <= held_out(first) and len(judged) == len(files) < len(clips_of(first, "test"))
    assert any(note.startswith("Left out") for note in read_judgement(first).notes)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_changed_corpus_brings_no_trained_clip_in(first, has_record, evaluate, whisper, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    if not has_record:  # as in a run of the release
        (run / "seen.npy").unlink()
        assert texts(evaluate(run=run)) == texts(json.loads((first / "evaluation/scores.json").read_text()))
        return
    clips = [(text, row[0]) for text, row in hearing.recordings().items()]
    tables = write_table(tmp_path / "a.csv", clips[::-1]), write_table(tmp_path / "b.csv", clips[3:])
    _, seen, _ = zip(*clips_of(first, "train", "validation"), strict=True)
    judged = texts(evaluate("--data.path", *tables, run=run))
    assert judged and set(judged).isdisjoint(seen)


def test_an_export_is_not_judged_on_its_own_training_clips(first, evaluate, whisper, tmp_path):
    export = shutil.copytree(first / "export", tmp_path / "moved")
    flags = ["--model.path", export, "--base", DEMO, "--data.path", DEMO, "--evaluation.prompt", "vector"]
    _, seen, files = zip(*clips_of(first, "train", "validation"), strict=True)
    new = [text for text, (file, *_) in hearing.recordings().items() if text not in seen and str(file) not in files]
    assert texts(evaluate(*flags)) == sorted(new)
    asked = evaluate(*flags, "--clips", "train", "--evaluation.max-clips", 8)
    assert "a model has trained or validated on" in json.dumps(asked["verdicts"])


def test_what_the_base_was_trained_on_is_left_out(first, tmp_path):
    base = shutil.copytree(first / "export", tmp_path / "base")
    flags = ["--model.path", base, "--data.test-fraction", 0.7, "--evaluation.scores", "on"]
    run = train(tmp_path / "out", *RUN, *flags, before=hearing.install).folder
    _, seen, files = zip(*clips_of(first, "train", "validation"), strict=True)
    new = [text for _, text, file in clips_of(run, "test") if text not in seen and file not in files]
    assert texts(json.loads((run / "evaluation/scores.json").read_text())) == sorted(new)
    assert len(new) < len(held_out(run))
