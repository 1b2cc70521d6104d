"""Users' tables: CSV with any separator, JSON Lines and JSON.

`csv` parses each row. What this module adds is for tables that people type: titles above the header, texts with
unquoted separators, and quotes that belong to the text.
"""

import collections
import csv
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunebook.data import json_records
from tunebook.errors import UserError
from tunebook.utils.text_io import MAX_LINE

MAX_TABLE_BYTES = 2 << 30
SEPARATORS = "\t|;,"
AFTER_ID = ": "
"""Separators that are common in text, so that only a line's first one counts."""
SAMPLE_LINES = 200
"""How much of a table's start shows its shape."""

_HEADER_LINES = 50
_MAX_COLUMNS = 1000
_REST_OF_SENTENCE = re.compile(r'["”]? +[^ "]| +"\S')

RowTest = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    """One record of a table. Its number is that of its first line, or of its entry in a JSON list."""

    number: int
    cells: list[Any]
    """Empty for a JSON record that cannot be parsed."""
    source: str = ""
    """Its lines in a CSV file."""

    def typed(self, separator: str) -> list[str]:
        """Return the cells with their quotes and spaces, as the file has them."""
        if '"' not in self.source or separator in AFTER_ID:
            return self.cells
        pieces = iter(self.source.split(separator))
        return [separator.join(itertools.islice(pieces, cell.count(separator) + 1)) for cell in self.cells]

    def merge(self, index: int, count: int, separator: str) -> list[str]:
        """Return the cells, with a text that its own separators cut into `count` more cells put together again."""
        end = index + count + 1
        return [*self.cells[:index], separator.join(self.typed(separator)[index:end]), *self.cells[end:]]

    def overflows(self, width: int) -> bool:
        """Tell whether a cell beyond the last column is filled."""
        return len(self.cells) > width and any(map(str.strip, self.cells[width:]))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str] | None
    """None if the file has no header."""
    width: int
    rows: Callable[[], Iterator[Row]]
    separator: str | None = None
    """None for JSON."""
    unit: str = "line"
    """What the rows' numbers count."""


def parse_table(text: str, path: Path, is_header: RowTest, is_data: RowTest) -> Table | None:
    """Parse a table, whatever its suffix. The tests find its separator and its first row; None if no row passes."""
    if text.startswith("```"):  # its first line could pass for a header
        raise UserError(f"{path} starts with a Markdown fence: delete the lines with ```")
    if path.suffix.lower() in json_records.SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_table(text, path)
    lines = text.split("\n")
    for index, separator, cells in first_rows(lines):
        if is_header(cells):
            return csv_table(path, lines, index + 1, separator, cells, is_data)
        if len(cells) > 1 and is_data(cells):
            # The line above is a header of unusual names if it fills the same columns; otherwise, a title.
            above = next(filter(is_filled, reversed(lines[:index])), "")
            names = [cell.strip() for cell in split_line(above, separator)]
            if len(names) == len(cells) and sum(map(bool, names)) > 1 and all(map(_is_name, names)):
                return csv_table(path, lines, index, separator, names, is_data)
            return csv_table(path, lines, _start_of_rows(lines, index, separator), separator, None, is_data)
    return None


def first_rows(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the ways to split each of a file's first lines: its index, a separator and the stripped cells.

    The separator that most of the following lines have comes first, and those of `AFTER_ID` last.
    """
    for index in itertools.islice((index for index, line in enumerate(lines) if line.strip()), _HEADER_LINES):
        line = lines[index]
        uses = {mark: sum(mark in other for other in lines[index : index + 20]) for mark in SEPARATORS if mark in line}
        after_id = AFTER_ID if re.match(r"\s*[^\s:：]{2,200} ?[:：]", line) else " "
        for separator in (*sorted(uses, key=uses.__getitem__, reverse=True), *after_id):
            yield index, separator, [cell.strip() for cell in split_line(line, separator)]


def csv_table(
    path: Path, lines: list[str], first: int, separator: str, columns: list[str] | None, is_data: RowTest
) -> Table:
    """Make a table of the lines from index `first`. `is_data` knows a row by its cells, so no open quote hides it."""
    body, is_rare = lines[first:], separator in "\t|"
    width = len(columns) if columns else _usual_width(body[:SAMPLE_LINES], separator)
    # Programs that write tabs or pipes mostly do not quote. One quote that CSV would not write shows that.
    has_bare_quote = _bare_quote_pattern(separator).match
    quoted = not (is_rare and any(has_bare_quote(line) for line in body if '"' in line))

    def is_row(cells: Sequence[str]) -> bool:
        return len(cells) >= width and (is_rare or is_data(cells))

    rows = functools.partial(read_rows, body, separator, width, start=first + 1, is_row=is_row, quoted=quoted)
    return Table(path, columns, width, rows, separator)


def read_rows(
    lines: Iterable[str],
    separator: str,
    width: int | None = None,
    *,
    start: int = 1,
    is_row: RowTest | None = None,
    quoted: bool = True,
) -> Iterator[Row]:
    """Split a stream of lines into rows, and leave out the empty ones.

    Quotes are CSV's where they make a sound row; a stray one is text, and stays in its own line. So a cell spans lines
    only if its row has `width` cells and none of those lines passes `is_row`. Without `quoted`, quotes are text unless
    they are doubled.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    source, read_ahead = iter(lines), collections.deque[str]()

    def next_line() -> str | None:
        return read_ahead.popleft() if read_ahead else next(source, None)

    def record_lines(taken: list[str]) -> Iterator[str]:
        yield taken[0] + "\n"
        for line in iter(next_line, None):
            taken.append(line)
            if is_row and is_row(line.split(separator)):
                return
            yield line + "\n"

    number = start
    for line in iter(next_line, None):
        taken = [line]
        if separator in AFTER_ID:
            cells = split_line(line, separator)
        elif '"' not in line or not (quoted or '""' in line):
            cells = line.split(separator)
        else:
            cells = _parse_csv(record_lines(taken), separator)
            if not cells or (len(taken) > 1 and width not in (None, len(cells))):
                read_ahead.extendleft(reversed(taken[1:]))
                taken, cells = [line], split_line(line, separator)
        if any(map(str.strip, cells)):
            yield Row(number, cells, "\n".join(taken))
        number += len(taken)


def split_line(line: str, separator: str) -> list[str]:
    """Split one line: as CSV if it is that, perhaps with spaces around its cells, and else at every separator."""
    if separator in AFTER_ID:
        return line.split(None, 1) if separator == " " else re.split("[:：]", line, maxsplit=1)
    if '"' not in line:
        return line.split(separator)
    unpadded = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)
    return _parse_csv([line], separator) or _parse_csv([unpadded], separator) or line.split(separator)


def continues_sentence(typed: Sequence[str], separator: str) -> list[bool]:
    """Mark the cells that look like the rest of a sentence: only prose puts a space after some of its commas."""
    if separator not in ",;" or len(typed) < 3 or typed[1].startswith(" "):
        return [False] * len(typed)
    return [index > 1 and _REST_OF_SENTENCE.match(cell) is not None for index, cell in enumerate(typed)]


def is_filled(line: str) -> bool:
    """Tell whether a line has more than the separators that a spreadsheet writes for an empty row."""
    return bool(line.strip().strip(SEPARATORS + '" '))


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalize a column's name, so that `File Name`, `file_name` and `fileName` agree."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def protect(text: str) -> str:
    """Mark a cell as text if a spreadsheet would take it for a formula, a number or a date."""
    return "'" + text if _needs_protection(text) else text


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_protection(cell[1:]) else cell


def _needs_protection(text: str) -> bool:
    return bool(re.match(r"'*(?:\s*[=+\-@]|[\W\d]*\d[\W\d]*$)", text[:200]))


def _parse_csv(lines: Iterable[str], separator: str) -> list[str]:
    """Parse the first record. Return no cells if it is not valid CSV."""
    try:
        return next(csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True))
    except csv.Error:
        return []


def _bare_quote_pattern(separator: str) -> re.Pattern[str]:
    """Match a line in which a quote stands inside a cell: after sound cells, text on both sides of one."""
    mark = re.escape(separator)
    quoted = r' *"(?:[^"]|"")*+" *'
    return re.compile(rf'(?:(?:{quoted}|[^"{mark}]*){mark})++(?:{quoted}[^ {mark}]| *[^" {mark}][^"{mark}]*")')


def _is_name(cell: str) -> bool:
    return len(cell) < 40 and not re.search(r"\d{2}|[.!?。/\\]", cell)


def _start_of_rows(lines: list[str], index: int, separator: str) -> int:
    """Go back from the first sound row: lines above it that fill as many cells are rows too, with a fault to report."""

    def count_filled(line: str) -> int:
        return sum(bool(cell.strip()) for cell in split_line(line, separator))

    if separator in AFTER_ID:
        return index
    wanted = max(count_filled(lines[index]), 2)
    return next((n for n in range(index) if count_filled(lines[n]) >= wanted and not lines[n].startswith("#")), index)


def _usual_width(lines: Sequence[str], separator: str) -> int:
    """Count the columns of a table with no header. Unquoted commas in a text only ever add cells."""
    counts = collections.Counter(
        len(typed) - (0 if any(cell.startswith('"') for cell in typed) else sum(continues_sentence(typed, separator)))
        for row in read_rows(lines, separator)
        if len(typed := row.typed(separator)) > 1
    )
    return (min(counts) if separator in ",;" else counts.most_common(1)[0][0]) if counts else 2


def _json_table(text: str, path: Path) -> Table | None:
    is_lines = "\n" in text.strip() and json_records.is_json_lines(text)
    unit, records = "line", list(json_records.read_json_lines(text.split("\n") if is_lines else ()))
    if not any(isinstance(record, dict) for _, record in records):
        try:
            values = list(json_records.JsonStream([text]).values())
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        unit, records = "entry", list(enumerate(_json_entries(values[0]) if len(values) == 1 else values, 1))
    columns = list(dict.fromkeys(key for _, record in records if isinstance(record, dict) for key in record))
    if len(columns) > _MAX_COLUMNS:
        raise UserError(f"{path} has more than {_MAX_COLUMNS} different keys, so it is not a table")

    def rows() -> Iterator[Row]:
        for number, record in records:
            if record != {}:
                yield Row(number, list(map(record.get, columns)) if isinstance(record, dict) else [])

    return Table(path, columns, len(columns), rows, unit=unit) if columns else None


def _json_entries(value: Any) -> list[Any]:
    """List the rows of a JSON list, or of an object that has a list for each split or column, or a key for each row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else []
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    tables = {key: item for key, item in lists.items() if isinstance(item[0], dict)}
    if len(tables) == 1:
        return next(iter(tables.values()))
    if tables:
        return [{"split": key, **row} if isinstance(row, dict) else row for key, rows in tables.items() for row in rows]
    if len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if all(isinstance(item, dict) for item in value.values()):
        return [{"key": key, **item} for key, item in value.items()]
    if all(isinstance(item, str) for item in value.values()) and all(re.search(r"[.\d]", key) for key in value):
        return [{"key": key, "text": item} for key, item in value.items()]
    return [value]
