"""Runs one side of train_step.py in processes of its own, which pause between steps."""

import os
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from train_step_work import Batch

from tunebook.training.callbacks.metrics import peak_memory

LORA_RANK, LORA_ALPHA, LORA_TARGETS = 16, 32, ("q_proj", "k_proj", "v_proj", "o_proj")
LEARNING_RATE, MAX_GRAD_NORM = 1e-5, 5.0


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    device: str
    precision: str
    threads: int
    accumulation: int
    warm_up: Sequence[Batch] = ()
    batches: Sequence[Batch] = ()
    lora: bool = False
    ranks: int = 1
    cores: Sequence[int] = ()
    """One for each rank to stay on."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Further settings of ours, by their dotted names."""
    time_parts: bool = False
    """Time the model's own work apart, which makes the host wait for an accelerator."""

    def steps(self, batches: Sequence[Batch]) -> int:
        return len(batches) // (self.accumulation * self.ranks)


@dataclass
class Outcome:
    seconds: float = 0
    warm_up_seconds: float = 0
    """With any compilation."""
    model_seconds: float = 0
    """The part of `seconds` in the forward and backward passes, clipping and the update."""
    peak_bytes: int = 0
    estimated_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)


class Clock:
    """Times a side's steps, without the pauses. An accelerator is awaited only around all the timed steps."""

    def __init__(self, job: Job, parent: Connection) -> None:
        self.device, self.parent, self.outcome = torch.device(job.device), parent, Outcome()
        self.first = job.steps(job.warm_up)
        self.last = self.first + job.steps(job.batches)
        self.step = 0

    def now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def start(self) -> None:
        self._started = self.now()

    def end_step(self) -> None:
        self.step += 1
        if self.step == self.first:
            self.outcome.warm_up_seconds = self.now() - self._started
            self.outcome.model_seconds = 0
        elif self.step == self.last or (self.step > self.first and self.device.type == "cpu"):
            self.outcome.seconds += self.now() - self._started
        else:
            return
        self.outcome.peak_bytes = peak_memory(self.device)
        self.parent.send(None)
        self.parent.recv()
        self.start()


Side = Callable[[Job, Clock], None]


def run_job(side: Side, job: Job, context: Any, between_steps: Callable[[], object] = lambda: None) -> Outcome:
    """Run a job. Return the first rank's outcome, with the largest peak of any rank."""
    from accelerate.utils.other import get_free_port

    port, pipes, processes = get_free_port(), [], []
    try:
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=_rank, args=(side, job, rank, port, theirs)))
            processes[-1].start()
            theirs.close()
        while (outcomes := [pipe.recv() for pipe in pipes])[0] is None:
            between_steps()
            for pipe in pipes:
                pipe.send(None)
        for pipe in pipes:
            pipe.send(None)
        for process in processes:
            process.join(10)
    except (EOFError, ConnectionError):
        raise SystemExit(f"{side.__module__} failed. If it gave no reason, the memory ran out: try --layers") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    outcomes[0].peak_bytes = max(outcome.peak_bytes for outcome in outcomes)
    return outcomes[0]


def _rank(side: Side, job: Job, rank: int, port: int, parent: Connection) -> None:
    os.dup2(2, 1)  # stdout is for the result
    os.environ["OMP_NUM_THREADS"] = str(job.threads)
    if job.cores:
        os.sched_setaffinity(0, {job.cores[rank]})
    if job.ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    torch.set_num_threads(job.threads)
    clock = Clock(job, parent)
    side(job, clock)
    parent.send(clock.outcome)
    parent.recv()  # a rank that left early would look lost to the others


@torch.no_grad()
def seed_adapters(model: torch.nn.Module) -> None:
    """Give the adapters the same initial values on both sides, in whichever order each side made them."""
    for name, parameter in model.named_parameters():
        if place := re.search(r"layers\.\d+\..*lora_A", name):
            generator = torch.Generator().manual_seed(zlib.crc32(place[0].encode()))
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
