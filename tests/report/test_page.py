import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree.ElementTree import tostring

import numpy as np
import pytest

from tests.report.filled import fill, judgement, write_metrics
from tunebook import cli, report
from tunebook.errors import UserError
from tunebook.report import page
from tunebook.report.charts import Series, bar_chart, line_chart


def written(folder):
    return report.write_report(folder).read_text(encoding="utf-8")


def points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path.get("d"))]


def test_a_report_needs_neither_torch_nor_scipy(tmp_path):
    code = "import pathlib, sys, tunebook.report as report; report.write_report(pathlib.Path())\n"
    code += "assert not {'torch', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=fill(tmp_path / "run"))


def test_a_judgement_reads_back_and_a_later_format_is_named(tmp_path):
    report.write_judgement(tmp_path, judgement())
    assert report.read_judgement(tmp_path) == judgement()
    (tmp_path / "judgement.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="format 2"):
        report.read_judgement(tmp_path)


def test_a_file_name_that_is_not_unicode_reads_back(tmp_path):
    stored = report.Judgement(report.Verdict("better", "x"), examples=[report.Example("caf\udce9.wav", "text", [])])
    report.write_judgement(tmp_path, stored)
    assert report.read_judgement(tmp_path).examples == stored.examples


@pytest.mark.parametrize(("part", "key"), [("tables", "columns"), ("charts", "labels")])
def test_scores_that_do_not_match_their_names_are_damage(tmp_path, part, key):
    report.write_judgement(tmp_path, judgement())
    values = json.loads((tmp_path / "judgement.json").read_text())
    values[part][0][key].pop()
    (tmp_path / "judgement.json").write_text(json.dumps(values))
    assert "judgement.json could not be read" in written(tmp_path)


def test_a_score_that_is_not_a_number_shows_as_a_dash(tmp_path):
    rows = [report.ScoreRow("Base", [report.Score(math.nan, math.nan, math.inf)])]
    tables = [report.ScoreTable("All", [report.Column("Perplexity")], rows)]
    report.write_judgement(tmp_path, report.Judgement(report.Verdict("worse", "it rose"), tables))
    assert "NaN" not in (tmp_path / "judgement.json").read_text()
    assert "<td><span>–</span></td>" in written(tmp_path)


@pytest.mark.parametrize("name", ["run.json", "judgement.json", "data_report.json", "metrics.jsonl", "config.yaml"])
def test_any_file_may_be_damaged_or_absent(tmp_path, name):
    folder = fill(tmp_path / "run")
    (folder / name).write_bytes((folder / name).read_bytes()[:20] + b"\xff")
    assert (f"{name} could not be read" in written(folder)) == (name != "metrics.jsonl")
    (folder / name).unlink()
    assert "could not be read" not in (text := written(folder))
    assert ("<strong>Not measured" in text) == (name == "judgement.json")


def test_a_verdict_on_another_checkpoint_is_not_claimed(tmp_path):
    folder = fill(tmp_path / "run")
    (folder / "run.json").write_text(json.dumps({"best_step": 3}))
    assert "<strong>Not measured</strong>: the run's checkpoint is that of step 3" in written(folder)


def test_audio_and_examples_are_bounded(tmp_path, monkeypatch):
    whole = judgement()
    size = sum(len(take.mp3) for take in whole.examples[0].takes)
    monkeypatch.setattr(page, "MAX_AUDIO_BYTES", 2.5 * size)
    report.write_judgement(tmp_path, replace(whole, examples=whole.examples * 103))
    text = written(tmp_path)
    assert (text.count("<audio"), text.count("<article")) == (6, 100)
    assert "the audio of 98 examples" in text
    assert "3 more examples" in text


def test_points_lie_where_the_axes_say_and_a_nan_is_a_gap():
    chart = line_chart("Loss", [Series("a", np.arange(5.0) * 25, np.array([4, 3, np.nan, 1, 0]))], 100, best_step=75)
    x_of = {text.text: float(text.get("x")) for text in chart.findall(".//text[@class='middle']")}
    y_of = {text.text: float(text.get("y")) - 4 for text in chart.findall(".//text[@class='end']")}
    line = chart.find(".//path[@class='line']")
    assert points(line)[0] == (x_of["0"], y_of["4"])
    assert points(line)[-1] == (x_of["100"], y_of["0"])
    assert points(line)[2] == (points(chart.find(".//path[@class='best']"))[0][0], y_of["1"])
    assert re.sub("[^ML]", "", line.get("d")) == "MLML"


def test_a_million_steps_stay_small_and_keep_their_spike():
    values = np.ones(1_000_000)
    values[654_321] = 10
    chart = line_chart("Loss", [Series("a", np.arange(1e6), values)], 1_000_000, skipped=range(0, 1_000_000, 7))
    assert len(tostring(chart)) < 10_000
    top = points(chart.find(".//path[@class='rule']"))[-1][1]
    assert chart.find(".//path[@class='spread']").get("d").endswith(f"V{top}")


@pytest.mark.parametrize("values", [[0], [2.5], [-3, -3], [1e-30, 1e30], [1, 1 + 1e-12], [math.inf, 1], [1e-5, 0]])
def test_any_values_are_drawn_inside_the_picture(values):
    line = line_chart("Loss", [Series("a", np.arange(len(values)), np.array(values, float))], len(values) - 1)
    dots = line.findall(".//circle")
    assert len(dots) == np.isfinite(values).sum()
    assert all(0 < float(dot.get("cx")) < 400 and 0 < float(dot.get("cy")) < 220 for dot in dots)
    bars = bar_chart(report.Bars("Load", list(map(str, values)), values)).findall(".//rect")
    assert all(0 < float(bar.get("y")) <= float(bar.get("y")) + float(bar.get("height")) < 220 for bar in bars)


def test_the_command_draws_a_killed_run_with_its_own_metrics(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", str(tmp_path)])
    assert "is not the output of a run" in capsys.readouterr().err
    lines = [{"step": 1, "loss": 2, "expert_imbalance": 1.5, "lr": None}, {"step": 2, "skipped": ["a"]}]
    write_metrics(tmp_path, lines)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    cli.main(["report", str(tmp_path)])
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.findall("<figcaption>(.*?)<", text) == ["Loss", "Expert imbalance"]
    assert "1 skipped" in text
