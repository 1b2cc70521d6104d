"""What every export does: putting a checkpoint's weights into its model, and writing a folder that replaces an
earlier one without losing what the user put there."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.config.sections import LoraConfig
from tunebook.console import warn
from tunebook.errors import UserError
from tunebook.files import atomic, write_json, write_text

if TYPE_CHECKING:
    from tunebook.training.checkpoints import Checkpoint

FORMAT = 1
MARK = "tunebook.json"


def with_trained_weights(base: Any, checkpoint: "Checkpoint", lora: LoraConfig, also_train: Sequence[str] = ()) -> Any:
    """The model that the run started from, with the checkpoint's weights or adapters."""
    from tunebook.training.lora import add_lora, trained_buffers, trained_parameters

    model = add_lora(base, lora, also_train)
    parameters, weights = {**trained_parameters(model), **trained_buffers(model)}, checkpoint.weights()
    if {name: p.shape for name, p in parameters.items()} != {name: w.shape for name, w in weights.items()}:
        raise UserError(f"the weights in {checkpoint.path} do not fit the settings beside them")
    for name, parameter in parameters.items():
        parameter.data = weights[name]
    return model


def describe(checkpoint: "Checkpoint", base_name: str) -> dict[str, Any]:
    step = checkpoint.progress.step
    return {"base_model": base_name, "step": step, "eval_loss": checkpoint.progress.scores.get(step)}


def export_adapter(model: Any, target: Path, description: Mapping[str, Any]) -> None:
    with new_export(target, description) as temporary:
        save_adapter(model, temporary, description["base_model"])


def save_adapter(model: Any, folder: Path, base_name: str) -> None:
    model.peft_config["default"].base_model_name_or_path = base_name
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's template, with nothing filled in


def check_target(target: Path, inputs: Mapping[str, Path]) -> None:
    for name, path in inputs.items():
        if path.resolve().is_relative_to(target.resolve()):
            raise UserError(f"{target} holds the {name}, which an export must not replace")
        if name == "checkpoint" and target.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{target} is inside a checkpoint, which its run may delete: choose another --output")
    if target.exists() and not (target / MARK).is_file() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an earlier export: move it, or choose another --output")


@contextlib.contextmanager
def new_export(target: Path, description: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `target`."""
    target = target.resolve()
    with atomic(target) as temporary:
        yield temporary
        write_json(temporary / MARK, {"format": FORMAT, **description, "files": _listing(temporary)})
        if changed := _changed_by_user(target):
            names = (target.with_name(f"{target.name}.old-{number}") for number in itertools.count(1))
            aside = target.rename(next(name for name in names if not name.exists()))
            warn(f"the earlier export had been changed ({', '.join(changed[:3])}), so it is kept as {aside}")


def revise_export(folder: Path, name: str, text: str, description: Mapping[str, Any]) -> bool:
    """Replace one file and the description of an export, unless the user has changed that file."""
    if name in _changed_by_user(folder):
        return False
    write_text(folder / name, text)
    write_json(folder / MARK, {**description, "files": description["files"] | {name: _listing(folder)[name]}})
    return True


def _listing(folder: Path) -> dict[str, list[int]]:
    """Each file's size and time of writing."""
    files = {str(path.relative_to(folder)): path.lstat() for path in sorted(folder.rglob("*")) if not path.is_dir()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items() if name != MARK}


def _changed_by_user(folder: Path) -> list[str]:
    try:
        written = dict(json.loads((folder / MARK).read_text(encoding="utf-8"))["files"])
    except (OSError, ValueError, KeyError, TypeError):
        written = {}
    return [name for name, stamp in _listing(folder).items() if written.get(name) != stamp]
