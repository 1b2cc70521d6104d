"""A run's output folder: claiming it, and finding the checkpoint to resume."""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunebook.config.sections import RecipeConfig
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.training.checkpoints import CONFIG, MANIFEST, Checkpoint, list_checkpoints, newest_whole
from tunebook.training.jobs import check_exports, resumed
from tunebook.utils.files import check_writable, locked, remove_leftovers
from tunebook.utils.outputs import MARK, RUN_FILES

RUN_FORMAT = 1
_LOCK = ".tunebook.lock"


def check_output(
    folder: Path, option: str = "--training.output-dir", recipe: type[RecipeConfig] = RecipeConfig
) -> None:
    """Refuse a folder that cannot be written, or in which a run would replace files that no run made."""
    check_writable(folder, option)
    ours = (folder / MARK).exists() or any(folder.glob(f"checkpoint-*/{MANIFEST}"))
    if not ours and (taken := _present(folder, recipe)):
        raise UserError(f"{option} {folder} holds {', '.join(taken)}, which a run would replace: use another")


def run_files(folder: Path, recipe: type[RecipeConfig]) -> list[Path]:
    """List what a run has written there."""
    named = map(folder.joinpath, _present(folder, recipe))
    return [*named, *folder.glob("tensorboard"), *list_checkpoints(folder).values()]


def claim_output(
    folder: Path, stack: ExitStack, option: str = "--training.output-dir", recipe: type[RecipeConfig] = RecipeConfig
) -> None:
    """Lock the folder until `stack` closes."""
    check_output(folder, option, recipe)
    if not stack.enter_context(locked(folder / _LOCK, wait=False)):
        holder = (folder / MARK).read_text(errors="replace")[:100] if (folder / MARK).is_file() else "just starting"
        raise UserError(f"another run is using {folder} ({holder}): wait for it, or give another {option}")
    try:
        (folder / MARK).write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except OSError as error:
        raise UserError(f"{option} {folder}: {error.strerror}") from error
    remove_leftovers(folder)


def find_resume(config: RecipeConfig, folder: Path) -> Checkpoint | None:
    """Find the output folder's newest whole checkpoint, else that of `--checkpoint.load`. Refuse a run that would be
    taken for the one there, or would replace its results."""
    checkpoint = own = newest_whole(folder)
    if checkpoint is not None and config.checkpoint.load:
        # The same command again is a resume. A new --checkpoint.load cannot apply to a folder with checkpoints.
        earlier = read_document(checkpoint.path / CONFIG).get("checkpoint", {}).get("load")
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
    checkpoint = checkpoint and resumed(config, checkpoint, folder)
    if own is None:
        check_exports(config, folder, checkpoint)
    return checkpoint


def check_identity(checkpoint: Checkpoint, identity: Mapping[str, Any]) -> None:
    if other := [name for name, value in identity.items() if checkpoint.identity.get(name, value) != value]:
        raise UserError(
            f"{checkpoint.path} was trained with other {' and other '.join(other)}, so it cannot be resumed. "
            "Give another --training.output-dir; to build on that run, give its export as --model.path."
        )


def _present(folder: Path, recipe: type[RecipeConfig]) -> list[str]:
    return [name for name in (*RUN_FILES, *recipe.EXPORTS, *recipe.RUN_FILES) if (folder / name).exists()]
