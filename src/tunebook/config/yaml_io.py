"""Reading a YAML or JSON settings file as plain data, however it was saved."""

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
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF)}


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
        except LookupError:  # as for `!!int` with nothing after it
            problem = f"the value is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_document(self, node: yaml.Node) -> Any:
        # Aliases can make a small file expand without end, so the nodes are counted before anything is built.
        pending, count = [(node, 0)], 0
        while pending:
            current, depth = pending.pop()
            count += 1
            if depth > MAX_DEPTH or count > MAX_VALUES:
                raise RecursionError
            if isinstance(current, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in current.value]
            elif isinstance(current, yaml.MappingNode):
                pending += [(child, depth + 1) for _, child in current.value]
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `read_document` would take for numbers, or whose spaces it would change."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
for _kind in DocumentLoader, _Dumper:
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
# A folder may be called 2026-01-31; no setting is a date.
DocumentLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)


def read_document(path: Path, loader: type[DocumentLoader] = DocumentLoader) -> dict[str, Any]:
    """The file's top-level mapping."""
    text = _plain_spaces(read_text(path, MAX_BYTES))
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        document = yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise UserError(f"{path} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values") from None
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds {'a list' if isinstance(document, list) else 'none'}"
        raise UserError(f"{path} must hold names with their values, as in `name: value`, but it {found}")
    return document


def dump_document(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


def _plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces where YAML needs plain ones: in indents and after a key."""
    return re.sub(r"(?m)^[ \xa0]*(?:[\w.-]+:[ \xa0]*)?", lambda match: match[0].replace("\xa0", " "), text)


def _json_as_yaml(text: str) -> str:
    """JSON is YAML but for its tabs, `//` comments, escaped surrogate pairs and unescaped control characters."""

    def convert(match: re.Match[str]) -> str:
        if not match[0].startswith('"'):
            return " " + "\n" * match[0].count("\n")
        try:
            return json.dumps(json.loads(match[0]), ensure_ascii=False).translate(_ESCAPES)
        except ValueError:
            return match[0]

    return re.sub(r'"(?:[^"\\\n]|\\.)*"|\t|(?<![^\s,{\[])//[^\n]*|/\*[^*]*\*/', convert, text)
