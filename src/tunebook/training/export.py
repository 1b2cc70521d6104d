"""The steps that every recipe's export shares: loading a checkpoint's weights into their base model, and writing a
folder that replaces only an unchanged export of the same run."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.config.sections import LoraConfig
from tunebook.errors import UserError
from tunebook.utils.console import warn
from tunebook.utils.files import atomic, write_json, write_text
from tunebook.utils.sharing import shareable

if TYPE_CHECKING:
    from tunebook.training.checkpoints import Checkpoint

FORMAT = 1
MARK = "tunebook.json"


def check_base(checkpoint: "Checkpoint", name: object, fingerprint: str, advice: str) -> None:
    """Refuse a base model whose weights are not those that the checkpoint's run started from."""
    if fingerprint != checkpoint.identity.get("model weights"):
        raise UserError(f"{name} is not the model that {checkpoint.path} started from. {advice}")


def with_trained_weights(base: Any, checkpoint: "Checkpoint", lora: LoraConfig, also_train: Sequence[str] = ()) -> Any:
    """Put the checkpoint's weights or adapters into the model that its run started from."""
    from tunebook.training.lora import add_lora, trained_buffers, trained_parameters

    model = add_lora(base, lora, also_train)
    parameters, weights = {**trained_parameters(model), **trained_buffers(model)}, checkpoint.weights()
    if {name: p.shape for name, p in parameters.items()} != {name: w.shape for name, w in weights.items()}:
        raise UserError(f"the weights in {checkpoint.path} do not fit the settings beside them")
    for name, parameter in parameters.items():
        parameter.data = weights[name]
    return model


def describe(checkpoint: "Checkpoint", base_name: str) -> dict[str, Any]:
    """Describe an export's origin, for its tunebook.json. A local base is given by its last name only."""
    step = checkpoint.progress.step
    loss = checkpoint.progress.scores.get(step)
    return {"base_model": shareable(base_name), "step": step, "eval_loss": loss, "jobs": [checkpoint.job]}


def export_adapter(model: Any, target: Path, description: Mapping[str, Any]) -> None:
    with new_export(target, description) as temporary:
        save_adapter(model, temporary, description["base_model"])


def save_adapter(model: Any, folder: Path, base_name: str) -> None:
    """Save peft's adapter files, without the path of a local base."""
    model.peft_config["default"].base_model_name_or_path = shareable(base_name)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's template, with nothing filled in


def export_targets(run: Path, output: str | None = None) -> tuple[Path, Path]:
    """Choose the folders of an export and of its adapter: in the run's folder, unless --output was given."""
    if not output:
        return run / "export", run / "adapter"
    folder = Path(output).expanduser().resolve()
    return folder, Path(f"{folder}-adapter")


def check_target(target: Path, inputs: Mapping[str, Path], jobs: Iterable[str] = ()) -> None:
    """Refuse a place where an export would harm its own `inputs`, the user's files, or an export that is not of these
    `jobs`. In a run's own folder, `new_export` moves such an export aside."""
    for name, path in inputs.items():
        if path.resolve().is_relative_to(target.resolve()):
            raise UserError(f"{target} holds the {name}, which an export must not replace")
        if name == "checkpoint" and target.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{target} is inside a checkpoint, which its run may delete: choose another --output")
    if target.exists() and not (target / MARK).is_file() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an earlier export: move it, or choose another --output")
    checkpoint = inputs.get("checkpoint")
    is_in_own_run = checkpoint and checkpoint.absolute().parent.resolve() == target.absolute().parent.resolve()
    if (jobs := set(jobs)) and not is_in_own_run and not jobs_of(target) <= jobs:
        raise UserError(f"{target} is the export of another run: move it, or choose another --output")


def jobs_of(folder: Path) -> set[str]:
    """Name the runs whose weights an export holds. Those of the first release name none."""
    jobs = read_mark(folder).get("jobs")
    return set(map(str, jobs)) if isinstance(jobs, list) else set()


def read_mark(folder: Path) -> dict[str, Any]:
    """Read an export's tunebook.json. One that is absent or damaged says nothing."""
    try:
        return dict(json.loads((folder / MARK).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


@contextlib.contextmanager
def new_export(target: Path, description: Mapping[str, Any]) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `target`. What was there is kept under another name, unless it is an
    unchanged export of the same run."""
    target = target.resolve()
    with atomic(target) as temporary:
        yield temporary
        write_json(
            temporary / MARK, {"format": FORMAT, **shareable(dict(description)), "files": _stamp_files(temporary)}
        )
        earlier, own = jobs_of(target), jobs_of(temporary)
        if changed := _find_edited_files(target):
            keep_aside(target, f"the earlier export had been changed ({', '.join(changed[:3])})")
        elif (target / MARK).exists() and not (earlier <= own if earlier else not own):
            keep_aside(target, f"the earlier export {'is' if earlier else 'may be'} of another run")


def keep_aside(path: Path, reason: str) -> None:
    """Rename a result to the first free NAME.old-N, and say why."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    names = (path.with_name(f"{stem}.old-{number}{suffix}") for number in itertools.count(1))
    warn(f"{reason}, so it is kept as {path.rename(next(name for name in names if not name.exists()))}")


def revise_export(folder: Path, name: str, text: str, description: Mapping[str, Any]) -> bool:
    """Replace one file and the description of an export, unless the user has changed that file."""
    if name in _find_edited_files(folder):
        return False
    write_text(folder / name, text)
    write_json(
        folder / MARK, shareable({**description, "files": description["files"] | {name: _stamp_files(folder)[name]}})
    )
    return True


def _stamp_files(folder: Path) -> dict[str, list[int]]:
    """Map each file's name to its size and modification time."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    files = {str(path.relative_to(folder)): path.lstat() for path in paths}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items() if name != MARK}


def _find_edited_files(folder: Path) -> list[str]:
    """List the files that were added or changed since the export was written."""
    written = listed if isinstance(listed := read_mark(folder).get("files"), dict) else {}
    return [name for name, stamp in _stamp_files(folder).items() if written.get(name) != stamp]
