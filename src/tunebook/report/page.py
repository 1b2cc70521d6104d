"""One self-contained page from what a folder holds."""

import base64
import hashlib
import importlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, tostring

import numpy as np

from tunebook.config.yaml_io import dump_document, read_document
from tunebook.errors import UserError, first_line
from tunebook.report.charts import Metrics, bar_chart, draw_curves, read_metrics
from tunebook.report.elements import Child, facts, format_value, grid, label, note, section, table, tag
from tunebook.report.judgement import JUDGEMENT, Bars, Example, Judgement, ScoreTable, Take, Verdict, read_judgement
from tunebook.utils.files import write_text
from tunebook.utils.sharing import shareable, without_paths

REPORT = "report.html"
MAX_AUDIO_BYTES = 12_000_000
"""25 minutes of MP3. In base64 it takes a third more, so the page still fits in an e-mail."""
MAX_EXAMPLES = 100
_MAX_TEXT = 2000
_MARK = '<meta name="generator" content="tunebook">'
_QUOTED = "text", "transcript", "written"
"""The CSS classes of the examples' own words, which are shown unchanged."""
_ENDINGS = {
    "stopped": "This run was stopped and saved. The same command goes on from there.",
    "failed": "This run ended with an error.",
    None: "This run has not ended, or it was killed.",
}

T = TypeVar("T")
_MAX_ROWS, _MAX_IDS = 20, 5


@dataclass(frozen=True)
class ModelSection:
    """What a model adds to the page. It offers this as `SECTION` in a `report.py` in its package."""

    title: str
    file: str
    """The section appears if the run's folder has this file."""
    read_charts: Callable[[Path], tuple[str, Sequence[Bars]]]
    """Turns that file into a caption and charts."""
    curve_titles: Mapping[str, str]
    """The titles of the model's own keys in metrics.jsonl."""


class RunFolder:
    """What any page needs of a run. A file that cannot be read is named in `problems`, and the rest is shown."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.problems = folder, list[str]()
        self.run = run = self.load("run.json", _read_json) or {}
        self.metrics = self.load("metrics.jsonl", read_metrics) or Metrics()
        found = self.load(JUDGEMENT, lambda path: read_judgement(path.parent))
        self.judgement = found or Judgement(Verdict("not measured", "this run has no comparison with the base"))
        if run and (ending := _ENDINGS.get(run.get("ended"))):
            self.problems.append(f"{ending} {run.get('error') or ''}".strip())

    def load(self, name: str, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(self.folder / name) if (self.folder / name).exists() else None
        except (UserError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            self.problems.append(f"{name} could not be read ({first_line(error)}).")
            return None

    @property
    def verdict(self) -> Verdict:
        best, judged = self.run.get("best_step"), self.judgement.step
        if None in (best, judged) or best == judged:
            return self.judgement.verdict
        reason = f"the run's checkpoint is that of step {best}, and the scores below are of step {judged}"
        return Verdict("not measured", reason)

    def verdict_line(self, name: str, **attributes: str) -> Element:
        verdict = self.verdict
        rest = _mark_commands(without_paths(verdict.sentence).removeprefix(verdict.opening))
        return tag(f"{name}.{verdict.outcome.replace(' ', '-')}", tag("strong", verdict.opening), *rest, **attributes)

    def headline(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if total := self.run.get("total_steps"):
            values["steps"] = f"{self.metrics.last_step:,} of {total:,}"
        for key, title in ("eval_loss", "validation loss"), ("eval_error_rate", "validation error rate"):
            if curve := self.metrics.series.get(key):
                by_step = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
                wanted = {"base": 0, "best": self.run.get("best_step"), "last": curve.steps[-1]}
                values |= {f"{title}, {name}": by_step[step] for name, step in wanted.items() if step in by_step}
        if (speed := self.metrics.series.get("tokens_per_second")) and np.isfinite(speed.values).any():
            values["tokens/s, median"] = float(np.nanmedian(speed.values))
        return values


def write_report(folder: Path) -> Path:
    """Write report.html from whichever of these `folder` holds: judgement.json, metrics.jsonl, data_report.json,
    run.json, config.yaml and a model's own file."""
    found = RunFolder(folder)
    load, run, metrics, judgement = found.load, found.run, found.metrics, found.judgement
    data = load("data_report.json", lambda path: _describe_data(_read_json(path))) or []
    model_sections, titles = [], dict[str, str]()
    for own in find_model_sections():
        caption, charts = load(own.file, own.read_charts) or ("", ())
        model_sections.append(section(own.title, note(caption), grid(map(bar_chart, charts))))
        titles |= own.curve_titles
    settings = load("config.yaml", lambda path: dump_document(shareable(read_document(path))))

    validated = any(key.startswith("eval_") for key in metrics.series)  # or the "best" is only the last
    curves = draw_curves(metrics, run.get("best_step") if validated else None, titles)
    scores, examples = (
        list[Child](map(score_table, judgement.tables)),
        list[Child](example_articles(judgement.examples)),
    )
    (examples if examples and not scores else scores).extend(map(note, judgement.notes))
    sections = [
        section("Scores", *scores),
        section("Examples", *examples),
        section("Curves", grid([*curves, *map(bar_chart, judgement.charts)])),
        *model_sections,
        section("Data", *data),
        section(
            "Run",
            facts(_run_facts(run)),
            note(", ".join(f"{name} {version}" for name, version in run.get("versions", {}).items())),
            tag("details", tag("summary", "All settings"), tag("pre", settings)) if settings else None,
        ),
    ]
    problems = (tag("p.problem", problem) for problem in found.problems)
    top = [found.verdict_line("p.verdict", id="verdict"), *problems, facts(found.headline())]
    write_page(folder / REPORT, folder.resolve().name, found.verdict.opening.lower(), top, sections)
    return folder / REPORT


def write_page(path: Path, name: str, gist: str, top: Sequence[Child], sections: Sequence[Element | None]) -> None:
    present = [part for part in sections if part is not None]
    links = tag("nav", *(tag("a", part[0].text, href=f"#{part.get('id')}") for part in present))
    content = tag("main", tag("header", tag("p.note", "tunebook report"), tag("h1", name), *top, links), *present)
    for element in content.iter():  # the page is sent to others
        if element.text and element.get("class") not in _QUOTED:
            element.text = without_paths(element.text)
        element.tail = element.tail and without_paths(element.tail)
    write_text(path, _document(f"{name}: {gist}", content))


def is_page(path: Path) -> bool:
    """Tell whether a file is a page that was written here."""
    with path.open("rb") as file:
        return _MARK.encode() in file.read(1000)


def find_model_sections() -> list[ModelSection]:
    """Collect the sections of all models, as the page is made from a folder alone, with no recipe running."""
    files = sorted(Path(__file__).parents[1].glob("models/*/report.py"))
    return [importlib.import_module(f"tunebook.models.{file.parent.name}.report").SECTION for file in files]


def _document(title: str, content: Element) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; media-src data:; base-uri 'none'; form-action 'none'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content="tunebook"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    page = tostring(tag("html", head, tag("body", content), lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n"


def _mark_commands(text: str) -> list[Child]:
    return [tag("code", part) if index % 2 else part for index, part in enumerate(re.split("`(tunebook [^`]*)`", text))]


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def _run_facts(run: Mapping[str, Any]) -> dict[str, Any]:
    hidden = "format", "versions", "error"
    return {key: value for key, value in run.items() if key not in hidden and value is not None}


def score_table(scores: ScoreTable) -> Element:
    def cell(value: str, interval: str) -> Element:
        return tag("span", value, tag("small", interval) if interval else None)

    rows: Iterator[Sequence[Child]] = (
        [row.label, *(cell(*column.cell(score)) for column, score in zip(scores.columns, row.scores, strict=True))]
        for row in scores.rows
    )
    return table(scores.title, ["", *(column.name for column in scores.columns)], rows, scores.note)


def example_articles(examples: Sequence[Example]) -> Iterator[Element | None]:
    available, silent = MAX_AUDIO_BYTES, 0
    for example in examples[:MAX_EXAMPLES]:
        size = sum(len(take.mp3) for take in example.takes)
        if fits := size <= available:  # all of an example's audio or none, as it is there to be compared
            available -= size
        silent += not fits
        yield tag(
            "article",
            tag("p.note", " · ".join(filter(None, [example.source, example.name]))),
            tag("p.text", _truncate(example.text), dir="auto"),
            tag("div.takes", *(_take(take, fits) for take in example.takes)),
        )
    if silent:
        yield note(f"To keep this page small, it leaves out the audio of {silent:,} examples.")
    if len(examples) > MAX_EXAMPLES:
        yield note(f"{len(examples) - MAX_EXAMPLES:,} more examples are in {JUDGEMENT}.")


def _take(take: Take, with_audio: bool) -> Element:
    player = None
    if take.mp3 and with_audio:
        source = f"data:audio/mpeg;base64,{base64.b64encode(take.mp3).decode()}"
        player = tag("audio", controls="", preload="metadata", src=source, aria_label=take.label)
    text = tag("p.transcript" if take.mp3 else "p.written", _truncate(take.text), dir="auto") if take.text else None
    return tag("div", tag("h3", take.label), player, text, note(take.note))


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"


def _describe_data(report: Mapping[str, Any]) -> list[Element | None]:
    """Show data_report.json. Beyond `dropped`, `findings` and `histograms`, an entry is shown by its shape."""
    parts = [facts({key: value for key, value in report.items() if key != "format" and _is_scalar(value)})]
    if dropped := report.get("dropped"):
        hours = report.get("dropped_hours", {})
        rows = [
            [reason, format_value(len(ids)), *([format_value(hours.get(reason))] if hours else []), _list_ids(ids)]
            for reason, ids in dropped.items()
        ]
        parts.append(table("Dropped", ["Reason", "Count", *(["Hours"] if hours else []), "Such as"], rows))
    if findings := report.get("findings"):
        items = (
            tag("li", f"{one['source']}: {one['message']} (", tag("code", one["flag"]), "): ", _list_ids(one["ids"]))
            for one in findings
        )
        parts.append(tag("figure", tag("figcaption", "Worth a look"), tag("ul", *items)))
    histograms = (
        Bars(f"Samples by {name.replace('_', ' ')}", [f"{edge:g}+" for edge in bins["edges"]], bins["counts"])
        for name, bins in report.get("histograms", {}).items()
    )
    parts.append(grid(map(bar_chart, histograms)))
    for key, value in report.items():
        if key not in ("dropped", "dropped_hours", "findings", "histograms") and value and not _is_scalar(value):
            parts.append(_record_table(label(key), value))
    return parts


def _record_table(title: str, value: Mapping[str, Any] | Sequence[Any]) -> Element | None:
    if isinstance(value, Mapping):
        value = [{"name": k, **(v if isinstance(v, Mapping) else {"value": v})} for k, v in value.items()]
    records = [record for record in value[:_MAX_ROWS] if isinstance(record, Mapping)]
    if not records or not (keys := [key for key, cell in records[0].items() if _is_scalar(cell)]):
        return None
    more = f"{len(value) - _MAX_ROWS:,} more are in data_report.json." if len(value) > _MAX_ROWS else ""
    rows = ([_cell(record.get(key)) for key in keys] for record in records)
    return table(title, [label(key) for key in keys], rows, more)


def _cell(value: Any) -> Element | str:
    return tag("span.words", value or "–") if isinstance(value, str) else format_value(value)


def _list_ids(ids: Sequence[Any]) -> Element:
    more = f" and {len(ids) - _MAX_IDS:,} more" if len(ids) > _MAX_IDS else ""
    return tag("span.words", ", ".join(map(str, ids[:_MAX_IDS])) + more)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)
