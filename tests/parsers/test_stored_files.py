"""The descriptions that we store, after a bad copy or an edit: each gives a true result or a message."""

import json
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
    best_checkpoint(folder, progress)
    return progress


def stands_where_it_says(progress, _sound, folder):
    stated = json.loads((folder / "checkpoint-2/checkpoint.json").read_bytes())["progress"]
    assert (progress.step, progress.updates) == (2, stated["updates"])
    assert (progress.position.epoch, progress.position.offset) == tuple(
        map(stated["position"].get, ("epoch", "offset"))
    )
    assert list(map(repr, progress.scores.values())) == [repr(float(score)) for score in stated["scores"].values()]


def metrics(folder):
    return read_metrics(folder / "metrics.jsonl", 2)


def keeps_each_whole_line(lines, sound, folder):
    texts = (folder / "metrics.jsonl").read_bytes().splitlines()
    assert all(line in lines for line in sound if json.dumps(line).encode() in texts)
    assert len(lines) <= len(texts)


def names_its_network_and_base(adapter, sound, folder):
    assert adapter.module == sound.module
    mark, settings = ((folder / "adapter" / name).read_bytes() for name in ("tunebook.json", "adapter_config.json"))
    if (mark + settings).isascii():  # or the encoding is a guess
        assert adapter.base_model == str(json.loads(mark).get("base_model", ""))
        assert json.dumps(adapter.settings) == json.dumps(json.loads(settings))


def speech(folder):
    sources = open_sources(SpeechDataConfig(path=(str(folder),)), open_folder(DEMO))
    build_report(sources)
    manifest = json.loads((folder / "prepared.json").read_bytes())
    return data_fingerprint(sources), [manifest.get(key) for key in ("settings", "prompts")]


def changes_only_with_its_settings(result, sound, _folder):
    (fingerprint, settings), (sound_fingerprint, sound_settings) = result, sound
    assert fingerprint == sound_fingerprint or settings != sound_settings


def text(folder):
    config = TextDataConfig(path=(str(folder),), validation_fraction=0)
    samples = load_text_data(config, choose_tokenizer(config), TrainingConfig()).train["text"]
    return [list(samples.tokens(index)) for index in range(len(samples.lengths))]


def voices(folder):
    found = read_voices(folder / "voices.pt").items()
    return {name: (one.prompt, one.tokens, one.trained, one.speaker.tolist(), one.mel.tolist()) for name, one in found}


def is_unchanged(result, sound, _folder):
    assert result == sound


@pytest.mark.parametrize(
    ("folder", "names", "read", "check", "count"),
    [
        ("run", "checkpoint-2/checkpoint.json", checkpoint, stands_where_it_says, 300),
        ("run", "metrics.jsonl", metrics, keeps_each_whole_line, 100),
        ("run", "adapter/tunebook.json adapter/adapter_config.json", Adapter.open, names_its_network_and_base, 60),
        ("prepared", "prepared.json", speech, changes_only_with_its_settings, 100),
        ("text", "prepared_text.json train.index", text, is_unchanged, 300),
        ("flow", "voices.pt", voices, is_unchanged, 60),
        ("neuroflow", "run.json metrics.jsonl judgement.json data_report.json", write_report, None, 300),
    ],
    ids=["checkpoint", "metrics", "adapter", "speech", "text", "voices", "report"],
)
def test_any_bytes(tmp_path, folder, names, read, check, count):
    folder = shutil.copytree(ROOT / "tests/stored/1" / folder, tmp_path / folder)
    files, sound = {name: (folder / name).read_bytes() for name in names.split()}, read(folder)
    verify = check and (lambda result, _: check(result, sound, folder))
    assert_read_or_refused(lambda: read(folder), folder, files, JSON + WORDS, count, verify=verify)
