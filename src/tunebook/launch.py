"""`tunebook RECIPE train` and `tunebook RECIPE copy`: the shipped recipe, from any working folder."""

import argparse
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from tunebook.bundled import bundled_root, find_file
from tunebook.errors import UserError
from tunebook.files import atomic


def train(recipe: str, argv: list[str]) -> None:
    """One process runs train.py itself; several, or an accelerate file, go through `accelerate launch`."""
    parser = _launch_parser(recipe)
    try:
        launch, flags = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from error
    folder = bundled_root() / "recipes" / recipe
    script = [str(folder / "train.py"), *flags]
    if "--help" in flags or "-h" in flags:
        print(parser.format_help(), flush=True)
        _replace_process(script)
    if launch.num_processes is not None and launch.num_processes < 1:
        raise UserError("--num-processes must be at least 1")
    if launch.config_file:
        if not (path := find_file(launch.config_file)).is_file():
            raise UserError(f"--config-file {launch.config_file} does not exist")
        launch.config_file = path
    elif not launch.num_machines:
        launch.num_processes = launch.num_processes or _accelerator_count()
        if launch.num_processes == 1:
            _replace_process(script)
    options = {"config_file": folder / "accelerate.yaml"} | {k: v for k, v in vars(launch).items() if v is not None}
    _accelerate_launch([f"--{name}={value}" for name, value in options.items()] + script)


def copy(recipe: str, argv: list[str]) -> None:
    parser = argparse.ArgumentParser(f"tunebook {recipe} copy", description="Write an editable copy of the recipe.")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    target = parser.parse_args(argv).folder.expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder")
    for part in f"recipes/{recipe}", "ds_configs", "accelerate_configs":
        with atomic(target / part) as temporary:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(bundled_root() / part, temporary, ignore=ignore, copy_function=shutil.copyfile)
    print(
        f"In {target}, run:\n  accelerate launch --config_file recipes/{recipe}/accelerate.yaml recipes/{recipe}/train.py"
    )


def _launch_parser(recipe: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"tunebook {recipe} train",
        usage="%(prog)s [launch options] [settings]",
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    group = parser.add_argument_group("launch options")
    for name, kind, text in (
        ("num-processes", int, "ranks in all; by default one per accelerator, or one on CPU"),
        ("config-file", str, "an accelerate file; for several ranks the default is the recipe's, with DeepSpeed"),
        ("num-machines", int, "machines in the run"),
        ("machine-rank", int, "this machine's number, from 0"),
        ("main-process-ip", str, "the address of machine 0"),
        ("main-process-port", int, "the port on which the ranks meet"),
    ):
        group.add_argument(
            f"--{name}", f"--{name.replace('-', '_')}", type=kind, help=text, metavar=kind.__name__.upper()
        )
    return parser


def _accelerator_count() -> int:
    """Importing torch takes seconds, so it is asked only on a machine that has a driver."""
    if not any(any(Path("/dev").glob(pattern)) for pattern in ("nvidia*", "davinci*", "dxg", "kfd")):
        return 1
    from tunebook.device.runtime import best_device, device_count

    return device_count(best_device().type)


def _replace_process(script: list[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, *script])


def _accelerate_launch(arguments: list[str]) -> None:
    """In this process, so that a rank's own message and status are not buried under the launcher's traceback."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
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
    except (ValueError, ConnectionError) as error:
        raise UserError(f"accelerate launch: {error}") from error
