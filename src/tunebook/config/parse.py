"""From a command line to checked settings: a preset, then a file, then flags; launch files fill what is left."""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tunebook.config.base import Origin, Section, Settings, flag
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import LAUNCH_FLAGS
from tunebook.config.profiling import check_profiling
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import convert, override, to_mapping
from tunebook.config.yaml_io import DocumentLoader, dump_document, read_document
from tunebook.errors import UserError, nearest
from tunebook.utils.console import is_main_process, warn
from tunebook.utils.manifest import check_format

C = TypeVar("C", bound=RecipeConfig)
S = TypeVar("S", bound=Settings)

CONFIG_FORMAT = 1
_DASHES = "-\u2013\u2014"  # word processors turn -- into the long ones
_IN_OTHER_TRAINERS = {
    **{"learning-rate": "lr", "num-train-epochs": "epochs", "max-steps": "steps", "model-name-or-path": "model"},
    **{"per-device-train-batch-size": "micro-batch-size", "dataset": "data", "gradient-checkpointing": "recompute"},
}


class Imported(Protocol):
    """A settings file of another program."""

    @property
    def values(self) -> dict[str, Any]:
        """Give its content in our terms."""

    def settle(self, config: Any) -> Any:
        """The final settings. It is called once the flags are in, as they decide what is left to check."""


Importer = Callable[[dict[str, Any], str], Imported | None]
"""Takes a settings file's content and name. Returns None for one of ours. Its `loader`, if any, reads the YAML."""


def parse_config(
    presets: Mapping[str, Callable[[], C]], argv: Sequence[str] | None = None, importer: Importer | None = None
) -> C:
    """A recipe's settings. With no `--preset` they start from `full` if any data is named, else from `demo`.
    A recipe whose `full` is for new weights has a `finetune`, which takes its place for saved ones."""
    starter = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    starter.add_argument("--preset")
    starter.add_argument("--config", action="append", default=[])
    try:
        start, flags = starter.parse_known_args(sys.argv[1:] if argv is None else argv)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from error

    documents, imports = [], []
    for name in start.config:
        values = read_document(Path(name).expanduser(), getattr(importer, "loader", DocumentLoader))
        if importer and (imported := importer(values, name)):
            imports.append(imported)
            values = imported.values
        documents.append((name, values))
    named = [str(values.pop("preset")) for _, values in documents if "preset" in values]

    def from_preset(preset: str) -> C:
        if preset not in presets:
            raise UserError(f"there is no preset {preset}. {nearest(preset, presets)}")
        return functools.reduce(
            lambda config, item: with_document(config, item[1], item[0]), documents, presets[preset]().as_preset()
        )

    demo = None
    if preset := start.preset or (named and named[-1]):
        config = from_preset(preset)
    else:
        config = from_preset("full")
        if not config.data.path and "--data.path" not in (_flag_name(word, config) for word in flags):
            config, demo = from_preset("demo"), presets["demo"]()
    description = (
        f"Settings come from --preset NAME ({', '.join(presets)}), then --config FILE, then these flags. "
        f"With no preset: full if data is named{' (finetune for a saved model)' * ('finetune' in presets)}, else demo."
    )
    others = "--preset", "--config", *LAUNCH_FLAGS
    typed = given_flags(config, flags, None, description, others)
    config = override(config, typed, "the command line")
    if not preset and not demo and "finetune" in presets and _trains_saved_weights(config):
        config = override(from_preset("finetune"), typed, "the command line")
    for imported in imports:
        config = imported.settle(config)
    if demo and config.model.path != demo.model.path:
        warn("no --data.path is given, so this model is trained on the demo's data, with the demo's high learning rate")

    def file_of(setting: str) -> str | None:
        blank = presets[preset or "full"]().as_preset()
        names = [name for name, values in documents if with_document(blank, values, name).given(setting)]
        return names[-1] if names and setting not in typed else None

    launch = LaunchSettings(config, file_of=file_of)
    with launch.naming_sources():
        launch.config.check()
    check_profiling(config.profiling, config.training.steps)
    return launch.config


def parse_flags(default: S, argv: Sequence[str], prog: str | None = None, description: str | None = None) -> S:
    """`default` with the flags applied, checked."""
    settings = override(default, given_flags(default, argv, prog, description), "the command line")
    settings.check()
    return settings


def given_flags(
    default: Settings,
    argv: Sequence[str],
    prog: str | None = None,
    description: str | None = None,
    others: Sequence[str] = (),
) -> dict[str, Any]:
    """The value of each flag that was typed, by its dotted name. `others` are those that the caller reads itself."""
    import tyro  # here, so that settings made in Python need no command-line library

    fields = _fields_by_flag(default)
    if aliases := ", ".join(f"{alias} ({name})" for alias, name in default.ALIASES.items()):
        description = f"{description or ''} Short flags: {aliases}."
    known = [*fields, *default.ALIASES, *others]
    runs = _merged_runs(argv, default, fields, known)
    if not {"-h", "--help"} & {*argv}:
        _check_values(runs, default, fields, known)
    arguments = [word for name, values in runs for word in (name, *values) if word is not None]
    registry, no_flags = tyro.constructors.ConstructorRegistry(), tyro.constructors.StructConstructorSpec(Origin, ())
    registry.struct_rule(lambda info: no_flags if info.type is Origin else None)
    try:
        with contextlib.redirect_stderr(sys.stderr if is_main_process() else None), _until_reader_leaves():
            parsed = tyro.cli(
                type(default), default=default, args=arguments, prog=prog, description=description, registry=registry
            )
    except (TypeError, ValueError) as error:
        raise UserError(str(error)) from error
    return {".".join(fields[name]): _get(parsed, fields[name]) for name, _ in runs if name in fields}


def with_document(settings: S, values: Mapping[str, Any], source: str) -> S:
    """Apply the content of a settings file, such as the one that `dump_config` writes."""
    values = dict(values)
    is_saved = values.keys() >= {"format", "dry_run"}  # it names every setting, whoever chose it
    check_format(source, values.pop("format", CONFIG_FORMAT), CONFIG_FORMAT)
    typed = convert(values.pop("given", None), tuple[str, ...], f"{source}: given")
    settings = override(settings, values, source, given=not is_saved)
    paths = {".".join(path): path for path in _fields_by_flag(settings).values()}
    if unknown := [name for name in typed if name not in paths]:
        raise UserError(f"{source}: `given` lists {unknown[0]}, which is no setting. {nearest(unknown[0], paths)}")
    return override(settings, {name: _get(settings, paths[name]) for name in typed}, source)


def read_saved(default: C, file: Path) -> C:
    """The settings that a run of `default`'s recipe has saved."""
    values = read_document(file)
    try:
        return with_document(default, values, file.name)
    except UserError as error:
        raise UserError(f"{file.parent} was trained by another recipe, or by a newer tunebook ({error})") from error


def dump_config(config: RecipeConfig) -> str:
    values = to_mapping(dataclasses.replace(config, dry_run=False))
    typed = [
        f"{prefix}.{name}"
        for prefix, section in config.sections().items()
        for name in section.INHERITED
        if section.given(name) and getattr(section, name) == getattr(type(section), name)
    ]
    return dump_document({"format": CONFIG_FORMAT, **values} | ({"given": typed} if typed else {}))


def _trains_saved_weights(config: RecipeConfig) -> bool:
    """Tell a saved model from a new one, which is built in or is described by a config file of any name."""
    path = os.path.expanduser(config.model.path)  # noqa: PTH111 (never raises)
    is_config = os.path.isfile(path) and not path.lower().endswith(".nfv1")  # noqa: PTH113 (never raises)
    return not (config.lora.enabled or is_config or path.startswith("builtin:"))


@contextlib.contextmanager
def _until_reader_leaves() -> Iterator[None]:
    """For `--help | head`."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
        raise SystemExit(0) from None


def _merged_runs(
    argv: Sequence[str], default: Settings, fields: Mapping[str, tuple[str, ...]], known: Sequence[str]
) -> list[tuple[str | None, list[str]]]:
    """Each flag with its values. A list flag that is repeated keeps them all; tyro alone would keep the last."""
    runs: list[tuple[str | None, list[str]]] = [(None, [])]
    current = runs[0][1]
    for word in argv:
        if not word.startswith("--"):
            current.append(word)
            continue
        name = _flag_name(word, default)
        if name in LAUNCH_FLAGS and name not in fields:
            raise UserError(
                f"{word.partition('=')[0]} is a flag of the launcher: give it to `accelerate launch`, ahead of the "
                "script, or to `tunebook RECIPE train`"
            )
        if name not in fields and name != "--help":
            raise UserError(f"there is no flag {word.partition('=')[0]}. {_suggest(name, known)}")
        earlier = [values for other, values in runs if other == name]
        if earlier and name in fields and isinstance(_get(default, fields[name]), tuple):
            current = earlier[0]
        else:
            current = []
            runs.append((name, current))
        if "=" in word:
            current.append(word.partition("=")[2])
    for name_or_none, values in runs:
        if values and (path := fields.get(name_or_none or "")) and isinstance(_get(default, path), bool):
            off = flag(*path[:-1], f"no_{path[-1]}")
            raise UserError(f"{name_or_none} takes no value: write {flag(*path)} or {off}, without `{values[0]}`")
    return runs


def _check_values(
    runs: Sequence[tuple[str | None, list[str]]],
    default: Settings,
    fields: Mapping[str, tuple[str, ...]],
    known: Sequence[str],
) -> None:
    """tyro would refuse these too, but without saying what to write instead."""
    for name, values in runs:
        if name is None:
            if values:
                meant = _suggest("--" + values[0].lstrip(_DASHES).replace("_", "-"), known)
                advice = meant if values[0].startswith(tuple(_DASHES)) else "Each value follows its flag; see --help."
                raise UserError(f"`{values[0]}` is not a flag. {advice}")
            continue
        *section, field = fields[name]
        kind = typing.get_type_hints(type(_get(default, section)))[field]
        if kind is bool or any(typing.get_origin(one) is tuple for one in (kind, *typing.get_args(kind))):
            continue
        if not values:
            raise UserError(f"{name} needs a value")
        if len(values) > 1:
            advice = "A flag starts with --" if values[1].startswith(tuple(_DASHES)) else "Put words in quotes"
            raise UserError(f"{name} takes one value, but `{values[1]}` follows `{values[0]}`. {advice}.")
        convert(values[0], kind, name)


def _suggest(name: str, fields: Sequence[str]) -> str:
    word = name.removeprefix("--").rpartition(".")[2]
    word = _IN_OTHER_TRAINERS.get(word, word)
    endings = {known: known.removeprefix("--").rpartition(".")[2] for known in fields}
    section = [known for known in fields if known in (f"--{word}.path", f"--{word}.enabled")]
    same = [known for known, ending in endings.items() if ending == word]
    longer = [known for known, ending in endings.items() if f"-{word}-" in f"-{ending}-" and "." not in name]
    if meant := section or same or (longer if len(longer) < 4 else []):
        return f"Did you mean {' or '.join(meant)}?"
    suggestion = nearest(name, fields)
    return suggestion if suggestion.startswith("Did") else "--help lists them."


def _fields_by_flag(section: Section, *prefix: str) -> dict[str, tuple[str, ...]]:
    fields: dict[str, tuple[str, ...]] = {}
    for field in dataclasses.fields(section):
        value, path = getattr(section, field.name), (*prefix, field.name)
        if isinstance(value, Section):
            fields |= _fields_by_flag(value, *path)
        else:
            fields[flag(*path)] = path
            if isinstance(value, bool):
                fields[flag(*prefix, f"no_{field.name}")] = path
    return fields


def _flag_name(word: str, settings: Settings) -> str:
    name = word.partition("=")[0].replace("_", "-")
    return settings.ALIASES.get(name, name)


def _get(settings: Section, path: Sequence[str]) -> Any:
    return functools.reduce(getattr, path, settings)
