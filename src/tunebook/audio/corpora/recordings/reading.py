"""The steps from raw recordings to the rows of metadata.csv: find the speakers, cut, list, and fill in the text.

A recording's file `listed` marks that its rows went into the table, and names the clips whose text is still owed.
"""

import collections
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import columns, metadata
from tunebook.audio.corpora.locate import AudioFolder
from tunebook.audio.corpora.names import folder_speakers
from tunebook.audio.corpora.recordings import subtitled, table
from tunebook.audio.corpora.recordings.cutting import cut
from tunebook.audio.corpora.recordings.folder import Digests, Recording, clip_start, home_of, home_with_work, name_in
from tunebook.audio.corpora.recordings.speakers import Speakers
from tunebook.audio.corpora.recordings.texts import Whisper, read_journal
from tunebook.audio.corpora.reviews import with_reviews
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import AudioError, probe
from tunebook.errors import UserError
from tunebook.utils import files
from tunebook.utils.console import log_info

if TYPE_CHECKING:  # it imports torch
    from tunebook.audio.speakers import FindEncoder


def read(
    source: Path,
    paths: list[str],
    splits: dict[str, str | None],
    config: CorpusConfig,
    workdir: Path | None,
    subtitles: dict[str, list[str]],
    find_encoder: "FindEncoder",
) -> Corpus:
    """Cut and transcribe the recordings that are new, and read the work folder's table.

    Those of a test split are left out, as are those that `splits` lacks."""
    config = dataclasses.replace(config, split=None)  # it has chosen folders, and does not choose rows
    home, whisper = home_of(source, workdir), Whisper(source, config)
    try:
        home = home_with_work(home, source, paths)
        home.mkdir(parents=True, exist_ok=True)
        with files.locked(home / ".lock"):
            digests, speakers = Digests(home, source, config), Speakers(home, find_encoder)
            found, failed = _find_recordings(home, source, paths, digests, config)
            others = [recording for recording in found if splits.get(str(recording.path), "test") == "test"]
            found = [recording for recording in found if splits.get(str(recording.path), "test") != "test"]
            speakers.hear([recording for recording in found if not _is_listed(recording)], config.slice_seconds[1])
            recordings, unused = _cut_recordings(found, subtitles, speakers, whisper, config)
            if (home / table.NAME).exists() and (moved := digests.moved(recordings)):
                table.follow_moves(home / table.NAME, moved, config)
            _list_new(home, recordings, speakers, config)
            _fill_texts(home, recordings, _current_rows(home, recordings, config), whisper, config)
            clips = with_reviews(_current_rows(home, recordings, config), home / table.NAME, config)
    except OSError as error:
        raise UserError(f"cannot work in {home}: {error.strerror or error}") from error
    file, clips = home / table.NAME, _in_splits(clips, recordings, others, splits)
    failed += [Clip(id=r.name, origin=str(r.path), audio=None, text="", problem="other_split") for r in others]
    if clips:
        log_info(f"The transcripts of {source} are in {file}. Correct or delete rows there; your edits are kept.")
    return Corpus("raw recordings", iter([*clips, *unused, *failed]), [file] if file.exists() else [])


def _in_splits(
    clips: list[Clip], recordings: list[Recording], others: list[Recording], splits: dict[str, str | None]
) -> list[Clip]:
    """Put each row in its recording's split, unless it names its own. Leave out the rows of the `others`."""
    known = {r.folder.name[-12:]: splits.get(str(r.path), "test") for r in (*others, *recordings)}
    found = ((clip, known.get(Path(clip.audio.path if clip.audio else "").parent.name[-12:])) for clip in clips)
    return [dataclasses.replace(clip, split=clip.split or split) for clip, split in found if split != "test"]


def _find_recordings(
    home: Path, source: Path, paths: list[str], digests: Digests, config: CorpusConfig
) -> tuple[list[Recording], list[Clip]]:
    """Give each recording its folder. Return them, and a row for each file that cannot be opened."""
    if not (home / table.NAME).exists():  # deleting it gives Whisper's text back
        for mark in home.glob("clips/*/listed*"):
            mark.unlink()
    speakers = folder_speakers(name_in(source, Path(path)) for path in paths)
    found, failed = [], []
    for path in map(Path, paths):
        name = name_in(source, path)
        try:
            seconds = probe(AudioRef(str(path)))[0]
            found.append(Recording(path, name, seconds, speakers[name], digests.folder_of(path), config.channel))
        except AudioError as error:
            failed.append(Clip(id=name, origin=str(path), audio=None, text="", problem=error.reason))
    return found, failed


def _cut_recordings(
    found: list[Recording], subtitles: dict[str, list[str]], speakers: Speakers, whisper: Whisper, config: CorpusConfig
) -> tuple[list[Recording], list[Clip]]:
    """Cut what is new. Return the recordings, and a row for each file that gave no clip."""
    current: dict[Path, Recording] = {}
    failed = []
    for whole in found:
        try:
            recording, unused = subtitled.cut(whole, subtitles.get(str(whole.path), []), whisper, config)
            failed += unused
            problem = "duplicate" if recording.folder in current else None
            if not _is_listed(recording):
                cut(recording, config, speakers.turns(recording))
            current.setdefault(recording.folder, recording)
            problem = problem or (None if recording.clips() else "no_speech")
        except AudioError as error:
            problem = error.reason
        if problem:
            failed.append(Clip(id=whole.name, origin=str(whole.path), audio=None, text="", problem=problem))
    return list(current.values()), failed


def _is_listed(recording: Recording) -> bool:
    return (recording.folder / "listed").exists()


def _list_new(home: Path, recordings: list[Recording], speakers: Speakers, config: CorpusConfig) -> None:
    """Add a row for each clip of the recordings that have none, with the text that the journal has."""
    if not (new := [recording for recording in recordings if not _is_listed(recording)]):
        return
    rows: dict[str, list[table.Cells]] = collections.defaultdict(list)
    owed: dict[Path, list[str]] = {}
    for recording in new:
        folder, known = recording.folder, read_journal(recording.folder)
        owed[folder] = [name for name in recording.clips() if name not in known]
        names = sorted(set(recording.clips()) - recording.listed_earlier())
        for name in names:
            place: table.Cells = {"recording": recording.name, "at_seconds": int(clip_start(name))}
            cells = {"file_name": f"clips/{folder.name}/{name}", "speaker": recording.speaker, **place}
            rows[f"{folder.name}/{names[0]}"].append({**cells, **known.get(name, {})})
    table.append(home / table.NAME, rows, config)
    speakers.label_rows(recordings, new, config)
    for folder, names in owed.items():
        files.write_text(folder / "listed", "\n".join(names))


def _fill_texts(
    home: Path, recordings: list[Recording], rows: list[Clip], whisper: Whisper, config: CorpusConfig
) -> None:
    """Transcribe the usable rows whose text is owed. One that the user has emptied since stays empty."""
    empty = {row.audio.path for row in rows if row.audio and not row.text and not row.problem}
    texts: dict[tuple[str, ...], table.Cells] = {}
    left: dict[Path, list[str]] = {}
    for recording in recordings:
        folder, owed = recording.folder, (recording.folder / "listed").read_text().split()
        if wanted := [name for name in owed if str(folder / name) in empty]:
            whisper.transcribe(recording, wanted)
            journal = read_journal(folder)
            texts |= {(folder.name, name): journal[name] for name in wanted}
            left[folder] = [name for name in owed if (folder.name, name) not in texts]

    def fill(row: dict[str, str]) -> table.Cells:
        return {} if row["text"] else texts.get(Path(row["file_name"].replace("\\", "/")).parts[-2:], {})

    if texts:
        table.edit(home / table.NAME, fill, config)
    for folder, names in left.items():
        files.write_text(folder / "listed", "\n".join(names))


def _current_rows(home: Path, recordings: list[Recording], config: CorpusConfig) -> list[Clip]:
    """Read the table. Rows outside the recordings' folders get a problem, as do those with no speech."""
    stale = {path.name for path in home.glob("clips/*")} - {recording.folder.name for recording in recordings}
    file, journal = home / table.NAME, functools.cache(read_journal)
    planned = {recording.folder.name: set(recording.planned) for recording in recordings if recording.planned}

    def with_problem(clip: Clip) -> Clip:
        path = Path(clip.audio.path if clip.audio else "")
        entry = journal(path.parent).get(path.name, {}) if clip.audio else {}
        if path.parent.name in stale or (entry and path.name not in planned.get(path.parent.name, {path.name})):
            return dataclasses.replace(clip, problem="recording_changed")
        if not clip.text and entry.get("text") == "":
            return dataclasses.replace(clip, problem=entry.get("problem", "no_speech"))
        confidence = entry.get("confidence") if clip.text == columns.transcript(entry.get("text")) else None
        return dataclasses.replace(clip, confidence=confidence, language=entry.get("language"))

    return list(map(with_problem, metadata.read(file, config, AudioFolder(home)).clips if file.exists() else ()))
