"""A run's folder in which every text that a user controls holds markup."""

import json

import numpy as np

from tunebook import report

MARKUP = (
    '<script>document.title="ran"</script><img src="picture.png" onerror="document.title=\'ran\'">'
    "</p></pre></title></svg></style><b>&amp; <!-- ]]>"
)
CLIPS = {"Base": (24000, 1.5), "Tuned": (11025, 0.8), "Real": (96000, 2.25)}


def marked(place):
    return f"{place} {MARKUP} 你好"


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def write_metrics(folder, lines):
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def judgement():
    takes = [
        report.Take.of_audio(label, tone(*clip), clip[0], marked("heard"), marked("remark"))
        for label, clip in CLIPS.items()
    ]
    rows = [
        report.ScoreRow(marked("row"), [report.Score(np.float32(0.25), 0.125, 0.5), None]),
        report.ScoreRow("Tuned", [report.Score(0.04), report.Score(0.8125, 0.8, 0.9)]),
    ]
    columns = [report.Column(marked("column"), "percent"), report.Column("Similarity")]
    return report.Judgement(
        report.Verdict("better", marked("reason")),
        [report.ScoreTable(marked("table"), columns, rows, marked("footnote"))],
        [report.Example(marked("id"), marked("transcript"), takes, marked("origin"))],
        [report.Bars(marked("bars"), ["0", marked("bar")], [3.0, 5.0])],
        [marked("method")],
        step=2,
    )


def fill(folder):
    folder.mkdir()
    report.write_judgement(folder, judgement())
    write_metrics(
        folder,
        [
            {"step": step, "loss": 4 / (step + 1), "eval_loss": 3.0, f"eval_loss_{marked('source')}": 2.0}
            for step in range(4)
        ],
    )
    data = {
        "kept": 8,
        "dropped": {"too_short": [marked("dropped")]},
        "findings": [{"source": "a", "message": "1 clip", "flag": "--data.x", "ids": [marked("finding")]}],
        "speakers": {marked("speaker"): {"clips": 8}},
        "sources": [{"name": "a", "path": marked("path")}],
        "histograms": {"seconds": {"edges": [0, 1], "counts": [3, 5]}},
    }
    run = {"total_steps": 3, "best_step": 2, "ended": "failed", "error": marked("error")}
    (folder / "data_report.json").write_text(json.dumps(data))
    (folder / "run.json").write_text(json.dumps(run))
    (folder / "config.yaml").write_text(json.dumps({"name": marked("setting")}), encoding="utf-8")
    return folder
