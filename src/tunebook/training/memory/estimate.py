"""A rank's memory and a step's time, from a traced pass and from what each engine keeps."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tunebook.data.packing import pack
from tunebook.data.sampler import GlobalBatchSampler
from tunebook.device.memory import held_memory
from tunebook.device.runtime import dtype_of
from tunebook.errors import first_line
from tunebook.training.checkpoints import Progress
from tunebook.training.chunked_forward import pass_numbers, split_into_chunks
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import split_parameters
from tunebook.training.memory.tracing import PassCost, Tracer

_MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0}
_SURVEYED_STEPS = 2000
_HOST_SLACK, _DEVICE_SLACK = 1.3, 1.1
"""Rows of changing length leave holes between the activations that come and go."""
_HOST_LIBRARIES = 150e6
"""Code and buffers that a process on CPU first touches as it trains."""
_LAUNCH_SECONDS = 15e-6
"""What the host takes to start an operation. An accelerator cannot go faster than that."""


class CannotEstimate(Exception):
    """The model's code depends on its values, or uses an operator that cannot be traced."""


class Estimator:
    def __init__(self, run: Run, model: Any, elsewhere: bool = False) -> None:
        """`model` is as the Trainer gets it, with its weights loaded or on the meta device. With `elsewhere`, memory
        is that of an accelerator that this machine need not have."""
        self.run, self.model = run, model
        self._on_host = run.device.type == "cpu" and not elsewhere
        tensors = dict.fromkeys((*model.parameters(), *model.buffers()))
        self.trained = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
        self.frozen = sum(tensor.numel() for tensor in tensors) - self.trained
        loaded = sum(tensor.nbytes for tensor in tensors if tensor.device.type == run.device.type)
        self._others = 0 if elsewhere else max(0, held_memory(run.device) - loaded) + _HOST_LIBRARIES * self._on_host
        # The other experts of this rank's group. What ZeRO shards over all ranks is of the whole model.
        absent = [(p.numel() * (run.topology.expert_degree - 1), p.requires_grad) for p in split_parameters(model)]
        self._absent, self._absent_trained = sum(n for n, _ in absent), sum(n for n, trained in absent if trained)
        # DeepSpeed and FSDP2 compute with 16-bit copies of the weights. The others cast them as they go.
        self._autocast = run.precision != "fp32" and run.engine.name in ("single", "ddp")
        self._width = 4 if self._autocast else dtype_of(run.precision).itemsize

    def peak(self, plan: GlobalBatchSampler, rows: Sequence[np.ndarray]) -> int:
        """A rank's peak in bytes over these rows of the plan."""
        return max(self.memory(self.cost(plan, row.tolist())) for row in heaviest_rows(self.model, plan.lengths, rows))

    def memory(self, cost: PassCost) -> int:
        """A rank's peak in bytes, when its largest row has this cost."""
        run, team = self.run, self.run.topology.tensor_degree
        lasting, gradients, updating = self._engine_bytes()
        on_host, present = self._on_host, gradients
        if run.config.training.gradient_accumulation_steps == 1 and run.engine.name in ("single", "ddp", "zero0"):
            present = (cost.peak_with_gradients - cost.peak) / team  # they arrive as the activations go
        in_pass = (_HOST_SLACK if on_host else _DEVICE_SLACK) * cost.peak / team + present
        # The host's heap cannot fit an engine's flat buffers into the holes that the activations leave.
        changing = max(in_pass, gradients) + updating if on_host else max(in_pass, gradients + updating)
        return int(self._others + lasting + changing)

    @property
    def lasting(self) -> int:
        """Of a rank's bytes, those of weights and optimizer state."""
        return int(self._engine_bytes()[0])

    def most_memory(self, tokens: int) -> int:
        """Far above `memory` for a row of this size, but known at once: as if each linear layer kept its input and
        output four times over."""
        layers = (module for module in self.model.modules() if isinstance(module, torch.nn.Linear))
        size = tokens * 16 * sum(layer.in_features + layer.out_features for layer in layers)
        # And as if every expert got every token.
        size += tokens * 16 * sum(len(p) * sum(p.shape[1:]) for p in self.model.parameters() if p.ndim == 3)
        return self.memory(PassCost(size, size + 4 * self.trained))

    def step_seconds(self, cost: PassCost) -> float:
        """For rows of this cost, at the rates that the device shows now, without the traffic between ranks."""
        run, training = self.run, self.run.config.training
        flop_rate, byte_rate = _rates(run.device, dtype_of(run.precision))
        working = (cost.flops / flop_rate + (cost.traffic + 12 * self.trained) / byte_rate) / run.topology.tensor_degree
        starting = cost.operations * _LAUNCH_SECONDS
        one_pass = working + starting if run.device.type == "cpu" else max(working, starting)
        update = 4 * self.trained * (6 + 2 * _MOMENTS[run.config.optimizer.name]) / byte_rate
        return training.gradient_accumulation_steps * one_pass + update

    def cost(self, plan: GlobalBatchSampler, row: Sequence[int]) -> PassCost:
        """Of a pass over these samples of the plan."""
        rng = np.random.default_rng(0)
        samples = [source.build(index, rng) for source, index in map(plan.locate, row)]
        passes = split_into_chunks(self.model, pack(samples))
        sizes = [inputs["labels"].shape[1] for inputs in passes]
        inputs = passes[sizes.index(max(sizes))]
        try:
            cost = self._tracer.trace(inputs)
        except (RuntimeError, NotImplementedError, TypeError, AssertionError) as error:
            raise CannotEstimate(f"this model cannot be run without data: {first_line(error)}") from error
        if len(passes) > 1:  # the later ones begin with every gradient in place
            times, peak = sum(sizes) / max(sizes), cost.peak + self._width * self.trained
            return PassCost(cost.peak, peak, cost.flops * times, cost.traffic * times, cost.operations * len(passes))
        parts = self.run.topology.context_degree
        gradients = cost.peak_with_gradients - cost.peak if parts == 1 else self._width * self.trained
        peak = cost.peak // parts
        return PassCost(peak, peak + gradients, cost.flops / parts, cost.traffic / parts, cost.operations)

    @functools.cached_property
    def _tracer(self) -> Tracer:
        run = self.run
        return Tracer(self.model, run.device, dtype_of(run.precision), self._autocast, run.config.training.recompute)

    def _engine_bytes(self) -> tuple[float, float, float]:
        """What the engine always holds; the gradients; and what it needs beside them to update or to save."""
        run, width, engine = self.run, self._width, self.run.engine.name
        on_host, team = self._on_host, run.topology.tensor_degree
        trained, weights = self.trained / team, (self.trained + self.frozen) / team
        zero = (run.engine.deepspeed or {}).get("zero_optimization", {})

        def offloads(what: str) -> bool:
            return not on_host and (zero.get(f"offload_{what}") or {}).get("device", "none") != "none"

        def elements(key: str, default: float) -> float:
            return zero[key] if isinstance(zero.get(key), int | float) else default

        swapped = offloads("optimizer") or (run.config.training.swap_optimizer and not on_host)
        moments = 0 if swapped else 4 * _MOMENTS[run.config.optimizer.name] * trained
        if engine in ("single", "ddp"):
            return 4 * weights + moments + 4 * trained * (engine == "ddp"), 4 * trained, 0
        if engine == "zero0":
            masters = 4 * trained * (width == 2)
            return width * weights + masters + moments, width * trained, masters + width * trained

        shards = run.engine.shard_degree if engine == "fsdp2" else run.topology.world_size // team
        all_trained, all_weights = trained + self._absent_trained, weights + self._absent
        gathered = 4 * all_trained * on_host  # the first rank, to write a checkpoint
        largest = max(parameter.numel() for parameter in self.model.parameters())
        if engine == "fsdp2":
            return (4 * weights + moments) / shards + 2 * width * largest, 4 * trained / shards, gathered
        masters = 0 if swapped else 4 * all_trained / shards
        bucket = width * elements("reduce_bucket_size", 5e8)
        if on_host:  # it backs only the pages that are used, but gloo works on a copy
            bucket = 2 * min(bucket, width * trained)
        lasting = masters + moments * all_trained / max(1, trained) / shards
        share = 0 if swapped else width * all_trained / shards
        if engine == "zero3":
            whole = min(weights, largest + elements("stage3_max_live_parameters", 1e9))
            lasting += width * (whole + (0 if offloads("param") else all_weights / shards)) + share + bucket
            return lasting, 0, max(masters, gathered)
        gradients = (width * trained if engine == "zero1" else share) + 2 * bucket
        return lasting + width * weights, gradients, max(masters + share, gathered)


def heaviest_rows(model: Any, lengths: np.ndarray, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The longest pass sets the peak, and need not be in the longest row. Rows of one pass and of several each have
    their own heaviest, as only the latter are sure to hold every gradient."""
    heaviest: dict[bool, tuple[float, np.ndarray]] = {}
    for row in rows:
        sizes = np.bincount(pass_numbers(model, lengths[row]), lengths[row])
        split = bool(np.count_nonzero(sizes) > 1)
        if split not in heaviest or sizes.max() >= heaviest[split][0]:
            heaviest[split] = sizes.max(), row
    return [row for _, row in heaviest.values()]


def surveyed_rows(plan: GlobalBatchSampler, progress: Progress) -> list[np.ndarray]:
    """The samples in each row of the coming steps, from the smallest row to the largest."""
    training, rows = plan.training, []
    for number, step in enumerate(plan.steps(progress.position), 1):
        rows += [plan.order(step.epoch)[row] for row in step.rows if len(row)]
        if progress.step + number >= (training.steps or math.inf):
            break
        if plan.epochs_at(step.end) >= (training.epochs or math.inf):
            break
        if number == _SURVEYED_STEPS:
            if training.samples_per_batch and (plan.loader.sort_window or not plan.loader.shuffle):
                rows.append(np.argsort(plan.lengths)[-training.samples_per_batch :])  # they may come together later
            break
    return sorted(rows, key=lambda row: plan.lengths[row].sum())


@functools.cache
def _rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """FLOPs a second in a product, and bytes a second in a copy."""
    size = 768 if device.type == "cpu" else 4096
    left, right, out = torch.rand(3, size, size, device=device).to(dtype)
    source, target = torch.ones(2, 16 * size * size, device=device)
    product, copy = _best(lambda: torch.mm(left, right, out=out), device), _best(lambda: target.copy_(source), device)
    return 2 * size**3 / product, 2 * source.nbytes / copy


def _best(action: Callable[[], object], device: torch.device) -> float:
    best, wait = math.inf, torch.get_device_module(device).synchronize
    for _ in range(5):
        wait()
        start = time.perf_counter()
        action()
        wait()
        best = min(best, time.perf_counter() - start)
        if best > 0.5 and device.type == "cpu":  # as in emulated bf16
            break
    return best
