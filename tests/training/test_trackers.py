"""A real tracker, through Trainer's own `report_to`. Nothing leaves the machine."""

import json
import os
import sqlite3

import pytest

from tests.ranks import train


@pytest.mark.launch
def test_trackio_gets_the_runs_name_settings_and_metrics(tmp_path, monkeypatch):
    (tmp_path / "my sweep").mkdir()
    env = {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name in [name for name in os.environ if name.startswith(("TRACKIO_", "WANDB_"))]:
        monkeypatch.delenv(name)
    flags = "--preset", "demo", "--training.steps", 2, "--lora.enabled", "--lora.rank", 3, "--optimizer.lr", 0.02
    run = train(tmp_path / "my sweep/a", *flags, "--training.report-to", "trackio", env=env)

    database = sqlite3.connect(tmp_path / "trackio/huggingface.db")
    [(name, config)] = database.execute("SELECT run_name, config FROM configs")
    logs = [json.loads(line) for (line,) in database.execute("SELECT metrics FROM metrics")]
    database.close()
    assert name == "my-sweep-a"
    expected = {"lora/rank": 3, "optimizer/lr": 0.02, "model/train_module": "llm", "data/path": ["builtin:demo"]}
    assert json.loads(config).items() >= expected.items()
    assert json.loads(config)["output_dir"] == "a" and str(tmp_path) not in str(config)
    for ours, theirs in ("loss", "train/loss"), ("eval_loss", "eval/loss"):
        assert {line["train/global_step"]: line[theirs] for line in logs if theirs in line} == run.metric(ours) != {}
