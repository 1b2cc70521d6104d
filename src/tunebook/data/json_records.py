"""JSON and JSON Lines of any size, read one record at a time."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tunebook.errors import UserError
from tunebook.utils import text_io

SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_DEPTH = 100
INVALID = object()
"""Stands for a line that is not JSON."""

_DECODER = json.JSONDecoder(strict=False)  # allows tabs and line breaks in strings
_PUNCTUATION = re.compile(r"[\s,:]*")


def is_json_lines(head: str) -> bool:
    """Tell from the start of a file whether each line is a record. The suffix often says otherwise."""
    first, _, rest = head.strip().partition("\n")
    if first.startswith("["):
        return bool(rest) and first.rstrip().endswith("]")
    return not first.rstrip().endswith(("{", "[", ","))


def read_json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each line that is not blank."""
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError):
                value = INVALID
            yield number, value


class JsonStream:
    """One JSON value, or several in a row, in text that arrives in blocks. `json` decodes each record."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks = iter(blocks)
        self._text, self._position, self._lines_before = "", 0, 0

    def values(self) -> Iterator[Any]:
        while self._peek():
            yield self._value()

    def records(self, is_record: Callable[[dict[str, Any]], bool]) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Yield each record, and each scalar outside the records, with the keys that lead to it.

        Lists and other objects are stepped into, so that a file is never held whole.
        """
        opened: list[tuple[str, tuple[str, ...]]] = []
        while mark := self._peek():
            closer, keys = opened[-1] if opened else ("", ())
            if mark == closer:
                opened.pop()
                self._position += 1
                continue
            if closer == "}":
                if mark != '"':
                    raise self._invalid("a key in double quotes was expected", self._position)
                keys, mark = (*keys, self._value()), self._peek()
            if mark not in ("[", "{"):
                yield keys, self._value()
            elif mark == "{" and (record := self._record(is_record)) is not None:
                yield keys, record
            elif len(opened) < MAX_DEPTH:
                opened.append(("]" if mark == "[" else "}", keys))
                self._position += 1
            else:
                raise UserError(f"it is nested more than {MAX_DEPTH} deep")
        if opened:
            raise self._invalid("it is cut short", self._position)

    def _peek(self) -> str:
        """Move to the next value or closing bracket, with a block of text after it. Return "" at the end."""
        while True:
            self._position = _PUNCTUATION.match(self._text, self._position).end()  # type: ignore[union-attr]
            if len(self._text) - self._position >= text_io.BLOCK or not self._read(1):
                return self._text[self._position : self._position + 1]

    def _read(self, count: int) -> bool:
        if more := "".join(itertools.islice(self._blocks, count)):
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _record(self, is_record: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """Decode the next object, unless it is very large, damaged or no record."""
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except (ValueError, RecursionError):
            return None
        if not is_record(value):
            return None
        self._position = end
        return value

    def _value(self) -> Any:
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                size, is_string = len(self._text) - self._position, self._text.startswith('"', self._position)
                if is_string and size > text_io.MAX_LINE:
                    raise UserError(f"it has a string of more than {text_io.MAX_LINE:,} characters") from None
                if not (is_string and self._read(1 + size // text_io.BLOCK)):
                    raise self._invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self._invalid("too deep a nesting, or too long a number", self._position) from None
            else:
                return value

    def _invalid(self, cause: str, position: int) -> UserError:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return UserError(f"line {line} is not valid JSON ({cause})")
