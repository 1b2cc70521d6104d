"""The start of training: a checkpoint's tensors go into the engine, and its progress into Trainer's `state`."""

from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from tunebook.errors import UserError
from tunebook.training import workarounds
from tunebook.training.callbacks.base import LoopCallback, LoopState
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.distributed.expert_parallel import split_names
from tunebook.training.distributed.state import EngineState, ZeroState, detect_engine, load_state
from tunebook.training.lora import trained_buffers, trained_parameters
from tunebook.training.subset_embedding import subset_embeddings
from tunebook.utils.console import log_info


class ResumeCallback(LoopCallback):
    """Runs first, so that every other callback sees the resumed weights and step."""

    def __init__(self, trainer: Trainer, loop: LoopState) -> None:
        super().__init__(trainer, loop)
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
        special = subset_embeddings(trainer.model), trained_buffers(trainer.model), split_names(trainer.model)
        self.loop.engine_state = kind(trained_parameters(trainer.model), self._shapes, trainer.optimizer, *special)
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
        for key, callback in stateful_callbacks(trainer).items():
            for name, value in checkpoint.callbacks.get(key, {}).items():
                if name in callback.state()["attributes"]:
                    setattr(callback, name, value)


def stateful_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Name the callbacks whose attributes a checkpoint keeps, such as the counter of `EarlyStoppingCallback`."""
    named: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            key = type(callback).__name__
            named[f"{key}-{len(named)}" if key in named else key] = callback
    return named
