"""The start of training: a checkpoint's tensors go into the engine, and its progress into Trainer's `state`."""

import math
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from tunebook.data.sampler import SamplerState
from tunebook.errors import UserError
from tunebook.training import workarounds
from tunebook.training.callbacks.base import LoopCallback, LoopState
from tunebook.training.checkpoint_state import load_state
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.distributed.engines import EngineState, ZeroState, observed_engine
from tunebook.training.distributed.expert_parallel import split_names
from tunebook.training.lora import trained_buffers, trained_parameters
from tunebook.training.metrics import METRICS, read_metrics
from tunebook.training.subset_embedding import narrowed_tables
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
        trainer, run, sampler = self.trainer, self.run, self.loop.sampler
        if (engine := observed_engine(trainer.model_wrapped)) != run.engine.name:
            raise UserError(
                f"this launch gave the engine {engine} in place of {run.engine.name}; check the accelerate file"
            )
        kind = ZeroState if engine in ("zero1", "zero2", "zero3") else EngineState
        special = narrowed_tables(trainer.model), trained_buffers(trainer.model), split_names(trainer.model)
        self.loop.engine_state = kind(trained_parameters(trainer.model), self._shapes, trainer.optimizer, *special)
        if run.resume:
            self._resume(run.resume, state)
        elif self._exact:
            self.loop.engine_state.load(lambda name, _key: self._exact.pop(name), updates=0)
        state.global_step, state.epoch = self.progress.step, sampler.epochs_at(self.progress.position)
        epochs = run.config.training.epochs or args.max_steps / sampler.count_steps(SamplerState(), 1)
        state.num_train_epochs = math.ceil(epochs)
        self.loop.report_best(args, state)

    def _resume(self, checkpoint: Checkpoint, state: Any) -> None:
        trainer, progress = self.trainer, self.progress
        log_info(f"Resuming from {checkpoint.path}")
        load_state(self.run, self.loop.engine_state, checkpoint)
        if progress.loss_scale and (owner := workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)):
            setattr(*owner, progress.loss_scale)
        state.log_history = self.topology.on_main(lambda: read_metrics(self.run.output_dir / METRICS, progress.step))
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
