"""From metrics.jsonl to curves. A number that a recipe adds to its lines gets a curve without being known here."""

import collections
import json
import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from tunebook.report.charts import Series, line_chart
from tunebook.report.elements import label

_TITLES = {"tokens_per_second": "Speed in tokens per second", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_UNDRAWN = {"epoch", "seconds_left", "step_seconds", "samples_per_second", "audio_hours_per_hour", "memory_gb"}
_BY_SOURCE = [
    f"eval_{name}_" for name in ("loss", "accuracy", "error_rate", "similarity", "runaway_rate", "cut_off_rate")
]
_MAX_CHARTS = 24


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
