"""What the last `voice` or `prepare` run knew of each clip."""

import dataclasses
from pathlib import Path
from typing import Any

from tunebook.audio.clip import AudioRef
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.corrections import RowNames
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.review.doubt import Doubt, doubts_of
from tunebook.utils.manifest import read_manifest

_COLUMNS = "id", "origin", "problem", "text", "original_text", "speaker", "heard", *store.REFERENCE


@dataclasses.dataclass(slots=True, kw_only=True)
class Facts:
    """One clip, before the edits that its table holds."""

    name: str
    audio: AudioRef | None
    text: str = ""
    """As its corpus, Whisper or its subtitles have it."""
    used_text: str = ""
    """As the last run had it."""
    speaker: str = ""
    heard: str | None = None
    reason: str | None = None
    """Why it was dropped."""
    advice: str = ""
    doubt: Doubt = dataclasses.field(default_factory=Doubt)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    is_raw: bool
    clips: list[Facts]


@dataclasses.dataclass(frozen=True)
class _Dropped:
    advice: str
    ids: list[str]
    origins: list[str]


@dataclasses.dataclass(frozen=True)
class _ReportedSource:
    name: str
    path: str
    dropped: dict[str, _Dropped]


@dataclasses.dataclass(frozen=True)
class _Report:
    sources: list[_ReportedSource]


def read_sources(root: Path) -> list[Source]:
    """Read a finished set. The reasons are its report's, so they are those that the user was told."""
    reported, members = read_manifest(root / "data_report.json", _Report).sources, store.member_sets(root)
    if copied := [source.path for source in reported if store.prepared_root(source.path)]:
        raise UserError(f"{root} is a copy of the prepared set {copied[0]}: review that one, and prepare it again")
    if len(reported) != len(members):
        raise UserError(f"{root / 'data_report.json'} is not the report of this set: prepare it again")
    return [_read_source(member, source) for member, source in zip(members, reported, strict=True)]


def _read_source(root: Path, source: _ReportedSource) -> Source:
    manifest, clips = store.read_clips(root)
    reasons = {
        place: (reason, group.advice)
        for reason, group in source.dropped.items()
        for place in zip(group.ids, group.origins, strict=False)
    }
    names = RowNames()

    def facts(row: dict[str, Any], doubt: Doubt) -> Facts:
        reason, hint = reasons.get((row["id"], row["origin"]), (None, ""))
        if reason and row["problem"] == "too_short_to_tokenize":  # the report has it under a filter, which could yield
            reason, hint = row["problem"], advice(row["problem"], SpeechDataConfig())
        return Facts(
            name=names.of(row["id"]),
            audio=store.audio_ref(row) if row["audio_path"] else None,
            text=row["text"] if row["original_text"] is None else row["original_text"],
            used_text=row["text"] or row["original_text"] or "",
            speaker=row["speaker"],
            heard=row["heard"],
            reason=reason,
            advice=hint,
            doubt=doubt,
        )

    rows = clips.select(_COLUMNS).to_pylist()
    return Source(source.name, manifest["layout"] == "raw recordings", list(map(facts, rows, doubts_of(clips))))
