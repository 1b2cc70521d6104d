"""Users' tables: CSV with any separator, JSON Lines and JSON, however they were saved."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.data import delimited, records
from tunebook.errors import UserError
from tunebook.utils.text_io import read_text

MAX_TABLE_BYTES = 2 << 30
_PREAMBLE = 50  # lines with text that may stand above the header

RowTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str] | None
    """None if the file has no header."""
    width: int
    rows: Callable[[], Iterator[tuple[int, list[Any] | None]]]
    """Each row that is not empty: its number, and its cells as written (None if it cannot be parsed)."""
    separator: str | None = None
    """None for JSON."""
    unit: str = "line"
    """What the rows' numbers count."""


def read_table(path: Path, is_header: RowTest, is_data: RowTest, encoding: str | None = None) -> Table:
    """Open a table, whatever its suffix. The two tests find its separator and its first row, below any title."""
    table = parse_table(read_text(path, MAX_TABLE_BYTES, encoding), path, is_header, is_data)
    if table is None:
        raise UserError(f"{path} has no rows that can be read as a table")
    return table


def parse_table(text: str, path: Path, is_header: RowTest, is_data: RowTest) -> Table | None:
    """`read_table` for text; None if no row passes either test."""
    if "```" in text:  # pasted from a chat or a web page
        text = re.sub(r"(?m)^```\w* *$", "", text)
    if records.is_json(text, path):
        columns, unit, rows = records.parse(text, path)
        return Table(path, columns, len(columns), rows, unit=unit) if columns else None
    lines = text.split("\n")
    filled = (index for index, line in enumerate(lines) if line.strip())
    above: int | None = None
    for index, _ in zip(filled, range(_PREAMBLE), strict=False):
        for separator in delimited.likely_separators(lines, index):
            cells = [cell.strip() for cell in delimited.split(lines[index], separator)]
            if is_header(cells):
                return _delimited(path, lines, index + 1, separator, cells, is_data)
            if len(cells) > 1 and is_data(cells):
                # The line above is a header of unusual names if it fills the same columns; otherwise, a title.
                names = [] if above is None else [cell.strip() for cell in delimited.split(lines[above], separator)]
                named = len(names) == len(cells) and sum(map(bool, names)) > 1 and _are_names(names)
                return _delimited(
                    path,
                    lines,
                    index if named else _first_like(lines, index, separator),
                    separator,
                    names if named else None,
                    is_data,
                )
        if lines[index].strip(delimited.SEPARATORS + '" '):
            above = index
    return None


def _are_names(cells: Sequence[str]) -> bool:
    return all(len(cell) < 40 and not re.search(r"\d{2}|[.!?。/\\]", cell) for cell in cells)


def _first_like(lines: list[str], index: int, separator: str) -> int:
    """Rows above the first sound one are rows too, with a fault to report, if they fill as many cells."""

    def filled(line: str) -> int:
        return sum(bool(cell.strip()) for cell in delimited.split(line, separator))

    wanted = max(filled(lines[index]), 2)
    if separator in delimited.AFTER_ID:
        return index
    return next((n for n in range(index) if filled(lines[n]) >= wanted and not lines[n].startswith("#")), index)


def _delimited(
    path: Path, lines: list[str], first: int, separator: str, columns: list[str] | None, is_data: RowTest
) -> Table:
    width = len(columns) if columns else delimited.usual_width(lines[first : first + 200], separator)
    rows = functools.partial(delimited.rows, lines, first, separator, width, is_data)
    return Table(path, columns, width, rows, separator)


def column_key(name: str) -> str:
    """A column's name without what varies between spellings: `File Name`, `file_name` and `fileName` agree."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def protect(text: str) -> str:
    """A CSV cell that a spreadsheet keeps as text, and does not take for a formula, a number or a date."""
    return "'" + text if _is_at_risk(text) else text


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_at_risk(cell[1:]) else cell


def _is_at_risk(text: str) -> bool:
    return bool(re.match(r"'*(?:\s*[=+\-@]|[\W\d]*\d[\W\d]*$)", text[:200]))
