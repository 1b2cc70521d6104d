"""However a run ends, run.json says how, and report.html is written."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunebook.errors import UserError, first_line
from tunebook.report import write_report
from tunebook.training.checkpoints import Checkpoint, list_checkpoints
from tunebook.training.context import StopRun
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import write_json


@contextlib.contextmanager
def finalize_run(folder: Path) -> Iterator[None]:
    """For the first rank alone. It waits for no other, as they may have failed."""
    before = _stamp(folder)
    try:
        yield
    except (StopRun, KeyboardInterrupt):
        if _stamp(folder) != before:
            _conclude(folder, "stopped")
        raise
    except Exception as error:
        if _stamp(folder) != before:  # else it was refused before its first step, and the folder stays as it was
            _conclude(folder, "failed", str(error) if isinstance(error, UserError) else first_line(error))
        raise
    _conclude(folder, "finished")


def _stamp(folder: Path) -> tuple[int, int] | None:
    """run.json is written anew when training starts."""
    with contextlib.suppress(OSError):
        status = (folder / "run.json").stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _conclude(folder: Path, ended: str, error: str | None = None) -> None:
    try:
        with contextlib.suppress(FileNotFoundError, ValueError):  # the page says what it could not read
            description = json.loads((folder / "run.json").read_text(encoding="utf-8"))
            description |= {"ended": ended, "error": error} | _from_checkpoints(folder)
            write_json(folder / "run.json", description)
        log_info(f"The report is {write_report(folder)}")
    except UserError as problem:  # it must not hide the run's own error, or fail a run that has been exported
        warn(f"{problem}; `tunebook report {folder}` tries again")


def _from_checkpoints(folder: Path) -> dict[str, Any]:
    """Give the step of the checkpoint that an export takes, and how the settings were changed on the way."""
    paths = list_checkpoints(folder)
    for path in reversed(paths.values()):
        with contextlib.suppress(UserError):
            newest = Checkpoint.open(path)
            best = next((step for step in newest.progress.ranking() if step in paths), newest.progress.step)
            return {"best_step": best, "changed_settings": "; ".join(map(str, newest.changes)) or None}
    return {"best_step": None}
