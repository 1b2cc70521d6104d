"""From a command line to checked settings: a preset, then a file, then flags; launch files fill what is left."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tunebook.config.base import Settings
from tunebook.config.flags import flag_names, read_flags, split_flags
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import LaunchOptions
from tunebook.config.profiling import check_profiling
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import convert, leaf_fields, override, to_mapping
from tunebook.config.yaml_io import DocumentLoader, dump_document, read_document
from tunebook.errors import UserError, nearest
from tunebook.utils.console import warn
from tunebook.utils.manifest import check_format

C = TypeVar("C", bound=RecipeConfig)
S = TypeVar("S", bound=Settings)

CONFIG_FORMAT = 1
_IN_OTHER_TRAINERS = {
    **{"learning-rate": "lr", "num-train-epochs": "epochs", "max-steps": "steps", "model-name-or-path": "model"},
    **{"per-device-train-batch-size": "micro-batch-size", "dataset": "data", "gradient-checkpointing": "recompute"},
}


@dataclass(frozen=True, kw_only=True)
class StartOptions(Settings):
    """The flags that are read ahead of a recipe's settings, as they choose the starting values."""

    preset: str = ""
    """The values to start from. By default full if data is named, else demo."""
    config: tuple[str, ...] = ()
    """YAML or JSON files of settings, applied over the preset in this order."""


class Imported(Protocol):
    """A settings file of another program."""

    @property
    def values(self) -> dict[str, Any]:
        """Give the file's content as tunebook's settings."""

    def settle(self, config: Any) -> Any:
        """Finish the settings once the flags are applied, as they decide what is left to check."""


Importer = Callable[[dict[str, Any], str], Imported | None]
"""Takes a settings file's content and name. Returns None for one of ours. Its `loader`, if any, reads the YAML."""


def parse_config(
    presets: Mapping[str, Callable[[], C]], argv: Sequence[str] | None = None, importer: Importer | None = None
) -> C:
    """Read a recipe's settings. With no `--preset` they start from `full` if any data is named, else from `demo`.
    A recipe whose `full` is for new weights has a `finetune`, which takes its place for saved ones."""
    start, flags = split_flags(StartOptions(), sys.argv[1:] if argv is None else argv)
    if start.given("config") and not start.config:
        raise UserError("--config needs a file")
    documents, imports = [], []
    for name in start.config:
        values = read_document(Path(name).expanduser(), getattr(importer, "loader", DocumentLoader))
        if importer and (imported := importer(values, name)):
            imports.append(imported)
            values = imported.values
        documents.append((name, values))
    named = [(f"{name}: ", str(values.pop("preset"))) for name, values in documents if "preset" in values]
    where, preset = named[-1] if named and not start.preset else ("", start.preset)
    if preset and preset not in presets:
        raise UserError(f"{where}there is no preset {preset}. {nearest(preset.lower(), presets)}")

    def from_preset(name: str) -> C:
        config = presets[name]().as_preset()
        for source, values in documents:
            config = with_document(config, values, source)
        return config

    config = from_preset(preset or "full")
    description = (
        f"Settings come from --preset NAME ({', '.join(presets)}), then --config FILE, then these flags. "
        f"With no preset: full if data is named{' (finetune for a saved model)' * ('finetune' in presets)}, else demo."
    )
    typed = given_flags(config, flags, None, description, [*flag_names(StartOptions()), *flag_names(LaunchOptions())])
    config = override(config, typed, "the command line")
    is_demo = not (preset or config.data.path or "data.path" in typed)
    if is_demo or (not preset and "finetune" in presets and _trains_saved_weights(config)):
        config = override(from_preset("demo" if is_demo else "finetune"), typed, "the command line")
    for imported in imports:
        config = imported.settle(config)
    if is_demo and config.model.path != presets["demo"]().model.path:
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
    """Apply the flags to `default`, and check the result."""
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
    """Return the value of each flag that was typed, by its dotted name, and refuse any other word. `others` are the
    flags that the caller has read itself, to suggest for a misspelt one."""
    values, rest = read_flags(default, argv, prog, description, add_help=True)
    if not rest:
        return values
    word = rest[0].partition("=")[0]
    if not word.startswith("--"):
        raise UserError(
            f"`{rest[0]}` is not a flag, or the value of one. A flag starts with two hyphens, a switch takes no value, "
            "and a value with spaces needs quotes."
        )
    if (name := word.replace("_", "-")) in flag_names(LaunchOptions()):
        raise UserError(
            f"{word} is a flag of the launcher: give it to `accelerate launch`, ahead of the script, "
            "or to `tunebook RECIPE train`"
        )
    raise UserError(f"there is no flag {word}. {_suggest(name, [*flag_names(default), *others])}")


def with_document(settings: S, values: Mapping[str, Any], source: str) -> S:
    """Apply the content of a settings file, such as the one that `dump_config` writes."""
    values = dict(values)
    is_saved = values.keys() >= {"format", "dry_run"}  # it names every setting, whoever chose it
    check_format(source, values.pop("format", CONFIG_FORMAT), CONFIG_FORMAT)
    typed = convert(values.pop("given", None), tuple[str, ...], f"{source}: given")
    settings = override(settings, values, source, given=not is_saved)
    leaves = leaf_fields(settings)
    if unknown := [name for name in typed if name not in leaves]:
        raise UserError(f"{source}: `given` lists {unknown[0]}, which is no setting. {nearest(unknown[0], leaves)}")
    return override(settings, {name: leaves[name][0] for name in typed}, source)


def read_saved(default: C, file: Path) -> C:
    """Read the settings that a run of `default`'s recipe has saved."""
    values = read_document(file)
    default = override(default, dict(default.FORMER_DEFAULTS), file.name, given=False)  # for what an older file lacks
    try:
        return with_document(default, values, file.name)
    except UserError as error:
        raise UserError(f"{file.parent} was trained by another recipe, or by a newer tunebook ({error})") from error


def dump_config(config: RecipeConfig) -> str:
    """Write the settings as YAML that --config reads."""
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
    is_config = os.path.isfile(path) and not path.lower().endswith(config.WEIGHT_SUFFIXES)  # noqa: PTH113 (never raises)
    return not (config.lora.enabled or is_config or path.startswith("builtin:"))


def _suggest(name: str, fields: Sequence[str]) -> str:
    """Find the flag that was meant. The usual mistakes are a missing section and another trainer's name for it."""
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
