"""Saving a checkpoint when one is due, when training stops, and at each new best validation."""

import collections
from typing import Any

from tunebook.config.parse import dump_config
from tunebook.training import workarounds
from tunebook.training.callbacks.base import ActionCallback
from tunebook.training.callbacks.resume import stateful_callbacks
from tunebook.training.checkpoints import prune, write_checkpoint
from tunebook.training.distributed.state import gather_state
from tunebook.training.jobs import job_of


class CheckpointCallback(ActionCallback):
    """Runs last, as any other callback may ask for a checkpoint or change what it holds."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = self._version()

    def act(self) -> None:
        trainer, control, state = self.trainer, self.trainer.control, self.trainer.state
        is_best = self.progress.ranking()[:1] == [self.progress.step]
        if (control.should_save or control.should_training_stop or is_best) and self._saved != self._version():
            self._save()
            if is_best:
                state.best_model_checkpoint = str(self.run.output_dir / f"checkpoint-{self.progress.step}")
            trainer.control = control = trainer.callback_handler.on_save(trainer.args, state, control)
        control.should_save = control.should_evaluate = control.should_log = False

    def _save(self) -> None:
        """Gather the state, and write it on the first rank only, so that nodes need no shared folder."""
        trainer, run, progress, identity = self.trainer, self.run, self.progress, self.loop.identity
        owner = workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)
        progress.loss_scale = float(getattr(*owner)) if owner else None
        callbacks = {key: callback.state()["attributes"] for key, callback in stateful_callbacks(trainer).items()}
        tensors = gather_state(self.loop.engine_state, self.topology, with_optimizer=progress.updates > 0)
        job, changes = job_of(run, identity), run.resume.changes if run.resume else ()

        def write() -> None:
            try:
                config = dump_config(run.config)
                write_checkpoint(run.output_dir, progress, identity, config, tensors, job, changes, callbacks)
            finally:
                collections.deque(tensors, 0)  # after a failed write the other ranks still expect every gather
            prune(run.output_dir, progress, run.config.checkpoint.keep)

        if not self.topology.is_main:
            collections.deque(tensors, 0)
        self.topology.on_main(write)
        self._saved = self._version()

    def _version(self) -> tuple[int, int]:
        """Tell a step's checkpoint from the same step's after a later validation."""
        return self.progress.step, len(self.progress.scores)
