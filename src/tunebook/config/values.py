"""Conversion between settings and plain mappings, with every name and type checked."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, TypeVar

from tunebook.config.base import Section, refuse, validate
from tunebook.errors import UserError, nearest

S = TypeVar("S", bound=Section)

_MAX_PROBLEMS = 10


def to_mapping(settings: Section) -> dict[str, Any]:
    """Convert settings to plain values for YAML or JSON."""

    def plain(name: str) -> Any:
        if isinstance(value := getattr(settings, name), Section):
            return to_mapping(value)
        if type(value) is int and float in union_members(settings.field_types()[name]):
            return float(value)  # as it will read back
        if isinstance(value, PurePath):
            return str(value)
        return list(value) if isinstance(value, tuple) else value

    return {field.name: plain(field.name) for field in dataclasses.fields(settings)}


def override(settings: S, values: Mapping[str, Any], source: str, given: bool = True) -> S:
    """Copy `settings` with nested or dotted `values` applied. `source` names their file in messages. Unless `given`,
    only the values that differ from the preset's count as given."""
    problems: list[str] = []
    changed = _override(settings, values, source, "", given, problems)
    refuse(problems, "some settings cannot be read")
    return changed


def convert(value: Any, kind: Any, what: str) -> Any:
    """Convert a value from a flag or a file to the type `kind`. `what` names the value in the error."""
    members, word = union_members(kind), str(value).strip().lower()
    choices = [choice for member in members if typing.get_origin(member) is Literal for choice in member.__args__]
    if isinstance(value, bool) and "on" in choices:  # YAML reads an unquoted on or off as true or false
        word = "on" if value else "off"
    if matches := [choice for choice in choices if str(choice).lower() == word]:
        return matches[0]
    if type(None) in members and word in ("none", "null", ""):
        return None
    if (container := typing.get_origin(members[0])) in (tuple, list):
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        kinds = members[0].__args__
        kinds = [kinds[0]] * len(items) if container is list or kinds[-1] is ... else kinds
        if len(kinds) != len(items):
            raise UserError(f"{what} must be a list of {len(kinds)} values, not {value!r}")
        return container(convert(item, item_kind, what) for item, item_kind in zip(items, kinds, strict=True))
    # A name may be all digits. And pydantic would take `true` for the number 1.
    if (type(value) is int and str in members) or (isinstance(value, bool) and {int, float} & {*members}):
        value = word
    return validate(value, kind, what)


def union_members(kind: Any) -> tuple[Any, ...]:
    """Split a union type into its members. Any other type is its own only member."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _override(settings: S, values: Mapping[str, Any], source: str, prefix: str, given: bool, problems: list[str]) -> S:
    names = [field.name for field in dataclasses.fields(settings)]
    changes: dict[str, Any] = {}
    for name, value in _group_by_field(values, source, prefix).items():
        what = f"{source}: {prefix}{name}"
        if len(problems) >= _MAX_PROBLEMS:
            break
        if name not in names:
            suggestion = nearest(prefix + name, _paths(settings, prefix))
            if not suggestion.startswith("Did"):  # the list of all dotted names would fill the screen
                suggestion = nearest(name, names)
            problems.append(f"{source}: there is no setting {prefix}{name}. {suggestion}")
        elif not isinstance(current := getattr(settings, name), Section):
            try:
                changes[name] = convert(value, settings.field_types()[name], what)
            except UserError as error:
                problems.append(str(error))
        elif isinstance(value, Mapping):
            changes[name] = _override(current, value, source, f"{prefix}{name}.", given, problems)
        elif value is not None:
            problems.append(f"{what} is a section of settings, so it cannot be {value!r}")
    if given:
        settings = settings.with_given(*changes)
    for group in settings.ALTERNATIVES:
        if any(changes.get(name) is not None for name in group):
            changes = dict.fromkeys(group) | changes
    return dataclasses.replace(settings, **changes)


def _group_by_field(values: Mapping[str, Any], source: str, prefix: str) -> dict[str, Any]:
    """Put each value under the field that it belongs to, whatever the spelling of its name."""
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
