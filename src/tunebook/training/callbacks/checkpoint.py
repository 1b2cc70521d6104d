"""Saving a checkpoint when one is due, when training stops, and at each new best validation."""

from typing import Any

from transformers import TrainerControl

from tunebook.training import workarounds
from tunebook.training.callbacks.base import ActionCallback
from tunebook.training.callbacks.resume import stateful_callbacks
from tunebook.training.checkpoint_state import save_state


class CheckpointCallback(ActionCallback):
    """Runs last, as any other callback may ask for a checkpoint or change what it holds."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = self._version()
        self._name_best(state)

    def act(self, control: TrainerControl) -> None:
        due = control.should_save or control.should_training_stop or self.progress.ranking()[:1] == [self.progress.step]
        if due and self._saved != self._version():
            self._save()
        control.should_save = control.should_evaluate = control.should_log = False

    def _save(self) -> None:
        trainer, loop = self.trainer, self.loop
        owner = workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)
        self.progress.loss_scale = float(getattr(*owner)) if owner else None
        callbacks = {key: callback.state()["attributes"] for key, callback in stateful_callbacks(trainer).items()}
        save_state(self.run, loop.engine_state, self.progress, loop.identity, callbacks)
        self._saved = self._version()
        self._name_best(trainer.state)
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _name_best(self, state: Any) -> None:
        if state.best_global_step:
            state.best_model_checkpoint = str(self.run.output_dir / f"checkpoint-{state.best_global_step}")

    def _version(self) -> tuple[int, int]:
        """Tell a step's checkpoint from the same step's after a later validation."""
        return self.progress.step, len(self.progress.scores)
