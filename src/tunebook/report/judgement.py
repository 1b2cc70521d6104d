"""What an evaluation found, and judgement.json, which holds it."""

import base64
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Base64Bytes, BeforeValidator

from tunebook.audio.encode import SYNTHETIC, encode
from tunebook.utils.files import write_json
from tunebook.utils.manifest import read_manifest

FORMAT = 1
JUDGEMENT = "judgement.json"
_OPENINGS = {
    "better": "Better than the base",
    "worse": "Worse than the base",
    "not distinguishable": "Not distinguishable from the base",
    "not measured": "Not measured",
}

Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""JSON has no NaN or infinity, so they are stored as null."""


@dataclass(frozen=True)
class Verdict:
    """Whether the trained model is better than its base, and why."""

    outcome: Literal["better", "worse", "not distinguishable", "not measured"]
    reason: str
    """The rest of the sentence, after a colon: "the word error rate fell from 9.1% to 4.0% on 40 held-out clips"."""

    @property
    def opening(self) -> str:
        return _OPENINGS[self.outcome]

    @property
    def sentence(self) -> str:
        return f"{self.opening}: {self.reason.rstrip('.')}."


@dataclass(frozen=True)
class Score:
    value: Number
    low: float | None = None
    high: float | None = None
    """The ends of the confidence interval."""

    @property
    def excludes_zero(self) -> bool:
        """Tell whether there is an interval, and all of it is on one side of 0."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


@dataclass(frozen=True)
class Column:
    name: str
    format: Literal["number", "percent", "count"] = "number"
    """A percentage is given as a fraction."""

    def cell(self, score: Score | None) -> tuple[str, str]:
        """Format a score's value and its interval."""
        if score is None or not math.isfinite(score.value):
            return "–", ""
        show = {"number": "{:z,.3f}", "percent": "{:z,.1%}", "count": "{:,.0f}"}[self.format].format
        if score.low is None or score.high is None or not math.isfinite(score.high - score.low):
            return show(score.value), ""
        return show(score.value), f"{show(score.low)} to {show(score.high)}"


@dataclass(frozen=True)
class ScoreRow:
    label: str
    scores: Sequence[Score | None]
    """One for each column."""


@dataclass(frozen=True)
class ScoreTable:
    """Scores with a row for each model. Each source of data gets a table of its own."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[ScoreRow]
    note: str = ""

    def __post_init__(self) -> None:
        if any(len(row.scores) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row of {self.title!r} needs one score for each column")

    def as_text(self) -> list[list[str]]:
        """Format the header and the rows, with each interval in parentheses after its value."""
        lines = [["", *(column.name for column in self.columns)]]
        for row in self.rows:
            cells = map(Column.cell, self.columns, row.scores)
            lines.append([row.label, *(f"{value} ({interval})" if interval else value for value, interval in cells)])
        return lines


@dataclass(frozen=True)
class Take:
    """One model's output for an example, or the real recording."""

    label: str
    text: str = ""
    """The transcript of the audio; or, without audio, what the model wrote."""
    note: str = ""
    mp3: Base64Bytes = b""

    @classmethod
    def of_audio(
        cls, label: str, samples: np.ndarray, sample_rate: int, text: str = "", note: str = "", synthetic: bool = False
    ) -> "Take":
        """Make a take with an audio player from one channel of `samples`, from -1 to 1. Empty audio gets no player.
        With `synthetic`, its tags say that it is synthetic speech."""
        if not samples.size:
            return cls(label, text, note)
        mono = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0).ravel()
        mono /= np.abs(mono).max(initial=1)
        # MP3 is the one compressed format that every browser plays.
        return cls(label, text, note, encode(mono, sample_rate, "mp3", SYNTHETIC if synthetic else {}))


@dataclass(frozen=True)
class Example:
    """A text, and each model's output for it."""

    name: str
    text: str
    takes: Sequence[Take]
    source: str = ""


@dataclass(frozen=True)
class Bars:
    """A bar chart."""

    title: str
    labels: Sequence[str]
    values: Sequence[Number]

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.values):
            raise ValueError(f"{self.title!r} needs one label for each value")


@dataclass(frozen=True)
class Judgement:
    """The result of an evaluation, as report.html shows it."""

    verdict: Verdict
    tables: Sequence[ScoreTable] = ()
    examples: Sequence[Example] = ()
    """The most useful first: the page leaves out the audio of those that do not fit."""
    charts: Sequence[Bars] = ()
    notes: Sequence[str] = ()
    """How it was measured."""
    step: int | None = None
    """The checkpoint that the verdict is about. A run that has since found a better one no longer claims it."""


def write_judgement(folder: Path, judgement: Judgement) -> None:
    write_json(folder / JUDGEMENT, {"format": FORMAT, **to_json(judgement)})


def read_judgement(folder: Path) -> Judgement | None:
    """Read the folder's judgement.json, if it has one."""
    if not (path := folder / JUDGEMENT).exists():
        return None
    return read_manifest(path, Judgement, version=FORMAT, advice="Delete it, or evaluate again.")


def to_json(value: Any) -> Any:
    """Turn dataclasses, bytes and NumPy's numbers into plain values, at any depth."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: to_json(part) for name, part in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | tuple | np.ndarray):
        return [to_json(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
