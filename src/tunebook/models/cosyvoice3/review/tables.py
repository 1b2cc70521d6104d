"""The two kinds of metadata.csv that a review edits: that of raw recordings, and the corrections to other corpora."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora import columns
from tunebook.audio.corpora.recordings.texts import read_journal
from tunebook.audio.corpora.reviews import review_of
from tunebook.audio.corpora.sheet import Sheet
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.corrections import Corrections
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.review.doubt import with_confidence
from tunebook.models.cosyvoice3.review.last_run import Facts, Source


class State(NamedTuple):
    """What a person can change of a clip."""

    text: str
    speaker: str
    review: str


class Transcripts:
    """The table of a work folder, which has a row for each clip."""

    def __init__(self, path: Path, known: dict[str, Facts]) -> None:
        self.sheet, self.name, self._known = Sheet(path, CorpusConfig()), path.parent.name, known
        self.sheet.require("file_name", "text")
        self._indices: dict[str, list[int]] = {}
        for index, row in enumerate(self.sheet.rows):
            self._indices.setdefault(columns.as_text(row["file_name"]), []).append(index)

    def is_in_use(self) -> bool:
        """Tell it from that of a source which the set no longer has."""
        return not self._known.keys().isdisjoint(self._indices)

    def clips(self) -> Iterator[Facts]:
        """Join the rows with the last run and with Whisper's journal, which is all there is before the first check."""
        home = str(self.sheet.path.parent)
        journal = functools.cache(lambda folder: read_journal(Path(home, folder)))
        own = {f"clips/{path.name}": {*os.listdir(path)} for path in Path(home).glob("clips/*/")}  # noqa: PTH208
        for name in self._indices:
            folder, _, file = name.replace("\\", "/").rpartition("/")
            facts, text = self._known.get(name), self.state_of(name).text
            if file not in own.get(folder, ()):  # a row can name any file, and only the set's may be played
                yield facts or Facts(name=name, audio=None, text=text)
                continue
            entry = journal(folder).get(file, {})
            if facts is None:
                reason = None if text else entry.get("problem", "no_speech" if entry else "empty_text")
                hint = advice(reason, SpeechDataConfig()) if reason else ""
                facts = Facts(name=name, audio=None, used_text=text, reason=reason, advice=hint)
            written = columns.transcript(entry.get("text"))
            yield dataclasses.replace(
                facts,
                audio=AudioRef(f"{home}/{folder}/{file}"),  # the folder may have moved since
                text=written,
                heard=facts.heard or (written if "confidence" in entry else None),
                doubt=with_confidence(facts.doubt, entry.get("confidence") if text == written else None),
            )

    def state(self, facts: Facts) -> State:
        return self.state_of(facts.name)

    def state_of(self, name: str) -> State:
        row = self.sheet.rows[index := self._indices[name][0]]
        return State(columns.as_text(row["text"]), row.get("speaker", ""), review_of(self.sheet, index) or "")

    def set(self, facts: Facts, cells: dict[str, str]) -> None:
        for index in self._indices[facts.name]:  # a row that was copied would bring a dropped clip back
            self.sheet.set(index, cells)


class CorpusEdits:
    """One source's part of the corrections, which gain a row when a clip is first edited."""

    def __init__(self, corrections: Corrections, source: Source, sources: list[Source]) -> None:
        self.sheet, self.name = corrections.sheet, source.name
        self._corrections, self._source = corrections, source
        self._is_first, self._is_alone = source is sources[0], len(sources) == 1

    def clips(self) -> Iterator[Facts]:
        return iter(self._source.clips)

    def state(self, facts: Facts) -> State:
        if (index := self._corrections.find(self.name, self._is_first, facts.name)) is None:
            return State(facts.text, facts.speaker, "")
        clip = Clip(id=facts.name, origin="", audio=None, text=facts.text, speaker=facts.speaker)
        clip = self._corrections.corrected(index, clip)
        return State(clip.text, clip.speaker, clip.review or "")

    def set(self, facts: Facts, cells: dict[str, str]) -> None:
        if (index := self._corrections.find(self.name, self._is_first, facts.name)) is None:
            index = self._corrections.add("" if self._is_alone else self.name, facts.name, facts.text)
        self.sheet.set(index, cells | ({"original_text": facts.text} if "text" in cells else {}))
