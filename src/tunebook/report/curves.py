"""From metrics.jsonl to curves. A number that a recipe adds to its lines gets a curve without being known here."""

import collections
import json
import math
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from tunebook.report.charts import Series, line_chart
from tunebook.report.elements import label

_TITLES = {"tokens_per_second": "Speed in tokens per second", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_TITLES |= {"mtp_loss": "Multi-token loss", "expert_load": "The busiest expert's load over the mean"}
_ORDER = {key: place for place, key in enumerate(_TITLES, 1)}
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


def draw_curves(metrics: Metrics, best_step: int | None) -> list[Element | None]:
    charts: dict[str, list[Series]] = {"Loss": [], "Accuracy": []}
    for key in sorted(metrics.series, key=lambda key: (_ORDER.get(key, 0), key.startswith("eval_"))):
        if prefix := next((prefix for prefix in _BY_SOURCE if key.startswith(prefix)), None):
            title, name = f"Validation {' '.join(prefix.split('_')[1:-1])} by source", key.removeprefix(prefix)
        else:
            title = _TITLES.get(key) or label(key.removeprefix("eval_"))
            name = "validation" if key.startswith("eval_") else "training"
        charts.setdefault(title, []).append(Series(name, metrics.series[key].steps, metrics.series[key].values))
    return [
        line_chart(title, series, metrics.last_step, best_step, metrics.skipped if title == "Loss" else ())
        for title, series in list(charts.items())[:_MAX_CHARTS]
    ]
