"""One page that compares several runs."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

from tunebook.config.base import flag
from tunebook.config.flags import format_default
from tunebook.config.yaml_io import read_document
from tunebook.report import page
from tunebook.report.charts import MAX_RUNS, draw_overlays, read_metrics
from tunebook.report.elements import Child, format_value, grid, label, note, section, table, tag
from tunebook.report.judgement import Example, Judgement, ScoreRow, ScoreTable, Take
from tunebook.utils.sharing import shareable

T = TypeVar("T", bound=Hashable)
_SECOND_RUN = "flow"
"""A folder that trained two networks has the second one's run in it."""
_OUTPUT, _ALL = "--training.output-dir", "All runs"
_MOST_COLUMNS = 6


def write_sweep(folders: Sequence[Path], path: Path) -> None:
    runs = dict(zip(_short_names(folders), map(page.RunFolder, folders), strict=True))
    judgements = {name: run.judgement for name, run in runs.items()}
    titles = {key: title for own in page.find_model_sections() for key, title in own.curve_titles.items()}
    second = {name: run.load(f"{_SECOND_RUN}/metrics.jsonl", read_metrics) for name, run in runs.items()}
    curves = draw_overlays({name: run.metrics for name, run in runs.items()}, titles)
    curves += draw_overlays(second, titles, f"{label(_SECOND_RUN)}: ")
    undrawn = note(f"The curves are of the first {MAX_RUNS} runs." * (len(runs) > MAX_RUNS))
    sections = [
        section("Settings", _settings_table({name: _read_settings(run) for name, run in runs.items()})),
        section("Scores", *_scores(judgements)),
        section("Curves", grid(curves), undrawn),
        section("Examples", *_examples(judgements)),
    ]
    problems = (tag("p.problem", f"{name}: {problem}") for name, run in runs.items() for problem in run.problems)
    page.write_page(path, f"{len(runs)} runs", "compared", [_summary(runs), *problems], sections)


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Name different folders by as few of their last parts as tell them all apart."""
    depth = 1
    while len(set(names := ["/".join(folder.resolve().parts[-depth:]) for folder in folders])) < len(folders):
        depth += 1
    return names


def _summary(runs: Mapping[str, page.RunFolder]) -> Element:
    headlines = {name: run.headline() for name, run in runs.items()}
    keys = list(dict.fromkeys(key for values in headlines.values() for key in values))
    rows: Iterator[Sequence[Child]] = (
        [name, run.verdict_line("p.outcome"), *(format_value(headlines[name].get(key)) for key in keys)]
        for name, run in runs.items()
    )
    starts = [values["validation loss, base"] for values in headlines.values() if "validation loss, base" in values]
    caveat = "Losses cannot rank these runs: they start from different ones, so their base, data or loss differs."
    differ = starts and max(starts) - min(starts) > 1e-3 * abs(max(starts))
    return table("Each run against its own base", ["", "Verdict", *map(label, keys)], rows, caveat if differ else "")


def _read_settings(run: page.RunFolder) -> dict[str, list[Any]]:
    """Map each flag to its values. A path inside the run's own folder is made relative, or all would differ."""
    flags = run.load("config.yaml", _read_flags) or {}
    second = run.load(f"{_SECOND_RUN}/config.yaml", _read_flags) or {}
    home = f"{flags.get(_OUTPUT, [None])[0]}/"
    flags |= {f"{_SECOND_RUN}: {name}": values for name, values in second.items()}
    return {
        name: [value.removeprefix(home) if isinstance(value, str) else value for value in values]
        for name, values in flags.items()
        if not name.endswith((_OUTPUT, "--format", "--given"))
    }


def _read_flags(path: Path) -> dict[str, list[Any]]:
    return {
        flag(name, key): value if isinstance(value, list) else [] if value is None else [value]
        for name, part in read_document(path).items()
        for key, value in (part.items() if isinstance(part, dict) else [("", part)])
    }


def _settings_table(settings: Mapping[str, Mapping[str, list[Any]]]) -> Element | None:
    rows = [["", *settings]]
    for name in dict.fromkeys(name for flags in settings.values() for name in flags):
        values = [flags.get(name, []) for flags in settings.values()]
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        if len({repr(flags.get(name, [])) for flags in settings.values() if flags}) > 1:
            shown = [" ".join(map(format_default, shareable(value))) or "–" for value in distinct]
            if len(set(shown)) < len(shown):  # paths that end alike
                shown = [f"{text} ({number})" for number, text in enumerate(shown, 1)]
            rows.append([name, *(shown[distinct.index(value)] for value in values)])
    if len(rows) == 1:
        return note("No setting differs." * (sum(map(bool, settings.values())) > 1))
    head, *body = zip(*rows, strict=True) if len(rows) <= _MOST_COLUMNS else rows
    return table("The settings that differ", head, body)


def _scores(judgements: Mapping[str, Judgement]) -> Iterator[Element | None]:
    """Join the tables that have the same title and columns."""
    groups: dict[Hashable, dict[str, ScoreTable]] = collections.defaultdict(dict)
    for name, judgement in judgements.items():
        for own in judgement.tables:
            groups[own.title, *own.columns][name] = own
    for tables in groups.values():
        parts = {name: [(row.label, tuple(row.scores)) for row in own.rows] for name, own in tables.items()}
        rows = [ScoreRow(f"{runs}: {name}", scores) for runs, (name, scores) in _merged(parts, len(judgements))]
        yield page.score_table(replace(next(iter(tables.values())), rows=rows))
    if groups:
        yield note(
            "A row that is the same in several runs is shown once. Where the base's row differs, the runs were scored "
            "on other samples or in other ways. No range here tests one run against another."
        )
    for runs, text in _merged({name: own.notes for name, own in judgements.items()}, len(judgements)):
        yield note(text if runs == _ALL else f"{runs}: {text}")


def _examples(judgements: Mapping[str, Judgement]) -> Iterator[Element | None]:
    """Show each text that two or more runs have an output for. Those that most runs have come first."""
    groups: dict[Example, dict[str, Sequence[Take]]] = collections.defaultdict(dict)
    for name, judgement in judgements.items():
        for example in judgement.examples:
            groups[Example(example.name, example.text, ())][name] = example.takes
    shared = sorted((example for example in groups if len(groups[example]) > 1), key=lambda one: -len(groups[one]))

    def takes(example: Example) -> list[Take]:
        return [
            replace(take, label=f"{runs}: {take.label}") for runs, take in _merged(groups[example], len(judgements))
        ]

    yield from page.example_articles([replace(example, takes=takes(example)) for example in shared])
    if alone := len(groups) - len(shared):
        yield note(f"Examples that only one run has are left out: {alone:,}.")


def _merged(items: Mapping[str, Iterable[T]], total: int) -> list[tuple[str, T]]:
    """List each distinct item with the runs that have it. Those that all of these runs have come first."""
    owners: dict[T, dict[str, None]] = collections.defaultdict(dict)
    for name, own in items.items():
        for item in own:
            owners[item][name] = None
    ordered = sorted(owners.items(), key=lambda pair: len(pair[1]) < len(items))
    return [(_ALL if len(names) == total else ", ".join(names), item) for item, names in ordered]
