"""Keeping the paths of the user's machine out of what they share: exports, adapters and reports."""

import os
import re
from pathlib import PurePath
from typing import Any

_ROOT = r"(?:~|\.\.?)?/"
_START = re.compile(r"(?<![\w/.<>)\]%*~-])(?:(?:~|\.\.?)/(?=[\w.])|/(?=[\w.][^/\s]*/\.?\w))")
"""Finds where a path starts in a sentence, but not in a URL, a hub name, "tokens/s" or a /phoneme/."""
_COMMAND = re.compile("`tunebook [^`]*`")
_PATH_ARGUMENT = re.compile(rf" '?{_ROOT}.*?(?= --|`)")


def shareable(value: Any) -> Any:
    """Copy a plain value, with each path in it cut down to its last name."""
    if isinstance(value, dict):
        return {key: shareable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if isinstance(value, str):
        return PurePath(value).name if re.match(_ROOT, value) else without_paths(value)
    return value


def without_paths(text: str) -> str:
    """Cut each path in a text down to its last name. A command would fail with that, so it gets a placeholder."""
    text = _COMMAND.sub(lambda command: _PATH_ARGUMENT.sub(" FOLDER", command[0]), text)
    parts, end = [], 0
    while start := _START.search(text, end):
        parts.append(text[end : start.start()])
        end = start.end()
        # Only the disk can tell a space in a folder's name from the end of the path.
        while (slash := text.find("/", end)) >= 0 and (
            not re.search(r"\s", text[end:slash]) or os.path.isdir(text[start.start() : slash])  # noqa: PTH112
        ):
            end = slash + 1
    return "".join([*parts, text[end:]])
