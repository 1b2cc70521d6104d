"""Curves of metrics.jsonl and bar charts, as inline SVG whose size does not grow with the run.

A number that a recipe logs gets a curve without being known here.
"""

import collections
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from tunebook.report.elements import format_value, label, note, tag
from tunebook.report.judgement import Bars

MAX_POINTS, MAX_SERIES = 200, 6
MAX_RUNS = 2 * MAX_SERIES
"""Each colour is used twice, the second time dashed."""
_MAX_DOTS = 30
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 220, 52, 382, 18, 194
_TITLES = {"tokens_per_second": "Speed in tokens per second", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_UNDRAWN = {"epoch", "seconds_left", "step_seconds", "samples_per_second", "audio_hours_per_hour", "memory_gb"}
_BY_SOURCE = [
    f"eval_{name}_" for name in ("loss", "accuracy", "error_rate", "similarity", "runaway_rate", "cut_off_rate")
]
_MAX_CHARTS = 24


@dataclass(frozen=True)
class Series:
    name: str
    steps: np.ndarray
    values: np.ndarray
    """NaN leaves a gap in the line."""
    style: str = ""
    """Its CSS classes, if it must look the same in every chart."""


def line_chart(
    title: str, series: Sequence[Series], last_step: int, best_step: int | None = None, skipped: Sequence[int] = ()
) -> Element | None:
    series = [one for one in series if np.isfinite(one.values).any()]
    if not series:
        return None
    most = MAX_RUNS if series[0].style else MAX_SERIES
    series, others = series[:most], len(series) - most
    styles = [one.style or f"c{index}" for index, one in enumerate(series)]
    downsampled = [_downsample(one) for one in series]
    ticks = _ticks(min(np.nanmin(low) for *_, low, _ in downsampled), max(np.nanmax(high) for *_, high in downsampled))
    end = max(last_step, 1)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / end, 1)

    parts = _value_axis(ticks)
    for step in (step for step in _ticks(0, end) if step <= end and step == int(step)):
        parts.append(tag("text.middle", _format_tick(step), x=x(step), y=_BOTTOM + 18))
    if best_step is not None:
        parts.append(tag("path.best", d=f"M{x(best_step)} {_TOP}V{_BOTTOM}"))
        anchor = "end" if best_step > end / 2 else "start"
        parts.append(tag(f"text.{anchor}", f"best: step {best_step:,}", x=x(best_step), y=_TOP - 6))
    if skipped:
        places = sorted({round(x(step)) for step in skipped})
        parts.append(tag("path.skipped", d="".join(f"M{place} {_BOTTOM}v-8" for place in places)))
    for style, (steps, means, lows, highs) in zip(styles, downsampled, strict=True):
        line, spread, dots = "", "", []
        known = np.pad(np.isfinite(means), 1)
        for at in np.flatnonzero(known[1:-1]):
            left, top = x(steps[at]), _y(means[at], ticks)
            line += f"{'L' if known[at] else 'M'}{left} {top}"
            if lows[at] < highs[at]:
                spread += f"M{left} {_y(lows[at], ticks)}V{_y(highs[at], ticks)}"
            if len(steps) <= _MAX_DOTS or not (known[at] or known[at + 2]):  # a point alone draws no line
                hint = tag("title", f"step {steps[at]:,.0f}: {format_value(float(means[at]))}")
                dots.append(tag("circle", hint, cx=left, cy=top, r=2.5))
        parts.append(tag(f"g.{style}", tag("path.spread", d=spread), tag("path.line", d=line), *dots))

    legend = [
        tag("li", tag(f"i.{style}"), f"{one.name}, last {format_value(float(one.values[np.isfinite(one.values)][-1]))}")
        for style, one in zip(styles, series, strict=True)
    ]
    if skipped:
        legend.append(tag("li", tag("i.skipped"), f"{len(skipped):,} skipped"))
    more = note(f"{others} more are in metrics.jsonl." if others > 0 else "")
    return _figure(title, parts, tag("ul.legend", *legend), more)


def bar_chart(chart: Bars) -> Element | None:
    bars = [
        (name, value if math.isfinite(value) else 0) for name, value in zip(chart.labels, chart.values, strict=True)
    ]
    if not bars:
        return None
    heights = [0, *(value for _, value in bars)]
    ticks = _ticks(min(heights), max(heights)) if any(heights) else [0, 1]
    parts, width = _value_axis(ticks), (_RIGHT - _LEFT) / len(bars)
    every = math.ceil((7 * max(map(len, chart.labels)) + 8) / width)  # as many labels as fit
    for index, (name, value) in enumerate(bars):
        top, bottom = sorted([_y(value, ticks), _y(0, ticks)])
        left, hint = _LEFT + index * width, tag("title", f"{name}: {format_value(value)}")
        size = {"width": f"{0.84 * width:.2f}", "height": f"{bottom - top:.1f}"}
        parts.append(tag("rect.c0", hint, x=f"{left + 0.08 * width:.2f}", y=top, **size))
        if index % every == 0:
            parts.append(tag("text.middle", name, x=f"{left + width / 2:.1f}", y=_BOTTOM + 18))
    return _figure(chart.title, parts)


def _figure(title: str, parts: Sequence[Element], *below: Element | None) -> Element:
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, *below)


def _downsample(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Compute the step, mean, minimum and maximum of each group of neighbours, so that a spike stays visible."""
    count, known = len(series.steps), np.isfinite(series.values)
    starts = np.linspace(0, count, min(count, MAX_POINTS), endpoint=False).astype(int)
    values = np.where(known, series.values, np.nan)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(known.astype(int), starts)
    steps = np.add.reduceat(series.steps, starts) / np.diff([*starts, count])
    return steps, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def _ticks(low: float, high: float) -> list[float]:
    """Choose round values that enclose the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    size = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5.001 >= high - low)
    return [index * size for index in range(math.floor(low / size + 1e-9), math.ceil(high / size - 1e-9) + 1)]


def _y(value: float, ticks: Sequence[float]) -> float:
    return round(_BOTTOM - (_BOTTOM - _TOP) * float(value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _value_axis(ticks: Sequence[float]) -> list[Element]:
    lines = tag("path.rule", d="".join(f"M{_LEFT} {_y(tick, ticks)}H{_RIGHT}" for tick in ticks))
    return [
        lines,
        *(tag("text.end", _format_tick(tick), x=_LEFT - 6, y=f"{_y(tick, ticks) + 4:.1f}") for tick in ticks),
    ]


def _format_tick(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}".replace("e-0", "e-")


@dataclass
class Metrics:
    series: dict[str, Series] = field(default_factory=dict)
    skipped: list[int] = field(default_factory=list)
    last_step: int = 0


def read_metrics(path: Path) -> Metrics:
    metrics = Metrics()
    pairs: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))
    with path.open(encoding="utf-8", errors="replace") as file:
        for text in file:
            try:
                line = json.loads(text)
                step = int(line.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue  # cut off by a crash
            metrics.last_step = max(step, metrics.last_step)
            if "skipped" in line:
                metrics.skipped.append(step)
            for key, value in line.items():
                if key not in _UNDRAWN and (value is None or isinstance(value, int | float)):
                    pairs[key].extend((step, math.nan if value is None else value))
    metrics.series = {key: Series(key, *np.frombuffer(flat).reshape(-1, 2).T) for key, flat in pairs.items()}
    return metrics


def draw_curves(metrics: Metrics, best_step: int | None, model_titles: Mapping[str, str]) -> list[Element | None]:
    """Draw a chart for each metric. Its training and validation values share one."""
    titles = {**_TITLES, **model_titles}
    order = {key: place for place, key in enumerate(titles, 1)}
    charts: dict[str, list[Series]] = {"Loss": [], "Accuracy": []}
    for key in sorted(metrics.series, key=lambda key: (order.get(key, 0), key.startswith("eval_"))):
        if prefix := next((prefix for prefix in _BY_SOURCE if key.startswith(prefix)), None):
            title, name = f"Validation {' '.join(prefix.split('_')[1:-1])} by source", key.removeprefix(prefix)
        else:
            title = titles.get(key) or label(key.removeprefix("eval_"))
            name = "validation" if key.startswith("eval_") else "training"
        charts.setdefault(title, []).append(Series(name, metrics.series[key].steps, metrics.series[key].values))
    return [
        line_chart(title, series, metrics.last_step, best_step, metrics.skipped if title == "Loss" else ())
        for title, series in list(charts.items())[:_MAX_CHARTS]
    ]


def draw_overlays(
    runs: Mapping[str, Metrics | None], model_titles: Mapping[str, str], prefix: str = ""
) -> list[Element | None]:
    """Draw a chart for each metric, with a line for each run that has it."""
    titles = {**_TITLES, **model_titles, "eval_loss": "Validation loss", "loss": "Training loss"}
    charts: dict[str, list[Series]] = {"eval_loss": [], "loss": []}
    drawn = [(index, name, metrics) for index, (name, metrics) in enumerate(list(runs.items())[:MAX_RUNS]) if metrics]
    for index, name, metrics in drawn:
        style = f"c{index % MAX_SERIES}{'.dashed' * (index >= MAX_SERIES)}"
        for key, series in metrics.series.items():
            charts.setdefault(key, []).append(replace(series, name=name, style=style))
    last_step = max((metrics.last_step for *_, metrics in drawn), default=0)
    return [
        line_chart(prefix + (titles.get(key) or label(key.replace("eval_", "validation_", 1))), series, last_step)
        for key, series in list(charts.items())[:_MAX_CHARTS]
    ]
