"""The texts of one corpus file, with counts of what was left out."""

import collections
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.data import json_records, tables, workbooks
from tunebook.data.columnar import ColumnarFile
from tunebook.data.tables import column_key
from tunebook.errors import UserError, first_line
from tunebook.text.config import Preparation
from tunebook.text.prepare.sets import SHARD
from tunebook.text.tok1 import DOCUMENT, TEXT
from tunebook.utils.text_io import MAX_LINE, is_damaged, open_text, read_blocks

MAX_TEXT = 1 << 18
"""Characters. Tokenising takes some hundred bytes for each, so a longer text is cut into several."""
UNREADABLE, PARTLY_READ, NO_TEXT = "unreadable", "partly_read", "no_text"

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
_PROSE = (".txt", ".md")
SUFFIXES = (*_PROSE, *json_records.SUFFIXES, ".csv", ".tsv", *workbooks.SUFFIXES)
Documents = Iterator[list[str]]
"""The texts of each record."""
_MAIN = ("text", "content", "body", "article", "正文", "内容", "文本")
_PARTS = (
    *("title", "question", "answer", "instruction", "input", "output", "prompt", "response", "completion"),
    *("sentence", "paragraph", "abstract", "summary", "标题", "问题", "答案", "回答"),
)
_NO_SEPARATOR = "\x1f"


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


@dataclass
class ReadStats:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    """The kind, the file and the cause."""


class TextReader:
    def __init__(self, root: str, settings: Preparation) -> None:
        self.root, self.encoding, self.shortest = root, settings.encoding, max(1, settings.min_text_len)
        self.fields = Fields.from_names(settings.text_fields)
        self.stats = ReadStats()

    def take_stats(self) -> ReadStats:
        """Return the counts and problems since the last call, and start anew."""
        stats, self.stats = self.stats, ReadStats()
        return stats

    def texts(self, name: str, on_block: Callable[[int], None] | None = None) -> Iterator[tuple[str, int]]:
        """Yield each text, with what it opens. A file of prose is one document; elsewhere each record is."""
        faults: list[str] = []
        found = kept = 0

        def on_fault(cause: str) -> None:
            self.stats.counts["damaged_texts"] += 1
            if not faults:
                faults.append(cause)

        try:
            with open(os.path.join(self.root, name), "rb") as file:  # noqa: PTH118, PTH123 (pathlib is slow per file)
                suffix, encoding = suffix_of(name), "utf-8"
                documents: Iterable[Iterable[str]]
                if suffix in (SHARD, *workbooks.SUFFIXES):
                    read = _read_columnar if suffix == SHARD else _read_workbook
                    documents = read(Path(self.root, name), self.fields)
                    if on_block:
                        on_block(file.seek(0, os.SEEK_END))
                else:
                    stream = open_text(file, self.encoding)
                    encoding, blocks = stream.encoding, read_blocks(stream)
                    if on_block:
                        blocks = (on_block(file.tell()) or block for block in blocks)
                    documents = self._documents(suffix, blocks, on_fault)
                self.stats.counts[f"encoding:{encoding}"] += 1
                for document in documents:
                    opens = DOCUMENT
                    if document == []:  # a row whose text is missing
                        self.stats.counts["short_texts"] += 1
                    for text in document:
                        found += 1
                        if len(text := text.strip()) < self.shortest:
                            self.stats.counts["short_texts"] += bool(text)
                            found -= not text
                        elif is_damaged(text):
                            on_fault(f"text {found} has bytes that are not {encoding} text")
                        else:
                            for piece in _pieces(text) if len(text) > MAX_TEXT else (text,):
                                yield piece, opens
                                opens, kept = TEXT, kept + 1
        except (OSError, UserError, UnicodeError) as error:
            faults.insert(0, getattr(error, "strerror", None) or first_line(error))
        self.stats.counts["files_read"] += 1
        if faults:
            self.stats.problems.append((PARTLY_READ if kept else UNREADABLE, name, faults[0]))
        elif not found:
            cause = (
                "it is empty" if suffix_of(name) in (*_PROSE, SHARD) else "it has no text under a known key or column"
            )
            self.stats.problems.append((NO_TEXT, name, cause))

    def _documents(
        self, suffix: str, blocks: Iterator[str], on_fault: Callable[[str], None]
    ) -> Iterable[Iterable[str]]:
        if suffix == ".json":
            return _read_json(blocks, self.fields)
        if suffix in json_records.SUFFIXES:
            return _read_json_lines(blocks, self.fields, on_fault)
        if suffix in (".csv", ".tsv"):
            return _read_csv(blocks, self.fields, "," if suffix == ".csv" else "\t")
        return [_paragraphs(blocks)]


def _paragraphs(blocks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *whole, rest = _BLANK_LINE.split(rest + block)
        yield from whole
        if len(rest) > 2 * MAX_TEXT:  # the last two pieces stay, so that no scrap is left that would count as short
            *whole, before, last = _pieces(rest)
            yield from whole
            rest = before + last
    yield rest


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text after a line if there is one, else after a sentence or a word."""
    start = 0
    while len(text) - start > MAX_TEXT:
        cuts = (text.rfind(mark, start + MAX_TEXT // 2, start + MAX_TEXT) + 1 for mark in "\n。 ")
        end = next(filter(None, cuts), start + MAX_TEXT)
        yield text[start:end]
        start = end
    yield text[start:]


@dataclass(frozen=True)
class Fields:
    names: frozenset[str]
    main: tuple[str, ...]
    """In a row, the first of these that is filled is the only one read."""

    @classmethod
    def from_names(cls, given: Sequence[str]) -> "Fields":
        """Take exactly the given names, or the usual ones if there are none."""
        return cls(frozenset(map(column_key, given)), ()) if given else cls(frozenset(_MAIN + _PARTS), _MAIN)

    def has(self, name: str) -> bool:
        return column_key(name) in self.names

    def is_record(self, value: dict[str, Any]) -> bool:
        return any(isinstance(item, str) and self.has(name) for name, item in value.items())

    def row_texts(self, row: Any) -> list[str]:
        """Return a row's main text, or else all its texts."""
        if isinstance(row, dict):
            filled = {column_key(name): cell for name, cell in row.items() if isinstance(cell, str) and cell.strip()}
            for name in self.main:
                if name in filled:
                    return [filled[name]]
        return self.all_texts(row)

    def all_texts(self, value: Any, keys: tuple[str, ...] = (), depth: int = 0) -> list[str]:
        """Collect the texts at any depth of a value that lies under `keys`."""
        if isinstance(value, str):
            return [value] if self.is_text_under(keys) else []
        if depth > json_records.MAX_DEPTH:
            raise UserError(f"it is nested more than {json_records.MAX_DEPTH} deep")
        if isinstance(value, list):
            return [text for item in value for text in self.all_texts(item, keys, depth + 1)]
        if isinstance(value, dict):
            return [text for key, item in value.items() for text in self.all_texts(item, (*keys, key), depth + 1)]
        return []

    def is_text_under(self, keys: tuple[str, ...]) -> bool:
        """Tell whether a string under these keys is a text. Row numbers, which pandas writes as keys, do not count."""
        for key in reversed(keys):
            if (wanted := self.has(key)) or not key.isdigit():
                return wanted
        return True


def _read_json(blocks: Iterator[str], fields: Fields) -> Documents:
    records = json_records.JsonStream(blocks).records(fields.is_record)
    return filter(None, (fields.all_texts(value, keys) for keys, value in records))


def _read_json_lines(blocks: Iterator[str], fields: Fields, on_fault: Callable[[str], None]) -> Documents:
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if not json_records.is_json_lines(head):
        for keys, value in json_records.JsonStream(blocks).records(fields.is_record):
            if isinstance(value, dict) or fields.is_text_under(keys):
                yield fields.row_texts(value)
        return
    for number, value in json_records.read_json_lines(_split_lines(blocks)):
        if value is json_records.INVALID:
            on_fault(f"line {number} is not valid JSON")
        else:
            yield fields.row_texts(value)


def _read_csv(blocks: Iterator[str], fields: Fields, usual_separator: str) -> Documents:
    """Read the columns that the header names as text; if it names none, the longest cell of each row."""
    rest = _split_lines(blocks)
    head = list(itertools.islice(rest, tables.SAMPLE_LINES))
    if header := _find_header(head, fields):
        index, separator, names = header
        width, wanted = len(names), [column for column, name in enumerate(names) if fields.has(name)]
        for row in tables.read_rows(itertools.chain(head[index + 1 :], rest), separator, width):
            cells = row.merge(wanted[-1], len(row.cells) - width, separator) if row.overflows(width) else row.cells
            if [cell.strip() for cell in cells] != names:  # files that were joined repeat the header
                yield fields.row_texts({names[column]: cells[column] for column in wanted if column < len(cells)})
    elif fields.main:
        head = [line for line in head if not re.fullmatch('"?sep=."?', line)]
        separator, width = _find_separator(head, usual_separator)
        for count, (_, cells, _) in enumerate(tables.read_rows(itertools.chain(head, rest), separator, width)):
            if count or width == 1 or not all(re.fullmatch(r"\s*[^\W\d]{0,20}([ _]\w{1,12})?\s*", c) for c in cells):
                yield [max(cells, key=len)]
    elif any(map(str.strip, head)):
        raise UserError(f"it has no column named {' or '.join(sorted(fields.names))}")


def _read_workbook(path: Path, fields: Fields) -> Documents:
    """Read every sheet; or, if some have a header that names a text, only those."""
    sheets = list(workbooks.read_sheets(path).values())
    named = [text for text in sheets if _find_header(text.split("\n")[: tables.SAMPLE_LINES], fields)]
    for text in named or sheets:
        yield from _read_csv(iter([text]), fields, "\t")


def _read_columnar(path: Path, fields: Fields) -> Documents:
    try:
        file = ColumnarFile(path)
        if not (columns := [name for name in file.schema.names if fields.has(name)]):
            raise UserError(f"it has no text under a known key or column, only {', '.join(file.schema.names)}")
        for batch in file.batches(columns, 1024):
            yield from map(fields.row_texts, batch.select(columns).to_pylist())
    except ValueError as error:
        raise UserError(str(error)) from error


def _find_header(head: list[str], fields: Fields) -> tuple[int, str, list[str]] | None:
    """Find the header's index, separator and names. One of a single name may be a title, and so is the last choice."""

    def is_header(names: list[str]) -> bool:
        return not any(re.search(r"[.!?。]$|.{60}", name) for name in names) and any(map(fields.has, names))

    short = [line if len(line) < 4096 else "" for line in head]
    single = None
    for index, separator, names in tables.first_rows(short):
        if separator in tables.SEPARATORS and len(names) > 1 and is_header(names):
            return index, separator, names
        if not single and is_header(name := [tables.split_line(short[index], _NO_SEPARATOR)[0].strip()]):
            single = index, _NO_SEPARATOR, name
    return single


def _find_separator(head: list[str], usual: str) -> tuple[str, int]:
    """Find the separator that gives most rows one width, and that width. Commas in prose have a space after them."""
    best = (0.6, _NO_SEPARATOR, 1)
    for separator in dict.fromkeys(usual + tables.SEPARATORS):
        rows = [row.typed(separator) for row in tables.read_rows(head, separator)]
        for width, count in collections.Counter(map(len, rows)).most_common(1):
            is_prose = separator in ",;" and all(cell.startswith(" ") for cells in rows for cell in cells[1:])
            if width > 1 and not is_prose and count / len(rows) > best[0]:
                best = (count / len(rows), separator, width)
    return best[1:]


def _split_lines(blocks: Iterable[str]) -> Iterator[str]:
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            whole[0], pending = "".join([*pending, whole[0]]), []
            yield from whole
        pending.append(rest)
        if sum(map(len, pending)) > MAX_LINE:
            raise UserError(f"it has a line of more than {MAX_LINE:,} characters")
    yield "".join(pending)
