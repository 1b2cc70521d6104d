"""expert_load.json, which holds the tokens that each expert took, and its section of report.html."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunebook.report import Bars
from tunebook.report.page import ModelSection
from tunebook.utils.files import write_text
from tunebook.utils.manifest import read_manifest

FORMAT = 1
EXPERT_LOAD = "expert_load.json"
_MAX_LAYERS = 5


@dataclass(frozen=True)
class ExpertLoad:
    first_step: int
    last_step: int
    tokens: Mapping[int, Sequence[int]]
    """Each expert's count over these steps, by the number of its layer."""


def write_load(folder: Path, steps: range, tokens: Mapping[int, Sequence[int]]) -> None:
    load = ExpertLoad(steps[0], steps[-1], tokens)
    write_text(folder / EXPERT_LOAD, json.dumps({"format": FORMAT, **vars(load)}) + "\n")


def read_charts(path: Path) -> tuple[str, list[Bars]]:
    """Chart the busiest expert of each layer, and all experts of the least even layers. Returns a caption too."""
    stored = read_manifest(path, ExpertLoad, version=FORMAT)
    loads = {
        layer: np.divide(tokens, np.mean(tokens)).tolist() for layer, tokens in stored.tokens.items() if any(tokens)
    }
    busiest = {layer: max(load) for layer, load in loads.items()}
    drawn = sorted(loads, key=lambda layer: -busiest[layer])[:_MAX_LAYERS]
    charts = [Bars("The busiest expert of each layer", list(map(str, busiest)), list(busiest.values()))]
    for layer in sorted(drawn):
        charts.append(Bars(f"Layer {layer}", list(map(str, range(len(loads[layer])))), loads[layer]))
    caption = f"An expert's tokens over its layer's mean, in steps {stored.first_step:,} to {stored.last_step:,}."
    if len(drawn) < len(loads):
        caption += f" The {len(drawn)} least even layers are drawn; {EXPERT_LOAD} has all."
    return caption, charts


SECTION = ModelSection(
    title="Experts",
    file=EXPERT_LOAD,
    read_charts=read_charts,
    curve_titles={"mtp_loss": "Multi-token loss", "expert_load": "The busiest expert's load over the mean"},
)
