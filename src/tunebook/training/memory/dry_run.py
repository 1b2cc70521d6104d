"""A dry run's estimates of memory and time."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from tunebook.config.launcher import Ranks
from tunebook.data.sampler import build_sampler
from tunebook.data.samples import TrainingData
from tunebook.training.checkpoints import Progress
from tunebook.training.context import MEMORY_ADVICE, Run, Sketch
from tunebook.training.memory.auto_batch import (
    available_memory,
    choose_batch_size,
    describe_memory,
    fewest_passes,
    with_batch_size,
)
from tunebook.training.memory.estimate import CannotEstimate, Estimator, upcoming_batches


@dataclass(frozen=True)
class Estimate:
    """The expected memory of one rank, and the time and number of steps."""

    peak_bytes: int
    available_bytes: int
    longest_batch: int
    step_seconds: float
    steps: int

    @property
    def memory(self) -> str:
        return describe_memory(self.peak_bytes, self.available_bytes)


def forecast(run: Run, sketch: Sketch) -> list[str]:
    """Write a dry run's lines on memory and time."""
    lines = [*sketch.facts, *([f"Assuming {sketch.assumption}"] if sketch.assumption else [])]
    planned = run.topology.world_size != Ranks.from_environment().world_size
    on_accelerator = planned and run.config.training.device != "cpu"
    estimator, available_bytes = Estimator(run, sketch.model, on_accelerator), available_memory(run)
    if name := run.config.training.automatic_size:
        size, reason = choose_batch_size(estimator, sketch.data, name, available_bytes)
        run, lines = with_batch_size(run, name, size), [*lines, reason]
    try:
        if planned:  # this machine's memory and speed say nothing about those ranks
            return [*lines, _planned_memory(run, estimator, sketch.data, "accelerators" if on_accelerator else "ranks")]
        found = _estimate(run, estimator, sketch.data, available_bytes)
    except CannotEstimate as error:
        return [*sketch.facts, f"No estimate of memory or time, as {error}"]
    seconds, steps = found.step_seconds, found.steps
    lines.append(f"Estimated memory: {found.memory}, for micro-batches of up to {found.longest_batch:,} tokens")
    if found.peak_bytes > available_bytes:
        lines.append(f"That does not fit. {MEMORY_ADVICE}")
    lines.append(f"Estimated time, less validation and saving: {seconds:,.2f} s a step")
    if run.config.training.steps or not sketch.assumption:
        lines[-1] += f", and {timedelta(seconds=round(seconds * steps))} for {steps:,} steps"
    return lines


def estimate(run: Run, sketch: Sketch) -> Estimate:
    """Estimate a run whose batch size is a number. Raise CannotEstimate if the model cannot run without data."""
    return _estimate(run, Estimator(run, sketch.model), sketch.data, available_memory(run))


def _estimate(run: Run, estimator: Estimator, data: TrainingData, available_bytes: int) -> Estimate:
    sampler = build_sampler(run.config, data, run.topology.replicas)
    sampler = sampler.joined(fewest_passes(estimator, sampler, Progress(), available_bytes))
    batches = upcoming_batches(sampler, Progress())
    tokens = np.array([sampler.lengths[batch].sum() for batch in batches])
    typical = int(np.abs(tokens - tokens.mean()).argmin())
    peak_bytes, cost = estimator.peak(sampler, batches), estimator.cost(sampler, batches[typical].tolist())
    seconds = estimator.step_seconds(cost, sampler.passes)
    return Estimate(peak_bytes, available_bytes, int(tokens[-1]), seconds, sampler.total_steps())


def _planned_memory(run: Run, estimator: Estimator, data: TrainingData, kind: str) -> str:
    sampler = build_sampler(run.config, data, run.topology.replicas)
    batches, ranks = upcoming_batches(sampler, Progress()), run.topology.world_size
    return (
        f"Estimated memory: about {estimator.peak(sampler, batches) / 1e9:,.2f} GB on each of {ranks:,} {kind}, "
        f"{estimator.persistent_bytes / 1e9:,.2f} GB of it weights and optimizer state, "
        f"for micro-batches of up to {sampler.lengths[batches[-1]].sum():,} tokens"
    )
