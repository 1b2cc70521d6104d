"""The descriptions that we store, after a bad copy or an edit: each gives a result or a message."""

import shutil

import pytest

from tests.parsers.damage import JSON, WORDS, assert_read_or_refused
from tests.ranks import ROOT
from tunebook.config.sections import TrainingConfig
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.report import build_report
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.splits import data_fingerprint
from tunebook.models.cosyvoice3.inference.adapters import Adapter
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.report import write_report
from tunebook.text.config import TextDataConfig
from tunebook.text.dataset import choose_tokenizer, load_text_data
from tunebook.training.callbacks.metrics import read_metrics
from tunebook.training.checkpoints import best_checkpoint, newest_whole


def checkpoint(folder):
    progress = newest_whole(folder).progress
    assert all(type(count) is int and count >= 0 for count in (progress.step, *vars(progress.position).values()))
    return best_checkpoint(folder, progress)


def speech(folder):
    sources = open_sources(SpeechDataConfig(path=(str(folder),)), open_folder(DEMO))
    return build_report(sources), data_fingerprint(sources)


def text(folder):
    config = TextDataConfig(path=(str(folder),))
    samples = load_text_data(config, choose_tokenizer(config), TrainingConfig()).train["text"]
    return [samples.tokens(index) for index in range(len(samples.lengths))]


@pytest.mark.parametrize(
    ("folder", "names", "read", "count"),
    [
        ("run", "checkpoint-2/checkpoint.json", checkpoint, 300),
        ("run", "metrics.jsonl", lambda folder: read_metrics(folder / "metrics.jsonl", 2), 100),
        ("run", "adapter/tunebook.json adapter/adapter_config.json", Adapter.open, 60),
        ("prepared", "prepared.json", speech, 100),
        ("text", "prepared_text.json train.index", text, 300),
        ("flow", "voices.pt", lambda folder: read_voices(folder / "voices.pt"), 60),
        ("neuroflow", "run.json metrics.jsonl judgement.json data_report.json", write_report, 300),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_bytes(tmp_path, folder, names, read, count):
    folder = shutil.copytree(ROOT / "tests/stored/1" / folder, tmp_path / folder)
    files = {name: (folder / name).read_bytes() for name in names.split()}
    assert_read_or_refused(lambda: read(folder), folder, files, JSON + WORDS, count)
