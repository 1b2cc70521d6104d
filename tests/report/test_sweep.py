"""`tunebook report RUN1 RUN2 ...`, read in a browser."""

import json

import pytest

from tests.report.filled import fill, marked, tone, write_metrics
from tunebook import cli, report


def make_run(folder, rate, data="/corpora/a/clips", start=4.0, texts=("One.", "Two.")):
    folder.mkdir(parents=True)
    settings = {"training": {"output_dir": str(folder), "seed": 1}, "optimizer": {"lr": rate}}
    settings |= {"data": {"path": [data, f"{folder}/data"]}}
    (folder / "config.yaml").write_text(json.dumps(settings))
    (folder / "run.json").write_text(json.dumps({"total_steps": 2, "best_step": 2, "ended": "finished"}))
    write_metrics(folder, [{"step": step, "loss": 1.0, "eval_loss": start - rate * step} for step in range(3)])
    rows = [report.ScoreRow("base", [report.Score(0.5)]), report.ScoreRow("tuned", [report.Score(rate)])]
    takes = [report.Take.of_audio(name, tone(8000, length), 8000) for name, length in [("tuned", rate), ("base", 1)]]
    table = report.ScoreTable("Test", [report.Column("WER", "percent")], rows)
    examples = [report.Example(text, text, takes) for text in texts]
    report.write_judgement(folder, report.Judgement(report.Verdict("better", "it fell"), [table], examples, step=2))
    return folder


@pytest.fixture
def compare(browser, tmp_path):
    def open_page(*folders):
        cli.main(["report", *map(str, folders), "--output", str(tmp_path / "sweep.html")])
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.goto((tmp_path / "sweep.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page

    return open_page


def cells(page, where):
    return [row.locator("th, td").all_text_contents() for row in page.locator(f"{where} tr").all()]


@pytest.mark.slow
def test_what_differs_is_side_by_side_and_what_is_shared_is_shown_once(compare, tmp_path):
    a = make_run(tmp_path / "a/lm", 0.25)
    b = make_run(tmp_path / "b/lm", 0.75, data="/corpora/b/clips", texts=("Three.", "Two."))
    make_run(b / "flow", 0.125)
    page = compare(a, b)
    assert [row[:1] + row[3:5] for row in cells(page, "header")[1:]] == [["a/lm", "4", "3.5"], ["b/lm", "4", "2.5"]]
    assert "cannot rank" not in page.content() and str(tmp_path) not in page.content()
    assert list(zip(*cells(page, "#settings"), strict=True))[:5] == [
        ("", "a/lm", "b/lm"),
        ("--optimizer.lr", "0.25", "0.75"),
        ("--data.path", "clips data (1)", "clips data (2)"),
        ("flow: --training.seed", "–", "1"),
        ("flow: --optimizer.lr", "–", "0.125"),
    ]
    assert cells(page, "#scores")[1:] == [
        ["All runs: base", "50.0%"],
        ["a/lm: tuned", "25.0%"],
        ["b/lm: tuned", "75.0%"],
    ]
    assert page.locator("article .text").all_text_contents() == ["Two."] and "left out: 2." in page.content()
    assert page.locator("article h3").all_text_contents() == ["All runs: base", "a/lm: tuned", "b/lm: tuned"]
    page.wait_for_function("[...document.querySelectorAll('audio')].every(player => player.readyState)")
    lengths = page.locator("audio").evaluate_all("players => players.map(player => player.duration)")
    assert lengths == pytest.approx([1, 0.25, 0.75], abs=0.2)
    legends = [figure.locator("figcaption, li").all_text_contents() for figure in page.locator("#curves figure").all()]
    assert legends[0] == ["Validation loss", "a/lm, last 3.5", "b/lm, last 2.5"]
    assert legends[2] == ["Flow: Validation loss", "b/lm, last 3.75"]
    assert page.locator("#curves figure").nth(2).locator("g").get_attribute("class") == "c1"  # b's colour everywhere


@pytest.mark.slow
def test_unlike_damaged_and_many_runs_are_shown_with_what_is_wrong(compare, tmp_path):
    runs = [make_run(tmp_path / f"run{n}", 0.1, start=n, texts=()) for n in range(12)]
    (runs[0] / "judgement.json").write_text("{")
    (runs[1] / "config.yaml").write_text("- 1")
    page = compare(fill(tmp_path / "<b>x"), fill(tmp_path / "y"), *runs)
    text = page.text_content("body")
    for place in ["reason", "table", "row", "transcript", "heard", "method", "error", "setting"]:
        assert marked(place) in text, place
    assert page.locator("script, img, b, [onerror]").count() == 0
    for words in "run0: judgement.json could not", "run1: config.yaml could not", "cannot rank", "the first 12 runs":
        assert words in text
    lines = page.locator("#curves figure").first.locator("g").evaluate_all("all => all.map(g => g.classList.value)")
    assert len(set(lines)) == len(lines) == 12


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a b ./a", "a is named twice"),
        ("a b c", "c is not the output of a run"),
        ("a b --output mine.html", "be a new file or an earlier report"),
        ("a b --output a/config.yaml", "must end in .html"),
        ("a --output new.html", "--output has no effect with one folder"),
        ("a " * 51, "at most 50 folders"),
    ],
)
def test_mistakes(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        make_run(tmp_path / name, 0.1)
    (tmp_path / "mine.html").write_text("<p>Mine")
    for _ in range(2):
        cli.main(["report", "a", "b"])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", *words.split()])
    assert message in capsys.readouterr().err and (tmp_path / "mine.html").read_text() == "<p>Mine"
    assert sorted(path.name for path in tmp_path.glob("*.html")) == ["comparison.html", "mine.html"]
