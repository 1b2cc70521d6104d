"""The clips of an output folder in the order of doubt, kept in step with its files."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from tunebook.audio.corpora import columns
from tunebook.audio.corpora.recordings.speakers import SEVERAL, is_numbered
from tunebook.audio.corpora.recordings.table import NAME
from tunebook.audio.corpora.reviews import ABOUT_TEXT, CHECKED, DROP, KEEP, UNUSABLE
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.corrections import Corrections
from tunebook.models.cosyvoice3.data.filters import OTHER_SPEAKER, REVIEW_REASON, SEVERAL_SPEAKERS
from tunebook.models.cosyvoice3.data.scan import check_texts
from tunebook.models.cosyvoice3.review.last_run import Facts, Source, read_sources
from tunebook.models.cosyvoice3.review.tables import CorpusEdits, State, Transcripts
from tunebook.utils import files

_ROUTINE = {*UNUSABLE, OTHER_SPEAKER, "duplicate", "other_microphone", "no_transcript"}
"""The reasons that are seldom wrong, or that a person can do nothing about."""
_ABOUT_TEXT = {*ABOUT_TEXT, "wrong_transcript"}
_NO_TEXT = "empty_text", "invalid_text", "oversized_text"


class BusyError(UserError):
    """The same edit can succeed later."""


@dataclass(slots=True)
class Item:
    key: str
    facts: Facts
    table: Transcripts | CorpusEdits
    state: State

    @property
    def is_usable(self) -> bool:
        return self.facts.reason not in UNUSABLE

    @property
    def doubt(self) -> float:
        """A dropped clip counts as suspicious too, but it harms no voice, so worse ones that are kept come first."""
        if (reason := self.facts.reason) in _ROUTINE:
            return -1
        return self.facts.doubt.score + (reason is not None)


class Session:
    """One folder under review. It is not for several threads at once."""

    def __init__(self, root: Path, voice: str | None = None) -> None:
        """Read a prepared set's folder. `voice` is the voice's name, if that command made it."""
        self.root, self.voice, self._sources = root, voice, list[Source]()
        self._stamp: list[tuple[Path, int]] = []
        self._edits: dict[tuple[str, str], list[str]] = {}
        """By key and column, what a cell held before and after each of the page's edits."""
        self._load()

    def refresh(self) -> None:
        """Read the folder again if a run, a spreadsheet or another review has changed it."""
        if self._stamp != self._current_stamp() or any(sheet.is_stale() for sheet in self.sheets):
            self._load()

    def reason(self, item: Item) -> str | None:
        """Tell why the next run will drop a clip, as far as the last run and the edits since show."""
        facts, (text, speaker, review) = item.facts, item.state
        if review == DROP:
            return REVIEW_REASON
        if not item.is_usable:
            return facts.reason
        # A clip of a recording has no text only if its reader found fault with it.
        is_about_text = facts.reason in _ABOUT_TEXT or (isinstance(item.table, Transcripts) and not facts.used_text)
        is_mended = (is_about_text and text != facts.used_text) or facts.reason == REVIEW_REASON
        is_mended |= review == CHECKED and facts.reason == "wrong_transcript"
        if not text or (facts.reason in _NO_TEXT and not is_mended):
            return facts.reason if is_about_text else "empty_text"
        if review == KEEP:
            return None
        if speaker == SEVERAL:
            return SEVERAL_SPEAKERS
        if (item.table.name, speaker) in self._unwanted:
            return OTHER_SPEAKER
        # `voice` labels the clips that have no speaker, or only their folder's, and then renames those that it keeps.
        is_named = is_numbered(speaker) or speaker in self._wanted or facts.reason == SEVERAL_SPEAKERS
        if facts.reason in (OTHER_SPEAKER, SEVERAL_SPEAKERS) and speaker not in ("", facts.speaker) and is_named:
            return None
        return None if is_mended else facts.reason

    def voice_label(self) -> str | None:
        """Find the speaker that stands for the voice in the table, once it is chosen."""
        if not self.voice or any(item.state.speaker == self.voice for item in self.items.values()):
            return self.voice
        kept = (item.state.speaker for item in self.items.values() if self._sources and not item.facts.reason)
        return next(iter(statistics.multimode(kept)), None)

    def can_be_voice(self, item: Item) -> bool:
        speaker = item.state.speaker
        return bool(self.voice and isinstance(item.table, Transcripts) and is_numbered(speaker) and speaker != SEVERAL)

    def edit(self, item: Item, changes: dict[str, str], was: dict[str, str]) -> bool:
        """Save a clip's changes. Save none, and return False, if a cell no longer holds what `was` says."""
        cells = {name: columns.as_text(value) for name, value in changes.items()}
        if any(getattr(item.state, name) not in (was.get(name), cell) for name, cell in cells.items()):
            return False
        self._check(item, cells)
        # `voice` would take a lone clip with its name for a sample, and choose the speaker that it was mistaken for.
        is_given_to_voice = self.voice and cells.get("speaker") == self.voice and isinstance(item.table, Transcripts)
        if is_given_to_voice and (label := self.voice_label()) is not None:
            cells["speaker"] = label
        self._save([(item, cells)])
        return True

    def choose_voice(self, chosen: Item) -> None:
        """Give the voice's name to all clips of this one's speaker. Those that had the name take its label."""
        if not (self.voice and self.can_be_voice(chosen)):
            raise UserError("only a numbered speaker in the recordings of a voice can be chosen here")
        swap = {chosen.state.speaker: self.voice, self.voice: chosen.state.speaker}
        items = [item for item in self.items.values() if item.table is chosen.table]
        self._save([(item, {"speaker": swap[item.state.speaker]}) for item in items if item.state.speaker in swap])
        self._wanted.add(self.voice)
        self._unwanted = {(item.table.name, item.state.speaker) for item in items if self.can_be_voice(item)}

    def undone(self) -> list[tuple[Item, dict[str, str]]]:
        """List the edits whose cells hold an older value again, as when a spreadsheet that was left open is saved."""
        return [
            (item, {name: last})
            for (key, name), (*older, last) in self._edits.items()
            if (item := self.items.get(key)) and getattr(item.state, name) in {*older} - {last}
        ]

    def redo(self) -> None:
        undone = self.undone()
        for sheet in self.sheets:
            if edits := [edit for edit in undone if edit[0].table.sheet is sheet]:
                self._save(edits)

    def _save(self, edits: list[tuple[Item, dict[str, str]]]) -> None:
        sheet = edits[0][0].table.sheet
        # A run holds this lock of a work folder while it adds to the table.
        with files.locked(sheet.path.with_name(".lock"), wait=False) as is_ours:
            if not is_ours:
                raise BusyError(f"another command is writing to {sheet.path}")
            for item, cells in edits:
                for name in sorted(cells.keys() - sheet.columns):
                    sheet.add_column(name)
                item.table.set(item.facts, cells)
            sheet.save()
        for item, cells in edits:
            before, item.state = item.state, item.table.state(item.facts)
            for name in cells:
                self._edits.setdefault((item.key, name), []).extend([getattr(before, name), getattr(item.state, name)])

    def _check(self, item: Item, cells: dict[str, str]) -> None:
        """Refuse what the next run could not use."""
        text, speaker, review = item.state._replace(**cells)
        if cells.get("review") == KEEP and not item.is_usable:
            raise UserError(f"this clip cannot be restored: {item.facts.advice}")
        if review == DROP and "text" not in cells:
            return
        if (problem := check_texts(text, None, speaker).get("problem")) == "empty_text":
            if cells.keys() != {"speaker"}:
                raise UserError("a clip needs its text: type it, or drop the clip")
        elif problem:
            raise UserError("the text or the speaker has broken characters, or holds more than one instruction")

    def _current_stamp(self) -> list[tuple[Path, int]]:
        paths = self.root / store.MANIFEST, *sorted(self.root.glob(f"{store.RECORDINGS}/*/{NAME}"))
        return [(path, path.stat().st_mtime_ns if path.name != NAME else 0) for path in paths if path.exists()]

    def _load(self) -> None:
        stamp, root = self._current_stamp(), self.root
        paths = [path for path, _ in stamp if path.name == NAME]
        if stamp != self._stamp:  # recordings can be corrected as soon as they are transcribed
            self._sources = [] if paths and store.read_manifest(root).get("unfinished") else read_sources(root)
        sources = self._sources
        known = {facts.name: facts for source in sources if source.is_raw for facts in source.clips}
        transcripts = [Transcripts(path, known) for path in paths]
        tables: list[Transcripts | CorpusEdits] = [table for table in transcripts if table.is_in_use() or not sources]
        if corpora := [source for source in sources if not source.is_raw]:
            corrections = Corrections(root, CorpusConfig())
            tables += [CorpusEdits(corrections, source, sources) for source in corpora]
        items = [Item(f"{t.name}/{facts.name}", facts, t, t.state(facts)) for t in tables for facts in t.clips()]
        if not items:
            raise UserError(f"{root} has no clips to review: run the command that made it again")
        self.items = {item.key: item for item in sorted(items, key=lambda item: -item.doubt)}
        self.sheets = list({id(table.sheet): table.sheet for table in tables}.values())
        self._wanted = {item.facts.speaker for item in items if not item.facts.reason}
        self._unwanted = {(item.table.name, item.facts.speaker) for item in items if item.facts.reason == OTHER_SPEAKER}
        self._stamp = stamp
