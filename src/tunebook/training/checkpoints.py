"""The checkpoint format. It holds whole fp32 tensors by name and no pickle, so any engine and layout can resume it."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tunebook.config.base import flag
from tunebook.data.sampler import SamplerState
from tunebook.errors import UserError, first_line
from tunebook.utils.console import warn
from tunebook.utils.files import atomic, digest, discard
from tunebook.utils.manifest import check_format, read_manifest

T = TypeVar("T")

FORMAT = 1
MANIFEST = "checkpoint.json"
CONFIG = "config.yaml"
WEIGHT = "weight"
"""Stands for the weight itself among the keys of its optimizer state."""


class DamagedCheckpointError(UserError):
    """A checkpoint that cannot be read. A run falls back on the one before it."""


@dataclass
class Progress:
    """Where a run stands, apart from its tensors."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}  # or a damaged key would leave its default in place

    step: int = 0
    updates: int = 0
    """The steps that were not skipped."""
    position: SamplerState = field(default_factory=SamplerState)
    scores: dict[int, float | None] = field(default_factory=dict)
    """Validation loss by step; step 0 is the base model. None in a run that has only `costs`."""
    loss_scale: float | None = None
    costs: dict[int, float] = field(default_factory=dict)
    """By step after 0: a recipe's own score, lower being better, which then ranks the steps in place of the loss."""

    def ranking(self) -> list[int]:
        """List the validated steps after 0, best first."""
        losses = {step: 0.0 if loss is None else loss for step, loss in self.scores.items()}
        ranked = self.costs or [step for step, loss in self.scores.items() if loss is not None]
        steps = (step for step in ranked if step and math.isfinite(losses[step]))
        return sorted(steps, key=lambda step: (self.costs.get(step, 0), losses[step]))

    def out_of_patience(self, patience: int) -> bool:
        """Tell whether `patience` validations have passed since the best one. A patience of 0 never runs out."""
        best = [*self.ranking(), 0][0]
        return 0 < patience <= sum(step > best for step in self.costs or self.scores)


class Change(NamedTuple):
    """A setting that shapes the weights, and got another value when the run was resumed."""

    after_step: int
    setting: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{flag(self.setting)} was {self.before} up to step {self.after_step}, and then {self.after}"


@dataclass
class _Version:
    format: int


@dataclass
class _Manifest:
    progress: Progress
    identity: dict[str, Any]
    files: dict[str, str]
    job: str = ""
    changes: list[Change] = field(default_factory=list)
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = self.progress.step, self.progress.updates, *dataclasses.astuple(self.progress.position)
        if not all(0 <= count < 1 << 63 for count in counts):
            raise ValueError("a count is out of range")


def _read_manifest(path: Path, kind: type[T]) -> T:
    try:
        return read_manifest(path / MANIFEST, kind)
    except UserError as error:
        raise DamagedCheckpointError(f"{path} is not a whole checkpoint: {MANIFEST} is missing or damaged") from error


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    identity: dict[str, Any]
    """What must be the same in a run that continues this one."""
    files: dict[str, str]
    """The digest of each file."""
    job: str = field(default="", kw_only=True)
    """Names the run, by a digest of its inputs and first settings. Its exports carry it too."""
    changes: Sequence[Change] = field(default=(), kw_only=True)
    """How the settings of the earlier steps differed from those in its config.yaml."""
    callbacks: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The attributes of each callback that keeps state."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read a checkpoint's manifest. Its tensors are read only on request."""
        check_format(path, _read_manifest(path, _Version).format, FORMAT)
        manifest = _read_manifest(path, _Manifest)
        if manifest.progress.updates > manifest.progress.step:
            raise DamagedCheckpointError(f"{path / MANIFEST} is damaged: it counts more updates than steps")
        if not manifest.job:  # the first release stored none
            manifest.job = job_digest(manifest.identity, manifest.files.get(CONFIG))
        return cls(path, **vars(manifest))

    def verify(self, *names: str) -> None:
        """Compare the named files, or all, with their digests."""
        for name in names or self.files:  # a damaged name may be too long, for which Path.is_file raises
            if not os.path.isfile(self.path / name) or digest(self.path / name) != self.files.get(name):  # noqa: PTH113
                raise DamagedCheckpointError(f"{self.path} is not a whole checkpoint: {name} is missing or damaged")

    def weights(self) -> dict[str, torch.Tensor]:
        """Load the trained parameters: under LoRA, only the adapters."""
        self.verify(file_name(WEIGHT))
        return load_file(self.path / file_name(WEIGHT))


def job_digest(*parts: object) -> str:
    """Hash the plain values that make up a job. It uses hashlib, as the step's benchmark runs without xxhash."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_name(key: str) -> str:
    return "weights.safetensors" if key == WEIGHT else f"optimizer.{key}.safetensors"


def write_checkpoint(
    folder: Path,
    progress: Progress,
    identity: Mapping[str, Any],
    config: str,
    tensors: Iterable[tuple[str, dict[str, torch.Tensor]]],
    job: str,
    changes: Sequence[Change],
    callbacks: Mapping[str, Any],
) -> None:
    """Write a checkpoint's folder, whole or not at all. `tensors` yields each key with its tensors by parameter."""
    path = folder / f"checkpoint-{progress.step}"
    with atomic(path) as temporary:
        temporary.mkdir()
        (temporary / CONFIG).write_text(config, encoding="utf-8")
        for key, by_name in tensors:
            if broken := next((name for name, tensor in by_name.items() if not is_finite(tensor)), None):
                raise UserError(
                    f"training has diverged: {broken} is no longer finite, so {path.name} is not written. "
                    "Lower --optimizer.lr; the same command resumes from the last checkpoint."
                )
            try:
                save_file(by_name, temporary / file_name(key))
            except SafetensorError as error:
                raise UserError(f"cannot write {path}: {first_line(error)}") from error
            by_name.clear()  # before the next key is gathered
        files = {file.name: digest(file) for file in sorted(temporary.iterdir())}
        manifest = {"format": FORMAT, "progress": dataclasses.asdict(progress), "identity": identity, "files": files}
        manifest |= {"job": job, "changes": [change._asdict() for change in changes], "callbacks": callbacks}
        (temporary / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def is_finite(tensor: torch.Tensor) -> bool:
    """Tell whether all values are finite, without the tensor-sized temporaries of `torch.isfinite`."""
    return tensor.numel() == 0 or all(math.isfinite(bound) for bound in torch.aminmax(tensor))


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Map each step to its checkpoint's folder, oldest first."""
    found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match and path.is_dir()))


def newest_whole(folder: Path) -> Checkpoint | None:
    """Find the newest undamaged checkpoint. Return None only if there are none at all, so that a run never silently
    starts over."""
    paths = list(list_checkpoints(folder).values())
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
        except DamagedCheckpointError as error:
            if path == paths[0]:
                raise UserError(
                    f"{error}, and there is no earlier one. To start over, use another output folder."
                ) from error
            warn(f"{error}; trying the one before")
        else:
            return checkpoint
    return None


def best_checkpoint(folder: Path, progress: Progress) -> Checkpoint:
    """Find the best validated checkpoint with undamaged weights; without validation, that of `progress`."""
    paths = list_checkpoints(folder)
    for step in itertools.takewhile(lambda step: step != progress.step, progress.ranking()):
        if step in paths:
            try:
                checkpoint = Checkpoint.open(paths[step])
                checkpoint.verify(file_name(WEIGHT), CONFIG)
                return checkpoint
            except DamagedCheckpointError as error:
                warn(f"{error}; taking the next best")
    return Checkpoint.open(folder / f"checkpoint-{progress.step}")


def find_checkpoints(path: Path, average_best: int | None) -> list[Checkpoint]:
    """Open the checkpoint at `path`; or, if that is a run's folder, its best one or its `average_best` best."""
    if (path / MANIFEST).exists():
        if average_best:
            raise UserError(f"--average-best needs a run's output folder, and {path} is one checkpoint")
        return [Checkpoint.open(path)]
    if (newest := newest_whole(path)) is None:
        raise UserError(f"--checkpoint {path} is not a checkpoint, and holds none")
    if not average_best:
        return [best_checkpoint(path, newest.progress)]
    kept = {step: folder for step, folder in list_checkpoints(path).items() if step <= newest.progress.step}
    ranking = newest.progress.ranking()
    steps = [step for step in ranking if step in kept] if ranking else list(reversed(kept))
    if len(steps) < average_best:
        raise UserError(
            f"--average-best is {average_best}, but {path} has kept {len(steps)} {'scored ' if ranking else ''}"
            "checkpoints. To keep more, train with --checkpoint.keep 0, and with --checkpoint.interval equal to "
            "--validation.interval."
        )
    return [Checkpoint.open(kept[step]) for step in steps[:average_best]]


def copy_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Bring another folder's checkpoint here, with the best one before it, so that the run needs nothing outside."""
    if checkpoint.path.parent == folder:
        return
    sources = {checkpoint.progress.step: checkpoint.path}
    for step in checkpoint.progress.ranking()[:1]:
        with contextlib.suppress(DamagedCheckpointError):
            best = Checkpoint.open(checkpoint.path.with_name(f"checkpoint-{step}"))
            if best.progress.scores.get(step) == checkpoint.progress.scores[step]:  # so it is of the same run
                sources = {step: best.path} | sources
    for step, source in sources.items():
        with atomic(folder / f"checkpoint-{step}") as temporary:
            shutil.copytree(source, temporary, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)  # a checkpoint's files are never written again
    except OSError:
        shutil.copyfile(source, target)


def prune(folder: Path, progress: Progress, keep: int) -> None:
    """Delete all checkpoints but the newest `keep` and the best."""
    paths = {step: path for step, path in list_checkpoints(folder).items() if step <= progress.step}
    for step in list(paths)[:-keep] if keep else ():
        if step not in progress.ranking()[:1]:
            discard(paths[step])
