"""Fitting a run to the memory at hand: rows of size `auto`, the check before training, and a dry run's forecast."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import psutil

from tunebook.config.base import flag
from tunebook.config.engine import choose_engine
from tunebook.config.launcher import Ranks
from tunebook.config.yaml_io import read_document
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.data.samples import TrainingData
from tunebook.device.memory import free_memory, held_memory
from tunebook.errors import UserError
from tunebook.training.checkpoints import CONFIG, Progress
from tunebook.training.context import MEMORY_ADVICE, Run
from tunebook.training.memory.estimate import CannotEstimate, Estimator, surveyed_rows
from tunebook.utils.console import log_info, warn

USABLE_SHARE = 0.85
"""Of the memory at hand, what `auto` plans to use. The rest is for the estimate's error."""
STEPS_PER_EPOCH, SMALL_UPDATE = 32, 16
"""`auto` leaves an epoch this many steps, unless an update would then have fewer than this many samples."""
OOM_REFUSAL_RATIO = 1.25
"""A run is refused, not only warned, when its estimate is this many times the memory at hand."""


@dataclass(frozen=True)
class Sketch:
    """What a dry run estimates from."""

    model: Any
    """As the Trainer would get it, but on the meta device."""
    data: TrainingData
    """Samples of the right sizes; their values do not matter."""
    assumption: str = ""
    """What stands in for data that a dry run cannot read. The length of the run is then unknown."""
    facts: Sequence[str] = ()
    """Lines of the recipe's own, to print first."""


@dataclass(frozen=True)
class Estimate:
    """Of one rank. Memory is in bytes."""

    need: int
    room: int
    longest_row: int
    step_seconds: float
    steps: int
    samples_per_step: float

    @property
    def memory(self) -> str:
        return _against(self.need, self.room)


def build_sampler(run: Run, data: TrainingData) -> GlobalBatchSampler:
    config, sources = run.config, list(data.train.values())
    options: dict[str, Any] = {"weights": config.data.weights, "balance": not config.loss.mean_of_means}
    return GlobalBatchSampler(sources, config.training, config.loader, replicas=run.topology.replicas, **options)


def total_steps(plan: GlobalBatchSampler, progress: Progress) -> int:
    return plan.training.steps or progress.step + plan.count_steps(progress.position, plan.training.epochs or 0)


def resolve_auto_batch_size(run: Run, model: Any, data: TrainingData) -> Run:
    """`run` with a number in place of `auto`. The first rank decides, for the rank that has the least memory."""
    if (name := run.config.training.automatic_size) is None:
        return run
    if run.resume and isinstance(size := read_document(run.resume.path / CONFIG)["training"].get(name), int):
        log_info(f"{flag('training', name)} auto is {size:,}, as in {run.resume.path.name}")
        return _sized(run, name, size)
    room = min(run.topology.all_gather_object(_room(run)))
    size, reason = run.topology.on_main(lambda: _choose(Estimator(run, model), data, name, room))
    log_info(reason)
    return _sized(run, name, size)


def check_host_memory(run: Run, model: Any, plan: GlobalBatchSampler, progress: Progress, steps: int) -> None:
    """An accelerator raises an error when it is full, but on the host the kernel kills the process without a word."""
    if run.device.type != "cpu" or steps <= progress.step:
        return
    room = min(run.topology.all_gather_object(_room(run)))

    def check() -> None:
        estimator, rows = Estimator(run, model), surveyed_rows(plan, progress)
        if estimator.most_memory(tokens := int(plan.lengths[rows[-1]].sum())) < room:
            return
        with contextlib.suppress(CannotEstimate):
            need = estimator.peak(plan, rows)
            message = f"rows of up to {tokens:,} tokens need {_against(need, room)}. {MEMORY_ADVICE}"
            if need > OOM_REFUSAL_RATIO * (room + psutil.swap_memory().free):
                raise UserError(f"the memory would run out: {message}")
            if need > room:
                warn(f"the memory may run out, and the system would then kill this run: {message}")

    run.topology.on_main(check)


def forecast(run: Run, sketch: Sketch) -> list[str]:
    """A dry run's lines on memory and time."""
    lines = [*sketch.facts, *([f"Assuming {sketch.assumption}"] if sketch.assumption else [])]
    planned = run.topology.world_size != Ranks.from_environment().world_size
    elsewhere = planned and run.config.training.device != "cpu"
    estimator, room = Estimator(run, sketch.model, elsewhere), _room(run)
    if name := run.config.training.automatic_size:
        size, reason = _choose(estimator, sketch.data, name, room)
        run, lines = _sized(run, name, size), [*lines, reason]
    try:
        if planned:  # this machine's memory and speed say nothing about those ranks
            return [
                *lines,
                _planned_memory(estimator, build_sampler(run, sketch.data), "accelerators" if elsewhere else "ranks"),
            ]
        found = _estimate(run, estimator, sketch.data, room)
    except CannotEstimate as error:
        return [*sketch.facts, f"No estimate of memory or time, as {error}"]
    seconds, steps = found.step_seconds, found.steps
    lines.append(f"Estimated memory: {found.memory}, for rows of up to {found.longest_row:,} tokens")
    if found.need > room:
        lines.append(f"That does not fit. {MEMORY_ADVICE}")
    lines.append(f"Estimated time, less validation and saving: {seconds:,.2f} s a step")
    if run.config.training.steps or not sketch.assumption:
        lines[-1] += f", and {timedelta(seconds=round(seconds * steps))} for {steps:,} steps"
    return lines


def estimate(run: Run, sketch: Sketch) -> Estimate:
    """For rows whose size is a number. Raises CannotEstimate if the model cannot run without data."""
    return _estimate(run, Estimator(run, sketch.model), sketch.data, _room(run))


def _estimate(run: Run, estimator: Estimator, data: TrainingData, room: int) -> Estimate:
    plan = build_sampler(run, data)
    rows = surveyed_rows(plan, Progress())
    tokens = np.array([plan.lengths[row].sum() for row in rows])
    typical = int(np.abs(tokens - tokens.mean()).argmin())
    need, cost = estimator.peak(plan, rows), estimator.cost(plan, rows[typical].tolist())
    seconds, samples = estimator.step_seconds(cost), plan.epoch_size / plan.count_steps(SamplerState(), 1)
    return Estimate(need, room, int(tokens[-1]), seconds, total_steps(plan, Progress()), samples)


def _planned_memory(estimator: Estimator, plan: GlobalBatchSampler, kind: str) -> str:
    rows, ranks = surveyed_rows(plan, Progress()), estimator.run.topology.world_size
    return (
        f"Estimated memory: about {estimator.peak(plan, rows) / 1e9:,.2f} GB on each of {ranks:,} {kind}, "
        f"{estimator.lasting / 1e9:,.2f} GB of it weights and optimizer state, "
        f"for rows of up to {plan.lengths[rows[-1]].sum():,} tokens"
    )


def _choose(estimator: Estimator, data: TrainingData, name: str, room: int) -> tuple[int, str]:
    """The largest size that fits and suits the corpus, and a sentence that says so."""
    run, by_count = estimator.run, name == "micro_batch_size"
    sources = [*data.train.values(), *data.validation.values()]
    least = 1 if by_count else max(int(source.lengths.max()) for source in sources)
    plan = build_sampler(_sized(run, name, least), data)
    slots = run.topology.replicas * run.config.training.gradient_accumulation_steps
    samples = max(SMALL_UPDATE, plan.epoch_size / STEPS_PER_EPOCH) / slots
    most = max(least, int(samples if by_count else samples * plan.lengths.mean()))
    needs: dict[int, int] = {}

    def need(size: int) -> int:
        sized = build_sampler(_sized(run, name, size), data)
        needs[size] = estimator.peak(sized, surveyed_rows(sized, Progress()))
        return needs[size]

    try:
        size = largest_within(need, least, most, USABLE_SHARE * room)
    except CannotEstimate as error:
        raise UserError(f"{flag('training', name)} cannot be auto, as {error}. Give a number.") from error
    if needs[size] > room:
        raise UserError(
            f"{flag('training', name)} auto finds no size that fits: even the longest sample alone needs "
            f"{_against(needs[size], room)}. Try --training.recompute, --lora.enabled or shorter samples."
        )
    plan = build_sampler(_sized(run, name, size), data)
    steps = plan.count_steps(SamplerState(), 1)
    limit = "Larger rows would leave an epoch too few steps" if size == most else "Larger rows would not be safe"
    return size, (
        f"{flag('training', name)} auto is {size:,}, which needs {_against(needs[size], room)}. {limit}. "
        f"An epoch is {steps:,} update{'s' * (steps > 1)} of about {plan.epoch_size / steps:,.0f} samples"
    )


def largest_within(need: Callable[[int], int], least: int, most: int, limit: float) -> int:
    """Nearly the largest size whose need is within the limit, or `least`. Each call of `need` takes seconds, and more
    for large sizes, so this grows from below and follows the line through the last two."""
    low, low_need = least, need(least)
    high = most + 1  # the smallest size that is known to be too much
    size = min(most, 4 * least)
    while low < size < high and low_need <= limit:
        wanted = need(size)
        slope = max(1e-9, (wanted - low_need) / (size - low))
        guess = math.floor(min(low + (limit - low_need) / slope, 8 * size))
        if wanted <= limit:
            low, low_need = size, wanted
        else:
            high = size
        size = guess if guess < high else most if high > most else (low + high) // 2
        if size < most and size < 1.03 * low:
            break
    return low


def _sized(run: Run, name: str, size: int) -> Run:
    changes: dict[str, Any] = {name: size}
    config = replace(run.config, training=replace(run.config.training, **changes))
    return replace(run, config=config, engine=choose_engine(config, run.topology.world_size, run.precision))


def _room(run: Run) -> int:
    return held_memory(run.device) + free_memory(run.device, Ranks.from_environment().local_size)


def _against(need: int, room: int) -> str:
    return f"about {need / 1e9:,.2f} GB a rank, of {room / 1e9:,.2f} GB at hand"
