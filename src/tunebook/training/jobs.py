"""Telling one job from another: which checkpoint a run resumes, with what settings, and whose results a folder
holds."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook.config.base import flag
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import to_mapping
from tunebook.config.yaml_io import read_document
from tunebook.data.sampler import SamplerState
from tunebook.data.samples import TrainingData
from tunebook.errors import UserError
from tunebook.report.judgement import JUDGEMENT
from tunebook.training.checkpoints import CONFIG, MANIFEST, Change, Checkpoint, job_digest, newest_whole
from tunebook.training.context import Run
from tunebook.training.export import jobs_of
from tunebook.utils.console import log_info

_LENGTH = "training.steps", "training.epochs"
_SPLIT = "training.micro_batch_size", "training.gradient_accumulation_steps"
_INPUTS = "data.path", "model.path"
_USE_ANOTHER_FOLDER = "give another --training.output-dir"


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
                f"--checkpoint.load would have no effect, as {checkpoint.path} would be resumed: {_USE_ANOTHER_FOLDER}"
            )
    elif config.checkpoint.load:
        source = Path(config.checkpoint.load).expanduser().absolute()
        if (source / MANIFEST).is_file():
            checkpoint = Checkpoint.open(source)
            checkpoint.verify()
        elif (checkpoint := newest_whole(source)) is None:
            raise UserError(f"--checkpoint.load {source} is not a tunebook checkpoint, and holds none")
    checkpoint = checkpoint and _check_resume(config, checkpoint, folder)
    if own is None:
        _check_exports(config, folder, checkpoint)
    return checkpoint


def checked_identity(run: Run, model_fingerprint: str, data: TrainingData) -> dict[str, str]:
    """Return the fingerprints of the weights and the data, once every rank and the resumed checkpoint agree on them."""
    identity = {"model weights": model_fingerprint, "data": data.fingerprint}
    if any(other != identity for other in run.topology.all_gather_object(identity)):
        raise UserError("the ranks have loaded different data or model weights: give every machine the same files")
    if run.resume and (
        other := [key for key, value in identity.items() if run.resume.identity.get(key, value) != value]
    ):
        raise UserError(
            f"{run.resume.path} was trained with other {' and other '.join(other)}, so it cannot be resumed. "
            "Give another --training.output-dir; to build on that run, give its export as --model.path."
        )
    return identity


def job_of(run: Run, identity: Mapping[str, Any]) -> str:
    """Name a run by a digest of its inputs and of the settings and replicas that it began with."""
    if run.resume:
        return run.resume.job
    flat = _flatten(to_mapping(run.config))
    settings = {key: value for key, value in flat.items() if _shapes_weights(run.config, key)}
    return job_digest(identity, settings, run.topology.replicas)


def changed_settings(config: RecipeConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """Say, by dotted name, how each setting differs from the checkpoint's."""
    return {key: _describe_change(key, *pair) for key, pair in _differences(config, checkpoint.path / CONFIG).items()}


def kept_defaults(config: RecipeConfig, folder: Path, resume: Checkpoint | None) -> dict[str, float]:
    """Find the former defaults of the run that is resumed or repeated, so that its command gives the same weights."""
    if not resume and not (finished_exports(config, folder) and (folder / CONFIG).exists()):
        return {}
    return defaults_of_run(config, resume.path if resume else folder)


def defaults_of_run(config: RecipeConfig, folder: Path) -> dict[str, float]:
    """Find the former defaults that a saved config has, or implies by being older than the setting."""
    return _former_defaults(config, _flatten(read_document(folder / CONFIG)))


def _check_resume(config: RecipeConfig, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Refuse settings that the checkpoint cannot take, or return it with their changes added to its own."""
    changed, progress = changed_settings(config, checkpoint), checkpoint.progress
    if refused := [change for key, change in changed.items() if key.startswith(config.FIXED_ON_RESUME)]:
        raise UserError(
            f"{checkpoint.path} cannot be resumed with other settings ({'; '.join(refused)}). "
            f"Restore them, or {_USE_ANOTHER_FOLDER}."
        )
    steps, epochs = config.training.steps, config.training.epochs or 0
    is_at_end = progress.step >= steps if steps else progress.position.epoch >= epochs
    if is_at_end or progress.out_of_patience(config.validation.patience):
        _check_finished(config, checkpoint)
    if changed:
        log_info(f"Changed since the checkpoint: {'; '.join(changed.values())}")
    changes, job = _changes(config, checkpoint), checkpoint.job
    if checkpoint.path.parent != folder and any(change.setting not in _LENGTH for change in changes):
        job = job_digest(job, changes)  # a branch of the run in the other folder
    return dataclasses.replace(checkpoint, job=job, changes=[*checkpoint.changes, *changes])


def finished_exports(config: RecipeConfig, folder: Path) -> list[str]:
    """Name the exports in the folder, if its last run finished."""
    try:
        is_finished = read_document(folder / "run.json").get("ended") == "finished"
    except UserError:
        return []
    return [name for name in config.EXPORTS if is_finished and (folder / name).exists()]


def _check_exports(config: RecipeConfig, folder: Path, loaded: Checkpoint | None) -> None:
    """Refuse the folder of a finished run whose checkpoints were deleted, unless this run would repeat it."""
    if not finished_exports(config, folder):
        return
    if loaded:
        _check_same_job(config, folder, loaded.job)
    elif (folder / CONFIG).exists():
        differences = _differences(config, folder / CONFIG)
        if other := [key for key in differences if key in _INPUTS or _shapes_weights(config, key)]:
            why = "; ".join(_describe_change(key, *differences[key]) for key in other)
            raise _folder_taken_error(config, folder, why)


def check_job(run: Run, identity: Mapping[str, Any], steps: int) -> None:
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
    unused = [change for change in _changes(config, checkpoint) if not (is_exact and change.setting in _LENGTH)]
    if unused:
        named = "; ".join(_describe_change(change.setting, change.before, change.after) for change in unused)
        longer = "--training.epochs or --training.steps"
        if progress.out_of_patience(config.validation.patience):
            longer = "--validation.patience and the length"
        raise UserError(
            f"{checkpoint.path} has finished this run, so no step would use the changed settings ({named}). "
            f"For a new run, {_USE_ANOTHER_FOLDER}; to train on with them, raise {longer}."
        )


def _changes(config: RecipeConfig, checkpoint: Checkpoint) -> list[Change]:
    """List the changed settings that shape the weights."""
    differences = _differences(config, checkpoint.path / CONFIG)
    pairs = {key: pair for key, pair in differences.items() if _shapes_weights(config, key)}
    values = [value for key in _SPLIT for value in pairs.get(key, (None, None))]
    if all(type(value) is int for value in values) and not config.loss.mean_of_means:
        size_then, size, passes_then, passes = values
        if size_then * passes_then == size * passes:  # the same step, in other micro-batches
            pairs = {key: pair for key, pair in pairs.items() if key not in _SPLIT}
    return [Change(checkpoint.progress.step, key, *pair) for key, pair in pairs.items()]


def _shapes_weights(config: RecipeConfig, key: str) -> bool:
    return key.startswith(config.FIXED_ON_RESUME) or not key.startswith(config.KEEP_THE_WEIGHTS)


def _differences(config: RecipeConfig, file: Path) -> dict[str, tuple[Any, Any]]:
    """Give the saved and the present value of each setting that differs. One that the file lacks has not changed."""
    then, now = _flatten(read_document(file)), _flatten(to_mapping(config))
    now |= _former_defaults(config, then)
    if name := config.training.automatic_size:  # it takes the saved number
        now[f"training.{name}"] = then.get(f"training.{name}") or "auto"
    return {key: (then[key], value) for key, value in now.items() if then.get(key, value) != value}


def _former_defaults(config: RecipeConfig, then: Mapping[str, Any]) -> dict[str, float]:
    kept = ((key, value) for key, value in config.FORMER_DEFAULTS if then.get(key, value) == value)
    return {key: value for key, value in kept if not config.given(key)}


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _describe_change(key: str, before: Any, after: Any) -> str:
    return f"{flag(key)} was {before}, is {after}"


def _check_same_job(config: RecipeConfig, folder: Path, job: str) -> None:
    if any(jobs_of(folder / name) - {job} for name in finished_exports(config, folder)):
        raise _folder_taken_error(config, folder, "it began with other data, base weights, settings or ranks")


def _folder_taken_error(config: RecipeConfig, folder: Path, why: str) -> UserError:
    return UserError(
        f"{folder} holds the {' and '.join(finished_exports(config, folder))} of another run ({why}). "
        f"For a new run, {_USE_ANOTHER_FOLDER}, or move that folder away."
    )
