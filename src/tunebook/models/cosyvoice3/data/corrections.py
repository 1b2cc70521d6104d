"""Corrections to corpora that have transcripts. They lie in the output folder, as a corpus is never changed."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from tunebook.audio.clip import Clip
from tunebook.audio.corpora import columns
from tunebook.audio.corpora.locate import plain_name
from tunebook.audio.corpora.recordings.table import NAME
from tunebook.audio.corpora.reviews import ABOUT_TEXT, review_of
from tunebook.audio.corpora.sheet import Sheet
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError, first_few
from tunebook.utils.console import warn

COLUMNS = "source", "id", "text", "review", "speaker", "original_text"


class Corrections:
    """The metadata.csv of a prepared set. It has a row for each reviewed clip; an empty cell changes nothing."""

    def __init__(self, root: Path, config: CorpusConfig) -> None:
        self.sheet = Sheet(root / NAME, config, COLUMNS)
        self.sheet.require("id", "text")
        self._indices: dict[tuple[str, str], int] = {}
        for index, row in enumerate(self.sheet.rows):
            if self._indices.setdefault((row.get("source", ""), columns.as_text(row["id"])), index) != index:
                raise UserError(f"{self.sheet.origin(index)}: {row['id']} has a row already. Keep one of the two.")
        self._unused = set(self._indices.values())
        self._outdated: list[str] = []

    def find(self, source: str, is_first: bool, name: str) -> int | None:
        """Find a clip's row. One that names no source is for the first, and so follows a corpus that is renamed."""
        return self._indices.get((source, name), self._indices.get(("", name)) if is_first else None)

    def add(self, source: str, name: str, text: str) -> int:
        index = self._indices[source, name] = self.sheet.append({"source": source, "id": name, "original_text": text})
        return index

    def corrected(self, index: int, clip: Clip) -> Clip:
        """Apply a row. Its text counts only while the corpus has the text that it replaced."""
        row = self.sheet.rows[index]
        speaker = plain_name(columns.label(row.get("speaker"))) or clip.speaker
        clip = dataclasses.replace(clip, speaker=speaker, review=review_of(self.sheet, index))
        if (text := columns.transcript(row["text"])) in ("", clip.text):
            return clip
        if columns.as_text(row.get("original_text")) not in ("", columns.as_text(clip.text)):
            self._outdated.append(clip.id)
            return clip
        problem = None if clip.problem in ABOUT_TEXT else clip.problem
        return dataclasses.replace(clip, text=text, original_text=clip.text, problem=problem)

    def apply(self, source: str, is_first: bool, clips: Iterable[Clip]) -> Iterator[Clip]:
        """Yield the clips of a source, corrected."""
        names = RowNames()
        for clip in clips:
            if self._indices and (index := self.find(source, is_first, names.of(clip.id))) is not None:
                self._unused.discard(index)
                yield self.corrected(index, clip)
            else:
                yield clip

    def warn_of_unused(self) -> None:
        """Name the rows that had no effect, once all sources have been read."""
        if self._outdated:
            warn(
                f"the corpus has a newer text than {self.sheet.path} for {first_few(self._outdated)}, which is used. "
                "To use the correction, empty its original_text."
            )
        if names := [self.sheet.rows[index]["id"] for index in sorted(self._unused)]:
            warn(
                f"no clip has the source and id of {len(names):,} of the rows in {self.sheet.path}: {first_few(names)}"
            )


class RowNames:
    """The names of a source's clips in the table: their ids, with a number for one that repeats."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()

    def of(self, clip_id: str) -> str:
        name = columns.as_text(clip_id.encode(errors="backslashreplace").decode())
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
