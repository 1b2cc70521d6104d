"""Between settings and plain mappings, with every name and type checked."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from tunebook.config.base import Section
from tunebook.errors import UserError, nearest

S = TypeVar("S", bound=Section)

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def to_mapping(settings: Section) -> dict[str, Any]:
    """Plain values only, fit for YAML or JSON."""
    hints = typing.get_type_hints(type(settings))

    def plain(name: str) -> Any:
        if isinstance(value := getattr(settings, name), Section):
            return to_mapping(value)
        if type(value) is int and float in (hints[name], *typing.get_args(hints[name])):
            return float(value)  # as it will read back
        return list(value) if isinstance(value, tuple) else value

    return {field.name: plain(field.name) for field in dataclasses.fields(settings)}


def override(settings: S, values: Mapping[str, Any], source: str, prefix: str = "", given: bool = True) -> S:
    """Copy `settings` with nested or dotted `values` applied. `source` names their file in messages. Unless `given`,
    only the values that differ from the preset's count as given."""
    hints = typing.get_type_hints(type(settings))
    names = [field.name for field in dataclasses.fields(settings)]
    changes: dict[str, Any] = {}
    for name, value in _grouped(values, source, prefix).items():
        if name not in names:
            raise UserError(
                f"{source}: there is no setting {prefix}{name}. {nearest(prefix + name, _paths(settings, prefix))}"
            )
        current = getattr(settings, name)
        if not isinstance(current, Section):
            changes[name] = convert(value, hints[name], f"{source}: {prefix}{name}")
        elif isinstance(value, Mapping):
            changes[name] = override(current, value, source, f"{prefix}{name}.", given)
        elif value is not None:
            raise UserError(f"{source}: {prefix}{name} is a section of settings, so it cannot be {value!r}")
    if given:
        settings = settings.with_given(*changes)
    for group in settings.ALTERNATIVES:
        if any(changes.get(name) is not None for name in group):
            changes = dict.fromkeys(group) | changes
    return dataclasses.replace(settings, **changes)


def convert(value: Any, kind: Any, what: str) -> Any:
    """`value` as the annotated type. Quoted numbers and other letter case are understood."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word, shown = str(value).strip().lower(), "empty" if value is None else repr(value)
    if origin in (typing.Union, types.UnionType):
        if Literal[word] in arguments:  # a word in place of a number
            return word
        return None if word in ("none", "null", "") else convert(value, arguments[0], what)
    if origin is Literal:
        for choice in arguments:
            # YAML reads an unquoted on or off as true or false.
            if word == str(choice).lower() or (choice in ("on", "off") and _BOOLEANS.get(word) is _BOOLEANS[choice]):
                return choice
        raise UserError(f"{what} must be one of {', '.join(map(str, arguments))}, not {shown}")
    if origin is tuple:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        kinds = [arguments[0]] * len(items) if arguments[-1] is ... else arguments
        if len(kinds) != len(items):
            raise UserError(f"{what} must be a list of {len(kinds)} values, not {value!r}")
        return tuple(convert(item, item_kind, what) for item, item_kind in zip(items, kinds, strict=True))
    if isinstance(value, str | int | float):
        try:
            if kind is bool:
                return _BOOLEANS[word]
            if kind is str and type(value) in (str, int):
                return str(value)
            if kind is float:
                return float(word)
            if kind is int and float(word).is_integer():
                return value if isinstance(value, int) else int(float(word))
        except (KeyError, ValueError):
            pass
    advice = " (put it in quotes)" if kind is str and isinstance(value, bool | float) else ""
    raise UserError(f"{what} must be {_KINDS[kind]}, not {shown}{advice}")


def _grouped(values: Mapping[str, Any], source: str, prefix: str) -> dict[str, Any]:
    """The values under the field that each belongs to, whatever the spelling of its name."""
    grouped: dict[str, Any] = {}
    for key, value in values.items():
        name, _, rest = str(key).strip().lower().replace("-", "_").partition(".")
        value = {rest: value} if rest else value
        if name in grouped:
            earlier = grouped[name]
            if not (isinstance(earlier, Mapping) and isinstance(value, Mapping)) or earlier.keys() & value.keys():
                raise UserError(f"{source}: {prefix}{key} is given twice")
            value = {**earlier, **value}
        grouped[name] = value
    return grouped


def _paths(settings: Section, prefix: str) -> list[str]:
    paths = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        paths.append(prefix + field.name)
        if isinstance(value, Section):
            paths += _paths(value, f"{prefix}{field.name}.")
    return paths
