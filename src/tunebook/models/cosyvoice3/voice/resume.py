"""What a checkpoint in `voice`'s folder is worth under today's settings: what it has done, and what it cannot take."""

import contextlib
from dataclasses import dataclass

from tunebook.config.sections import TrainingConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.evaluation.callback import SCORE_SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model
from tunebook.models.cosyvoice3.voice.request import Request
from tunebook.report import read_judgement
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.jobs import changed_settings

_SHAPE_THE_UPDATE = "optimizer.", "loss.", "loader.", "flow.", "training.max_grad_norm", "training.precision"
_SHAPE_THE_VERDICT = "evaluation.", "sampling.", "data.whisper_model", "data.language"
_BATCH = tuple(f"training.{name}" for name in (*TrainingConfig.ALTERNATIVES[1], "gradient_accumulation_steps"))
_LENGTH = "training.epochs", "training.steps"


@dataclass(frozen=True)
class Done:
    steps: int = 0
    trained: bool = False
    judged: bool = False


def work_done(config: CosyVoice3Config, checkpoint: Checkpoint, clips: int) -> Done:
    """`clips` are trained on in an epoch."""
    progress, judged = checkpoint.progress, False
    trained = _length_left(config, checkpoint, clips) <= 0 or progress.out_of_patience(config.validation.patience)
    if trained and not any(key.startswith(_SHAPE_THE_VERDICT) for key in changed_settings(config, checkpoint)):
        with contextlib.suppress(UserError):
            found = read_judgement(checkpoint.path.parent)
            judged = bool(found and found.tables and found.step == [*progress.ranking(), progress.step][0])
    return Done(progress.step, trained, judged)


def conflicts(
    request: Request, config: CosyVoice3Config, checkpoint: Checkpoint, folder: ModelFolder, clips: int
) -> list[str]:
    """The changes that would be refused, or have no effect, if the run went on. With --retrain, all that matter."""
    decisive: tuple[str, ...] = config.FIXED_ON_RESUME
    if config.evaluation.best_by != "loss":
        decisive += ("sampling.", *(f"evaluation.{name}" for name in SCORE_SETTINGS))
    if request.retrain or work_done(config, checkpoint, clips).trained:
        # The batch may differ merely as it was fitted to the memory, so it counts only if the user has set it.
        decisive += (*_SHAPE_THE_UPDATE, *filter(request.sets, _BATCH), "validation.interval")
    if request.retrain or _length_left(config, checkpoint, clips) < 0:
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
    """In steps or in epochs, whichever the settings count."""
    training, position = config.training, checkpoint.progress.position
    if training.steps:
        return training.steps - checkpoint.progress.step
    return (training.epochs or 0) - (position.epoch + position.offset / clips)
