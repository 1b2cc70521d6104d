"""JSON and JSON Lines as rows of a table."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tunebook.errors import UserError

Rows = Callable[[], Iterator[tuple[int, list[Any] | None]]]
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_MAX_COLUMNS = 1000
# Not strict: people paste tabs and line breaks into strings.
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,]*")


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def parse(text: str, path: Path) -> tuple[list[str], str, Rows]:
    """The column names, what the rows' numbers count, and the rows."""
    lines = text.split("\n")
    head = [line for line in lines[:200] if line.strip()]
    whole = [line for line in head if line.startswith("{") and isinstance(_value(line), dict)]
    if 2 * len(whole) >= len(head) > 1 and not head[0].lstrip().startswith("[") and head[0].strip() != "{":
        unit = "line"
        numbered = [(n, _value(line)) for n, line in enumerate(lines, 1) if line.strip() and not _is_comment(line)]
    else:
        unit = "entry"
        numbered = list(enumerate(_entries(_documents(text, path)), 1))
    columns = _columns(entry for _, entry in numbered)
    if len(columns) > _MAX_COLUMNS:
        raise UserError(f"{path} has more than {_MAX_COLUMNS} different keys, so it is not a table")

    def rows() -> Iterator[tuple[int, list[Any] | None]]:
        for number, entry in numbered:
            if entry != {}:
                yield number, [entry.get(name) for name in columns] if isinstance(entry, dict) else None

    return columns, unit, rows


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//"))


def _value(line: str) -> Any:
    try:
        return _DECODER.decode(re.sub(r",\s*}$", "}", line.rstrip().removesuffix(",")))
    except (ValueError, RecursionError):
        return None


def _documents(text: str, path: Path) -> list[Any]:
    """One JSON value, or several in a row, as in JSON Lines that an editor has indented."""
    found, position = [], 0
    while (position := _BETWEEN.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
            ) from None
        except (ValueError, RecursionError):
            raise UserError(f"{path} is nested too deeply, or holds too long a number") from None
        found.append(value)
    return found


def _entries(documents: list[Any]) -> list[Any]:
    """The rows of: a list; an object around one list; a list for each column; an object keyed by clip."""
    if len(documents) != 1:
        return documents
    (value,) = documents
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


def _columns(entries: Iterable[Any]) -> list[str]:
    names: dict[str, Any] = {}
    for entry in entries:
        if isinstance(entry, dict):
            names.update(entry)
    return list(names)
