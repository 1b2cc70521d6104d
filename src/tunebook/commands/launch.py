"""`tunebook RECIPE train` and `tunebook RECIPE copy`: the shipped recipe, from any working folder."""

import contextlib
import importlib
import io
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tunebook.config.base import Settings, flag
from tunebook.config.flags import asks_for_help, split_flags
from tunebook.config.launcher import ACCELERATE_FILE, LaunchOptions
from tunebook.config.parse import parse_config, parse_flags
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import convert, to_mapping
from tunebook.config.yaml_io import read_document
from tunebook.device.cpu import cores
from tunebook.device.runtime import best_device, device_count, has_driver
from tunebook.errors import UserError, first_line
from tunebook.utils.files import atomic, bundled_root, find_file

_PLAIN_LAUNCH = "accelerate_configs/multi_node.yaml"


@dataclass(frozen=True, kw_only=True)
class CopySettings(Settings):
    """Write an editable copy of the recipe."""

    POSITIONAL = "folder"

    folder: str = ""
    """A new or empty folder."""

    def problems(self) -> list[str]:
        return [] if self.folder else ["name a new or empty folder: tunebook RECIPE copy FOLDER"]


def train(recipe: str, argv: list[str]) -> None:
    """Run train.py: directly for one process, and through `accelerate launch` for several or an accelerate file."""
    launch, flags = split_flags(LaunchOptions(), argv)
    folder = bundled_root() / "recipes" / recipe
    script = [str(folder / "train.py"), *flags]
    if asks_for_help(flags):
        with contextlib.suppress(SystemExit):  # the script's own help follows
            parse_flags(LaunchOptions(), ["--help"], f"tunebook {recipe} train")
        _replace_process(script)
    options = {name: value for name, value in to_mapping(launch).items() if value is not None}
    if launch.config_file:
        options["config_file"] = find_file(launch.config_file)
        if not options["config_file"].is_file():
            raise UserError(f"--config-file {launch.config_file} does not exist")
    if launch.num_processes is None and (launch.num_machines is not None or not launch.config_file):
        options["num_processes"] = (launch.num_machines or 1) * _default_ranks(recipe, flags)
    _check_topology(options)
    if not launch.config_file and options["num_processes"] == 1:
        _replace_process(script)
    # Settings that choose FSDP2 or DDP get plain processes; the recipe's own file would add DeepSpeed.
    plain = _read_settings(recipe, flags).parallelism.data_parallel_shard_degree is not None
    if not launch.config_file:
        options["config_file"] = bundled_root() / _PLAIN_LAUNCH if plain else folder / "accelerate.yaml"
        options.setdefault("num_machines", 1)
    os.environ[ACCELERATE_FILE] = str(options["config_file"])
    _accelerate_launch([f"--{name}={value}" for name, value in options.items()] + script)


def copy(recipe: str, argv: list[str]) -> None:
    target = Path(parse_flags(CopySettings(), argv, f"tunebook {recipe} copy").folder).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder")
    for part in f"recipes/{recipe}", "ds_configs", "accelerate_configs":
        with atomic(target / part) as temporary:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(bundled_root() / part, temporary, ignore=ignore, copy_function=shutil.copyfile)
    command = f"accelerate launch --config_file recipes/{recipe}/accelerate.yaml recipes/{recipe}/train.py"
    print(f"In {target}, run:\n  {command}")


def _check_topology(options: dict[str, Any]) -> None:
    """Refuse numbers that would leave the machines waiting for each other, or start fewer ranks than asked for."""
    path = options.get("config_file")
    values = {"num_machines": 1, "num_processes": 1} | (read_document(path) if path else {}) | options
    machines, processes = (convert(values[key], int, f"{path}: {key}") for key in ("num_machines", "num_processes"))
    if machines < 1 or processes < 1:
        raise UserError(f"{'--num-machines' if machines < 1 else '--num-processes'} must be at least 1")
    if processes % machines:
        raise UserError(f"--num-processes counts the ranks of all {machines} machines, so it cannot be {processes}")
    if machines > 1 and (missing := [flag(key) for key in ("machine_rank", "main_process_ip") if key not in values]):
        raise UserError(f"{machines} machines need {' and '.join(missing)}")
    if not 0 <= options.get("machine_rank", 0) < machines:
        raise UserError(f"--machine-rank must be from 0 to {machines - 1}, as --num-machines is {machines}")
    if not (lowest := int(machines > 1)) <= options.get("main_process_port", 1) < 1 << 16:
        raise UserError(f"--main-process-port must be from {lowest} to 65535")
    # YAML reads an unquoted NO as false.
    if processes > 1 and values.get("distributed_type") in ("NO", False, "MULTI_CPU") and "mpirun_config" not in values:
        raise UserError(f"{path} starts one process, not {processes}: leave --config-file out, or use another")


def _read_settings(recipe: str, flags: list[str]) -> RecipeConfig:
    """Read the settings before the ranks do, so that a mistake stops this machine before it waits for others."""
    package = importlib.import_module(f"tunebook.models.{recipe}")
    try:
        with contextlib.redirect_stderr(messages := io.StringIO()):  # the first rank repeats any notices
            return parse_config(package.PRESETS, flags, getattr(package, "import_config", None))
    except SystemExit:
        sys.stderr.write(messages.getvalue())
        raise


def _default_ranks(recipe: str, flags: list[str]) -> int:
    """Count the accelerators, or else the CPU sockets. torch is slow to import, so it is used only with a driver."""
    kind = best_device(_read_settings(recipe, flags).training.device).type if has_driver() else "cpu"
    return cores.machine().default_ranks() if kind == "cpu" else device_count(kind)


def _replace_process(script: list[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, *script])


def _accelerate_launch(arguments: list[str]) -> None:
    """Run accelerate's launcher in this process, so that its traceback does not bury a rank's message and status."""
    if not has_driver():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed warns that it found none
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    importlib.import_module("torch.distributed.run")
    for name in list(logging.root.manager.loggerDict):  # each sets its own level as it is imported
        if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    # After SIGTERM the ranks end their step and save. torch would kill them in 30 s.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")
    try:
        launch_command(launch_command_parser().parse_args(arguments))
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.returncode) from None
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        if 2 in statuses.values():
            raise SystemExit(2) from None
        rank, failure = error.get_first_failure()
        raise SystemExit(f"error: rank {rank} ended with status {failure.exitcode}") from None
    except DistError as error:
        raise UserError(
            f"the machines did not meet, or lost each other ({first_line(error)}). Each needs its own --machine-rank, "
            "and must reach --main-process-ip on --main-process-port."
        ) from error
    except (ValueError, ConnectionError) as error:
        raise UserError(f"accelerate launch: {error}") from error
