"""The texts in the records of JSON, CSV and Parquet files. Each record is one document: a list of texts."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.data import json_records, tables
from tunebook.data.columnar import ColumnarFile
from tunebook.data.tables import column_key
from tunebook.errors import UserError
from tunebook.utils.text_io import split_lines

Documents = Iterator[list[str]]

_MAIN = ("text", "content", "body", "article", "正文", "内容", "文本")
_PARTS = (
    *("title", "question", "answer", "instruction", "input", "output", "prompt", "response", "completion"),
    *("sentence", "paragraph", "abstract", "summary", "标题", "问题", "答案", "回答"),
)
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Fields:
    """Which keys or columns hold text."""

    names: frozenset[str]
    main: tuple[str, ...]
    """In a row, the first of these that is filled stands for all."""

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


def read_json(blocks: Iterator[str], fields: Fields) -> Documents:
    records = json_records.JsonStream(blocks).records(fields.is_record)
    return filter(None, (fields.all_texts(value, keys) for keys, value in records))


def read_json_lines(blocks: Iterator[str], fields: Fields, on_fault: Callable[[str], None]) -> Documents:
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if not json_records.is_json_lines(head):
        for keys, value in json_records.JsonStream(blocks).records(fields.is_record):
            if isinstance(value, dict) or fields.is_text_under(keys):
                yield fields.row_texts(value)
        return
    for number, value in json_records.read_json_lines(split_lines(blocks)):
        if value is json_records.INVALID:
            on_fault(f"line {number} is not valid JSON")
        else:
            yield fields.row_texts(value)


def read_csv(blocks: Iterator[str], fields: Fields, usual_separator: str) -> Documents:
    """Read the columns that the header names as text; if it names none, the longest cell of each row."""
    rest = split_lines(blocks)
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


def read_columnar(path: Path, fields: Fields) -> Documents:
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
