"""The training run of one network of a voice: running it, and telling whether it can go on with other settings."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tunebook import training
from tunebook.config.sections import TrainingConfig
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.dataset import load_data
from tunebook.models.cosyvoice3.evaluation.callback import SCORE_SETTINGS, Judge
from tunebook.models.cosyvoice3.export.voices import save_voices
from tunebook.models.cosyvoice3.export.weights import load_network
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model
from tunebook.models.cosyvoice3.modeling.parallelize import adapt_model
from tunebook.models.cosyvoice3.voice.request import VoiceRequest
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.jobs import changed_settings
from tunebook.training.workarounds import outside_zero3

_UPDATE = "optimizer.", "loss.", "loader.", "flow.", "training.max_grad_norm", "training.precision"
_BATCH = tuple(f"training.{name}" for name in (*TrainingConfig.ALTERNATIVES[1], "gradient_accumulation_steps"))
_LENGTH = "training.epochs", "training.steps"


def train_network(config: CosyVoice3Config) -> Path:
    """Take the recipe's steps, short of judging and exporting, and return the best checkpoint."""
    with _ready_for_another_run(), training.start_run(config, check=check_inputs) as run:
        folder = open_folder(config.model.path)
        judge = Judge(run, folder)
        data = load_data(config, folder)
        save_voices(run, data)
        is_flow = config.model.train_module == "flow"
        model = load_flow(folder, config.flow.dropout) if is_flow else load_model(folder, config.loss.label_smoothing)
        adapted = training.add_lora(adapt_model(model, run, data), config.lora, config.lora.also_train)
        trainer = training.RecipeTrainer(run, adapted, data, adapted.fingerprint)
        judge.follow(trainer)
        best = trainer.fit()
        if not run.stop_request.is_set:  # a signal during the last step must stop what would follow
            return best
    raise KeyboardInterrupt


@contextlib.contextmanager
def _ready_for_another_run() -> Iterator[None]:
    """Undo what the libraries leave behind, as they expect one run in a process. accelerate leaves its options in the
    environment, transformers stays in ZeRO-3, DeepSpeed keeps a process group that has been destroyed, and W&B
    would log the next run into this one's."""
    environment = dict(os.environ)
    with outside_zero3():  # for what it restores at its end
        yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    if groups := sys.modules.get("deepspeed.utils.groups"):
        vars(groups)["_WORLD_GROUP"] = None
    if wandb := sys.modules.get("wandb"):
        wandb.finish()


def resume_conflicts(
    request: VoiceRequest, config: CosyVoice3Config, checkpoint: Checkpoint, folder: ModelFolder, clips: int
) -> list[str]:
    """Describe the changed settings that the checkpoint's run would refuse, or has no step left to use.

    With --retrain, describe every change that affects the weights. `clips` is the number in an epoch."""
    left, network = _length_left(config, checkpoint, clips), config.model.train_module
    decisive: tuple[str, ...] = config.FIXED_ON_RESUME
    if config.evaluation.best_by != "loss":
        decisive += ("sampling.", *(f"evaluation.{name}" for name in SCORE_SETTINGS))
    if request.retrain or left <= 0 or checkpoint.progress.out_of_patience(config.validation.patience):
        # The batch may differ merely as it was fitted to the memory, so it counts only if the user has set it.
        decisive += (*_UPDATE, *(name for name in _BATCH if request.is_given(name, network)), "validation.interval")
    if request.retrain or left < 0:
        decisive += _LENGTH
    if request.retrain:
        decisive += ("validation.patience",)
    found = [change for key, change in changed_settings(config, checkpoint).items() if key.startswith(decisive)]
    if not found and load_network(folder, network).fingerprint != checkpoint.identity.get("model weights"):
        found.append(f"--model.path {config.model.path} is not the model that it started from")
    return found


def _length_left(config: CosyVoice3Config, checkpoint: Checkpoint, clips: int) -> float:
    """Count the steps or the epochs that are left, whichever the settings give."""
    length, position = config.training, checkpoint.progress.position
    if length.steps:
        return length.steps - checkpoint.progress.step
    return (length.epochs or 0) - (position.epoch + position.offset / clips)
