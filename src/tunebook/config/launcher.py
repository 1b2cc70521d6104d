"""The launcher's flags, and what it asked for, read from the environment that it leaves."""

import argparse
import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from tunebook.config.documents import read_document
from tunebook.errors import UserError

LAUNCH_FLAGS: dict[str, tuple[type, str]] = {
    "--num-processes": (int, "ranks on all machines together; by default one per accelerator, or per CPU socket"),
    "--config-file": (str, "an accelerate file; for several ranks the default is the recipe's, with DeepSpeed"),
    "--num-machines": (int, "machines in the run"),
    "--machine-rank": (int, "this machine's number, from 0"),
    "--main-process-ip": (str, "the address of machine 0"),
    "--main-process-port": (int, "the port on which the ranks meet"),
}
"""Those of `accelerate launch` that `tunebook RECIPE train` takes too, with their types and help."""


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


def fsdp_strategy() -> str:
    """Name the FSDP1 strategy that the launcher asks for. It has two keys, and either may hold a name or a number."""
    names = "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"
    known = {word: name for number, name in enumerate(names, 1) for word in (name, str(number))}
    words = (os.environ.get(f"FSDP_{key}", "").upper() for key in ("SHARDING_STRATEGY", "RESHARD_AFTER_FORWARD"))
    return next((known[word] for word in words if known.get(word, names[0]) != names[0]), names[0])


def reshards_after_forward() -> bool:
    kept = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() in ("false", "0")
    return not kept and fsdp_strategy() not in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2")


def check_process_count(ranks: Ranks) -> None:
    """Without an accelerator, some `accelerate launch` modes start one process however many were asked for."""
    if ranks.world_size == 1 and (asked := _processes_asked_of_parent()) > 1:
        raise UserError(
            f"accelerate launch was asked for {asked} processes but started one. On CPU it starts several only with "
            "--config_file accelerate_configs/multi_cpu.yaml or a recipe's accelerate.yaml."
        )


def _processes_asked_of_parent() -> int:
    import psutil

    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return 1
    starts = [i for i, word in enumerate(words[:4]) if Path(word).name in ("accelerate", "accelerate-launch")]
    starts += [i for i, word in enumerate(words[:4]) if word.startswith("accelerate.commands")]
    if not starts:
        return 1
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--num_processes", "--num-processes", type=int)
    parser.add_argument("--config_file", "--config-file", type=Path)
    with contextlib.suppress(argparse.ArgumentError, UserError):
        launch, _ = parser.parse_known_args(words[starts[0] + 1 :])
        if launch.num_processes is None and launch.config_file:
            return int(read_document(launch.config_file).get("num_processes", 1))
        return launch.num_processes or 1
    return 1
