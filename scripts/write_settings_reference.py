"""Write docs/settings.md from the settings that each command parses."""

import argparse
import ast
import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import itertools
import textwrap
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from tunebook import cli
from tunebook.config.base import Section, Settings, flag
from tunebook.config.sections import RecipeConfig

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SHARED = "Every recipe's train"
INTRODUCTION = """\
# Settings reference

<!-- Written by scripts/write_settings_reference.py. Edit the dataclasses, not this page. -->

Every flag of every command. [Training runs](training.md#settings) says how presets, files and flags combine. Flags that
commands share are explained once, and again only where their meaning or default differs. A switch that is on by default
has a second spelling that turns it off, such as `--loader.no-shuffle`."""
_TYPES = {int: "N", float: "X", str: "TEXT"}


class Flag(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str

    @property
    def section(self) -> str:
        """Such as `--data.`; empty for a flag that is in none."""
        return "".join(self.name.rpartition(".")[:2])


def reference() -> str:
    recipes = {name: importlib.import_module(f"tunebook.models.{name}").PRESETS for name in cli.RECIPES}
    defaults = {name: type(presets["full"]())() for name, presets in recipes.items()}
    in_use = {one for default in defaults.values() for one in flags_of(default)}
    first = next(iter(recipes))
    launching = [
        Flag("--preset", "NAME", "", "The values to start from. By default full if data is named, else demo."),
        Flag("--config", "FILE", "", "A file of settings, over the preset. It may be given several times."),
        *flags_of(parsed_by(first, "train")[0]),
    ]
    shared = [one for one in flags_of(RecipeConfig()) if one in in_use]
    note = "The options for processes and machines are those of `tunebook` and the scripts; accelerate has its own."
    commands = {SHARED: ([*launching, *shared], [note], [])}
    for name, verbs in cli.RECIPES.items():
        ending = ["### Presets", _presets(defaults[name], recipes[name]), *_aliases(defaults[name])]
        commands[f"{name} train"] = flags_of(defaults[name]), [], ending
        commands |= {f"{name} {verb}": _verb(name, verb) for verb in verbs}
    commands["Every recipe's copy"] = _verb(first, "copy")
    commands |= {name: _verb(name) for name in cli.COMMANDS}

    parts = [INTRODUCTION, _wrap(" · ".join(_link(title).replace(" ", "\0") for title in commands)).replace("\0", " ")]
    homes: dict[Flag, str] = {}
    for title, (flags, opening, ending) in commands.items():
        sizes = collections.Counter(one.section for one in flags)
        known = [one for one in flags if homes.setdefault(one, title) != title]
        borrowed = [one for one in known if title.endswith("train") or (one.section and sizes[one.section] > 2)]
        own = [one for one in flags if one not in borrowed]
        parts += [f"## {title}", *map(_wrap, opening), *_borrowed(borrowed, flags, homes), *_tables(own), *ending]
    return "\n\n".join(parts) + "\n"


def parsed_by(*command: str) -> tuple[Settings | argparse.ArgumentParser, str]:
    """What a command would show for --help, with its description."""

    class Found(Exception):
        pass

    def settings(default: Settings, _argv: Any, _prog: Any = None, description: str | None = None) -> None:
        raise Found(default, description or inspect.getdoc(default))

    def parser(self: argparse.ArgumentParser) -> None:
        raise Found(self, self.description or "")

    with (
        mock.patch("tunebook.config.parse.given_flags", settings),
        mock.patch.object(argparse.ArgumentParser, "format_help", parser),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            cli.main([*command, "--help"])
        except Found as found:
            return found.args
    raise RuntimeError(f"tunebook {' '.join(command)} has no --help")


def flags_of(parsed: Section | argparse.ArgumentParser, *prefix: str) -> list[Flag]:
    if isinstance(parsed, argparse.ArgumentParser):
        return list(_options(parsed))
    found, hints = [], typing.get_type_hints(type(parsed))
    for field in dataclasses.fields(parsed):
        if isinstance(value := getattr(parsed, field.name), Section):
            found += flags_of(value, *prefix, field.name)
        else:
            meanings = (_docstrings(owner).get(field.name) for owner in type(parsed).__mro__[:-1])
            if not (meaning := next(filter(None, meanings), None)):
                raise RuntimeError(f"{flag(*prefix, field.name)} has no docstring, so --help would not explain it")
            found.append(Flag(flag(*prefix, field.name), _takes(hints[field.name]), _shown(value), meaning))
    return found


def _verb(*command: str) -> tuple[list[Flag], list[str], list[str]]:
    parsed, description = parsed_by(*command)
    opening = [_text(description)]
    if isinstance(parsed, argparse.ArgumentParser) and parsed.epilog:
        opening.append(_text(parsed.epilog.splitlines()[0].removesuffix(" For example:")))
    return flags_of(parsed), opening, _aliases(parsed)


def _options(parser: argparse.ArgumentParser) -> Iterator[Flag]:
    for action in parser._actions:
        if action.help == argparse.SUPPRESS or action.dest == "help":
            continue
        value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
        name, takes = (action.option_strings[0], value) if action.option_strings else (value, "")
        meaning = f"{action.help[0].upper()}{action.help[1:]}." if not action.help.startswith("auto") else action.help
        yield Flag(name, "" if action.nargs == 0 else takes, _shown(action.default), meaning)


@functools.cache
def _docstrings(owner: type) -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    body = ast.parse(inspect.getsource(owner)).body[0].body
    return {
        field.target.id: after.value.value
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _takes(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return "|".join(_takes(argument) for argument in arguments if argument is not type(None))
    if origin is Literal:
        return ("|" if len(arguments) < 5 else " | ").join(map(str, arguments))
    if origin is tuple:
        return " ".join("..." if argument is ... else _takes(argument) for argument in arguments)
    return "" if kind is bool else _TYPES[kind]


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    items = value if isinstance(value, tuple | list) else [] if value in (None, "") else [value]
    words = [f"{item:g}".replace("e-0", "e-") if isinstance(item, float) else str(item) for item in items]
    return f"`{' '.join(words)}`" if words else ""


def _tables(flags: list[Flag]) -> Iterator[str]:
    """A long list is cut at its sections."""
    groups: dict[str, list[tuple[str, ...]]] = {"": []}
    for one in flags:
        row = f"`{f'{one.name} {one.takes}'.strip()}`", one.default, _text(one.meaning)
        groups.setdefault(one.section * (len(flags) > 30), []).append(row)
    for section, rows in groups.items():
        if section:
            yield f"### `{section}*`"
        if rows:
            yield _table(("Flag", "Default", "Meaning"), rows)


def _borrowed(borrowed: list[Flag], flags: list[Flag], homes: dict[Flag, str]) -> list[str]:
    """The flags that an earlier command explains. `--data.*` stands for all of that one's that are not given anew."""
    listed: dict[str, dict[str, None]] = {}
    for one in borrowed:
        there = {other.name for other in homes if (homes[other], other.section) == (homes[one], one.section)}
        whole = one.section and len(there) > 1 and there <= {other.name for other in flags}
        listed.setdefault(homes[one], {})[f"`{one.section}*`" if whole else f"`{one.name}`"] = None
    return [_wrap(f"As in {_link(home)}: {', '.join(names)}.") for home, names in listed.items()]


def _aliases(parsed: Any) -> list[str]:
    rows = [(f"`{alias}`", f"`{name}`") for alias, name in getattr(parsed, "ALIASES", {}).items()]
    return ["### Other spellings", _table(("Flag", "Stands for"), rows)] if rows else []


def _presets(default: Settings, presets: dict[str, Any]) -> str:
    usual, rows = set(flags_of(default)), []
    for name, preset in presets.items():
        changed = [one for one in flags_of(preset()) if one not in usual and one.default]
        words = (f"{one.name} {one.default.strip('`')}" if one.takes else _switch(one) for one in changed)
        rows.append((f"`{name}`", ", ".join(f"`{word}`" for word in words)))
    return _table(("Preset", "Changes to the defaults"), rows)


def _switch(one: Flag) -> str:
    *section, name = one.name.removeprefix("--").split(".")
    return one.name if one.default == "on" else flag(*section, f"no-{name}")


def _text(text: str) -> str:
    """Help is plain text, but for its backticks."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = (piece.replace("<", "&lt;").replace("*", r"\*") for piece in pieces[::2])
    return "`".join(pieces)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(' ', '-').replace(chr(39), '')})"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 118, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
