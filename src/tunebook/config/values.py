"""Conversion between settings and plain mappings, with every name and type checked."""

import dataclasses
import types
import typing
from collections.abc import Container, Iterator, Mapping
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
    leaves, changes, problems = leaf_fields(settings), {}, []
    for name, value in flatten(values, leaves):
        if name in changes:
            problems.append(f"{source}: {name} is given twice")
        elif name in leaves:
            try:
                changes[name] = convert(value, leaves[name][1], f"{source}: {name}")
            except UserError as error:
                problems.append(str(error))
        elif not any(leaf.startswith(f"{name}.") for leaf in leaves):
            names = [field.name for field in dataclasses.fields(settings)]
            if not (suggestion := nearest(name, {*leaves, *names})).startswith("Did"):
                suggestion = nearest(name.partition(".")[0], names)  # all dotted names would fill the screen
            problems.append(f"{source}: there is no setting {name}. {suggestion}")
        elif value not in (None, {}):
            problems.append(f"{source}: {name} is a section of settings, so it cannot be {value!r}")
        if len(problems) == _MAX_PROBLEMS:
            break
    refuse(problems, "some settings cannot be read")
    return _replace(settings, changes, given)


def flatten(values: Mapping[Any, Any], leaves: Container[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted name, in lower case and with underscores. The values of `leaves` stay whole."""
    for key, value in values.items():
        name = prefix + str(key).strip().lower().replace("-", "_")
        if value and isinstance(value, Mapping) and name not in leaves:
            yield from flatten(value, leaves, f"{name}.")
        else:
            yield name, value


def leaf_fields(section: Section, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Map the dotted name of each setting to its value and its type."""
    leaves: dict[str, tuple[Any, Any]] = {}
    kinds = section.field_types()
    for field in dataclasses.fields(section):
        if isinstance(value := getattr(section, field.name), Section):
            leaves |= leaf_fields(value, f"{prefix}{field.name}.")
        else:
            leaves[prefix + field.name] = value, kinds[field.name]
    return leaves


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


def _replace(section: S, values: Mapping[str, Any], given: bool, prefix: str = "") -> S:
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        if isinstance(current := getattr(section, field.name), Section):
            changes[field.name] = _replace(current, values, given, f"{prefix}{field.name}.")
        elif prefix + field.name in values:
            changes[field.name] = values[prefix + field.name]
    if given:
        section = section.with_given(*(name for name in changes if prefix + name in values))
    for group in section.ALTERNATIVES:
        if any(changes.get(name) is not None for name in group):
            changes = dict.fromkeys(group) | changes
    return dataclasses.replace(section, **changes)
