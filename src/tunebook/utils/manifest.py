"""The JSON files that tunebook writes to describe what it stored. Each has a `format` version."""

import json
from pathlib import Path
from typing import TypeVar

import pydantic

from tunebook.errors import UserError, first_line
from tunebook.utils.files import read_bytes

T = TypeVar("T")

MAX_BYTES = 256 << 20


def read_manifest(path: Path, kind: type[T], *, version: int | None = None, advice: str = "") -> T:
    """Read a JSON file as `kind`: a dataclass, a TypedDict or any other type that pydantic validates.

    Keys that `kind` lacks are skipped. With `version`, the file's `format` must equal it. `advice` is the sentence
    that tells the user what to do about a damaged file."""
    try:
        values = json.loads(read_bytes(path, MAX_BYTES))
    except (UserError, ValueError, RecursionError) as error:
        if not path.is_file():
            raise UserError(f"{path} is missing. {advice}".strip()) from error
        raise _damaged(path, first_line(error).removeprefix(f"{path} "), advice) from error
    if version is not None:
        if not isinstance(values, dict) or "format" not in values:
            raise _damaged(path, "it has no format", advice)
        check_format(path, values["format"], version)
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}", advice) from error


def check_format(source: object, found: object, known: int) -> None:
    """Refuse what another release wrote in a form that this one would misread."""
    if str(found) != str(known):  # a typed file may have it in quotes
        raise UserError(f"{source} has format {found}, but this tunebook reads format {known}: upgrade it")


def _damaged(path: Path, cause: str, advice: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). {advice}".strip())
