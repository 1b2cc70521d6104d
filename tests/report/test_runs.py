"""Every run leaves a report."""

import signal
from functools import partial

import pytest

from tests.ranks import refusal, train
from tests.report.filled import judgement
from tests.training import faults
from tunebook.report import write_judgement

pytestmark = pytest.mark.launch


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def test_when_stopped_failed_and_resumed(tmp_path):
    folder, flags = tmp_path / "out", ["--training.steps", 4, "--validation.interval", 2]
    train(folder, *flags, before=partial(faults.at_step, 2, partial(faults.send_self, signal.SIGTERM)))
    assert "was stopped and saved" in page(folder)
    assert "2 of 4" in page(folder)

    refusal(folder, *flags, "--data.validation-fraction", 0.3)
    assert "was stopped and saved" in page(folder)
    refusal(folder, *flags, before=partial(faults.at_step, 3, faults.ask_too_much_memory))
    assert "ended with an error" in page(folder)

    scores = train(folder, *flags).metric("eval_loss")
    assert 'class="problem"' not in page(folder)
    assert f"best: step {min([2, 4], key=scores.get)}" in page(folder)
    assert f"step 0: {scores[0]:.4g}" in page(folder)


def test_without_validation_and_without_the_verdict_of_an_earlier_run(tmp_path):
    folder = tmp_path / "out"
    write_judgement(folder, judgement())
    (folder / ".tunebook").touch()
    train(folder, "--preset", "demo", "--training.steps", 2, "--data.validation-fraction", 0)
    assert "<strong>Not measured" in page(folder)
    assert 'aria-label="Speed in tokens per second"' in page(folder)
    assert "best: step" not in page(folder)
