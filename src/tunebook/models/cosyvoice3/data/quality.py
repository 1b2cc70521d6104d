"""The limits on a clip's measured quality: mild ones for all training, and hard ones for the flow.

The speech tokens hardly carry a background, so the LM can learn from most clips. The flow learns the sound itself.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tunebook.audio.corpora.reviews import KEEP
from tunebook.config.base import Section, flag
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.store import PreparedSet, marked, numbers

COLUMNS = "background", "overall", "bandwidth", "loudness"


class Limit(NamedTuple):
    """The least value of a column, which the setting `min_COLUMN` replaces."""

    column: str
    usual: float
    margin: float
    """How far under its source's level a dropped clip must also be, so that a poor source still trains."""
    quantile: float = 0.5
    """Where that level is taken."""

    def level(self, clips: pa.Table) -> float:
        """Give the source's level, or NaN if it was not measured. No filter or split changes it."""
        values = numbers(clips, self.column)[clips["problem"].is_null().to_numpy()]
        values = values[~np.isnan(values)]
        return float(np.quantile(values, self.quantile)) if len(values) else np.nan

    def value(self, clips: pa.Table, settings: Section | None = None) -> float:
        given = getattr(settings, f"min_{self.column}") if settings else None
        return min(self.usual, self.level(clips) - self.margin) if given is None else given


MILD = {"very_noisy": Limit("background", 1.5, 1.0, 0.75), "very_quiet": Limit("loudness", -55, 25)}
"""By reason. Their settings are in `--data`."""
HARD = {
    "noisy": Limit("background", 3.1, 0.6, 0.75),
    "narrow_band": Limit("bandwidth", 10_000, 2_500),
    "quiet": Limit("loudness", -35, 15),
}
"""By reason. Their settings are in `--flow`."""


def below_limits(clips: pa.Table, limits: dict[str, Limit], settings: Section | None = None) -> dict[str, np.ndarray]:
    """Mark the clips under each limit. One that was not measured, or that a user has chosen to keep, is under none."""
    judged = ~marked(clips, "review", KEEP)
    return {
        reason: judged & (numbers(clips, limit.column) < limit.value(clips, settings))
        for reason, limit in limits.items()
    }


def is_clean(clips: pa.Table) -> np.ndarray:
    """Mark the clips that pass the flow's default limits."""
    return ~np.any(list(below_limits(clips, HARD).values()), axis=0)


def require_scores(prepared: PreparedSet, is_checked: bool, flags: list[str]) -> None:
    """Refuse the flags that were given, if they would find no scores to use."""
    if flags and not is_checked:
        raise UserError(f"{flags[0]} has no effect, as this run or its set began with --data.no-check-quality")
    if flags and not prepared.manifest.get("quality"):
        raise UserError(
            f"{prepared.root} has no quality scores for {flags[0]}: prepare its corpus with --data.check-quality"
        )


def given_limits(prefix: str, settings: Section, limits: dict[str, Limit]) -> list[str]:
    names = (f"min_{limit.column}" for limit in limits.values())
    return [flag(prefix, name) for name in names if getattr(settings, name) is not None]


def medians(clips: pa.Table, rows: np.ndarray) -> dict[str, Any] | None:
    """Give each measure's median over these rows, or None if none was measured."""
    rows = rows[clips["background"].is_valid().to_numpy()[rows]]
    return {name: round(float(np.median(numbers(clips, name)[rows])), 2) for name in COLUMNS} if len(rows) else None
