"""Fitting a run into the available memory: the batch size `auto`, the joining of micro-batches on an accelerator, and
the check before training on CPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import psutil

from tunebook.config.base import flag
from tunebook.config.engine import choose_engine
from tunebook.config.launcher import Ranks
from tunebook.config.yaml_io import read_document
from tunebook.data.sampler import GlobalBatchSampler, SamplerState, build_sampler
from tunebook.data.samples import TrainingData
from tunebook.device.memory import free_memory, held_memory
from tunebook.errors import UserError, first_line
from tunebook.training.checkpoints import CONFIG, Progress
from tunebook.training.context import MEMORY_ADVICE, Run
from tunebook.training.memory.estimate import CannotEstimate, Estimator, upcoming_batches
from tunebook.utils.console import log_info, warn

USABLE_SHARE = 0.85
"""The share of the available memory that `auto` plans to use. The rest is for the estimate's error."""
STEPS_PER_EPOCH, SMALL_UPDATE = 32, 16
"""`auto` leaves an epoch this many steps, unless an update would then have fewer than this many samples."""
JOINED_SHARE, JOINED_TOKENS = 0.7, 32_768
"""Micro-batches are joined within this share of the memory, which is low as nobody asked for the risk. A pass of this
many tokens keeps any card busy."""
OOM_REFUSAL_RATIO = 1.25
"""A run is refused, not only warned, when its estimate is this many times the available memory."""


def resolve_auto_batch_size(run: Run, model: Any, data: TrainingData) -> Run:
    """Return `run` with a number in place of `auto`. The first rank chooses it, for the rank with the least memory."""
    if (name := run.config.training.automatic_size) is None:
        return run
    if run.resume and isinstance(size := read_document(run.resume.path / CONFIG)["training"].get(name), int):
        log_info(f"{flag('training', name)} auto is {size:,}, as in {run.resume.path.name}")
        return with_batch_size(run, name, size)
    available_bytes = min(run.topology.all_gather_object(available_memory(run)))
    size, reason = run.topology.on_main(lambda: choose_batch_size(Estimator(run, model), data, name, available_bytes))
    log_info(reason)
    return with_batch_size(run, name, size)


def join_micro_batches(run: Run, model: Any, sampler: GlobalBatchSampler, progress: Progress) -> GlobalBatchSampler:
    """Join each step's micro-batches into as few passes as fit, if the model asks for that. All ranks get the same
    number, as most engines need."""
    if sampler.passes == 1 or not getattr(model, "joins_micro_batches", False):
        return sampler
    available_bytes = min(run.topology.all_gather_object(available_memory(run)))
    passes = run.topology.on_main(lambda: fewest_passes(Estimator(run, model), sampler, progress, available_bytes))
    if passes < sampler.passes:
        log_info(
            f"A step's {sampler.passes} micro-batches run as {passes} pass{'es' * (passes > 1)}, with the same update. "
            "--model.pass-tokens 0 keeps them apart, in less memory."
        )
    return sampler.joined(passes)


@contextlib.contextmanager
def explaining_joined_passes(sampler: GlobalBatchSampler) -> Iterator[None]:
    """Give the remedy if joined micro-batches do not fit. The usual one fails, as smaller ones are joined again."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) or sampler.passes == sampler.training.gradient_accumulation_steps:
            raise
        raise UserError(
            f"the memory ran out ({first_line(error)}). This run joins a step's micro-batches: "
            "add --model.pass-tokens 0 to keep them apart. The run resumes with it."
        ) from error


def fewest_passes(estimator: Estimator, sampler: GlobalBatchSampler, progress: Progress, available_bytes: int) -> int:
    """Count the passes that a step's micro-batches can safely be joined into."""
    count, limit = sampler.passes, JOINED_SHARE * available_bytes
    if count == 1 or not getattr(estimator.model, "joins_micro_batches", False):
        return count
    longest = int(sampler.lengths[upcoming_batches(sampler, progress)[-1]].sum())
    if (most := min(count, JOINED_TOKENS // longest)) < 2:
        return count

    @functools.cache
    def peak_bytes(together: int) -> int:
        candidate = sampler.joined(math.ceil(count / together))
        return estimator.peak(candidate, upcoming_batches(candidate, progress))

    with contextlib.suppress(CannotEstimate):
        return math.ceil(count / (most if peak_bytes(most) <= limit else largest_within(peak_bytes, 1, most, limit)))
    return count


def check_host_memory(run: Run, model: Any, sampler: GlobalBatchSampler, progress: Progress, steps: int) -> None:
    """Refuse or warn of a CPU run that would not fit. A full accelerator raises an error, but on the host the kernel
    kills the process without a word."""
    if run.device.type != "cpu" or steps <= progress.step:
        return
    available_bytes = min(run.topology.all_gather_object(available_memory(run)))

    def check() -> None:
        estimator, batches = Estimator(run, model), upcoming_batches(sampler, progress)
        if estimator.upper_bound(tokens := int(sampler.lengths[batches[-1]].sum())) < available_bytes:
            return
        with contextlib.suppress(CannotEstimate):
            peak_bytes = estimator.peak(sampler, batches)
            memory = describe_memory(peak_bytes, available_bytes)
            message = f"micro-batches of up to {tokens:,} tokens need {memory}. {MEMORY_ADVICE}"
            if peak_bytes > OOM_REFUSAL_RATIO * (available_bytes + psutil.swap_memory().free):
                raise UserError(f"the memory would run out: {message}")
            if peak_bytes > available_bytes:
                warn(f"the memory may run out, and the system would then kill this run: {message}")

    run.topology.on_main(check)


def choose_batch_size(estimator: Estimator, data: TrainingData, name: str, available_bytes: int) -> tuple[int, str]:
    """Find the largest size that fits and suits the corpus. Return it with a sentence that says why."""
    run, by_count = estimator.run, name == "micro_batch_size"
    sources = [*data.train.values(), *data.validation.values()]
    least = 1 if by_count else max(int(source.lengths.max()) for source in sources)

    def sampler_for(size: int) -> GlobalBatchSampler:
        return build_sampler(with_batch_size(run, name, size).config, data, run.topology.replicas)

    sampler = sampler_for(least)
    slots = run.topology.replicas * run.config.training.gradient_accumulation_steps
    samples = max(SMALL_UPDATE, sampler.epoch_size / STEPS_PER_EPOCH) / slots
    most = max(least, int(samples if by_count else samples * sampler.lengths.mean()))

    @functools.cache
    def peak_bytes(size: int) -> int:
        candidate = sampler_for(size)
        return estimator.peak(candidate, upcoming_batches(candidate, Progress()))

    try:
        size = largest_within(peak_bytes, least, most, USABLE_SHARE * available_bytes)
    except CannotEstimate as error:
        raise UserError(f"{flag('training', name)} cannot be auto, as {error}. Give a number.") from error
    memory = describe_memory(peak_bytes(size), available_bytes)
    if peak_bytes(size) > available_bytes:
        raise UserError(
            f"{flag('training', name)} auto finds no size that fits: even the longest sample alone needs "
            f"{memory}. Try --training.recompute, --lora.enabled or shorter samples."
        )
    sampler = sampler_for(size)
    steps = sampler.count_steps(SamplerState(), 1)
    limit = "would leave an epoch too few steps" if size == most else "would not be safe"
    return size, (
        f"{flag('training', name)} auto is {size:,}, which needs {memory}. Larger micro-batches {limit}. "
        f"An epoch is {steps:,} update{'s' * (steps > 1)} of about {sampler.epoch_size / steps:,.0f} samples"
    )


def largest_within(peak_bytes: Callable[[int], int], least: int, most: int, limit: float) -> int:
    """Find nearly the largest size whose peak is within the limit, or else `least`. Each call of `peak_bytes` takes
    seconds, and more for large sizes, so this starts low and extrapolates from the last two."""
    low, low_bytes = least, peak_bytes(least)
    high = most + 1  # the smallest size that is known to be too much
    size = min(most, 4 * least)
    while low < size < high and low_bytes <= limit:
        size_bytes = peak_bytes(size)
        slope = max(1e-9, (size_bytes - low_bytes) / (size - low))
        guess = math.floor(min(low + (limit - low_bytes) / slope, 8 * size))
        if size_bytes <= limit:
            low, low_bytes = size, size_bytes
        else:
            high = size
        size = guess if guess < high else most if high > most else (low + high) // 2
        if size < most and size < 1.03 * low:
            break
    return low


def with_batch_size(run: Run, name: str, size: int) -> Run:
    changes: dict[str, Any] = {name: size}
    config = replace(run.config, training=replace(run.config.training, **changes))
    return replace(run, config=config, engine=choose_engine(config, run.topology.world_size, run.precision))


def available_memory(run: Run) -> int:
    """Measure the bytes that this rank holds or could still get."""
    return held_memory(run.device) + free_memory(run.device, Ranks.from_environment().local_size)


def describe_memory(peak_bytes: int, available_bytes: int) -> str:
    return f"about {peak_bytes / 1e9:,.2f} GB a rank, of {available_bytes / 1e9:,.2f} GB available"
