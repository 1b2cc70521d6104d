"""Write docs/settings.md from the settings that each command parses."""

import collections
import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tunebook import cli
from tunebook.config.base import Section, Settings, flag
from tunebook.config.flags import field_help, format_default, metavar, negated
from tunebook.config.launcher import LaunchOptions
from tunebook.config.parse import StartOptions
from tunebook.config.sections import RecipeConfig

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SHARED = "Every recipe's train"
INTRODUCTION = """\
# Settings reference

<!-- Written by scripts/write_settings_reference.py. Edit the dataclasses, not this page. -->

Every flag of every command. [Training runs](training.md#settings) says how presets, files and flags combine. Flags that
commands share are explained once, and again only where their meaning or default differs. A switch that is on by default
has a second spelling that turns it off, such as `--loader.no-shuffle`."""


class Flag(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str

    @property
    def section(self) -> str:
        """Return the start of the name, such as `--data.`; an empty string for a flag that is in no section."""
        return "".join(self.name.rpartition(".")[:2])


def reference() -> str:
    recipes = {name: importlib.import_module(f"tunebook.models.{name}").PRESETS for name in cli.RECIPES}
    defaults = {name: type(presets["full"]())() for name, presets in recipes.items()}
    in_use = {one for default in defaults.values() for one in flags_of(default)}
    first = next(iter(recipes))
    launching = [*flags_of(StartOptions()), *flags_of(LaunchOptions())]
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


def parsed_by(*command: str) -> tuple[Settings, str]:
    """Find the settings that a command would show for --help, and its description."""

    class Found(Exception):
        pass

    def stop(default: Settings, _argv: Any, _prog: Any, description: str | None, add_help: bool) -> None:
        raise Found(default, description or inspect.getdoc(default))

    with mock.patch("tunebook.config.flags.read_flags", stop), mock.patch("tunebook.config.parse.read_flags", stop):
        try:
            cli.main([*command, "--help"])
        except Found as found:
            return found.args
    raise RuntimeError(f"tunebook {' '.join(command)} has no --help")


def flags_of(section: Section, *prefix: str) -> list[Flag]:
    found = []
    for field in dataclasses.fields(section):
        if isinstance(value := getattr(section, field.name), Section):
            found += flags_of(value, *prefix, field.name)
            continue
        name = flag(*prefix, field.name)
        takes = metavar(section.field_types()[field.name], field.name in getattr(section, "REPEATED", ()))
        if not (meaning := field_help(type(section), field.name)):
            raise RuntimeError(f"{name} has no docstring, so --help would not explain it")
        if field.name == getattr(section, "POSITIONAL", None):
            name, takes = field.name.upper(), ""
        if takes.count("|") > 3:  # so that the cell can wrap
            takes = takes.replace("|", " | ")
        shown = format_default(value)
        found.append(Flag(name, takes, f"`{shown}`" if shown and takes else shown, meaning))
    return found


def _verb(*command: str) -> tuple[list[Flag], list[str], list[str]]:
    settings, description = parsed_by(*command)
    # A usage line becomes code. Indented examples are left to --help, as the tables explain those flags.
    paragraphs = [part.split(" For example:\n  ")[0] for part in description.split("\n\n")]
    opening = [f"`{part}`" if part.startswith("tunebook ") else _text(part) for part in paragraphs]
    return flags_of(settings), opening, _aliases(settings)


def _tables(flags: list[Flag]) -> Iterator[str]:
    """Write the flags as one table, or as one for each section if there are many."""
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
    """Link to the flags that an earlier command explains. `--data.*` stands for all that are not explained again."""
    listed: dict[str, dict[str, None]] = {}
    for one in borrowed:
        there = {other.name for other in homes if (homes[other], other.section) == (homes[one], one.section)}
        whole = one.section and len(there) > 1 and there <= {other.name for other in flags}
        listed.setdefault(homes[one], {})[f"`{one.section}*`" if whole else f"`{one.name}`"] = None
    return [_wrap(f"As in {_link(home)}: {', '.join(names)}.") for home, names in listed.items()]


def _aliases(settings: Settings) -> list[str]:
    rows = [(f"`{alias}`", f"`{name}`") for alias, name in settings.ALIASES.items()]
    return ["### Other spellings", _table(("Flag", "Stands for"), rows)] if rows else []


def _presets(default: Settings, presets: dict[str, Any]) -> str:
    usual, rows = set(flags_of(default)), []
    for name, preset in presets.items():
        changed = [one for one in flags_of(preset()) if one not in usual and one.default]
        words = (f"{one.name} {one.default.strip('`')}" if one.takes else _switch(one) for one in changed)
        rows.append((f"`{name}`", ", ".join(f"`{word}`" for word in words)))
    return _table(("Preset", "Changes to the defaults"), rows)


def _switch(one: Flag) -> str:
    return one.name if one.default == "on" else negated(one.name.removeprefix("--"))


def _text(text: str) -> str:
    """Escape a help text for Markdown, except between its backticks."""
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
