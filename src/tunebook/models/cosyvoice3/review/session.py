"""The clips of an output folder in the order of doubt, kept in step with its files."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.audio.corpora import columns
from tunebook.audio.corpora.recordings.table import NAME
from tunebook.audio.corpora.reviews import ABOUT_TEXT, DROP, KEEP, UNUSABLE
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.corrections import Corrections
from tunebook.models.cosyvoice3.data.filters import REVIEW_REASON
from tunebook.models.cosyvoice3.data.scan import check_texts
from tunebook.models.cosyvoice3.review.last_run import Facts, read_sources
from tunebook.models.cosyvoice3.review.tables import CorpusEdits, State, Transcripts
from tunebook.utils import files

_BY_SPEAKER = "other_speaker", "several_speakers"
_ROUTINE = {*UNUSABLE, "other_speaker", "duplicate", "other_microphone", "no_transcript"}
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

    def __init__(self, root: Path) -> None:
        self.root = root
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
        is_mended = (is_about_text and text != facts.used_text) or facts.reason in (REVIEW_REASON, *_BY_SPEAKER)
        if not text or (facts.reason in _NO_TEXT and not is_mended):
            return facts.reason if is_about_text else "empty_text"
        if review == KEEP:
            return None
        return self._unwanted.get((item.table.name, speaker)) or (None if is_mended else facts.reason)

    def edit(self, item: Item, changes: dict[str, str], was: dict[str, str]) -> bool:
        """Save a clip's changes. Save none, and return False, if a cell no longer holds what `was` says."""
        sheet, cells = item.table.sheet, {name: columns.as_text(value) for name, value in changes.items()}
        if any(getattr(item.state, name) not in (was.get(name), cell) for name, cell in cells.items()):
            return False
        self._check(item, cells)
        # A run holds this lock of a work folder while it adds to the table.
        with files.locked(sheet.path.with_name(".lock"), wait=False) as is_ours:
            if not is_ours:
                raise BusyError(f"another command is writing to {sheet.path}")
            for name in sorted(cells.keys() - sheet.columns):
                sheet.add_column(name)
            item.table.set(item.facts, cells)
            sheet.save()
        item.state = item.table.state(item.facts)
        return True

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
        # Recordings can be corrected as soon as they are transcribed.
        sources = [] if paths and store.read_manifest(root).get("unfinished") else read_sources(root)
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
        by_speaker = (item for item in items if item.facts.reason in _BY_SPEAKER)
        self._unwanted = {(item.table.name, item.facts.speaker): item.facts.reason for item in by_speaker}
        self._stamp = stamp
