"""What an evaluation found, and judgement.json, which holds it."""

import base64
import dataclasses
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tunebook.errors import UserError
from tunebook.utils.files import write_json
from tunebook.utils.manifest import check_format

FORMAT = 1
JUDGEMENT = "judgement.json"
_OPENINGS = {
    "better": "Better than the base",
    "worse": "Worse than the base",
    "not distinguishable": "Not distinguishable from the base",
    "not measured": "Not measured",
}
_MP3_RATES = (16000, 22050, 24000, 32000, 44100, 48000)
_MP3_BITS_PER_SECOND = 64000


@dataclass(frozen=True)
class Verdict:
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
    value: float
    low: float | None = None
    high: float | None = None
    """The ends of its interval."""


@dataclass(frozen=True)
class Column:
    name: str
    format: Literal["number", "percent", "count"] = "number"
    """A percentage is given as a fraction."""

    def cell(self, score: Score | None) -> tuple[str, str]:
        """The value and its interval, as text."""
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
    """Each source of data gets a table of its own."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[ScoreRow]
    note: str = ""


@dataclass(frozen=True)
class Take:
    """One rendering of an example, such as the base's."""

    label: str
    text: str = ""
    """What was heard in the audio; or, without audio, what the model wrote."""
    note: str = ""
    mp3: bytes = b""

    @classmethod
    def of_audio(cls, label: str, samples: np.ndarray, sample_rate: int, text: str = "", note: str = "") -> "Take":
        """`samples` is one channel, from -1 to 1. With none, the take has no player."""
        return cls(label, text, note, _encoded(samples, sample_rate) if samples.size else b"")


@dataclass(frozen=True)
class Example:
    name: str
    text: str
    takes: Sequence[Take]
    source: str = ""


@dataclass(frozen=True)
class Bars:
    title: str
    labels: Sequence[str]
    values: Sequence[float]


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    tables: Sequence[ScoreTable] = ()
    examples: Sequence[Example] = ()
    """The most telling first: the page leaves out the audio of those that do not fit."""
    charts: Sequence[Bars] = ()
    notes: Sequence[str] = ()
    """How it was measured."""
    step: int | None = None
    """The checkpoint that the verdict is about. A run that has since found a better one no longer claims it."""


def write_judgement(folder: Path, judgement: Judgement) -> None:
    write_json(folder / JUDGEMENT, {"format": FORMAT, **_plain(judgement)})


def read_judgement(folder: Path) -> Judgement | None:
    path = folder / JUDGEMENT
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        check_format(path, values["format"], FORMAT)
        if (verdict := Verdict(**values["verdict"])).outcome not in _OPENINGS:
            raise ValueError(verdict.outcome)
        return Judgement(
            verdict,
            [_table(**table) for table in values["tables"]],
            [Example(**row | {"takes": [_take(**take) for take in row["takes"]]}) for row in values["examples"]],
            [Bars(bars["title"], bars["labels"], list(map(_number, bars["values"]))) for bars in values["charts"]],
            values["notes"],
            values["step"],
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: delete it, or evaluate again") from error


def _table(title: str, columns: list[Any], rows: list[Any], note: str) -> ScoreTable:
    def scores(row: Any) -> list[Score | None]:
        cells = (cell for cell, _ in zip(row["scores"], columns, strict=True))
        return [cell and Score(**cell | {"value": _number(cell["value"])}) for cell in cells]

    return ScoreTable(title, [Column(**c) for c in columns], [ScoreRow(r["label"], scores(r)) for r in rows], note)


def _take(mp3: str, **values: str) -> Take:
    return Take(**values, mp3=base64.b64decode(mp3, validate=True))


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _plain(part) for name, part in vars(value).items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN


def _encoded(samples: np.ndarray, sample_rate: int) -> bytes:
    """MP3 is the one compressed format that every browser plays."""
    import av

    mono = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0).reshape(1, -1)
    mono /= np.abs(mono).max(initial=1)
    frame = av.AudioFrame.from_ndarray(mono, format="flt", layout="mono")
    frame.sample_rate = sample_rate
    rate = next((rate for rate in _MP3_RATES if rate >= sample_rate), _MP3_RATES[-1])
    with av.open(buffer := io.BytesIO(), "w", format="mp3") as container:
        stream: Any = container.add_stream("libmp3lame", rate=rate, layout="mono", bit_rate=_MP3_BITS_PER_SECOND)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
