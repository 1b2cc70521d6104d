"""HyperPyYAML as plain data. Its tags name Python objects to build; here nothing is imported or evaluated."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tunebook.config.yaml_io import DocumentLoader, read_document
from tunebook.errors import UserError

_NAME = re.compile(r"<([^<>]*)>")
_MAX_EXPRESSION = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}


def read_entry(path: Path, name: str) -> Any:
    """Read one top-level entry of the file, as `resolved_entry` gives it."""
    return resolved_entry(read_document(path, loader=TagLoader), name, path)


def referred_names(entry: Any) -> list[str]:
    """Name what each item of an unresolved list refers to."""
    items = entry if isinstance(entry, list) else [entry]
    return [item.text.strip("<>") if isinstance(item, _Reference) else "an entry that is no !ref" for item in items]


def resolved_entry(document: dict[str, Any], name: str, path: Path | str) -> Any:
    """Give one top-level entry, or None, with every `!ref` in it replaced by its value."""
    known: dict[str, Any] = {}  # so that references to references cannot multiply the work

    def look_up(key: str) -> Any:
        if key not in known:
            value: Any = document
            for part in re.findall(r"[^\[\]]+", key) or [key]:  # <outer[inner]>
                value = resolve(value) if isinstance(value, _Reference) else value
                if not isinstance(value, dict) or part not in value:
                    raise UserError(f"{path} refers to <{key}>, which it does not define")
                value = value[part]
            known[key] = resolve(value)
        return known[key]

    def spell(match: re.Match[str]) -> str:
        if isinstance(value := look_up(match[1]), dict | list) or len(str(value)) > _MAX_EXPRESSION:
            raise UserError(f"{path}: {match[0]} cannot be part of an expression")
        return str(value)

    def resolve(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolve(child) for key, child in value.items()}
        if isinstance(value, list):
            return [resolve(child) for child in value]
        if not isinstance(value, _Reference):
            return value
        if whole := _NAME.fullmatch(value.text):
            return look_up(whole[1])
        if len(value.text) > _MAX_EXPRESSION or len(text := _NAME.sub(spell, value.text)) > _MAX_EXPRESSION:
            raise UserError(f"{path} has a !ref of more than {_MAX_EXPRESSION} characters")
        try:
            return _calculate(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError):
            return text  # not arithmetic, but text such as a path
        except ArithmeticError as error:
            raise UserError(f"{path}: !ref {value.text} cannot be worked out ({error})") from error

    try:
        return resolve(document.get(name))
    except RecursionError:
        raise UserError(f"{path}: the references under `{name}` go round in a circle") from None


def _calculate(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_calculate(node.left), _calculate(node.right))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_calculate(node.operand))
    raise ValueError


@dataclass(frozen=True)
class _Reference:
    text: str


class TagLoader(DocumentLoader):
    """A YAML loader that reads the content under a tag as plain data."""


def _strip_tag(loader: DocumentLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return _Reference(node.value.strip()) if tag == "ref" else None


TagLoader.add_multi_constructor("!", _strip_tag)
