"""Make sure that audio really has no transcripts, before Whisper spends hours on writing worse ones."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from tunebook.audio.corpora import detect
from tunebook.audio.corpora.columns import quote_start
from tunebook.audio.corpora.locate import AudioFolder, fold, listing, walk
from tunebook.audio.corpora.sidecars import TEXT_FOLDER
from tunebook.audio.corpora.speakers import is_container
from tunebook.errors import UserError
from tunebook.utils.console import warn

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_TABLES = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json", ".list")
_TRANSCRIPTS = (
    *(".txt", ".text", ".lab", ".trn", ".wrd", ".srt", ".vtt", ".ass", ".ssa", ".lrc", ".textgrid", ".eaf", ".trs"),
    *(".cha", ".stm", ".ctm", ".mlf", ".data", ".transcription", ".docx", ".doc", ".odt", ".rtf"),
)
_LISTINGS = (*_TABLES, *_TRANSCRIPTS, ".xml", ".yaml", ".yml")
_ABOUT = re.compile(r"(?i)readme|licen[cs]e|changelog|(md5|sha\d*|check)sum")
_SENTENCE = re.compile(r'": *"[^"]*(?:(?:[^\W\d]+,? ){4}|[\u3040-\u9fff]{6})')
_MAX_FILES = 200
_INSTEAD = "To have the recordings transcribed instead, move it away."


def check(source: Path, folder: AudioFolder) -> None:
    """Refuse a folder that has no audio, or whose transcripts are there in a form that was not understood."""
    stems = {fold(Path(audio).stem) for audio in folder.audio}
    unread = []
    for path in map(Path, folder.files):
        suffix, is_companion = path.suffix.lower(), _is_companion(path, stems)
        if suffix in _WORKBOOKS:
            raise UserError(f"{path} is a workbook. If it has the transcripts, save it as metadata.csv (CSV UTF-8).")
        if suffix == ".json" and is_companion:  # recorders and downloaders leave one beside each file
            if fold(path.stem) in stems and _SENTENCE.search(head := detect.head(path)):
                raise UserError(
                    f"cannot tell which key of {path} holds the text. Name it with --data.text-column. "
                    f"{_INSTEAD}{quote_start(head)}"
                )
            unread.append(path)
        elif suffix in _TABLES:
            raise UserError(
                f"{path} names none of the audio in {source}. It needs a header such as file_name,text. "
                f"{_INSTEAD}{quote_start(detect.head(path))}"
            )
        elif suffix in _LISTINGS and not _ABOUT.match(path.name):
            if (is_companion and suffix in _TRANSCRIPTS) or (len(unread) < _MAX_FILES and _lists(path, stems)):
                raise UserError(
                    f"{path} seems to hold transcripts, in a form that is not read. Put each in a .txt named as its "
                    f"clip, or all in a metadata.csv with the header file_name,text. "
                    f"{_INSTEAD}{quote_start(detect.head(path))}"
                )
            unread.append(path)
    if not folder.audio:
        raise UserError(f"{source} holds no audio files, and no list of clips such as metadata.csv")
    if source.is_dir() and is_container(source.name):
        _check_above(source, stems)
    if unread:
        names = ", ".join(folder.relative(str(path)) for path in unread[:3])
        names += f" and {len(unread) - 3:,} more" if len(unread) > 3 else ""
        warn(f"{source}: not read as transcripts: {names}. To use your own text, list it in a metadata.csv.")


def _check_above(source: Path, stems: set[str]) -> None:
    """Look beside a folder such as `wavs`, which is easily given in place of its corpus."""
    found = None
    with contextlib.suppress(UserError):  # what lies outside the source need not be readable
        files = itertools.islice((path for path in _beside(source) if path.suffix.lower() in _LISTINGS), _MAX_FILES)
        found = next((p for p in files if _is_text_of(p, stems) or _names_most(detect.head(p), stems)), None)
    if found:
        raise UserError(
            f"the transcripts of {source} seem to be in {found}. Give --data.path {source.parent}. "
            f"{_INSTEAD}{quote_start(detect.head(found))}"
        )


def _beside(source: Path) -> Iterator[Path]:
    for entry in listing(str(source.parent)):
        if entry.is_file():
            yield Path(entry.path)
        elif TEXT_FOLDER.fullmatch(entry.name):
            yield from map(Path, walk(entry.path))


def _is_text_of(path: Path, stems: set[str]) -> bool:
    return path.suffix.lower() in _TRANSCRIPTS and (_is_companion(path, stems) or f"{fold(path.stem)}_mic1" in stems)


def _is_companion(path: Path, stems: set[str]) -> bool:
    """Tell whether a file is named after a recording, as `a.srt`, `a.en.srt` and `a_transcript.txt` are."""
    stem = fold(path.stem)
    return not stems.isdisjoint((stem, stem.rpartition(".")[0], re.sub(r"[ _-]*(trans\w*|text|script)$", "", stem)))


def _lists(path: Path, stems: set[str]) -> bool:
    """Tell whether a file names the clips, or has a line for each."""
    head = detect.head(path)
    lines = sum(bool(line.strip()) for line in head.split("\n"))
    return _names_most(head, stems) or (path.suffix.lower() == ".txt" and lines == len(stems) > 2)


def _names_most(head: str, stems: set[str]) -> bool:
    """Tell whether most clips are named, or as many as fit. A short number is in any text, and so names none."""
    named = [stem for stem in stems.intersection(re.findall(r"[\w-]+", fold(head))) if stem[3:] or not stem.isdigit()]
    return len(named) > 1 and (2 * len(named) > len(stems) or len(named) >= 10)
