"""A run's output folder: checking it, locking it, and recording in it how the run ended."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunebook.config.sections import RecipeConfig
from tunebook.errors import UserError, first_line
from tunebook.report import write_report
from tunebook.training.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from tunebook.training.context import StopRun
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import check_writable, locked, remove_leftovers, write_json
from tunebook.utils.outputs import RUN_FILES, RUN_MARK

RUN_FORMAT = 1
_LOCK = ".tunebook.lock"


def check_output(
    folder: Path, option: str = "--training.output-dir", recipe: type[RecipeConfig] = RecipeConfig
) -> None:
    """Refuse a folder that cannot be written, or in which a run would replace files that no run made."""
    check_writable(folder, option)
    ours = (folder / RUN_MARK).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))
    if not ours and (taken := _existing_files(folder, recipe)):
        raise UserError(f"{option} {folder} holds {', '.join(taken)}, which a run would replace: use another")


def run_files(folder: Path, recipe: type[RecipeConfig]) -> list[Path]:
    """List what a run has written there."""
    named = map(folder.joinpath, _existing_files(folder, recipe))
    return [*named, *folder.glob("tensorboard"), *list_checkpoints(folder).values()]


def claim_output(
    folder: Path, stack: ExitStack, option: str = "--training.output-dir", recipe: type[RecipeConfig] = RecipeConfig
) -> None:
    """Lock the folder until `stack` closes."""
    check_output(folder, option, recipe)
    if not stack.enter_context(locked(folder / _LOCK, wait=False)):
        holder = (
            (folder / RUN_MARK).read_text(errors="replace")[:100] if (folder / RUN_MARK).is_file() else "just starting"
        )
        raise UserError(f"another run is using {folder} ({holder}): wait for it, or give another {option}")
    try:
        (folder / RUN_MARK).write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except OSError as error:
        raise UserError(f"{option} {folder}: {error.strerror}") from error
    remove_leftovers(folder)


def _existing_files(folder: Path, recipe: type[RecipeConfig]) -> list[str]:
    return [name for name in (*RUN_FILES, *recipe.EXPORTS, *recipe.RUN_FILES) if (folder / name).exists()]


@contextlib.contextmanager
def finalize_run(folder: Path) -> Iterator[None]:
    """Write into run.json how the block ended, and then write report.html. Only the first rank calls this. It waits for
    no other, as they may have failed."""
    before = _run_json_stamp(folder)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if _run_json_stamp(folder) == before:  # refused before its first step, so the folder stays as it was
            raise
        if isinstance(error, StopRun | KeyboardInterrupt):
            _record_end(folder, "stopped")
        else:
            _record_end(folder, "failed", str(error) if isinstance(error, UserError) else first_line(error))
        raise
    _record_end(folder, "finished")


def _run_json_stamp(folder: Path) -> tuple[int, int] | None:
    """Identify the present run.json, which is written anew when training starts."""
    with contextlib.suppress(OSError):
        status = (folder / "run.json").stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _record_end(folder: Path, ended: str, error: str | None = None) -> None:
    try:
        with contextlib.suppress(FileNotFoundError, ValueError):  # the page says what it could not read
            description = json.loads((folder / "run.json").read_text(encoding="utf-8"))
            description |= {"ended": ended, "error": error} | _checkpoint_summary(folder)
            write_json(folder / "run.json", description)
        log_info(f"The report is {write_report(folder)}")
    except UserError as problem:  # it must not hide the run's own error, or fail a run that has been exported
        warn(f"{problem}; `tunebook report {folder}` tries again")


def _checkpoint_summary(folder: Path) -> dict[str, Any]:
    """Give the step of the checkpoint that an export takes, and how the settings were changed on the way."""
    paths = list_checkpoints(folder)
    for path in reversed(paths.values()):
        with contextlib.suppress(UserError):
            newest = Checkpoint.open(path)
            best = next((step for step in newest.progress.ranking() if step in paths), newest.progress.step)
            return {"best_step": best, "changed_settings": "; ".join(map(str, newest.changes)) or None}
    return {"best_step": None}
