import csv
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.report import build_report, summarize
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.splits import data_fingerprint
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend


class AudioFolder:
    """A corpus of made-up sounds, each clip unlike any other."""

    def __init__(self, root, seed):
        self.root, self.rows, self._random = root, {}, np.random.default_rng(seed)
        root.mkdir(parents=True)

    def sound(self, seconds=1.5, rate=16000):
        time = np.arange(round(seconds * rate)) / rate
        sweep = np.sin(2 * np.pi * (self._random.uniform(100, 900) * time + 300 * time**2))
        return 0.3 * sweep + self._random.normal(0, 0.01, len(time))

    def add(self, name, text=None, seconds=1.5, rate=16000, samples=None, **columns):
        soundfile.write(self.root / name, self.sound(seconds, rate) if samples is None else samples, rate)
        self.rows[name] = {"text": f"This is {name}" if text is None else text, **columns}
        self.save()

    def save(self):
        names = dict.fromkeys(["file_name", "text", *(name for row in self.rows.values() for name in row)])
        with (self.root / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, list(names))
            table.writeheader()
            table.writerows({"file_name": name, **row} for name, row in self.rows.items())


@pytest.fixture
def make_clips(tmp_path):
    def make(name="voice", count=6, seed=0):
        clips = AudioFolder(tmp_path / name, seed)
        for number in range(count):
            clips.add(f"{number}.wav")
        return clips

    return make


@pytest.fixture
def clips(make_clips):
    return make_clips()


@pytest.fixture
def model(tmp_path):
    """A copy of the demo model that the test may change."""
    shutil.copytree(open_folder(DEMO).root, tmp_path / "model", ignore=shutil.ignore_patterns("*.pt"))
    return open_folder(str(tmp_path / "model"), "prepare")


@pytest.fixture
def load(model, tmp_path):
    def load(*paths, folder=model, steps=(), **settings):
        settings = {"processes": 1, "cache_dir": str(tmp_path / "cache"), **settings}
        config = SpeechDataConfig(path=tuple(map(str, paths)), **settings)
        sources = open_sources(config, folder, steps=steps)
        report, splits = build_report(sources), ("train", "validation", "test")
        return SimpleNamespace(
            sources=[
                SimpleNamespace(name=s.name, **{split: s.utterances(getattr(s.selection, split)) for split in splits})
                for s in sources
            ],
            report=report,
            summary=summarize(report, config),
            fingerprint=data_fingerprint(sources),
        )

    return load


@pytest.fixture
def prepare(model, tmp_path):
    from tunebook.models.cosyvoice3.commands.prepare import main

    def prepare(*arguments, output=tmp_path / "set"):
        flags = ["--model.path", model.root, "--data.cache-dir", tmp_path / "cache", "--data.processes", 1]
        main([str(word) for word in (*flags, "--output", output, "--data.path", *arguments)])
        return output

    return prepare


@pytest.fixture
def extractions(monkeypatch):
    """Call it for the number of clips tokenized since the last call."""
    calls, real = [], Frontend.speech_tokens
    monkeypatch.setattr(Frontend, "speech_tokens", lambda self, wave: calls.append(1) or real(self, wave))

    def taken():
        count = len(calls)
        calls.clear()
        return count

    return taken


@pytest.fixture
def by_id():
    return lambda corpus: {u.id: u for s in corpus.sources for u in (*s.train, *s.validation, *s.test)}
