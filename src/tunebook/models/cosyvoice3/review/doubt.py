"""Why a clip deserves a listen, and the words on which its transcript and Whisper differ."""

import difflib
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import regex

from tunebook.models.cosyvoice3.data.quality import HARD, below_limits
from tunebook.models.cosyvoice3.data.store import lengths, numbers

_MOST = 4
"""No single measure counts for more, so that two faults outweigh one extreme value."""
_SHOWN_FROM = 0.75
_POOR = {
    "noisy": "Noise or music: its background scores {:.1f} of 5",
    "narrow_band": "Muffled: its sound ends at {:,.0f} Hz",
    "quiet": "Very quiet, at {:.0f} LUFS",
}
_UNSPACED = r"[\p{Line_Break=ID}\p{Line_Break=CJ}\p{Line_Break=SA}]"
_UNIT = regex.compile(rf"(?V1)\W*(?:{_UNSPACED}\p{{M}}*|[[\w'’]--{_UNSPACED}]+)\W*")


class Doubt(NamedTuple):
    score: float = 0
    """It is 1 for one measure at the point where it becomes suspicious."""
    notes: tuple[str, ...] = ()

    def plus(self, measure: float, note: str) -> "Doubt":
        notes = (*self.notes, note) if measure >= _SHOWN_FROM else self.notes
        return Doubt(self.score + min(measure, _MOST) ** 2, notes) if measure > 0 else self


def doubts_of(clips: pa.Table) -> list[Doubt]:
    """Weigh what a prepared set has measured of each clip."""
    doubts = [Doubt()] * len(clips)
    with np.errstate(all="ignore"):
        for measures, values, note in _measures(clips):
            for row in np.flatnonzero(measures > 0).tolist():
                doubts[row] = doubts[row].plus(measures.item(row), note.format(values.item(row)))
    return doubts


def with_confidence(doubt: Doubt, confidence: float | None) -> Doubt:
    """Add how unsure Whisper was of a text that it wrote."""
    if confidence is None:
        return doubt
    return doubt.plus((1 - confidence) / 0.25, f"Whisper is only {confidence:.0%} sure of this text")


def _measures(clips: pa.Table) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Yield each measure as a multiple of its suspicious level, with its values and a note. NaN is not measured."""
    errors, clipping, silence = (numbers(clips, name) for name in ("word_error_rate", "clipping", "silence"))
    yield errors / 0.2, errors, "Whisper hears other words: the error rate is {:.0%}"
    yield np.minimum(clipping / 0.001, 1.5), clipping, "{:.1%} of the samples are clipped"
    yield np.where(silence > 0.5, silence / 0.5, 0), silence, "{:.0%} of it is silence"
    for reason, is_poor in below_limits(clips, HARD).items():
        yield 1.0 * is_poor, numbers(clips, HARD[reason].column), f"{_POOR[reason]}, so by default the flow skips it"
    tags = lengths(clips, "unknown_tags")
    yield np.sign(tags), tags, "The model would read its tags as plain text"
    rates = lengths(clips, "text_tokens") / numbers(clips, "seconds")
    rates[~np.isfinite(rates) | (rates == 0)] = np.nan
    if not np.isnan(rates).all():
        rates /= np.nanmedian(rates)
        yield np.abs(np.log(rates)) / np.log(2.5), rates, "{:.1f} times the usual amount of text for its length"


def differences(text: str, heard: str) -> list[tuple[str, str]]:
    """Merge two texts into runs that are in `both`, only in the `text` or only `heard`. None differ: no runs.

    Case and punctuation do not count. A script without spaces is compared by character."""
    ours, theirs = _UNIT.findall(text), _UNIT.findall(heard)
    matcher = difflib.SequenceMatcher(None, [*map(_spoken, ours)], [*map(_spoken, theirs)], autojunk=False)
    runs = []
    for kind, start, end, their_start, their_end in matcher.get_opcodes():
        runs.append(("both" if kind == "equal" else "text", "".join(ours[start:end])))
        if kind != "equal":
            runs.append(("heard", "".join(theirs[their_start:their_end])))
    runs = [run for run in runs if run[1]]
    return runs if any(kind != "both" for kind, _ in runs) else []


def _spoken(unit: str) -> str:
    return regex.sub(r"\W", "", unicodedata.normalize("NFKC", unit).casefold())
