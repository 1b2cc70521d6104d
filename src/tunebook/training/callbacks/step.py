"""Each step's learning rate and random seed, and the bookkeeping after its update."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tunebook.data.loader import MicroBatchInfo
from tunebook.errors import UserError
from tunebook.training.callbacks.base import LoopCallback
from tunebook.training.callbacks.metrics import METRICS, StepRecord, append_metrics
from tunebook.utils.console import warn

MAX_SKIPS_IN_A_ROW = 30
"""More than fp16 needs to find its loss scale."""


class StepCallback(LoopCallback):
    """Runs before the user's callbacks, which then see a finished `trainer.record` and the true epoch."""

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
