"""Telling from a folder's files, or from one file, which reader it needs."""

import functools
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tunebook.audio.corpora import embedded, kaldi, metadata
from tunebook.audio.corpora.columns import quote_start
from tunebook.audio.corpora.corpus import Corpus, is_split, split_of
from tunebook.audio.corpora.locate import AudioFolder, is_audio_name, listing
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data import sets
from tunebook.errors import UserError
from tunebook.utils.text_io import open_text

_TABLES = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json", ".list", ".txt", ".data", ".transcription")
_INDEXES = ("utt2", "spk2")  # look-up files beside parquet shards
# What MLS, JSUT, AISHELL-3 and LibriTTS list by clip, beside their transcripts.
_OTHER_LISTS = re.compile(r"(?i)segments\.txt|recording_info\.txt|label_\w+-set\.txt|.*\.book\.tsv")
_MAX_TEXT_FILES = 200
_MAX_DEPTH = 3


@dataclass(frozen=True)
class CorpusPart:
    """A file or folder that one reader takes: the whole corpus, one split or one speaker."""

    path: Path
    read: Callable[[CorpusConfig, AudioFolder], Corpus]


def _part(reader: Callable[[Path, CorpusConfig, AudioFolder], Corpus], path: Path) -> CorpusPart:
    return CorpusPart(path, functools.partial(reader, path))


def _shard(path: Path) -> CorpusPart:
    return CorpusPart(path, functools.partial(embedded.read_files, [path]))


def for_file(path: Path) -> CorpusPart:
    """Choose the reader for a file that the user named."""
    if path.name.removesuffix(".txt") in kaldi.FILES and _is_kaldi(path.parent):
        return _part(kaldi.read, path.parent)
    if path.suffix.lower() in embedded.SUFFIXES or _first_bytes(path).startswith((b"PAR1", b"ARROW1")):
        return _shard(path)
    return _part(embedded.read_list if _is_shard_list(path) else metadata.read, path)


def find_by_name(path: Path, config: CorpusConfig) -> list[CorpusPart]:
    """Find the parts of a folder whose files have a layout's own names."""
    files = _files(path)
    names = {file.name for file in files}
    if sets.is_saved_split(path):
        return [_part(embedded.read_saved, path)]
    lists = [f for f in files if f.suffix == ".list" and not f.name.startswith(_INDEXES) and _is_shard_list(f)]
    if {"data.list", "train.data.list"} <= {file.name for file in lists}:  # the whole, beside its splits
        lists = [file for file in lists if file.name != "data.list"]
    if lists:
        return [_part(embedded.read_list, file) for file in _check_one_corpus(lists)]
    if _is_kaldi(path):
        return [_part(kaldi.read, path)]
    if is_common_voice(path):
        return [_part(metadata.read, file) for file in _common_voice(path, names, config)]
    tables = [file for file in files if file.stem.lower() == "metadata" and file.suffix.lower() in _TABLES]
    return [_part(metadata.read, file) for file in _check_one_corpus(tables)]


def find_by_content(path: Path, config: CorpusConfig, folder: AudioFolder, depth: int = 0) -> list[CorpusPart]:
    """Find the parts of a folder by the content of its files; failing that, those of the folders in it."""
    if depth and (parts := find_by_name(path, config)):
        return parts
    files = _files(path)
    stems = {file.stem for file in files if is_audio_name(file.name)}
    candidates = [f for f in files if f.suffix.lower() in _TABLES and not f.name.startswith(_INDEXES)]
    candidates = [f for f in candidates if f.stem not in stems and not f.stem.lower().startswith(("readme", "licen"))]
    candidates = [f for f in candidates if not _OTHER_LISTS.fullmatch(f.name)] or candidates
    plain = [file for file in candidates if file.suffix.lower() == ".txt"]  # may be thousands of stray side-cars
    candidates = [file for file in candidates if file.suffix.lower() != ".txt"] + plain[:_MAX_TEXT_FILES]
    if tables := [file for file in candidates if metadata.names_audio(head(file), file, config, folder)]:
        return [_part(metadata.read, file) for file in _check_one_corpus(tables)]
    shards = [f for f in files if f.suffix.lower() in embedded.SUFFIXES]
    if shards := [f for f in shards if f.suffix.lower() != ".tar" or _first_bytes(f).startswith(b"PAR1")]:
        return [_shard(file) for file in shards]
    inner = [Path(entry.path) for entry in listing(str(path)) if entry.is_dir()] if depth < _MAX_DEPTH else []
    return [part for child in inner for part in find_by_content(child, config, folder, depth + 1)]


def is_common_voice(path: Path) -> bool:
    return (path / "clips").is_dir() and any((path / name).is_file() for name in ("validated.tsv", "invalidated.tsv"))


def has_other_tables(path: Path) -> bool:
    """Tell whether a table has others of its kind beside it, which may name the rest of the audio."""
    return any(file != path and file.suffix == path.suffix for file in _files(path.parent))


def _files(path: Path) -> list[Path]:
    """List a folder's files, without audio that has no text file of its name: there may be a million."""
    entries = listing(str(path))
    others = [entry for entry in entries if not is_audio_name(entry.name) and entry.is_file()]
    stems = {entry.name.rpartition(".")[0] for entry in others}
    paired = [entry for entry in entries if is_audio_name(entry.name) and entry.name.rpartition(".")[0] in stems]
    return [Path(entry.path) for entry in (*others, *paired)]


def _is_kaldi(path: Path) -> bool:
    return (path / "wav.scp").is_file() or (path / "wav.scp.txt").is_file()


def head(path: Path) -> str:
    """Read the start of a text file, to see its shape. A binary file gives "", and its reader reports that."""
    start = io.BytesIO(_first_bytes(path))
    try:
        return open_text(start).read().encode(errors="replace").decode().replace("\ufeff", "")
    except (UserError, UnicodeError):
        return ""


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1 << 14)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _is_shard_list(path: Path) -> bool:
    return bool(re.search(r'(?im)^[^|\n]*\.(tar|parquet|arrow)[ \t,;"]*$', head(path)))


def several_lists_error(files: list[Path]) -> UserError:
    """Make the error for lists that may be versions of each other."""
    starts = "".join(f"\n{file.name}.{quote_start(head(file), 2)}" for file in files[:3])
    return UserError(
        f"{files[0].parent} has several lists of clips: {', '.join(file.name for file in files[:10])}. "
        f"Give the one to use as --data.path.{starts}"
    )


def _check_one_corpus(files: list[Path]) -> list[Path]:
    """Accept lists that are splits, numbered parts, or each named after its folder of audio."""
    if len(files) > 1:
        unsplit = [file for file in files if split_of(file.name) is None]
        numbered = len({re.sub(r"\d+", "", file.name) for file in files}) == 1
        if len({file.suffix for file in files}) > 1 or not (
            numbered or all(f.with_suffix("").is_dir() for f in unsplit)
        ):
            raise several_lists_error(files)
    return files


def _common_voice(path: Path, names: set[str], config: CorpusConfig) -> list[Path]:
    """Choose among Common Voice's tables, which overlap: validated.tsv holds the clips of all splits, and more."""
    if config.split:
        return [path / name for name in sorted(names) if name.endswith(".tsv") and is_split(name, config.split)][:1]
    if "train.tsv" in names:
        return [path / name for name in ("train.tsv", "dev.tsv") if name in names]
    return [path / "validated.tsv"]
