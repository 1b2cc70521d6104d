"""A run's output folder: claiming it, and deciding whether what it holds may be continued."""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunebook.config.base import flag
from tunebook.config.documents import read_document
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import to_mapping
from tunebook.console import say
from tunebook.errors import UserError
from tunebook.files import check_writable, remove_leftovers
from tunebook.training.checkpoints import CONFIG, MANIFEST, Checkpoint, list_checkpoints, newest_whole

RUN_FORMAT = 1
_LOCK = ".tunebook.lock"
_MARK = ".tunebook"
_WRITTEN = (
    *("config.yaml", "ds_config.json", "run.json", "metrics.jsonl", "data_report.json"),
    *(
        "export",
        "adapter",
        "report.html",
        "judgement.json",
        "evaluation",
        "voices.pt",
        "expert_load.json",
        "reference.safetensors",
    ),
)


def check_output(folder: Path, option: str = "--training.output-dir") -> None:
    """Refuse a folder that cannot be written, or in which a run would replace files that no run made."""
    check_writable(folder, option)
    ours = (folder / _MARK).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))
    if not ours and (taken := [name for name in _WRITTEN if (folder / name).exists()]):
        raise UserError(f"{option} {folder} holds {', '.join(taken)}, which a run would replace: use another")


def run_files(folder: Path) -> list[Path]:
    """What a run has written there."""
    named = (folder / name for name in (*_WRITTEN, "tensorboard"))
    return [*filter(Path.exists, named), *list_checkpoints(folder).values()]


def claim_output(folder: Path, stack: ExitStack, option: str = "--training.output-dir") -> None:
    """Lock the folder until `stack` closes. The operating system frees the lock however the process ends."""
    check_output(folder, option)
    lock = FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock.acquire(blocking=False))
        (folder / _MARK).write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except Timeout:
        holder = (folder / _MARK).read_text(errors="replace")[:100] if (folder / _MARK).is_file() else "just starting"
        raise UserError(f"another run is using {folder} ({holder}): wait for it, or give another {option}") from None
    except OSError as error:
        raise UserError(f"{option} {folder}: {error.strerror}") from error
    remove_leftovers(folder)


def find_resume(config: RecipeConfig, folder: Path) -> Checkpoint | None:
    """The output folder's newest whole checkpoint, else that of `--checkpoint.load`."""
    checkpoint = newest_whole(folder)
    if checkpoint is not None and config.checkpoint.load:
        # The same command again is a resume. A new --checkpoint.load is a wish that this folder cannot grant.
        earlier = _flattened(read_document(checkpoint.path / CONFIG)).get("checkpoint.load")
        source = Path(config.checkpoint.load).expanduser().resolve()
        if earlier != config.checkpoint.load and source not in (folder.resolve(), checkpoint.path.resolve()):
            raise UserError(
                f"--checkpoint.load would have no effect, as {checkpoint.path} would be resumed: "
                "give another --training.output-dir"
            )
    elif config.checkpoint.load:
        source = Path(config.checkpoint.load).expanduser().absolute()
        if (source / MANIFEST).is_file():
            checkpoint = Checkpoint.open(source)
            checkpoint.verify()
        elif (checkpoint := newest_whole(source)) is None:
            raise UserError(f"--checkpoint.load {source} is not a tunebook checkpoint, and holds none")
    if checkpoint is not None:
        _compare_settings(config, checkpoint)
    return checkpoint


def check_identity(checkpoint: Checkpoint, identity: Mapping[str, Any]) -> None:
    if other := [name for name, value in identity.items() if checkpoint.identity.get(name, value) != value]:
        raise UserError(
            f"{checkpoint.path} was trained with other {' and other '.join(other)}, so it cannot be resumed. "
            "Give another --training.output-dir; to build on that run, give its export as --model.path."
        )


def changed_settings(config: RecipeConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """By dotted name, how each setting differs from the checkpoint's."""
    then, now = _flattened(read_document(checkpoint.path / CONFIG)), _flattened(to_mapping(config))
    if name := config.training.automatic_size:  # it takes the checkpoint's number
        now[f"training.{name}"] = then.get(f"training.{name}") or "auto"
    return {key: f"{flag(key)} was {then[key]}, is {now[key]}" for key in now if then.get(key, now[key]) != now[key]}


def _compare_settings(config: RecipeConfig, checkpoint: Checkpoint) -> None:
    changed = changed_settings(config, checkpoint)
    if refused := [change for key, change in changed.items() if key.startswith(config.FIXED_ON_RESUME)]:
        raise UserError(
            f"{checkpoint.path} cannot be resumed with other settings ({'; '.join(refused)}). "
            "Restore them, or give another --training.output-dir."
        )
    if changed:
        say(f"Changed since the checkpoint: {'; '.join(changed.values())}")


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
