"""Command-line flags for a group of settings. tyro splits the words and writes the help; pydantic converts them."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import sys
import textwrap
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar

from tunebook.config.base import Section, Settings, flag, refuse
from tunebook.config.values import convert, leaf_fields, override, union_members
from tunebook.errors import UserError
from tunebook.utils.console import is_main_process

S = TypeVar("S", bound=Settings)

_METAVARS = {int: "N", float: "X", bool: ""}


def split_flags(
    default: S, argv: Sequence[str], prog: str | None = None, description: str | None = None, add_help: bool = False
) -> tuple[S, list[str]]:
    """Apply the flags that `default` has, without checking them. Return the other words too."""
    values, rest = read_flags(default, argv, prog, description, add_help)
    return override(default, values, "the command line"), rest


def read_flags(
    default: Settings, argv: Sequence[str], prog: str | None, description: str | None, add_help: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the value of each flag that was typed, by its dotted name, and the words that belong to none."""
    import tyro  # here, so that settings made in Python need no command-line library

    typed = None if add_help and asks_for_help(argv) else " ".join(argv).replace("_", "-")
    with _quiet_broken_pipe():
        parsed, rest = tyro.cli(
            _tyro_type(default, default, typed),
            args=argv,
            prog=prog,
            description=description or inspect.getdoc(default),
            return_unknown_args=True,
            add_help=add_help,
            console_outputs=is_main_process(),
        )
    values, problems = {}, []
    for name, (_, kind) in leaf_fields(default).items():
        *sections, field = name.split(".")
        words = functools.reduce(lambda group, key: group.get(key, {}), sections, parsed).get(field, [])
        if words == []:
            continue
        if _is_list(kind) and name != default.POSITIONAL:  # one list for each time that the flag was typed
            words = list(itertools.chain(*words))
        try:
            values[name] = convert(words[0] if kind is not bool and len(words) == 1 else words, kind, flag(name))
        except UserError as error:
            surplus = f"give one {name.upper()}, not {len(words)}"
            problems.append(surplus if name == default.POSITIONAL else str(error))
    refuse(problems, "some flags cannot be used")
    return values, rest


def asks_for_help(argv: Sequence[str]) -> bool:
    return "-h" in argv or "--help" in argv


def flag_names(settings: Settings) -> list[str]:
    """List every spelling of every flag."""
    leaves = leaf_fields(settings)
    switches = [negated(name) for name, (_, kind) in leaves.items() if kind is bool]
    return [*(flag(name) for name in leaves if name != settings.POSITIONAL), *switches, *settings.ALIASES]


def negated(name: str) -> str:
    """Spell the flag that turns a switch off, such as --loader.no-shuffle."""
    section, _, field = name.rpartition(".")
    return flag(section, f"no_{field}")


def field_help(section: type[Section], name: str) -> str:
    """Return the docstring under a field, from the nearest class that gives it one."""
    texts = (_field_docstrings(owner).get(name) for owner in section.__mro__[:-1])
    return " ".join(next(filter(None, texts), "").split())


def metavar(kind: Any, repeated: bool = False) -> str:
    """Describe what a flag of this type takes, such as `N`, `X X` or `on|off`."""
    members = [member for member in union_members(kind) if member is not type(None)]
    if len(members) > 1:
        return "|".join(map(metavar, members))
    arguments = typing.get_args(members[0])
    if typing.get_origin(members[0]) is Literal:
        return "|".join(map(str, arguments))
    if repeated:
        return metavar(arguments[0])
    if _is_list(kind):
        return " ".join("..." if argument is ... else metavar(argument) for argument in arguments)
    return _METAVARS.get(members[0], "TEXT")


def format_default(value: Any) -> str:
    """Write a default as it would be typed; an empty string if there is none."""
    if isinstance(value, bool):
        return "on" if value else "off"
    items = value if isinstance(value, tuple | list) else [] if value is None else [value]
    return " ".join(f"{item:g}".replace("e-0", "e-") if isinstance(item, float) else str(item) for item in items)


def _tyro_type(section: Section, root: Settings, typed: str | None, prefix: str = "") -> Any:
    """Describe the section as a TypedDict of words. Unlike a dataclass, it has no key for a flag that was not typed.
    tyro is slow with hundreds of flags, so it gets only those that may be in the `typed` line. For help, pass None."""
    from tyro import conf, constructors

    fields: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        name, value, kind = prefix + field.name, getattr(section, field.name), section.field_types()[field.name]
        if isinstance(value, Section):
            if (group := _tyro_type(value, root, typed, f"{name}.")).__annotations__:
                fields[field.name] = Annotated[group, conf.arg(help=inspect.getdoc(value))]
            continue
        is_positional, shown = name == root.POSITIONAL, format_default(value)
        aliases = [alias for alias, target in root.ALIASES.items() if target == flag(name)]
        spellings = (spelling.replace("_", "-") for spelling in (field.name, *aliases))
        if not (typed is None or is_positional or any(spelling in typed for spelling in spellings)):
            continue
        details = conf.arg(
            help=field_help(type(section), field.name) if typed is None else "",
            help_behavior_hint=f"(default: {shown})" if shown else "",
            aliases=aliases or None,
        )
        words = constructors.PrimitiveConstructorSpec(
            nargs="*" if is_positional or (_is_list(kind) and name not in root.REPEATED) else 1,
            metavar=name.upper() if is_positional else metavar(kind, name in root.REPEATED),
            instance_from_str=list,
            is_instance=lambda _: True,
            str_from_instance=list,
        )
        if is_positional:
            fields[field.name] = Annotated[list[str], words, details, conf.Positional]
        elif _is_list(kind):
            fields[field.name] = Annotated[list[Annotated[list[str], words]], details, conf.UseAppendAction]
        elif kind is bool:
            fields[field.name] = NotRequired[Annotated[bool, details]]
        else:
            fields[field.name] = NotRequired[Annotated[list[str], words, details]]
    return TypedDict("Flags", fields)  # type: ignore[operator]


def _is_list(kind: Any) -> bool:
    return any(typing.get_origin(member) in (tuple, list) for member in union_members(kind))


@functools.cache
def _field_docstrings(owner: type) -> Mapping[str, str]:
    """Read the docstrings of a class's fields from its source, as Python does not keep them."""
    try:
        source = inspect.getsource(owner)
    except (OSError, TypeError):  # a class typed at a prompt has no source
        return {}
    definition = typing.cast(ast.ClassDef, ast.parse(textwrap.dedent(source)).body[0])
    return {
        ast.unparse(field.target): str(after.value.value)
        for field, after in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


@contextlib.contextmanager
def _quiet_broken_pipe() -> Iterator[None]:
    """End without a traceback when `--help | head` closes the pipe."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
        raise SystemExit(0) from None
