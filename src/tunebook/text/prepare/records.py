"""The texts in JSON and JSON Lines of any size."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from tunebook.data.tables import column_key
from tunebook.errors import UserError

BLOCK = 1 << 20
MAX_RECORD = 64 << 20
Documents = Iterator[list[str]]
Complain = Callable[[str], None]

_MAIN = ("text", "content", "body", "article", "正文", "内容", "文本")
_PARTS: tuple[str, ...] = (
    "title",
    "question",
    "answer",
    "instruction",
    "input",
    "output",
    "prompt",
    "response",
    "completion",
)
_PARTS += ("sentence", "paragraph", "abstract", "summary", "标题", "问题", "答案", "回答")
_MAX_DEPTH = 100
_DECODER = json.JSONDecoder(strict=False)  # people paste tabs and line breaks into strings
_BETWEEN = re.compile(r"(?:[\s,:]+|(?://|#|```)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_key = functools.lru_cache(maxsize=4096)(column_key)


@dataclass(frozen=True)
class Fields:
    """Which keys or columns hold text."""

    names: frozenset[str]
    main: tuple[str, ...]
    """In a row, the first of these that is filled stands for all."""

    @classmethod
    def named(cls, given: Sequence[str]) -> "Fields":
        return cls(frozenset(map(_key, given)), ()) if given else cls(frozenset(_MAIN + _PARTS), _MAIN)

    def has(self, name: str) -> bool:
        return _key(name) in self.names

    def of_row(self, row: Any) -> list[str]:
        if isinstance(row, dict):
            filled = {_key(name): value for name, value in row.items() if isinstance(value, str) and value.strip()}
            for name in self.main:
                if name in filled:
                    return [filled[name]]
        return self.within(row, bare=True)

    def within(self, value: Any, bare: bool, depth: int = 0) -> list[str]:
        """All texts at any depth. `bare` says that a string here is one, though it has no key of its own."""
        if isinstance(value, str):
            return [value] if bare else []
        if depth > _MAX_DEPTH:
            raise UserError(f"it is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, list):
            return [text for item in value for text in self.within(item, bare, depth + 1)]
        if isinstance(value, dict):  # pandas keys a column's cells by their row numbers
            keyed = ((item, self.has(name) or (bare and name.isdigit())) for name, item in value.items())
            return [text for item, wanted in keyed for text in self.within(item, wanted, depth + 1)]
        return []


def read_blocks(stream: TextIO) -> Iterator[str]:
    """Read a text of any size in parts, without the byte order marks of files that were joined."""
    while block := stream.read(BLOCK):
        yield block.replace("\ufeff", "").removesuffix("\x1a")


def lines(blocks: Iterator[str], limit: int) -> Iterator[str]:
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            whole[0], pending = "".join([*pending, whole[0]]), []
            yield from whole
        pending.append(rest)
        if sum(map(len, pending)) > limit:
            raise UserError(f"it has a line of more than {limit:,} characters")
    yield "".join(pending)


def json_lines(blocks: Iterator[str], fields: Fields, complain: Complain) -> Documents:
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if re.match(r"\s*(\{ *\n|\[ *\n|\[[^\n]*(, *\n|\Z))", head):  # indented, or one list after all
        yield from map(fields.of_row, (value for value, bare in _Stream(blocks, fields) if bare or _is_row(value)))
        return
    for number, line in enumerate(lines(blocks, MAX_RECORD), 1):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            line = line.removesuffix(",")
            if line.endswith("}") and (body := line[:-1].rstrip()).endswith(","):
                line = body[:-1] + "}"
            try:
                row = _DECODER.decode(line)
            except (ValueError, RecursionError):
                complain(f"line {number} is not valid JSON")
            else:
                yield fields.of_row(row)


def json_values(blocks: Iterator[str], fields: Fields, _complain: Complain) -> Documents:
    return (fields.within(value, bare) for value, bare in _Stream(blocks, fields))


def _is_row(value: Any) -> bool:
    return isinstance(value, dict)


class _Stream:
    """The records of a JSON text, or of several in a row. It steps into lists, and into objects that are no record."""

    def __init__(self, blocks: Iterator[str], fields: Fields) -> None:
        self.blocks, self.fields = blocks, fields
        self.text, self.position, self.lines_before = "", 0, 0

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        """Each value, and whether a string in its place is a text."""
        inside: list[tuple[str, bool]] = []
        while mark := self._next_mark():
            closer, bare = inside[-1] if inside else ("", True)
            if mark == closer:
                inside.pop()
                self.position += 1
                continue
            if closer == "}":
                if mark != '"':
                    raise self._invalid("a key in double quotes was expected")
                name = self._scalar()
                bare, mark = self.fields.has(name) or (bare and name.isdigit()), self._next_mark()
            if mark == "{" and (record := self._record()) is not None:
                yield record, bare
            elif mark in ("[", "{"):
                inside.append(("]" if mark == "[" else "}", bare))
                self.position += 1
                if len(inside) > _MAX_DEPTH:
                    raise UserError(f"it is nested more than {_MAX_DEPTH} deep")
            else:
                yield self._scalar(), bare
        if inside:
            raise self._invalid("it is cut short")

    def _next_mark(self) -> str:
        while True:
            if len(self.text) - self.position < BLOCK:
                self._read()
            end = _BETWEEN.match(self.text, self.position).end()  # type: ignore[union-attr]
            if end < len(self.text) - 64 or len(self.text) - self.position > MAX_RECORD or not self._read():
                self.position = end
                return self.text[end : end + 1]

    def _read(self, count: int = 1) -> bool:
        if more := "".join(itertools.islice(self.blocks, count)):
            self.lines_before += self.text.count("\n", 0, self.position)
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _record(self) -> dict[str, Any] | None:
        """None for an object that is very large, loosely written, or only a wrapping around the records."""
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except (ValueError, RecursionError):
            return None
        if not any(isinstance(item, str) and self.fields.has(name) for name, item in value.items()):
            return None
        self.position = end
        return value

    def _scalar(self) -> Any:
        while True:
            try:
                value, self.position = _DECODER.raw_decode(self.text, self.position)
            except ValueError as error:
                cause, size = getattr(error, "msg", "too long a number"), len(self.text) - self.position
                if size > MAX_RECORD:
                    raise UserError(f"it has a string of more than {MAX_RECORD:,} characters") from None
                if not (self.text.startswith('"', self.position) and self._read(1 + size // BLOCK)):
                    raise self._invalid(cause) from None
            else:
                return value

    def _invalid(self, cause: str) -> UserError:
        line = self.lines_before + self.text.count("\n", 0, self.position) + 1
        return UserError(f"line {line} is not valid JSON ({cause})")
