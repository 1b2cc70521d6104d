"""Resuming from a checkpoint, and saving one when it is due, at each new best validation and at the end."""

import collections
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from tunebook.config.parse import dump_config
from tunebook.errors import UserError
from tunebook.training import workarounds
from tunebook.training.callbacks.loop import ActionCallback, LoopCallback
from tunebook.training.checkpoints import Checkpoint, prune, write_checkpoint
from tunebook.training.distributed.state import EngineState, ZeroState, detect_engine, gather_state, load_state
from tunebook.training.jobs import job_of
from tunebook.training.lora import trained_parameters
from tunebook.utils.console import log_info


class CheckpointCallback(ActionCallback):
    """Runs last, as any other callback may ask for a checkpoint or change what it holds."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = self._version()

    def act(self, control: Any) -> None:
        trainer, state = self.trainer, self.trainer.state
        is_best = self.progress.ranking()[:1] == [self.progress.step]
        if (control.should_save or control.should_training_stop or is_best) and self._saved != self._version():
            self._save()
            if is_best:
                state.best_model_checkpoint = str(self.run.output_dir / f"checkpoint-{self.progress.step}")
            with trainer.nested_event("should_save"):
                trainer.control = trainer.callback_handler.on_save(trainer.args, state, control)
        control.should_save = control.should_evaluate = control.should_log = False

    def _save(self) -> None:
        """Gather the state, and write it on the first rank only, so that nodes need no shared folder."""
        trainer, run, progress, identity = self.trainer, self.run, self.progress, self.loop.identity
        owner = workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)
        progress.loss_scale = float(getattr(*owner)) if owner else None
        callbacks = {key: callback.state()["attributes"] for key, callback in _stateful_callbacks(trainer).items()}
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


class ResumeCallback(LoopCallback):
    """Runs first, so that every other callback sees the resumed weights and step."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        run, parameters = self.run, trained_parameters(trainer.model)
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        # In 16 bits DeepSpeed makes its master weights from the rounded ones. We give it the exact ones back.
        rounds = run.engine.deepspeed is not None and run.precision != "fp32" and not run.resume
        self._exact = {name: parameter.data for name, parameter in parameters.items()} if rounds else {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, run = self.trainer, self.run
        if (engine := detect_engine(trainer.model_wrapped)) != run.engine.name:
            raise UserError(
                f"this launch gave the engine {engine} in place of {run.engine.name}; check the accelerate file"
            )
        kind = ZeroState if engine in ("zero1", "zero2", "zero3") else EngineState
        self.loop.engine_state = kind(trainer.model, self._shapes, trainer.optimizer)
        if run.resume:
            self._resume(run.resume)
        elif self._exact:
            self.loop.engine_state.load(lambda name, _key: self._exact.pop(name), updates=0)
        self.loop.restore_state(args, state)
        # Not Trainer's own iterator, from which a callback that looks at a batch would take it away.
        trainer.callback_handler.train_dataloader = trainer.remaining_batches()

    def _resume(self, checkpoint: Checkpoint) -> None:
        trainer, progress = self.trainer, self.progress
        log_info(f"Resuming from {checkpoint.path}")
        load_state(self.loop.engine_state, self.topology, checkpoint)
        if progress.loss_scale and (owner := workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)):
            setattr(*owner, progress.loss_scale)
        for key, callback in _stateful_callbacks(trainer).items():
            for name, value in checkpoint.callbacks.get(key, {}).items():
                if name in callback.state()["attributes"]:
                    setattr(callback, name, value)


def _stateful_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Name the callbacks whose attributes a checkpoint keeps, such as the counter of `EarlyStoppingCallback`."""
    named: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            key = type(callback).__name__
            named[f"{key}-{len(named)}" if key in named else key] = callback
    return named
