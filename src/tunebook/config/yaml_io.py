"""YAML and JSON settings files as plain data."""

import collections
import json
import re
from pathlib import Path
from typing import Any

import yaml

from tunebook.errors import UserError
from tunebook.utils.text_io import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
# Text pasted from a web page has them. YAML would take one in an indent, or after a key, as part of the name.
_NO_BREAK_SPACE = re.compile(r"^ *(?:- *|[\w.-]+: *)?\xa0", re.MULTILINE)


class DocumentLoader(yaml.SafeLoader):
    """Safe YAML in which `1e-5` is a number and a repeated key is an error."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except LookupError:  # as for `!!bool` with nothing after it
            problem = f"the value is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)  # before anything is built, as aliases can make a small file expand without end
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `read_document` would take for numbers, and escapes invisible characters."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


def _construct_integer(loader: DocumentLoader, node: yaml.ScalarNode) -> int | str:
    """Leave 010, 2026_01_31 and 12:30 as text, for the setting's type to decide. YAML makes 8, 20260131 and 750."""
    text = loader.construct_scalar(node)
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else text


_Dumper.add_representer(str, _Dumper.represent_text)
for _kind in DocumentLoader, _Dumper:
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
# A folder may be called 2026-01-31; no setting is a date.
DocumentLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)
DocumentLoader.add_constructor("tag:yaml.org,2002:int", _construct_integer)


def read_document(path: Path, loader: type[DocumentLoader] = DocumentLoader) -> dict[str, Any]:
    """Read the top-level mapping of a file: JSON if its name ends in .json, else YAML."""
    text = read_text(path, MAX_BYTES)
    if found := _NO_BREAK_SPACE.search(text):
        line_number = text.count("\n", 0, found.end()) + 1
        raise UserError(f"{path}, line {line_number}: replace the no-break space (U+00A0) with a plain space")
    try:
        if path.suffix.lower() == ".json" and text.strip():
            _check_size(document := json.loads(text, object_pairs_hook=_unique_keys))
        else:
            document = yaml.load(text, loader)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg.removesuffix(' at')}). "
            "JSON needs double quotes, and has no comments and no comma after the last item."
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise UserError(f"{path} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values") from None
    if not isinstance(document, dict):
        content = "is empty" if document is None else f"holds {'a list' if isinstance(document, list) else 'none'}"
        raise UserError(f"{path} must hold names with their values, as in `name: value`, but it {content}")
    return document


def dump_document(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"`{repeated[0]}` is given twice")
    return dict(pairs)


def _check_size(root: Any) -> None:
    """Raise RecursionError if a JSON value or a YAML node is past the limits."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH or (count := count + 1) > MAX_VALUES:
            raise RecursionError
        if isinstance(node, dict | yaml.MappingNode):
            pending += [(child, depth + 1) for _, child in (node.items() if isinstance(node, dict) else node.value)]
        elif isinstance(node, list | yaml.SequenceNode):
            pending += [(child, depth + 1) for child in (node if isinstance(node, list) else node.value)]
