"""Telling one job from another: what a checkpoint may be resumed with, and whose results a folder holds."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.config.base import flag
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import to_mapping
from tunebook.config.yaml_io import read_document
from tunebook.data.cache import hash_key
from tunebook.data.sampler import SamplerState
from tunebook.errors import UserError
from tunebook.report.judgement import JUDGEMENT
from tunebook.training.checkpoints import CONFIG, Change, Checkpoint
from tunebook.training.export import jobs_of
from tunebook.utils.console import log_info

if TYPE_CHECKING:
    from tunebook.training.context import Run

_LENGTH = "training.steps", "training.epochs"
_SPLIT = "training.micro_batch_size", "training.gradient_accumulation_steps"
_INPUTS = "data.path", "model.path"
_ELSEWHERE = "give another --training.output-dir"


def job_of(run: "Run", identity: Mapping[str, Any]) -> str:
    """Name a run by a digest of its inputs and of the settings and replicas that it began with."""
    if run.resume:
        return run.resume.job
    settings = {key: value for key, value in _values(run.config).items() if _shapes_weights(run.config, key)}
    return hash_key(identity, settings, run.topology.replicas)


def changed_settings(config: RecipeConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """Say, by dotted name, how each setting differs from the checkpoint's."""
    return {key: _sentence(key, *pair) for key, pair in _differences(config, checkpoint.path / CONFIG).items()}


def kept_defaults(config: RecipeConfig, folder: Path, resume: Checkpoint | None) -> dict[str, float]:
    """Find the former defaults of the run that is resumed or repeated, so that its command gives the same weights."""
    if not resume and not (finished_exports(config, folder) and (folder / CONFIG).exists()):
        return {}
    return _former_defaults(config, _flattened(read_document((resume.path if resume else folder) / CONFIG)))


def resumed(config: RecipeConfig, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Refuse settings that the checkpoint cannot take, or return it with their changes added to its own."""
    changed, progress = changed_settings(config, checkpoint), checkpoint.progress
    if refused := [change for key, change in changed.items() if key.startswith(config.FIXED_ON_RESUME)]:
        raise UserError(
            f"{checkpoint.path} cannot be resumed with other settings ({'; '.join(refused)}). "
            f"Restore them, or {_ELSEWHERE}."
        )
    steps, epochs = config.training.steps, config.training.epochs or 0
    is_at_end = progress.step >= steps if steps else progress.position.epoch >= epochs
    if is_at_end or progress.out_of_patience(config.validation.patience):
        _check_finished(config, checkpoint)
    if changed:
        log_info(f"Changed since the checkpoint: {'; '.join(changed.values())}")
    changes, job = _changes(config, checkpoint), checkpoint.job
    if checkpoint.path.parent != folder and any(change.setting not in _LENGTH for change in changes):
        job = hash_key(job, changes)  # a branch of the run in the other folder
    return dataclasses.replace(checkpoint, job=job, changes=[*checkpoint.changes, *changes])


def finished_exports(config: RecipeConfig, folder: Path) -> list[str]:
    """Name the exports in the folder, if its last run finished."""
    try:
        is_finished = read_document(folder / "run.json").get("ended") == "finished"
    except UserError:
        return []
    return [name for name in config.EXPORTS if is_finished and (folder / name).exists()]


def check_exports(config: RecipeConfig, folder: Path, loaded: Checkpoint | None) -> None:
    """Refuse the folder of a finished run whose checkpoints were deleted, unless this run would repeat it."""
    if not finished_exports(config, folder):
        return
    if loaded:
        _check_same_job(config, folder, loaded.job)
    elif (folder / CONFIG).exists():
        differences = _differences(config, folder / CONFIG)
        if other := [key for key in differences if key in _INPUTS or _shapes_weights(config, key)]:
            raise _taken(config, folder, "; ".join(_sentence(key, *differences[key]) for key in other))


def check_job(run: "Run", identity: Mapping[str, Any], steps: int) -> None:
    """Finish the checks above, now that the data and the run's `steps` are known. The first rank calls this."""
    if not run.resume:
        _check_same_job(run.config, run.output_dir, job_of(run, identity))
        (run.output_dir / JUDGEMENT).unlink(missing_ok=True)  # of the weights that are now trained again
    elif run.resume.progress.step >= steps:
        _check_finished(run.config, run.resume)


def _check_finished(config: RecipeConfig, checkpoint: Checkpoint) -> None:
    """Refuse changes that no step is left to use. A length that ends just at the checkpoint is true of it."""
    training, progress = config.training, checkpoint.progress
    whole_epochs = SamplerState(int(training.epochs)) if training.epochs and training.epochs % 1 == 0 else None
    is_exact = training.steps == progress.step or progress.position == whole_epochs
    idle = [change for change in _changes(config, checkpoint) if not (is_exact and change.setting in _LENGTH)]
    if idle:
        named = "; ".join(_sentence(change.setting, change.before, change.after) for change in idle)
        longer = "--training.epochs or --training.steps"
        if progress.out_of_patience(config.validation.patience):
            longer = "--validation.patience and the length"
        raise UserError(
            f"{checkpoint.path} has finished this run, so no step would use the changed settings ({named}). "
            f"For a new run, {_ELSEWHERE}; to train on with them, raise {longer}."
        )


def _changes(config: RecipeConfig, checkpoint: Checkpoint) -> list[Change]:
    """List the changed settings that shape the weights."""
    differences = _differences(config, checkpoint.path / CONFIG)
    pairs = {key: pair for key, pair in differences.items() if _shapes_weights(config, key)}
    values = [value for key in _SPLIT for value in pairs.get(key, (None, None))]
    if all(type(value) is int for value in values) and not config.loss.mean_of_means:
        size_then, size, passes_then, passes = values
        if size_then * passes_then == size * passes:  # the same step, in other rows
            pairs = {key: pair for key, pair in pairs.items() if key not in _SPLIT}
    return [Change(checkpoint.progress.step, key, *pair) for key, pair in pairs.items()]


def _shapes_weights(config: RecipeConfig, key: str) -> bool:
    return key.startswith(config.FIXED_ON_RESUME) or not key.startswith(config.KEEP_THE_WEIGHTS)


def _differences(config: RecipeConfig, file: Path) -> dict[str, tuple[Any, Any]]:
    """Give the saved and the present value of each setting that differs. One that the file lacks has not changed."""
    then, now = _flattened(read_document(file)), _values(config)
    now |= _former_defaults(config, then)
    if name := config.training.automatic_size:  # it takes the saved number
        now[f"training.{name}"] = then.get(f"training.{name}") or "auto"
    return {key: (then[key], value) for key, value in now.items() if then.get(key, value) != value}


def _former_defaults(config: RecipeConfig, then: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in config.FORMER_DEFAULTS if then.get(key) == value and not config.given(key)}


def _values(config: RecipeConfig) -> dict[str, Any]:
    return _flattened(to_mapping(config))


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _sentence(key: str, before: Any, after: Any) -> str:
    return f"{flag(key)} was {before}, is {after}"


def _check_same_job(config: RecipeConfig, folder: Path, job: str) -> None:
    if any(jobs_of(folder / name) - {job} for name in finished_exports(config, folder)):
        raise _taken(config, folder, "it began with other data, base weights, settings or ranks")


def _taken(config: RecipeConfig, folder: Path, why: str) -> UserError:
    return UserError(
        f"{folder} holds the {' and '.join(finished_exports(config, folder))} of another run ({why}). "
        f"For a new run, {_ELSEWHERE}, or move that folder away."
    )
