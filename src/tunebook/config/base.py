"""What all settings have in common: their spelling as flags, and their checks."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, ClassVar, Self

from tunebook.errors import UserError


@dataclass(frozen=True)
class Origin:
    """Where the values of a section came from."""

    named: frozenset[str] = frozenset()
    """The fields that a flag or a settings file named."""
    preset: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values that the preset had."""


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of settings, spelled `--section.field` as flags."""

    ALTERNATIVES: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Groups of fields of which one is set. Setting one clears what an earlier source gave the others."""
    INHERITED: ClassVar[tuple[str, ...]] = ()
    """Fields that take a stored value unless they are given. A saved config lists those given at their default."""

    # An InitVar survives dataclasses.replace, but is no field: equality, fields() and asdict() leave it out.
    origin: InitVar[Origin] = Origin()

    def __post_init__(self, origin: Origin) -> None:
        object.__setattr__(self, "origin", origin)

    def given(self, name: str) -> bool:
        """Tell whether a flag, a settings file or Python code chose this setting, and not the default or the preset.
        A dotted name reaches into a section."""
        name, _, rest = name.partition(".")
        if rest:
            return bool(getattr(self, name).given(rest))
        origin = _origin(self)
        return name in origin.named or getattr(self, name) != origin.preset.get(name, getattr(type(self), name))

    def is_default(self, name: str) -> bool:
        """Tell whether nobody chose this field, not even the preset."""
        return name not in _origin(self).named and getattr(self, name) == getattr(type(self), name)

    def with_given(self, *names: str) -> Self:
        """Copy the section, with these fields counted as given whatever their values."""
        origin = _origin(self)
        return dataclasses.replace(self, origin=dataclasses.replace(origin, named=origin.named | {*names}))

    def as_preset(self) -> Self:
        """Copy the section, with none of its present values counted as given."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        sections: dict[str, Any] = {name: v.as_preset() for name, v in values.items() if isinstance(v, Section)}
        return dataclasses.replace(self, **sections, origin=Origin(preset=values))

    def problems(self) -> list[str]:
        """What is wrong with the values, as sentences that name flags."""
        return []

    def out_of_range(self, prefix: str, *names: str, low: float, high: float = math.inf) -> list[str]:
        """A problem for each of these fields that is set and lies outside [low, high]."""
        limits = f"at least {low:g}" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        return [
            f"{flag(prefix, name)} must be {limits}, not {value}"
            for name in names
            if (value := getattr(self, name)) is not None and not (low <= value <= high and math.isfinite(value))
        ]

    def without_effect(self, prefix: str, *names: str, reason: str) -> list[str]:
        """A problem for each of these fields that was changed from its default."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return [f"{flag(prefix, n)} has no effect {reason}" for n in names if getattr(self, n) != defaults[n]]


def _origin(section: Section) -> Origin:
    return vars(section).get("origin", Origin())


def flag(*path: str) -> str:
    return "--" + ".".join(part for part in path if part).replace("_", "-")


def refuse(problems: Sequence[str], heading: str) -> None:
    """Raise one error for all of them, if there are any. A single one needs no heading."""
    if problems:
        raise UserError(problems[0] if len(problems) == 1 else "\n  - ".join([f"{heading}:", *problems]))


@dataclass(frozen=True, kw_only=True)
class Settings(Section):
    """The root of a command's settings."""

    ALIASES: ClassVar[Mapping[str, str]] = {}
    """Other spellings of flags, such as another program's, with the flag that each stands for."""

    def sections(self) -> dict[str, Section]:
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Section)}

    def check(self) -> None:
        """Refuse, in one message, everything that is out of range or would be ignored."""
        found = []
        for name, section in {**self.sections(), "": self}.items():
            found += section.problems()
            for group in section.ALTERNATIVES:
                if sum(getattr(section, field) is not None for field in group) != 1:
                    found.append(f"give exactly one of {', '.join(flag(name, field) for field in group)}")
        refuse(found, "some settings cannot be used")
