"""A table that names audio files: metadata.csv and its kin, LJSpeech, GPT-SoVITS lists and Common Voice."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import columns
from tunebook.audio.corpora.annotation import is_reading
from tunebook.audio.corpora.locate import AudioFolder, is_audio_name, name_shape
from tunebook.audio.corpora.names import are_labels, is_named_after, is_split, join_splits, split_of
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data import json_records, workbooks
from tunebook.data.tables import (
    MAX_TABLE_BYTES,
    SAMPLE_LINES,
    Row,
    Table,
    column_key,
    continues_sentence,
    parse_table,
    unprotect,
)
from tunebook.errors import UserError
from tunebook.utils.text_io import read_text

_LANGUAGE = re.compile(r"(?i)(all_|auto_)?([a-z]{2}|yue|cmn|zho|chn|eng|jpn|jap|kor)([-_][a-z]{2,4})?|auto|mix")
_DECIMAL = re.compile(r"-?\d*[.,]\d+|\d*")
_STOPS = tuple(".!?。")
_FESTIVAL = re.compile(r'(?m)^[ \xa0]*\([ \t\xa0]*([^\s"]+)[ \t\xa0]+"(.*)"[ \t\xa0]*\)[ \t\xa0]*$')
_SPHINX = re.compile(r"(?m)^<s> (.*)</s> *\((\S+)\) *$")


class _Entry(NamedTuple):
    """A row's clip, with what shows whether the next line continues it."""

    number: int
    cells: int
    name: str
    """The audio's name, as it is written."""
    clip: Clip


def read(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Read a table of clips. Flags, its header or else its cells show what each column holds."""
    if workbooks.is_workbook(path):
        return _read_workbook(path, config, folder)
    text = read_text(path, MAX_TABLE_BYTES, config.encoding)
    return _read_table(_parse(text, path, config, folder), text, path, config, folder)


def sheet_tables(path: Path, config: CorpusConfig, folder: AudioFolder) -> dict[str, tuple[Table, str]]:
    """Parse the sheets of a workbook that list clips. Give each with its text, by its name."""
    return {
        name: (dataclasses.replace(table, unit=f"sheet {name}, row"), text)
        for name, text in workbooks.read_sheets(path).items()
        if (table := _parse(text, path, config, folder))
    }


def _read_workbook(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Join the sheets, whose names may be those of splits. They must not be versions of one list."""
    if not (sheets := sheet_tables(path, config, folder)):
        return _read_table(None, "\n".join(workbooks.read_sheets(path).values()), path, config, folder)
    corpora = {name: _read_table(table, text, path, config, folder) for name, (table, text) in sheets.items()}
    if config.split and (wanted := [name for name in corpora if is_split(name, config.split)]):
        listings = [[dataclasses.replace(clip, split=config.split) for clip in corpora[name].clips] for name in wanted]
    else:
        listings = [list(corpus.clips) for corpus in corpora.values()]
    first: dict[AudioRef, str] = {}
    for name, clips in zip(corpora, listings, strict=False):
        for clip in clips:
            if clip.audio and (other := first.setdefault(clip.audio, name)) != name and not split_of(name):
                raise UserError(f"{path} lists {clip.id} in the sheets {other} and {name}: hide the one not to read")
    are_splits = len(corpora) > 1 and not config.split
    splits: list[str | None] = list(map(split_of, corpora)) if are_splits else [None] * len(listings)
    rows = join_splits(listings, splits, [""] * len(listings))
    return Corpus("workbook", rows, [path], any(corpus.has_speakers for corpus in corpora.values()))


def _read_table(table: Table | None, text: str, path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    if table is None:
        raise UserError(
            f"{path} names no audio. It needs a header such as file_name,text and a row for each clip; "
            f"--data.audio-column and --data.text-column take other names.{columns.quote_start(text)}"
        )
    sample = [row.cells for row in itertools.islice(table.rows(), SAMPLE_LINES) if row.cells]
    sample = [[_cell_text(cell)[:5000] for cell in cells] + [""] * (table.width - len(cells)) for cells in sample]
    names = table.columns or [str(number + 1) for number in range(table.width)]
    roles = columns.assign_roles(names, config, path)
    if "audio" not in roles and (index := _find_audio_column(sample, table, folder, roles)) is not None:
        roles = {role: other for role, other in roles.items() if other != index} | {"audio": index}
    columns.require("audio", roles, names, path, text)
    layout = "Common Voice" if {"clientid", "sentence"} <= set(map(column_key, names)) else "metadata table"
    if table.columns is None:
        layout, roles = _roles_by_position(sample, table.width, roles)
        if "unknown" in roles:
            raise UserError(
                f"cannot tell whether column {roles['unknown'] + 1} of {path} holds speakers. If so, give "
                f"--data.speaker-column {roles['unknown'] + 1}; if not, --data.text-column {roles['text'] + 1}."
                + columns.quote_start(text)
            )
    columns.require("text", roles, names, path, text)
    if config.text_column is None and "normalized" in column_key(names[roles["text"]]):
        keys = [column_key(name) for name in names]  # people fill that column only where it differs
        plain = [keys.index(key) for key in columns.NAMES["text"] if key in keys and "normalized" not in key]
        roles |= {"fallback": plain[0]} if plain else {}
    return Corpus(layout, _clips(table, roles, config, folder), [path], "speaker" in roles)


def read_for_update(path: Path, config: CorpusConfig) -> tuple[str, Table]:
    """Read a CSV file that is to be changed, as text and as a table. It must have its header."""
    text = read_text(path, MAX_TABLE_BYTES, config.encoding)
    table = _parse(text, path, config, AudioFolder(path.parent))
    if table is None or not table.columns or not table.separator:
        raise UserError(f"{path} has lost its header. Put it back, or delete the file to have it written anew.")
    return text, table


def names_audio(text: str, path: Path, config: CorpusConfig, folder: AudioFolder) -> bool:
    """Tell whether the start of a file looks like such a table."""
    if path.suffix.lower() in json_records.SUFFIXES:
        strings = re.findall(r'"([^"\n]{1,300})"', text)[:200]
        return _is_header(strings, config) or any(is_audio_name(s) or folder.matches(s, path.parent) for s in strings)
    try:
        return _parse(text, path, config, folder) is not None
    except UserError:  # JSON under another suffix, of which this is only the start
        return True


def _parse(text: str, path: Path, config: CorpusConfig, folder: AudioFolder) -> Table | None:
    def is_data(cells: Sequence[str]) -> bool:
        first = cells[0].strip()
        if any(is_audio_name(cell.strip()) for cell in cells) and not first.startswith("#"):
            return True
        return bool(folder.matches(first, path.parent))

    if _FESTIVAL.search(text, 0, 1 << 14):
        text = _FESTIVAL.sub(lambda row: row[1] + " " + re.sub(r"\\(.)", r"\1", row[2]), text)
    elif text.startswith("<s> "):
        text = _SPHINX.sub(r"\2 \1", text)
    return parse_table(text, path, lambda cells: _is_header(cells, config), is_data)


def _is_header(cells: Sequence[str], config: CorpusConfig) -> bool:
    keys = set(map(column_key, cells))
    named = {role: {column_key(name)} for role, name in columns.named_by_flags(config).items() if not name.isdecimal()}
    audio = {*columns.NAMES["audio"], *columns.NAMES["id"], *named.get("audio", ())}
    return bool(keys & audio and keys & {*columns.NAMES["text"], *named.get("text", ())})


def _find_audio_column(sample: list[list[str]], table: Table, folder: AudioFolder, roles: dict[str, int]) -> int | None:
    """Find the one column, of whatever name, whose cells are audio files."""
    found = [index for index in range(table.width) if any(is_audio_name(row[index]) for row in sample)]
    found = found or [
        index for index in range(table.width) if any(folder.matches(row[index], table.path.parent) for row in sample)
    ]
    found = [index for index in found if index not in (roles.get("text"), roles.get("speaker"))]
    if len(found) == 1 or (found and table.columns is None):
        return found[0]
    return roles.get("id") if not found or roles.get("id") in found else None


def _roles_by_position(sample: list[list[str]], width: int, roles: dict[str, int]) -> tuple[str, dict[str, int]]:
    """Name the layout of a table with no header, and give its columns their roles by the usual conventions."""
    rest = [i for i in range(width) if i not in roles.values() and any(row[i] for row in sample)]
    rest = [i for i in rest if not _is_measure([row[i] for row in sample])]
    if "text" in roles:
        return "metadata table", roles
    if len(rest) == 1:
        return "metadata table", {**roles, "text": rest[0]}
    if len(rest) == 3 and all(_LANGUAGE.fullmatch(row[rest[1]]) for row in sample if row[rest[2]] and row[rest[1]]):
        return "GPT-SoVITS list", {"speaker": rest[0], **roles, "text": rest[2]}
    if len(rest) == 2:
        first, second = (_is_prose([row[index] for row in sample if row[index]]) for index in rest)
        # The second may as well be phonemes, a translation or a name, so it must resemble the first.
        pairs = [(row[rest[0]], row[rest[1]]) for row in sample if row[rest[1]]]
        if 2 * sum(_resemble(*pair) for pair in pairs) >= len(pairs):
            return "LJSpeech", {**roles, "text": rest[1], "fallback": rest[0]}
        if first != second:
            text, other = rest if first else rest[::-1]
            role = None if "speaker" in roles else _role_beside_text(sample, other, text, roles["audio"])
            return "metadata table", {**roles, "text": text, **({role: other} if role else {})}
    return "metadata table", roles


def _role_beside_text(sample: list[list[str]], column: int, text: int, audio: int) -> str | None:
    """Tell whether an unnamed column is the `speaker`, plainly something else (None), or `unknown`."""
    rows = [row for row in sample if row[column]]
    cells = [row[column] for row in rows]
    if are_labels(cells):
        return None
    paths = [row[audio].replace("\\", "/").split("/") for row in rows]
    if all(cell in path[:-1] or is_named_after(path[-1], cell) for cell, path in zip(cells, paths, strict=True)):
        return "speaker"
    # VITS lists have the speaker before the text, and StyleTTS lists its number after. Lengths seldom repeat.
    if all(map(str.isdecimal, cells)):
        return "speaker" if 2 * len(set(cells)) <= len(cells) or max(map(len, cells)) < 3 else "unknown"
    return "speaker" if column < text or len(set(cells)) == 1 else "unknown"


def _is_measure(cells: list[str]) -> bool:
    """Tell whether a column holds measurements, such as durations. Whole numbers may be speakers."""
    return all(map(_DECIMAL.fullmatch, cells)) and not "".join(cells).isdecimal()


def _resemble(written: str, spoken: str) -> bool:
    """Tell whether two texts share most of their words, apart from the numbers that normalizing spells out."""
    first, second = (re.findall(r"[a-z]+|[^\W\d]", text[:300].casefold()) for text in (written, spoken))
    shared = sum(block.size for block in difflib.SequenceMatcher(None, first, second, False).get_matching_blocks())
    return 2 * shared >= len(first) if first else written == spoken


def _is_prose(cells: list[str]) -> bool:
    """Tell transcripts, which differ from row to row and have spaces or punctuation, from names, which repeat."""
    wordy = sum(not re.fullmatch(r"[A-Za-z0-9_\-]+|\w{1,4}", cell) for cell in cells)
    return 2 * len(set(cells)) > len(cells) and 2 * wordy >= len(cells)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, dict):
        cell = cell.get("path")
    return cell.strip() if isinstance(cell, str) else columns.as_text(cell)


def _join_text(row: Row, table: Table, separator: str, roles: dict[str, int], usual: set[str]) -> list[str] | None:
    """Return a row's cells with its text in one, though its commas were typed without quotes. None if in doubt.

    `usual` has what other rows hold in the column after the text.
    """
    cells, text, width = row.cells, roles["text"], table.width
    overflows = row.overflows(width)
    if text == width - 1:
        if not overflows:
            return cells
        return None if "fallback" in roles else row.merge(text, len(cells) - width, separator)
    typed = row.typed(separator)
    pieces = len(list(itertools.takewhile(bool, continues_sentence(typed, separator)[text + 1 :])))
    if not pieces:
        return None if overflows else cells
    if len(cells) == width:  # a stray space, if it is before a known value or after a text that needed its quotes
        is_one_word = len(cells[text + 1].split()) < 2
        is_quoted = typed[text].startswith('"') and typed[text] != cells[text]
        if cells[text + 1].strip() in usual or (is_quoted and (is_one_word or separator in cells[text])):
            return cells
    joined = row.merge(text, pieces, separator)
    if len(joined) < width and (table.columns is None or any(table.columns[text + 1 :])):
        # `a.wav,Well, yes` under three names: no speaker, or one named yes? After a full stop, the latter.
        return cells if pieces == 1 and not overflows and cells[text].endswith(_STOPS) else None
    return None if any(map(str.strip, joined[width:])) else joined


def _clips(table: Table, roles: dict[str, int], config: CorpusConfig, folder: AudioFolder) -> Iterator[Clip]:
    """Yield each row's clip. One whose text runs on into the next line is malformed, and takes that line along."""
    last: _Entry | None = None
    for row in _entries(table, roles, config, folder):
        if last and _continues(row, last, table):
            last = last._replace(number=row.number, clip=dataclasses.replace(last.clip, problem="malformed_row"))
            continue
        if last:
            yield last.clip
        last = row
    if last:
        yield last.clip


def _continues(row: _Entry, last: _Entry, table: Table) -> bool:
    """Tell whether a line has words where the row above it has the name of its audio."""
    if not table.separator or row.clip.audio or not last.clip.audio or is_audio_name(row.name):
        return False
    if row.number > last.number + 1 and last.clip.text.endswith(_STOPS):  # a note below the table
        return False
    # Prose can hold these separators, and so fill every column.
    is_prose = table.separator in ",;: " and (" " in row.name or re.fullmatch(r"[^\d_/\\]+", row.name) is not None)
    return (row.cells < table.width or is_prose) and name_shape(row.name) != name_shape(last.name)


def _entries(table: Table, roles: dict[str, int], config: CorpusConfig, folder: AudioFolder) -> Iterator[_Entry]:
    roles = {role: index for role, index in roles.items() if role not in columns.LISTS}
    width, base, prefix = table.width, table.path.parent, f"{table.path}, {table.unit} "
    header = table.columns and [name.strip() for name in table.columns]
    head = (row.typed(table.separator) for row in itertools.islice(table.rows(), SAMPLE_LINES) if table.separator)
    sound = (
        cells for cells in head if len(cells) == width and not any(continues_sentence(cells, table.separator or ""))
    )
    usual = {cell.strip('"') for cells in sound for cell in cells[roles["text"] + 1 :][:1]}
    for line in table.rows():
        number, cells, _ = line
        origin, count, fault = f"{prefix}{number}", len(cells), None
        if not cells:
            clip = Clip(id=f"{table.path.name}:{number}", origin=origin, audio=None, text="", problem="malformed_row")
            yield _Entry(number, 0, "", clip)
            continue
        if table.separator:
            joined = _join_text(line, table, table.separator, roles, usual)
            cells, fault = joined or cells, None if joined else "malformed_row"
        cells = cells + [""] * (width - len(cells))
        row = {role: cells[index] for role, index in roles.items()}
        if "fallback" in row and not columns.transcript(row["text"]):
            row["text"] = row["fallback"]
        written = _cell_text(row["audio"])
        if table.separator:
            if header and written == header[roles["audio"]]:  # the header again, where two files were joined
                continue
            row["text"] = unprotect(row["text"].strip())
            if "speaker" in row:
                row["speaker"] = unprotect(row["speaker"].strip())
        audio, problem = folder.locate(written, base)
        if problem and table.separator and written.startswith(("#", "//")):  # a comment
            continue
        if problem and table.separator and not is_audio_name(written) and is_reading(row["text"] or written):
            continue  # the pinyin that Baker gives below each row
        name = written or f"{table.path.name}:{number}"
        yield _Entry(number, count, written, columns.make_clip(row, name, origin, audio, fault or problem, config))
