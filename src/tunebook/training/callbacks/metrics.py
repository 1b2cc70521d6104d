"""What a step measured, and the lines of metrics.jsonl."""

import contextlib
import json
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tunebook.config.sections import RecipeConfig
from tunebook.data.loader import MicroBatchInfo
from tunebook.errors import UserError
from tunebook.training.distributed.topology import Topology
from tunebook.utils.files import write_text

METRICS = "metrics.jsonl"


@dataclass
class StepRecord:
    """The counts, losses and timing of one optimizer step, or of one validation."""

    micro_batches: Sequence[MicroBatchInfo] = ()
    """This rank's micro-batches. The five counts below are those of all ranks."""
    filled_batches: float = 0
    samples: float = 0
    tokens: float = 0
    targets: float = 0
    seconds: float = 0
    losses: list[torch.Tensor] = field(default_factory=list)
    correct: list[torch.Tensor] = field(default_factory=list)
    grad_norm: float | None = None
    lr: float = 0
    started: float = field(default_factory=time.perf_counter)
    wall_seconds: float = 0
    total_loss: float = 0
    total_correct: float = 0
    """NaN if the model counts none."""
    sums: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """A model's own measures, each summed over a pass's samples. Their means over the samples are logged."""
    total_sums: dict[str, float] = field(default_factory=dict)
    means: dict[str, float] = field(default_factory=dict)
    """Measures of the whole step, which every rank knows."""
    _fetched: Any = None
    _arrival: Any = None

    @classmethod
    def start(cls, micro_batches: Sequence[MicroBatchInfo], topology: Topology) -> "StepRecord":
        counts = [
            (bool(batch.samples), len(batch.samples), batch.tokens, batch.targets, batch.seconds)
            for batch in micro_batches
        ]
        totals = topology.all_reduce_sum([sum(column) for column in zip(*counts, strict=True)])
        model_parallel_size = topology.world_size // topology.replicas
        filled_batches, samples, tokens, targets, seconds = (total / model_parallel_size for total in totals)
        return cls(micro_batches, filled_batches, samples, tokens, targets, seconds)

    @property
    def skipped(self) -> bool:
        return self.grad_norm is None or not math.isfinite(self.grad_norm)

    def add(self, output: Any) -> None:
        """Keep a pass's outputs as tensors. Reading their values would make the host wait for the device."""
        self.losses.append(output.loss.detach())
        if (correct := getattr(output, "correct", None)) is not None:
            self.correct.append(correct)
        for name, value in (getattr(output, "sums", None) or {}).items():
            self.sums.setdefault(name, []).append(value.detach())

    def fetch(self, grad_norm: torch.Tensor | None = None) -> None:
        """Start copying the step's numbers to the host. Done before the update, this lets the host log the step and
        build the next one while the device is still updating."""
        norms = [] if grad_norm is None else [grad_norm]
        sums = [torch.stack(values).sum() for values in self.sums.values()]
        values = torch.stack([value.float().reshape(()) for value in (*sums, *self.losses, *self.correct, *norms)])
        self._fetched = values.to("cpu", non_blocking=True)
        if values.device.type != "cpu":
            self._arrival = torch.get_device_module(values.device).Event()
            self._arrival.record()

    def finish(self, topology: Topology, stopping: bool = False) -> bool:
        """Sum the step's numbers over the ranks. The same exchange tells whether any rank is `stopping`."""
        if self._fetched is None:
            self.fetch()
        if self._arrival is not None:
            self._arrival.synchronize()
        values, passes, counts = self._fetched.tolist(), len(self.losses), len(self.correct)
        sums, values = values[: len(self.sums)], values[len(self.sums) :]
        if len(values) > passes + counts:
            self.grad_norm = values.pop()
        loss, correct, stops, *sums = topology.all_reduce_sum(
            [sum(values[:passes]), sum(values[passes:]) if counts else math.nan, stopping, *sums]
        )
        self.total_sums = {name: total / topology.tensor_degree for name, total in zip(self.sums, sums, strict=True)}
        self.total_loss, self.total_correct = loss / topology.tensor_degree, correct / topology.tensor_degree
        return bool(stops)


def summarize_steps(records: Sequence[StepRecord], topology: Topology, steps_left: int) -> dict[str, Any]:
    """Make one line of metrics for these steps. Loss and accuracy are means; the norm is the last step's."""
    wall = sum(record.wall_seconds for record in records)
    line: dict[str, Any] = {}
    if taken := [record for record in records if not record.skipped]:
        losses, correct = zip(*((record.total_loss, record.total_correct) for record in taken), strict=True)
        line = {"loss": sum(losses) / len(taken), "grad_norm": taken[-1].grad_norm}
        if not math.isnan(sum(correct)):
            line["accuracy"] = sum(correct) / sum(record.targets for record in taken)
        samples = sum(record.samples for record in taken)
        line |= {name: sum(record.total_sums[name] for record in taken) / samples for name in taken[0].total_sums}
    for name in dict.fromkeys(name for record in records for name in record.means):
        line[name] = statistics.fmean(record.means[name] for record in records if name in record.means)
    line |= {
        "lr": records[-1].lr,
        "step_seconds": wall / len(records),
        "samples_per_second": sum(record.samples for record in records) / wall,
        "tokens_per_second": sum(record.tokens for record in records) / wall,
    }
    if audio := sum(record.seconds for record in records):
        line["audio_hours_per_hour"] = audio / wall
    return line | {"memory_gb": peak_memory(topology.device) / 1e9, "seconds_left": steps_left * wall / len(records)}


def validation_metrics(records: Mapping[str, StepRecord], config: RecipeConfig, by_source: bool) -> dict[str, float]:
    """Average each source's sums over all sources, and `by_source` over each one too."""
    groups = {"": list(records.values())} | {f"_{name}": [record] for name, record in records.items() if by_source}
    metrics = {}
    for suffix, group in groups.items():
        sums = ([r.total_loss, r.total_correct, r.targets, r.samples] for r in group)
        loss, correct, targets, samples = map(sum, zip(*sums, strict=True))
        metrics[f"loss{suffix}"] = loss / (targets if config.loss.normalize == "token" else samples)
        if config.REPORTS_PERPLEXITY:
            metrics[f"perplexity{suffix}"] = math.exp(min(loss / targets, 700))  # past that, it overflows
        if not math.isnan(correct):
            metrics[f"accuracy{suffix}"] = correct / targets
    for name in groups[""][0].total_sums:
        metrics[name] = sum(r.total_sums[name] for r in groups[""]) / sum(r.samples for r in groups[""])
    return metrics


def peak_memory(device: torch.device) -> int:
    """Measure this rank's peak in bytes: of the device's tensors, or on CPU of the process."""
    if device.type == "cpu":
        # getrusage would count the peak of the process that started this one.
        return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
    return torch.get_device_module(device).max_memory_allocated(device)


def read_metrics(path: Path, last_step: int) -> list[dict[str, Any]]:
    """Read the lines up to a step, without any that a crash has cut off."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (line := json.loads(text))["step"] <= last_step:
                lines.append(line)
    return lines


def write_metrics(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    write_text(path, "".join(map(_json_line, lines)))


def append_metrics(path: Path, line: Mapping[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(_json_line(line))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _json_line(line: Mapping[str, Any]) -> str:
    """Format one line, with null for NaN, which JSON lacks."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}) + "\n"
