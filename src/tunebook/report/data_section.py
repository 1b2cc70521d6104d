"""data_report.json on the page. Beyond `dropped`, `findings` and `histograms`, an entry is shown by its shape."""

from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from tunebook.report.charts import bar_chart
from tunebook.report.elements import facts, format_value, grid, label, table, tag
from tunebook.report.judgement import Bars

_MAX_ROWS, _MAX_IDS = 20, 5


def describe_data(report: Mapping[str, Any]) -> list[Element | None]:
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
