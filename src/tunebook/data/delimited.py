"""Splitting lines into cells, where quotes may be CSV's or may be part of the text."""

import collections
import csv
import functools
import re
from collections.abc import Callable, Iterator, Sequence

SEPARATORS = "\t|;,"
AFTER_ID = ": "
"""Separators that are common in text, so that only a line's first one counts."""
_MAX_CELL_LINES = 100
_RUN_ON = re.compile(r'["”]? +[^ "]| +"\S')


def likely_separators(lines: list[str], index: int) -> list[str]:
    """Those in a line, the one that its neighbours use most steadily first. A space is the last resort."""
    sample = [line for line in lines[index : index + 20] if line.strip()]

    def unsteadiness(separator: str) -> int:
        return sum(separator not in line for line in sample)

    marks = sorted((mark for mark in SEPARATORS if mark in lines[index]), key=unsteadiness)
    return [*marks, *(AFTER_ID if re.match(r"\s*[^\s:：]{2,200} ?[:：]", lines[index]) else " ")]


def split(line: str, separator: str) -> list[str]:
    if separator in AFTER_ID:
        return line.split(None, 1) if separator == " " else re.split("[:：]", line, maxsplit=1)
    return ('"' in line and _as_csv(line, separator)) or line.split(separator)


def usual_width(lines: Sequence[str], separator: str) -> int:
    """The number of cells in a table with no header. Unquoted commas in the text only ever add to it."""
    counts = collections.Counter(
        len(cells) - (0 if f'{separator}"' in line else sum(run_on(cells, separator)))
        for line in lines
        if len(cells := split(line, separator)) > 1 and any(map(str.strip, cells))
    )
    return (min(counts) if separator in ",;" else counts.most_common(1)[0][0]) if counts else 2


def run_on(cells: Sequence[str], separator: str) -> list[bool]:
    """For each cell, whether it looks like the rest of a sentence: only prose puts a space after some commas."""
    if separator not in ",;" or len(cells) < 3 or cells[1].startswith(" "):
        return [False] * len(cells)
    return [index > 1 and _RUN_ON.match(cell) is not None for index, cell in enumerate(cells)]


def rows(
    lines: list[str], first: int, separator: str, width: int, is_data: Callable[[Sequence[str]], bool]
) -> Iterator[tuple[int, list[str] | None]]:
    """Line numbers and cells. A stray quote stays in its own row, and never swallows the rows after it."""
    # Programs that write tabs or pipes mostly do not quote. One quote that CSV would not write shows that.
    literal = separator in "\t|" and any(_has_bare_quote(line, separator) for line in lines[first:] if '"' in line)
    index = first
    while index < len(lines):
        line = lines[index]
        number = index = index + 1
        if separator in AFTER_ID:
            cells = split(line, separator)
        elif '"' not in line or (literal and '""' not in line):
            cells = line.split(separator)
        elif quoted := _as_csv(line, separator):
            cells = _as_typed(line, quoted, separator, width)
        else:
            cells = line.split(separator)
            for end in range(index, min(index + _MAX_CELL_LINES, len(lines))):
                following = lines[end].split(separator)
                if len(following) >= width and (separator in "\t|" or is_data(following)):
                    break
                if '"' in lines[end] and (quoted := _as_csv("\n".join(lines[number - 1 : end + 1]), separator)):
                    cells, index = quoted, end + 1
                    break
        if any(map(str.strip, cells)):
            yield number, cells


def _as_typed(line: str, cells: list[str], separator: str, width: int) -> list[str]:
    """A run-on cell, or one too many, shows that the text was not quoted. Then the quotes in it are its own."""
    typed = line.split(separator)
    if any(run_on(typed, separator)) and any(flags := run_on(next(csv.reader([line], delimiter=separator)), separator)):
        text = flags.index(True) - 1
        if '"' not in "".join(typed[: text + sum(flags) + 1]):  # the quotes are a later cell's
            return cells
        is_quoted = typed[text].startswith('"')
        if (
            is_quoted
            and len(cells) == width
            and (len(typed) > width or len(cells[min(text + 1, width - 1)].split()) < 2)
        ):
            return [cell.strip() for cell in cells]  # sound CSV, with a stray space
    elif any(map(str.strip, cells[width:])):
        text = width - 1
    else:
        return cells
    return typed if list(map(str.strip, typed[:text])) == list(map(str.strip, cells[:text])) else cells


def _as_csv(record: str, separator: str) -> list[str] | None:
    """The cells of one whole CSV record; None if it is not that."""
    # People pad cells to line them up; a space before an opening quote would make it part of the text.
    padded = f'{separator} "' in record or record.startswith(" ")
    for attempt in (record, re.sub(rf'" +(?={re.escape(separator)}|$)', '"', record)) if '" ' in record else (record,):
        try:
            # In a row with no quoted cell at all, `, "so"` is a quotation inside the text.
            skip = padded and attempt.rstrip().endswith('"') | (f'"{separator}' in attempt)
            return next(csv.reader([attempt], delimiter=separator, strict=True, skipinitialspace=skip))
        except csv.Error:
            continue
    return None


def _has_bare_quote(line: str, separator: str) -> bool:
    return _bare_quote(separator).match(line) is not None


@functools.cache
def _bare_quote(separator: str) -> re.Pattern[str]:
    """Matches a line in which a quote stands inside a cell: after sound cells, text on both sides of one."""
    mark = re.escape(separator)
    quoted = r' *"(?:[^"]|"")*+" *'
    return re.compile(rf'(?:(?:{quoted}|[^"{mark}]*){mark})++(?:{quoted}[^ {mark}]| *[^" {mark}][^"{mark}]*")')
