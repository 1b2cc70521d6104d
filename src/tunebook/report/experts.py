"""expert_load.json, which holds the tokens that each expert of a mixture took, and its charts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from tunebook.report.charts import bar_chart
from tunebook.report.elements import grid, note
from tunebook.utils.files import write_text
from tunebook.utils.manifest import check_format

FORMAT = 1
EXPERT_LOAD = "expert_load.json"
_MAX_LAYERS = 5


def write_load(folder: Path, steps: range, tokens: Mapping[int, Sequence[int]]) -> None:
    """`tokens` has each expert's count over these steps, by the number of its layer."""
    content = {"format": FORMAT, "first_step": steps[0], "last_step": steps[-1], "tokens": tokens}
    write_text(folder / EXPERT_LOAD, json.dumps(content) + "\n")


def draw_load(path: Path) -> list[Element | None]:
    content = json.loads(path.read_text(encoding="utf-8"))
    check_format("it", content["format"], FORMAT)
    counts = {layer: np.array(tokens, float) for layer, tokens in content["tokens"].items()}
    loads = {layer: tokens / tokens.mean() for layer, tokens in counts.items() if tokens.any()}
    busiest = {layer: float(load.max()) for layer, load in loads.items()}
    drawn = sorted(loads, key=lambda layer: -busiest[layer])[:_MAX_LAYERS]
    charts = [bar_chart("The busiest expert of each layer", list(busiest), list(busiest.values()))]
    for layer in sorted(drawn, key=int):
        charts.append(bar_chart(f"Layer {layer}", list(map(str, range(len(loads[layer])))), loads[layer].tolist()))
    text = f"An expert's tokens over its layer's mean, in steps {content['first_step']:,} to {content['last_step']:,}."
    if len(drawn) < len(loads):
        text += f" The {len(drawn)} least even layers are drawn; {EXPERT_LOAD} has all."
    return [note(text), grid(charts)]
