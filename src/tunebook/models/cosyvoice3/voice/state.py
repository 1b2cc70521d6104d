"""The folder that `voice` works in: a run's output folder, with the prepared set in data/ and voice.json beside it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebook.audio.corpora.recordings import home_of
from tunebook.config.sections import TrainingConfig
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.prepare_output import check_apart
from tunebook.models.cosyvoice3.data.store import RECORDINGS
from tunebook.models.cosyvoice3.evaluation.callback import SCORE_SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model
from tunebook.models.cosyvoice3.voice.request import VoiceRequest
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.jobs import changed_settings
from tunebook.training.output import check_output, claim_output, run_files
from tunebook.utils import files
from tunebook.utils.console import log_info
from tunebook.utils.manifest import read_manifest

FORMAT = 1
STATE = "voice.json"
_LOCK, _LEAVING = ".voice.lock", ".earlier"
_STAYING = "export", "adapter"
"""These stay when a run is set aside, so that the voice still speaks while its successor is trained."""
_SAVED_AS = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv"

_SHAPE_THE_UPDATE = "optimizer.", "loss.", "loader.", "flow.", "training.max_grad_norm", "training.precision"
_BATCH = tuple(f"training.{name}" for name in (*TrainingConfig.ALTERNATIVES[1], "gradient_accumulation_steps"))
_LENGTH = "training.epochs", "training.steps"


@dataclass(frozen=True)
class VoiceState:
    """The content of voice.json."""

    name: str | None = None
    recordings: str | None = None
    inputs: int | None = None
    """The number of recordings or clips that the last check was given."""
    speech: str | None = None
    """A hash of the audio that `sizes` were chosen for."""
    sizes: dict[str, int | float] = field(default_factory=dict)
    prepared: str | None = None
    """A hash of what the set in data/ was made from."""
    finished: str | None = None
    """A hash of what the export and the report were made from."""


class VoiceFolder:
    """The output folder of one voice. It writes nothing until `lock` is entered."""

    def __init__(self, root: Path, recordings: str, name: str) -> None:
        """Refuse a folder that holds another voice, or files that `voice` did not write."""
        self.root, self.data = root, root / "data"
        local = Path(recordings).expanduser()
        self._name, self._recordings = name, str(local.resolve()) if local.exists() else recordings
        check_output(root, "--output", CosyVoice3Config)
        for own in self.data, *map(root.joinpath, (*_STAYING, "evaluation")):
            check_apart(own, [recordings])
        self.state = self._read()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other `voice` commands out, and finish a move that a kill interrupted."""
        with files.locked(self.root / _LOCK, wait=False) as ours:
            if not ours:
                raise UserError(f"another `voice` command is using {self.root}: wait for it, or give another --output")
            self.state = self._read()
            self.update(name=self._name, recordings=self._recordings)
            if (self.root / _LEAVING).exists():
                self.set_aside("it was being set aside when the command was stopped")
            yield

    def update(self, **values: Any) -> None:
        """Change fields of the state, and save it if it differs."""
        if (state := replace(self.state, **values)) != self.state:
            files.write_json(self.root / STATE, {"format": FORMAT, **asdict(state)})
            self.state = state

    @property
    def workdir(self) -> Path | None:
        """Find the folder in which the recordings are cut and transcribed, once that has begun."""
        return next((path for path in sorted((self.data / RECORDINGS).glob("*")) if path.is_dir()), None)

    @property
    def table(self) -> Path | None:
        return table if self.workdir and (table := self.workdir / "metadata.csv").is_file() else None

    def follow_move(self, source: Path) -> None:
        """Keep the transcripts of recordings that moved: rows go by content, but the folder is named by place."""
        if self.workdir and not (wanted := home_of(source, self.data / RECORDINGS)).exists():
            self.workdir.rename(wanted)

    def check_table(self) -> None:
        """Refuse a newer copy of the table in a spreadsheet's own format, as its corrections would go unseen."""
        if (table := self.table) is None:
            return
        for path in table.parent.glob("[!.~]*"):  # not the lock files of office programs
            name = path.name.lower()
            is_copy = name.endswith(_SAVED_AS) or ("metadata" in name and name.endswith(".txt"))
            if is_copy and path.stat().st_mtime > table.stat().st_mtime:
                raise UserError(
                    f"{path} is newer than {table.name}, which alone is read. Save your corrections as {table.name} "
                    "(CSV UTF-8), or move the other file away."
                )

    def set_aside(self, reason: str) -> None:
        """Move the run to earlier-N/. The hidden folder marks the move, so that a kill cannot leave half a run."""
        leaving = self.root / _LEAVING
        with contextlib.ExitStack() as stack:
            claim_output(self.root, stack, "--output", CosyVoice3Config)
            self.update(finished=None)
            leaving.mkdir(exist_ok=True)
            for path in run_files(self.root, CosyVoice3Config):
                if path.name not in _STAYING:
                    path.rename(leaving / path.name)
            names = (self.root / f"earlier-{number}" for number in itertools.count(1))
            aside = leaving.rename(next(name for name in names if not name.exists()))
        log_info(f"Training starts anew, as {reason}. The earlier run is now {aside}.")

    def _read(self) -> VoiceState:
        path = self.root / STATE
        if not path.exists():
            ours = *run_files(self.root, CosyVoice3Config), self.data
            if taken := [found.name for found in ours if found.exists()]:
                raise UserError(f"--output {self.root} holds {first_few(taken)} of something else: use a new folder")
            return VoiceState()
        advice = f'Replace its content with {{"format": {FORMAT}}}.'
        state = read_manifest(path, VoiceState, version=FORMAT, advice=advice)
        # One of the two may change: the voice is renamed, or its recordings have moved.
        if self.data.exists() and state.name not in (None, self._name) and state.recordings != self._recordings:
            raise UserError(
                f"--output {self.root} holds the voice {state.name}, from {state.recordings}: "
                "give each voice a folder of its own"
            )
        return state


def resume_conflicts(
    request: VoiceRequest, config: CosyVoice3Config, checkpoint: Checkpoint, folder: ModelFolder, clips: int
) -> list[str]:
    """Describe the changed settings that the checkpoint's run would refuse, or has no step left to use.

    With --retrain, describe every change that affects the weights. `clips` is the number in an epoch."""
    left = _length_left(config, checkpoint, clips)
    decisive: tuple[str, ...] = config.FIXED_ON_RESUME
    if config.evaluation.best_by != "loss":
        decisive += ("sampling.", *(f"evaluation.{name}" for name in SCORE_SETTINGS))
    if request.retrain or left <= 0 or checkpoint.progress.out_of_patience(config.validation.patience):
        # The batch may differ merely as it was fitted to the memory, so it counts only if the user has set it.
        decisive += (*_SHAPE_THE_UPDATE, *filter(request.is_given, _BATCH), "validation.interval")
    if request.retrain or left < 0:
        decisive += _LENGTH
    if request.retrain:
        decisive += ("validation.patience",)
    found = [change for key, change in changed_settings(config, checkpoint).items() if key.startswith(decisive)]
    if not found:
        base = load_flow(folder) if config.model.train_module == "flow" else load_model(folder)
        if base.fingerprint != checkpoint.identity.get("model weights"):
            found.append(f"--model.path {config.model.path} is not the model that it started from")
    return found


def _length_left(config: CosyVoice3Config, checkpoint: Checkpoint, clips: int) -> float:
    """Count the steps or the epochs that are left, whichever the settings give."""
    training, position = config.training, checkpoint.progress.position
    if training.steps:
        return training.steps - checkpoint.progress.step
    return (training.epochs or 0) - (position.epoch + position.offset / clips)
