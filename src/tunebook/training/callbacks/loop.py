"""The state of the training loop, the callback that advances it, and the base of those that act after a step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from tunebook.data.loader import MicroBatchInfo
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.errors import UserError
from tunebook.training.callbacks.metrics import METRICS, StepRecord, append_metrics, read_metrics
from tunebook.training.checkpoints import Progress, list_checkpoints
from tunebook.training.context import Run
from tunebook.training.distributed.state import EngineState
from tunebook.utils.console import warn

MAX_SKIPS_IN_A_ROW = 30
"""More than fp16 needs to find its loss scale."""


@dataclass
class LoopState:
    """Holds what Trainer's own `state` has no place for."""

    run: Run
    sampler: GlobalBatchSampler
    progress: Progress
    max_steps: int
    identity: dict[str, str]
    """The fingerprints of the starting weights and of the data."""
    record: StepRecord = field(default_factory=StepRecord)
    """The measurements of the current step."""
    interrupted: bool = False
    """Whether a signal has asked any rank to stop."""
    engine_state: EngineState = field(init=False, repr=False)
    """The weights and the optimizer's state. It is set when training begins."""

    @property
    def is_finished(self) -> bool:
        patience = self.run.config.validation.patience
        return self.progress.step >= self.max_steps or self.progress.out_of_patience(patience)

    def restore_state(self, args: Any, state: Any) -> None:
        """Put the progress of the resumed checkpoint, if any, into Trainer's `state`. All ranks call this."""
        run, progress = self.run, self.progress
        state.global_step, state.epoch = progress.step, self.sampler.epochs_at(progress.position)
        epochs = run.config.training.epochs or args.max_steps / self.sampler.count_steps(SamplerState(), 1)
        state.max_steps, state.num_train_epochs = args.max_steps, math.ceil(epochs)
        self.report_best(args, state)
        if run.resume:
            state.log_history = run.topology.on_main(lambda: read_metrics(run.output_dir / METRICS, progress.step))
            best = run.topology.on_main(lambda: list_checkpoints(run.output_dir).get(state.best_global_step))
            state.best_model_checkpoint = str(best) if best else None

    def report_best(self, args: Any, state: Any) -> None:
        """Put the best validation so far into Trainer's `state`. Step 0, the base model, does not compete."""
        for step in self.progress.ranking()[:1]:
            cost = (self.progress.costs or self.progress.scores)[step] or 0.0
            state.best_global_step, state.best_metric = step, -cost if args.greater_is_better else cost


class LoopCallback(TrainerCallback):
    """A built-in callback, which has the trainer and its loop's state."""

    def __init__(self, trainer: Any) -> None:
        loop: LoopState = trainer.loop
        self.trainer, self.loop = trainer, loop
        self.run, self.progress, self.topology = loop.run, loop.progress, loop.run.topology


class ActionCallback(LoopCallback):
    """Does what a flag of `TrainerControl` asks for. It runs after the callbacks that may set the flag, and clears it,
    so Trainer does not do the same job in its own way."""

    def act(self, control: Any) -> None:
        raise NotImplementedError

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.control = control  # an earlier callback may have returned a new one
        self.act(control)

    on_epoch_end = on_step_end


class StepCallback(LoopCallback):
    """Sets each step's learning rate and seed, and counts the step. It runs before the user's callbacks, which then see
    a finished `trainer.record` and the true epoch."""

    _skips = 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The learning rate and dropout are functions of the step, so neither a resume nor a skip can shift them.
        scheduler = self.trainer.lr_scheduler
        scheduler.last_epoch, factor = state.global_step, scheduler.lr_lambdas[0](state.global_step)
        for group in self.loop.engine_state.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
        self.loop.record.lr = self.run.config.optimizer.lr * factor
        stream = self.topology.rank // self.topology.tensor_degree
        torch.manual_seed(int(np.random.SeedSequence([args.seed, stream, state.global_step]).generate_state(1)[0]))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loop, progress, record = self.loop, self.progress, self.loop.record
        progress.step, progress.position = state.global_step, record.micro_batches[-1].end
        loop.interrupted = record.finish(self.topology, stopping=self.run.stop_request.is_set)
        record.wall_seconds = time.perf_counter() - record.started
        progress.updates += not record.skipped
        state.epoch = loop.sampler.epochs_at(progress.position)
        control.should_training_stop |= loop.interrupted
        # Trainer takes the endless loader for one epoch. With this flag it fires the epoch's events, and reads on.
        control.should_epoch_stop |= progress.position.offset == 0
        self._skips = self._skips + 1 if record.skipped else 0
        if record.skipped:
            self._report_skip(record)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.progress.position.offset and not control.should_training_stop:
            raise UserError(
                "a callback has set control.should_epoch_stop, but a run cannot leave out the rest of an epoch, as "
                "its order of samples is fixed. Use control.should_training_stop to end the run."
            )

    def _report_skip(self, record: StepRecord) -> None:
        step = self.progress.step
        batches = [
            batch for batch, loss in zip(record.micro_batches, record.losses, strict=True) if not math.isfinite(loss)
        ]
        culprits = self._sample_names(batches)
        if culprits or self.run.precision != "fp16":  # under fp16 an overflowing gradient is routine
            names = culprits or self._sample_names(record.micro_batches)
            what = "loss" if culprits else "gradient"
            warn(f"step {step} is skipped: the {what} is not finite on the micro-batches with {', '.join(names)}")
            if self.topology.is_main:
                append_metrics(self.run.output_dir / METRICS, {"step": step, "skipped": names})
        if self._skips >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"{self._skips} steps in a row had a non-finite loss or gradient. Lower --optimizer.lr, or try "
                "--training.precision fp32."
            )

    def _sample_names(self, batches: Sequence[MicroBatchInfo]) -> list[str]:
        located = [self.loop.sampler.locate(sample) for batch in batches for sample in batch.samples]
        by_rank = self.topology.all_gather_object([source.name(index) for source, index in located])
        return sorted({name for names in by_rank for name in names})
