import json

import pytest

from tests.models.cosyvoice3.evaluation.hearing import Whisper
from tunebook.models.cosyvoice3.commands import evaluate as command
from tunebook.models.cosyvoice3.evaluation import scorer


@pytest.fixture
def whisper(monkeypatch):
    monkeypatch.setattr(scorer, "Transcriber", Whisper)
    monkeypatch.setattr(Whisper, "calls", 0)
    return Whisper


@pytest.fixture
def evaluate(tmp_path):
    """Runs the command, and returns its scores.json."""

    def evaluate(*flags, run=None):
        command.main([str(word) for word in ("--run" if run else "--output", run or tmp_path / "scores", *flags)])
        return json.loads(((run or tmp_path / "scores") / "evaluation/scores.json").read_text())

    return evaluate
