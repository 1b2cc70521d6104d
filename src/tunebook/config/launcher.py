"""The launcher's flags, and what it asked for, read from the environment that it leaves."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.config.base import Settings
from tunebook.config.flags import read_flags
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError

ACCELERATE_FILE = "TUNEBOOK_ACCELERATE_FILE"
"""The variable in which `tunebook RECIPE train` names the file to its ranks."""


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Settings):
    """The options of `accelerate launch` that `tunebook RECIPE train` takes too."""

    num_processes: int | None = None
    """The number of ranks on all machines together. By default, one per accelerator, or one per CPU socket."""
    config_file: str | None = None
    """An accelerate file. With several ranks the default is the recipe's own, which uses DeepSpeed."""
    num_machines: int | None = None
    """The number of machines in the run."""
    machine_rank: int | None = None
    """This machine's number, counted from 0."""
    main_process_ip: str | None = None
    """The address of machine 0."""
    main_process_port: int | None = None
    """The port of machine 0 that the ranks connect to."""


@dataclass(frozen=True, kw_only=True)
class _ParentOptions(LaunchOptions):
    mixed_precision: str | None = None


@dataclass(frozen=True)
class Ranks:
    """This process's place in the run."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        rank = int(os.environ.get("RANK", 0))
        return cls(
            rank,
            world_size,
            int(os.environ.get("LOCAL_RANK", rank)),
            int(os.environ.get("LOCAL_WORLD_SIZE", world_size)),
        )


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def check_process_count(ranks: Ranks) -> None:
    """Refuse a launch that started one process where more were asked for, as some modes do without an accelerator."""
    asked = _parent_options().get("num_processes")
    if ranks.world_size == 1 and isinstance(asked, int) and asked > 1:
        raise UserError(
            f"accelerate launch was asked for {asked} processes but started one. On CPU it starts several only with "
            "--config_file accelerate_configs/multi_cpu.yaml or a recipe's accelerate.yaml."
        )


def launch_options() -> dict[str, Any]:
    """Read the accelerate file, with its path as `config_file`. The environment tells neither that path, nor whether a
    mixed_precision of "no" was written or is the default."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:  # every mode of the launcher sets it
        return {}
    if name := os.environ.get(ACCELERATE_FILE):
        return read_document(Path(name)) | {"config_file": name}
    return _parent_options()


def _parent_options() -> dict[str, Any]:
    """Read the file and the flags of the `accelerate launch` that started this process, if one did."""
    import psutil

    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return {}
    starts = [i for i, word in enumerate(words[:4]) if Path(word).name in ("accelerate", "accelerate-launch")]
    starts += [i for i, word in enumerate(words[:4]) if word.startswith("accelerate.commands")]
    if not starts:
        return {}
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = Path(home, "accelerate/default_config.yaml").expanduser()  # where `accelerate config` writes
    with contextlib.suppress(UserError):
        flags, _ = read_flags(_ParentOptions(), words[starts[0] + 1 :], None, None, add_help=False)
        if default.is_file() and "--cpu" not in words:
            flags.setdefault("config_file", default)
        return (read_document(Path(flags["config_file"])) if "config_file" in flags else {}) | flags
    return {}
