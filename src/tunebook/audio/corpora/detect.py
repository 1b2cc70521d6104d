"""Tell from a source's files which reader it needs, or that it has no transcripts."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tunebook.audio.clip import Corpus
from tunebook.audio.corpora import embedded, kaldi, metadata
from tunebook.audio.corpora.columns import quote_start
from tunebook.audio.corpora.locate import AudioFolder, fold, is_audio_name, listing, walk
from tunebook.audio.corpora.names import is_container, is_split, split_of
from tunebook.audio.corpora.sidecars import TEXT_FOLDER
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data import sets, workbooks
from tunebook.errors import UserError, first_few
from tunebook.utils.console import warn
from tunebook.utils.text_io import open_text

_WORKBOOKS = (".xls", ".ods", ".numbers")
_SURE_TABLES = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json", ".list")
_TRANSCRIPTS = (
    *(".txt", ".text", ".lab", ".trn", ".wrd", ".srt", ".vtt", ".ass", ".ssa", ".lrc", ".textgrid", ".eaf", ".trs"),
    *(".cha", ".stm", ".ctm", ".mlf", ".data", ".transcription", ".docx", ".doc", ".odt", ".rtf"),
)
_TABLES = (*_SURE_TABLES, ".txt", ".data", ".transcription")
_LISTINGS = (*_SURE_TABLES, *_TRANSCRIPTS, *workbooks.SUFFIXES, ".xml", ".yaml", ".yml")
_ABOUT = re.compile(r"(?i)readme|licen[cs]e|changelog|(md5|sha\d*|check)sum")
_SENTENCE = re.compile(r'": *"[^"]*(?:(?:[^\W\d]+,? ){4}|[\u3040-\u9fff]{6})')
_INDEXES = ("utt2", "spk2")  # look-up files beside parquet shards
# What MLS, JSUT, AISHELL-3 and LibriTTS list by clip, beside their transcripts.
_OTHER_LISTS = re.compile(r"(?i)segments\.txt|recording_info\.txt|label_\w+-set\.txt|.*\.book\.tsv")
_MAX_TEXT_FILES = 200
_MAX_DEPTH = 3


class Part(NamedTuple):
    """A file or folder that one reader takes: the whole corpus, one split or one speaker."""

    read: Callable[[Path, CorpusConfig, AudioFolder], Corpus]
    path: Path


def for_file(path: Path) -> Part:
    """Choose the reader for a file that the user named."""
    if path.name.removesuffix(".txt") in kaldi.FILES and _is_kaldi(path.parent):
        return Part(kaldi.read, path.parent)
    if path.suffix.lower() in embedded.SUFFIXES or _first_bytes(path).startswith((b"PAR1", b"ARROW1")):
        return Part(embedded.read_shard, path)
    return Part(embedded.read_list if _is_shard_list(path) else metadata.read, path)


def find_by_name(path: Path, config: CorpusConfig) -> list[Part]:
    """Find the parts of a folder whose files have a layout's own names."""
    files = _files(path)
    if sets.is_saved_split(path):
        return [Part(embedded.read_saved, path)]
    lists = [f for f in files if f.suffix == ".list" and not f.name.startswith(_INDEXES) and _is_shard_list(f)]
    if {"data.list", "train.data.list"} <= {file.name for file in lists}:  # the whole, beside its splits
        lists = [file for file in lists if file.name != "data.list"]
    if lists:
        return [Part(embedded.read_list, file) for file in _check_one_corpus(lists)]
    if _is_kaldi(path):
        return [Part(kaldi.read, path)]
    if is_common_voice(path):
        return [Part(metadata.read, file) for file in _common_voice(path, {file.name for file in files}, config)]
    tables = [file for file in files if file.stem.lower() == "metadata" and file.suffix.lower() in _TABLES]
    return [Part(metadata.read, file) for file in _check_one_corpus(tables)]


def find_by_content(path: Path, config: CorpusConfig, folder: AudioFolder, depth: int = 0) -> list[Part]:
    """Find the parts of a folder by the content of its files; failing that, those of the folders in it."""
    if depth and (parts := find_by_name(path, config)):
        return parts
    files = _files(path)
    entries = listing(str(path))
    stems = {entry.name.rpartition(".")[0] for entry in entries if is_audio_name(entry.name)}
    candidates = [f for f in files if f.suffix.lower() in _TABLES and not f.name.startswith(_INDEXES)]
    candidates = [f for f in candidates if f.stem not in stems and not f.stem.lower().startswith(("readme", "licen"))]
    candidates = [f for f in candidates if not _OTHER_LISTS.fullmatch(f.name)] or candidates
    plain = [file for file in candidates if file.suffix.lower() == ".txt"]  # may be thousands of stray sidecars
    candidates = [file for file in candidates if file.suffix.lower() != ".txt"] + plain[:_MAX_TEXT_FILES]
    if tables := [file for file in candidates if metadata.names_audio(_head(file), file, config, folder)]:
        return [Part(metadata.read, file) for file in _check_one_corpus(tables)]
    shards = [f for f in files if f.suffix.lower() in embedded.SUFFIXES]
    if shards := [f for f in shards if f.suffix.lower() != ".tar" or _first_bytes(f).startswith(b"PAR1")]:
        return [Part(embedded.read_shard, file) for file in shards]
    inner = [Path(entry.path) for entry in entries if entry.is_dir()] if depth < _MAX_DEPTH else []
    if parts := [part for child in inner for part in find_by_content(child, config, folder, depth + 1)]:
        return parts
    # Last, as a workbook beside another listing is mostly the original that it was saved from.
    books = [f for f in files if workbooks.is_workbook(f) and metadata.sheet_tables(f, config, folder)]
    return [Part(metadata.read, file) for file in _check_one_corpus(books)]


def is_common_voice(path: Path) -> bool:
    return (path / "clips").is_dir() and any((path / name).is_file() for name in ("validated.tsv", "invalidated.tsv"))


def has_other_tables(path: Path) -> bool:
    """Tell whether a table has others of its kind beside it, which may name the rest of the audio."""
    return any(file != path and file.suffix == path.suffix for file in _files(path.parent))


def _files(path: Path) -> list[Path]:
    """List a folder's files but for the audio, of which there may be a million."""
    return [Path(entry.path) for entry in listing(str(path)) if not is_audio_name(entry.name) and entry.is_file()]


def _is_kaldi(path: Path) -> bool:
    return (path / "wav.scp").is_file() or (path / "wav.scp.txt").is_file()


def _head(path: Path) -> str:
    """Read the start of a text file, to see its shape. A binary file gives "", and its reader reports that."""
    start = io.BytesIO(_first_bytes(path))
    try:
        if workbooks.is_workbook(path):
            return "\n".join(workbooks.read_sheets(path).values())[: 1 << 14]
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
    return bool(re.search(r'(?im)^[^|\n]*\.(tar|parquet|arrow)[ \t,;"]*$', _head(path)))


def several_lists_error(files: list[Path]) -> UserError:
    """Make the error for lists that may be versions of each other."""
    starts = "".join(f"\n{file.name}.{quote_start(_head(file), 2)}" for file in files[:3])
    return UserError(
        f"{files[0].parent} has several lists of clips: {', '.join(file.name for file in files[:10])}. "
        f"Give the one to use as --data.path.{starts}"
    )


def _check_one_corpus(files: list[Path]) -> list[Path]:
    """Accept lists that are splits, numbered parts, or each named after its folder of audio."""
    for file in files:
        if (book := file.with_suffix(".xlsx")).is_file() and book.stat().st_mtime > file.stat().st_mtime:
            warn(f"{book} is newer than {file.name}, which is read. To read the workbook, move {file.name} away.")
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


def check_untranscribed(source: Path, folder: AudioFolder) -> None:
    """Refuse a source with no audio, or with transcripts that were not understood: Whisper would write worse ones."""
    stems = {fold(Path(audio).stem) for audio in folder.audio}
    unread = []
    for path in map(Path, folder.files):
        suffix, is_companion = path.suffix.lower(), _is_companion(path, stems)
        if suffix in _WORKBOOKS:
            raise UserError(f"{path} is a workbook. If it has the transcripts, save it as metadata.xlsx.")
        if suffix == ".json" and is_companion:  # recorders and downloaders leave one beside each file
            if fold(path.stem) in stems and _SENTENCE.search(_head(path)):
                raise _unread(path, f"cannot tell which key of {path} holds the text. Name it with --data.text-column.")
            unread.append(path)
        elif suffix in (*_SURE_TABLES, *workbooks.SUFFIXES):
            raise _unread(
                path, f"{path} names none of the audio in {source}. It needs a header such as file_name,text."
            )
        elif suffix in _LISTINGS and not _ABOUT.match(path.name):
            if (is_companion and suffix in _TRANSCRIPTS) or (len(unread) < _MAX_TEXT_FILES and _lists(path, stems)):
                raise _unread(
                    path,
                    f"{path} seems to hold transcripts, in a form that is not read. Put each in a .txt named as its "
                    "clip, or all in a metadata.csv with the header file_name,text.",
                )
            unread.append(path)
    if not folder.audio:
        raise UserError(f"{source} holds no audio files, and no list of clips such as metadata.csv")
    if source.is_dir() and is_container(source.name) and (found := _transcripts_beside(source, stems)):
        raise _unread(found, f"the transcripts of {source} seem to be in {found}. Give --data.path {source.parent}.")
    if unread:
        names = first_few([folder.relative(str(path)) for path in unread])
        warn(f"{source}: not read as transcripts: {names}. To use your own text, list it in a metadata.csv.")


def _unread(path: Path, message: str) -> UserError:
    return UserError(f"{message} To have the recordings transcribed instead, move it away.{quote_start(_head(path))}")


def _transcripts_beside(source: Path, stems: set[str]) -> Path | None:
    """Look beside a folder such as `wavs`, which is easily given in place of its corpus."""
    with contextlib.suppress(UserError):  # what lies outside the source need not be readable
        folders = (e.path for e in listing(str(source.parent)) if TEXT_FOLDER.fullmatch(e.name) and e.is_dir())
        files = itertools.chain(_files(source.parent), (Path(path) for folder in folders for path in walk(folder)))
        for path in itertools.islice((path for path in files if path.suffix.lower() in _LISTINGS), _MAX_TEXT_FILES):
            is_sidecar = _is_companion(path, stems) or f"{fold(path.stem)}_mic1" in stems
            if (is_sidecar and path.suffix.lower() in _TRANSCRIPTS) or _names_most(_head(path), stems):
                return path
    return None


def _is_companion(path: Path, stems: set[str]) -> bool:
    """Tell whether a file is named after a recording, as `a.srt`, `a.en.srt` and `a_transcript.txt` are."""
    stem = fold(path.stem)
    return not stems.isdisjoint((stem, stem.rpartition(".")[0], re.sub(r"[ _-]*(trans\w*|text|script)$", "", stem)))


def _lists(path: Path, stems: set[str]) -> bool:
    """Tell whether a file names the clips, or has a line for each."""
    head = _head(path)
    lines = sum(bool(line.strip()) for line in head.split("\n"))
    return _names_most(head, stems) or (path.suffix.lower() == ".txt" and lines == len(stems) > 2)


def _names_most(head: str, stems: set[str]) -> bool:
    """Tell whether most clips are named, or as many as fit. A short number is in any text, and so names none."""
    named = [stem for stem in stems.intersection(re.findall(r"[\w-]+", fold(head))) if stem[3:] or not stem.isdigit()]
    return len(named) > 1 and (2 * len(named) > len(stems) or len(named) >= 10)
