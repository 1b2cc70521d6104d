"""Recordings with no transcripts: cut and transcribed into a work folder, whose metadata.csv the user may edit.

Each recording has a folder under clips/, named after its content. Its journal gains a line for each transcribed
clip, and `listed` marks that its rows went into metadata.csv. From then on those rows are the user's.
"""

import collections
import contextlib
import csv
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import soundfile

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import metadata
from tunebook.audio.corpora.locate import AudioFolder, plain_name
from tunebook.audio.corpora.names import folder_speakers
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import AudioError, probe
from tunebook.data.tables import protect, unprotect
from tunebook.errors import UserError
from tunebook.utils import files
from tunebook.utils.console import log_info, progress, warn
from tunebook.utils.manifest import read_manifest

_COLUMNS = ("file_name", "text", "speaker", "instruct", "recording", "at_seconds")
_Settings = tuple[str, str | None, tuple[float, float]]


@dataclasses.dataclass
class _State:
    """The `.state` file of a work folder."""

    version: Literal[1]
    settings: _Settings
    digests: dict[str, str]
    """Of each known recording, by its name, size and time."""


def read(source: Path, recordings: list[str], config: CorpusConfig, workdir: Path | None) -> Corpus:
    """Cut and transcribe the recordings that are new, and read the work folder's table."""
    home = home_of(source, workdir)
    try:
        home = _home_with_work(home, source, recordings)
        home.mkdir(parents=True, exist_ok=True)
        with files.locked(home / ".lock"):
            current, failed = _update(home, source, recordings, config)
            clips = _current_rows(home, config, current)
    except OSError as error:
        raise UserError(f"cannot work in {home}: {error.strerror or error}") from error
    table = home / "metadata.csv"
    if clips:
        log_info(f"The transcripts of {source} are in {table}. Correct or delete rows there; your edits are kept.")
    return Corpus("raw recordings", iter([*clips, *failed]), [table] if table.exists() else [])


def home_of(source: Path, workdir: Path | None) -> Path:
    """Name the work folder after the place of its recordings."""
    name = f"{_safe_name(source.stem)}-{hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]}"
    home = (workdir or files.cache_root() / "recordings").resolve() / name
    if home.is_relative_to(source.resolve()):
        raise UserError(f"the clips would be written to {home}, inside {source}. Choose a folder outside it.")
    return home


def _home_with_work(own: Path, source: Path, recordings: list[str]) -> Path:
    """Find the work folder that these recordings had before they were renamed, moved or copied; or else give `own`.

    It stays where it is, as prepared sets refer to its clips. A mark in it saves reading the recordings again.
    """
    homes = [state.parent for state in sorted(own.parent.glob("*/.state"))]
    if set(homes) <= {own}:
        return own
    paths, mark = [path for path in map(Path, recordings) if path.is_file()], f".for-{own.name}"
    earlier = [home for home in homes if home == own or (home / mark).exists()]
    stamps = {_stamp(source, path) for path in paths}
    for home in earlier:
        with contextlib.suppress(UserError):  # `_read_digests` reports it
            if stamps.intersection(read_manifest(home / ".state", _State).digests):
                return home
    digests, shared = set(), collections.Counter[Path]()
    for path in paths:
        with contextlib.suppress(OSError):  # `_update` reports it
            digests.add(files.digest(path)[:12])
    for home in homes:
        held = {journal.parent.name[-12:] for journal in home.glob("clips/*/journal")}
        # One jingle that two corpora have in common does not make them one.
        if (count := len(held & digests)) and (home in earlier or 2 * count > min(len(held), len(digests))):
            shared[home] = count
    home = max(shared, key=lambda home: (home in earlier, shared[home]), default=own)
    if home != own:
        (home / mark).touch()
    return home


def _name(source: Path, path: Path) -> str:
    return str(path.relative_to(source if source.is_dir() else source.parent))


def _stamp(source: Path, path: Path) -> str:
    status = path.stat()
    return f"{_name(source, path)}:{status.st_size}:{status.st_mtime_ns}"


def _safe_name(name: str) -> str:
    return re.sub(r"\W+", "_", name)[:40]


def _current_rows(home: Path, config: CorpusConfig, current: set[str]) -> list[Clip]:
    """Read the table. Rows outside the `current` recordings' folders get a problem, as do those with no speech."""
    table, stale = home / "metadata.csv", {path.name for path in home.glob("clips/*")} - current
    journal = functools.cache(_read_journal)

    def with_problem(clip: Clip) -> Clip:
        path = Path(clip.audio.path if clip.audio else "")
        if path.parent.name in stale:
            return dataclasses.replace(clip, problem="recording_changed")
        if clip.audio and not clip.text and journal(path.parent).get(path.name) == "":
            return dataclasses.replace(clip, problem="no_speech")
        return clip

    return list(map(with_problem, metadata.read(table, config, AudioFolder(home)).clips if table.exists() else ()))


def _update(home: Path, source: Path, recordings: list[str], config: CorpusConfig) -> tuple[set[str], list[Clip]]:
    """Bring the work folder up to date. Return the recordings' folders, and those recordings that gave no clip."""

    @functools.cache
    def transcriber() -> Any:
        from tunebook.audio.transcribe import Transcriber

        log_info(f"{source} has no transcripts: cutting it at pauses and transcribing with {config.whisper_model}")
        return Transcriber(config.whisper_model, config.language, only_speech=True)

    digests = _read_digests(home, config)
    if not (home / "metadata.csv").exists():  # deleting it gives Whisper's text back
        for mark in home.glob("clips/*/listed"):
            mark.unlink()
    speakers = folder_speakers(_name(source, Path(path)) for path in recordings)
    current: dict[str, str] = {}  # each recording's name, by its folder under clips/
    failed = []
    for path in map(Path, recordings):
        name = _name(source, path)
        try:
            seconds, _ = probe(AudioRef(str(path)))
            if (stamp := _stamp(source, path)) not in digests:
                digests[stamp] = files.digest(path)[:12]
                files.write_text(home / ".state", json.dumps(vars(_State(1, _settings(config), digests))))
            known = home.glob(f"clips/*-{digests[stamp]}")  # a renamed recording keeps its rows
            folder = next(known, home / "clips" / f"{_safe_name(path.stem)}-{digests[stamp]}")
            problem = "duplicate" if folder.name in current else None
            if not (folder / "listed").exists():
                texts = _transcribe(path, seconds, folder, config, transcriber)
                _append_rows(home, folder, name, speakers[name], texts, config)
            current.setdefault(folder.name, name)
            problem = problem or (None if _read_journal(folder) else "no_speech")
        except AudioError as error:
            problem = error.reason
        if problem:
            failed.append(Clip(id=name, origin=str(path), audio=None, text="", problem=problem))
    names = collections.Counter(digest for _, digest in {(s.rsplit(":", 2)[0], d) for s, d in digests.items()})
    moved = {folder: name for folder, name in current.items() if names[folder[-12:]] > 1}
    if moved and (home / "metadata.csv").exists():
        _follow_moves(home / "metadata.csv", moved, speakers, config)
    return set(current), failed


def _follow_moves(table: Path, moved: dict[str, str], speakers: dict[str, str], config: CorpusConfig) -> None:
    """Give the rows of a moved recording its new name, and its new speaker unless the user typed one.

    All other rows stay as they were typed, which a CSV writer would not leave them.
    """
    text, saved = metadata.read_for_update(table, config)
    at, separator = {name: index for index, name in enumerate(saved.columns or ())}, saved.separator or ""
    if not {"file_name", "text", "speaker", "recording"} <= at.keys():
        return
    lines = text.split("\n")
    for row in reversed(list(saved.rows())):  # so that a row which loses lines does not shift those still to do
        if (spare := len(row.cells) - saved.width) < 0:
            continue
        cells, typed = row.merge(at["text"], spare, separator), list(row.typed(separator))
        if spare:  # a text that was typed with commas and no quotes
            typed[at["text"] : at["text"] + spare + 1] = [_as_cell(unprotect(cells[at["text"]]))]
        clip, speaker, old = (unprotect(cells[at[name]].strip()) for name in ("file_name", "speaker", "recording"))
        if (new := moved.get(Path(clip).parent.name, old)) == old:
            continue
        typed[at["recording"]] = _as_cell(new)
        before, after = (plain_name(name).split("/")[:-1] for name in (old, new))
        if before != after and set(plain_name(speaker).split("/")) <= {*before, ""}:
            typed[at["speaker"]] = _as_cell(speakers[new])
        lines[row.number - 1 : row.number + row.source.count("\n")] = [separator.join(typed)]
    if (changed := "\n".join(lines)) != text:
        files.write_text(table, "\ufeff" + changed.replace("\n", "\r\n"))


def _as_cell(value: str) -> str:
    cell = protect(value)
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",;|\t\n]', cell) else cell


def _settings(config: CorpusConfig) -> _Settings:
    return config.whisper_model, config.language, config.slice_seconds


def _read_digests(home: Path, config: CorpusConfig) -> dict[str, str]:
    """Read the known recordings' digests, and check that the work so far suits the settings."""
    if not (home / ".state").exists() or not any(home.glob("clips/*/journal")):
        return {}
    state = read_manifest(home / ".state", _State, advice=f"Move {home} away to start again.")
    model, language, lengths = state.settings
    if state.settings != _settings(config):
        message = (
            f"{home} was made with --data.whisper-model {model}, --data.language {language} and --data.slice-seconds "
            f"{lengths[0]:g} {lengths[1]:g}, and may hold your edits. To redo it with other settings, delete it."
        )
        if _settings(config) != _settings(CorpusConfig()) or lengths != config.slice_seconds:
            raise UserError(message)
        warn(message)
    return state.digests


def _read_journal(folder: Path) -> dict[str, str]:
    """Read the text of each clip so far, by file name."""
    texts = {}
    for line in (folder / "journal").read_bytes().splitlines() if (folder / "journal").exists() else ():
        with contextlib.suppress(ValueError):  # a line that a kill cut short
            texts.update(json.loads(line))
    return texts


def _transcribe(
    path: Path, seconds: float, folder: Path, config: CorpusConfig, transcriber: Callable[[], Any]
) -> dict[str, str]:
    from tunebook.audio.slicing import slice_recording

    folder.mkdir(parents=True, exist_ok=True)
    files.remove_leftovers(folder)
    texts = _read_journal(folder)
    cut = slice_recording(AudioRef(str(path)), *config.slice_seconds)
    pending = ((name, audio) for start, audio in cut if (name := f"{round(start * 1000):09}.flac") not in texts)
    for first in pending:
        whisper = transcriber()
        with progress(f"transcribing {path.name}", round(seconds), "s") as bar:
            clips = itertools.chain([first], pending)
            while batch := dict(itertools.islice(clips, whisper.batch_size)):
                for name, audio in batch.items():
                    with files.atomic(folder / name) as temporary, temporary.open("wb") as file:
                        soundfile.write(file, audio.samples.T, audio.rate, "PCM_24", format="FLAC")
                transcripts = dict(zip(batch, whisper(list(batch.values())), strict=True))
                with (folder / "journal").open("a") as journal:
                    journal.write("\n" + json.dumps(transcripts))
                texts |= transcripts
                bar.update(int(max(batch)[:9]) // 1000 - bar.n)
            bar.update(bar.total - bar.n)
    return texts


def _append_rows(
    home: Path, folder: Path, recording: str, speaker: str, texts: dict[str, str], config: CorpusConfig
) -> None:
    """Add a recording's rows to metadata.csv, in the columns and with the separator that it now has."""
    table = home / "metadata.csv"
    text, names, separator = "", None, ","
    if table.exists():
        text, saved = metadata.read_for_update(table, config)
        names, separator = saved.columns, saved.separator or separator
    if texts and folder.name not in text:  # it is there already after a kill just before the mark
        buffer = io.StringIO(newline="")
        buffer.write(text.rstrip("\n").replace("\n", "\r\n") + "\r\n" if text else "")
        writer = csv.DictWriter(buffer, names or _COLUMNS, delimiter=separator, extrasaction="ignore")
        if not text:
            writer.writeheader()
        if not {"file_name", "text"} <= set(writer.fieldnames):
            raise UserError(f"{table} needs its columns file_name and text back, so that new rows can be added")
        for name, transcript in sorted(texts.items()):
            cells = (f"clips/{folder.name}/{name}", *map(protect, (transcript, speaker, "", recording)), int(name[:6]))
            writer.writerow(dict(zip(_COLUMNS, cells, strict=True)))
        files.write_text(table, "\ufeff" + buffer.getvalue())  # Excel needs the mark to read UTF-8
    (folder / "listed").touch()
