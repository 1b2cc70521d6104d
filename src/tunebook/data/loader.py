"""One rank's micro-batches, built and packed."""

import itertools
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tunebook.data.packing import IGNORE, blank, pack
from tunebook.data.sampler import GlobalBatchSampler, SamplerState

INFO = "micro_batch_info"
"""The key of a micro-batch's `MicroBatchInfo`. All its other keys are the model's arguments."""
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True)
class MicroBatchInfo:
    """What a micro-batch holds, before it is split for context parallelism."""

    samples: tuple[int, ...]
    tokens: int
    targets: int
    seconds: float
    end: SamplerState
    """The position after the step that it belongs to."""


class PackedDataset(IterableDataset):
    """One replica's packed micro-batches for a number of steps."""

    def __init__(
        self,
        sampler: GlobalBatchSampler,
        start: SamplerState,
        steps: int,
        replica: int = 0,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        """Start at `start`. `part` of `parts` is this rank's slice of each packed row."""
        self.sampler, self.start, self.steps = sampler, start, steps
        self.replica, self.part, self.parts = replica, part, parts

    def __iter__(self) -> Iterator[dict[str, Any]]:
        sampler, worker = self.sampler, get_worker_info()
        steps = itertools.islice(sampler.steps(self.start), self.steps)
        batches = ((step, places) for step in steps for places in step.micro_batches[self.replica :: sampler.replicas])
        # The loader asks its workers in turn, which puts these strides back in order.
        for step, places in itertools.islice(batches, worker.id, None, worker.num_workers) if worker else batches:
            numbers = sampler.order(step.epoch)[places]
            samples = [self._build(n, step.epoch, p) for n, p in zip(numbers.tolist(), places.tolist(), strict=True)]
            info = MicroBatchInfo(
                samples=tuple(numbers.tolist()),
                tokens=sum(len(sample["labels"]) for sample in samples),
                targets=sum(int(np.count_nonzero(sample["labels"] != IGNORE)) for sample in samples),
                seconds=float(sampler.seconds[numbers].sum()),
                end=step.end,
            )
            yield {**pack(samples or [blank(self._build(0, 0, 0), 2)], self.part, self.parts), INFO: info}

    def _build(self, number: int, epoch: int, place: int) -> dict[str, np.ndarray]:
        source, index = self.sampler.locate(number)
        return source.build(index, np.random.default_rng([self.sampler.training.seed, 1, epoch, place]))


def data_loader(dataset: PackedDataset, device: torch.device) -> Iterator[dict[str, Any]]:
    config = dataset.sampler.loader
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_as_arrays,
        num_workers=config.num_workers,
        prefetch_factor=config.prefetch_factor if config.num_workers else None,
        worker_init_fn=_obey_parent_signals_only,
        generator=torch.Generator(),  # or starting the loader would draw from the one that dropout uses
    )
    pin = config.pin_memory and device.type != "cpu"
    # Workers inherit the mask, so it holds from their first instant and in every thread that a library starts there.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for batch in batches:
        tensors = {name: torch.from_numpy(value) for name, value in batch.items() if isinstance(value, np.ndarray)}
        yield batch | {name: tensor.pin_memory() if pin else tensor for name, tensor in tensors.items()}


def _as_arrays(batch: Any) -> dict[str, Any]:
    """Turn the tensors into arrays. Each tensor would leave a worker through a shared-memory file, which costs more
    than building the batch."""
    return {name: value.numpy() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def _obey_parent_signals_only(_worker: int) -> None:
    """Make a worker ignore stop signals from all but its parent. Terminals and schedulers signal every process, and a
    worker must outlive that, so that the step can be saved."""

    def wait() -> None:
        while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
