"""The texts in CSV and TSV files of any size."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from tunebook.data.delimited import SEPARATORS, split
from tunebook.errors import UserError
from tunebook.text.prepare.records import MAX_RECORD, Complain, Documents, Fields, lines

_PREAMBLE = 50  # lines that may stand above the header
_NO_SEPARATOR = "\x1f"


def table_rows(blocks: Iterator[str], fields: Fields, _complain: Complain, usual: str = ",") -> Documents:
    """The columns that the header names as text; if it names none, the longest cell of each row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    rest = lines(blocks, MAX_RECORD)
    head = list(itertools.islice(rest, 4 * _PREAMBLE))
    separators = [usual, *SEPARATORS.replace(usual, "")]
    if header := _header(head, separators, fields):
        start, separator, names = header
        wanted = [index for index, name in enumerate(names) if fields.has(name)]
        for cells in _rows(itertools.chain(head[start:], rest), separator, len(names)):
            if (spare := len(cells) - len(names)) > 0 and any(map(str.strip, cells[len(names) :])):
                text = slice(wanted[-1], wanted[-1] + spare + 1)  # separators in a text that was not quoted
                cells[text] = [separator.join(cells[text])]
            if [cell.strip() for cell in cells] != names:  # files that were joined repeat the header
                yield fields.of_row({names[index]: cells[index] for index in wanted if index < len(cells)})
    elif fields.main:
        head = [line for line in head if not re.fullmatch('"?sep=."?', line)]
        separator, width = _steadiest(head, separators)
        rows = _rows(itertools.chain(head, rest), separator, width)
        for number, cells in enumerate(rows):
            if number or width == 1 or not all(re.fullmatch(r"\s*[^\W\d]{0,20}([ _]\w{1,12})?\s*", c) for c in cells):
                yield [max(cells, key=len)]
    elif any(map(str.strip, head)):
        raise UserError(f"it has no column named {' or '.join(sorted(fields.names))}")


def _header(head: list[str], separators: list[str], fields: Fields) -> tuple[int, str, list[str]] | None:
    """The line after the header, the separator, and the columns' names. A title of one word is not the header."""
    alone = None
    for index, line in enumerate(head[:_PREAMBLE]):
        for separator in sorted(separators, key=lambda mark: -line.count(mark)) if len(line) < 4096 else ():
            names = [cell.strip() for cell in split(line, separator)] or [""]
            if any(map(fields.has, names)) and not any(re.search(r"[.!?。]\s*$|.{60}", name) for name in names):
                if len(names) > 1:
                    return index + 1, separator, names
                alone = alone or (index + 1, _NO_SEPARATOR, names)
    return alone


def _steadiest(head: list[str], separators: list[str]) -> tuple[str, int]:
    """The separator that gives most rows one width. Commas in plain sentences do not, and have a space after them."""
    best = (0.0, _NO_SEPARATOR, 1)
    for separator in separators:
        rows = list(_rows(iter(head), separator, 0))
        for width, count in collections.Counter(map(len, rows)).most_common(1):
            prose = separator in ",;" and all(cell.startswith(" ") for cells in rows for cell in cells[1:])
            if width > 1 and not prose and count / len(rows) > max(best[0], 0.6):
                best = (count / len(rows), separator, width)
    return best[1:]


def _rows(source: Iterator[str], separator: str, width: int) -> Iterator[list[str]]:
    """Quotes are CSV's where they make a sound row. A stray one stays in its own line, and swallows no others."""
    returned: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take() -> str | None:
        return returned.popleft() if returned else next(source, None)

    def record(first: str) -> Iterator[str]:
        yield first + "\n"
        for line in iter(take, None):
            taken.append(line)
            yield line + "\n"

    for line in iter(take, None):
        cells = None
        if '"' in line:
            taken.clear()
            try:
                padded = f'{separator} "' in line and not re.search(rf'{re.escape(separator)} [^ "]', line)
                cells = next(csv.reader(record(line), delimiter=separator, strict=True, skipinitialspace=padded))
            except csv.Error:
                pass
            if taken and (cells is None or (width and len(cells) != width)):
                returned.extendleft(reversed(taken))
                cells = None
        cells = cells or split(line, separator)
        if any(map(str.strip, cells)):
            yield cells
