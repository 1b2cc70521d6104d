"""What all settings have in common: their spelling as flags, and their checks."""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field

from tunebook.errors import UserError

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]

# What a value must be, by the start of pydantic's error type.
_REQUIREMENTS = {
    "greater_than_equal": "at least {ge:.10g}",
    "greater_than": "above {gt:.10g}",
    "less_than_equal": "at most {le:.10g}",
    "less_than": "under {lt:.10g}",
    "finite_number": "a finite number",
    "literal_error": "one of {expected}",
    "int_": "a whole number",
    "float_": "a number",
    "bool_": "true or false",
    "string_type": "text (put it in quotes)",
}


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

    @classmethod
    def field_types(cls) -> dict[str, Any]:
        """Map each field to its type, without its range."""
        return _type_hints(cls, False)  # type: ignore[arg-type]  # a class is hashable

    def problems(self) -> list[str]:
        """List what is wrong with the values together, as sentences that name flags. Subclasses add their rules.
        The range of a single field goes in its type, as in `Annotated[int, Field(ge=1)]`."""
        return []

    def all_problems(self, prefix: str) -> list[str]:
        """List the values that are out of range, then `problems`. `prefix` is the section's name in flags."""
        found = []
        for field in dataclasses.fields(self):
            # A subclass that declares a field again, for another default, keeps its range.
            ranged = (kind for owner in type(self).__mro__ if (kind := _ranged_type(owner, field.name)))
            if (value := getattr(self, field.name)) is not None and (kind := next(ranged, None)):
                try:
                    validate(value, kind, flag(prefix, field.name), allow_inf_nan=False)
                except UserError as error:
                    found.append(str(error))
        found += self.problems()
        for group in self.ALTERNATIVES:
            if sum(getattr(self, name) is not None for name in group) != 1:
                found.append(f"give exactly one of {', '.join(flag(prefix, name) for name in group)}")
        return found

    def without_effect(self, prefix: str, *names: str, reason: str) -> list[str]:
        """Report each of these fields that was changed from its default."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return [f"{flag(prefix, n)} has no effect {reason}" for n in names if getattr(self, n) != defaults[n]]


def _origin(section: Section) -> Origin:
    return vars(section).get("origin", Origin())


@functools.cache
def _type_hints(owner: type, with_ranges: bool) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=with_ranges)


def _ranged_type(owner: type, name: str) -> Any:
    kind = _type_hints(owner, True).get(name)
    return None if kind == _type_hints(owner, False).get(name) else kind


@functools.cache
def _adapter(kind: Any, allow_inf_nan: bool) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=allow_inf_nan))


def validate(value: Any, kind: Any, what: str, allow_inf_nan: bool = True) -> Any:
    """Have pydantic convert `value` to the type `kind`. If it cannot, raise an error that calls the value `what`."""
    try:
        return _adapter(kind, allow_inf_nan).validate_python(value)
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
    if error["type"] in ("too_short", "string_too_short"):
        raise UserError(f"{what} is empty")
    requirement = next((text for start, text in _REQUIREMENTS.items() if error["type"].startswith(start)), None)
    if requirement is None:
        raise UserError(f"{what} cannot be {value!r}: {error['msg']}")
    requirement = requirement.format(**error.get("ctx", {})).replace("'", "")
    raise UserError(f"{what} must be {requirement}, not {'empty' if error['input'] is None else repr(error['input'])}")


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
    POSITIONAL: ClassVar[str] = ""
    """The field whose value is typed without a flag."""
    REPEATED: ClassVar[tuple[str, ...]] = ()
    """List fields whose flag takes one value each time that it is typed, so that a plain word can follow it."""

    def sections(self) -> dict[str, Section]:
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Section)}

    def check(self) -> None:
        """Refuse, in one message, everything that is out of range or would be ignored."""
        sections = {**self.sections(), "": self}
        found = [problem for name, section in sections.items() for problem in section.all_problems(name)]
        refuse(found, "some settings cannot be used")
