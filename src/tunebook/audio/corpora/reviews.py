"""A person's verdict on a clip, in the `review` column of a table that tunebook keeps."""

import dataclasses
from pathlib import Path

from tunebook.audio.clip import Clip
from tunebook.audio.corpora import columns
from tunebook.audio.corpora.sheet import Sheet
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError

CHECKED, KEEP, DROP = "checked", "keep", "drop"
"""The text is right; use the clip, whatever the filters say; leave it out."""
UNUSABLE = {
    *("missing_audio", "ambiguous_audio", "corrupt_audio", "empty_audio", "recording_changed", "other_split"),
    *("too_long_to_tokenize", "too_short_to_tokenize", "no_speech_tokens", "invalid_speech_tokens"),
}
"""The problems that no verdict overrules."""
ABOUT_TEXT = {
    *("empty_text", "invalid_text", "oversized_text", "lost_letters", "no_speech"),
    *("no_transcript", "unreadable_transcript", "phonetic_labels"),
}
"""The problems that a new text mends."""


def review_of(sheet: Sheet, index: int) -> str | None:
    if (review := sheet.rows[index].get("review", "").lower()) not in ("", CHECKED, KEEP, DROP):
        raise UserError(
            f"{sheet.origin(index)}: review is {review[:40]!r}. Write {CHECKED}, {KEEP}, {DROP} or nothing."
        )
    return review or None


def with_reviews(clips: list[Clip], table: Path, config: CorpusConfig) -> list[Clip]:
    """Give the clips of a work folder their verdicts. In a user's own table, a `review` may be anything."""
    if not clips or "review" not in (sheet := Sheet(table, config)).columns:
        return clips
    sheet.require("file_name")
    reviews = {columns.as_text(row["file_name"]): review_of(sheet, index) for index, row in enumerate(sheet.rows)}
    return [dataclasses.replace(clip, review=reviews.get(columns.as_text(clip.id))) for clip in clips]


def is_restored(clip: Clip) -> bool:
    """Tell whether a verdict overrules the problem that the clip's reader found."""
    return clip.review == KEEP and clip.audio is not None and clip.problem not in UNUSABLE
