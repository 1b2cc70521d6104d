"""A rank's memory and a step's time, from what each engine keeps and from a traced forward and backward pass.

The trace runs the model's own code on tensors that hold no data.
"""

import copy
import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tunebook.data.packing import pack
from tunebook.data.sampler import GlobalBatchSampler
from tunebook.device.memory import held_memory
from tunebook.device.runtime import dtype_of
from tunebook.errors import first_line
from tunebook.training.checkpoints import Progress
from tunebook.training.chunked_forward import chunk_numbers, split_into_chunks
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import split_parameters

_MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0}
_STEPS_LOOKED_AHEAD = 2000
_HOST_SLACK, _DEVICE_SLACK = 1.3, 1.1
"""Micro-batches of changing length leave holes between the activations that come and go."""
_HOST_LIBRARIES = 150e6
"""Code and buffers that a process on CPU first touches as it trains."""
_LAUNCH_SECONDS = 15e-6
"""What the host takes to start an operation. An accelerator cannot go faster than that."""
_ATEN = torch.ops.aten
_FACTORIES = _ATEN.empty.memory_format, _ATEN.zeros.default, _ATEN.ones.default, _ATEN.full.default
_MATMULS = {_ATEN.mm: 0, _ATEN.addmm: 1, _ATEN.addmm_: 1}
"""The place of the left factor. torch's own count leaves out their in-place forms."""


@dataclass
class PassCost:
    peak: int = 0
    """Bytes of activations and temporaries at their most."""
    peak_with_gradients: int = 0
    """The same, with each gradient kept from the moment that it is made."""
    flops: float = 0
    """In matmuls."""
    traffic: float = 0
    """Bytes that all other operations read and write."""
    operations: int = 0


class CannotEstimate(Exception):
    """The model's code depends on its values, or uses an operator that cannot be traced."""


class Estimator:
    def __init__(self, run: Run, model: Any, on_accelerator: bool = False) -> None:
        """Take `model` as the Trainer gets it, loaded or on the meta device. With `on_accelerator`, estimate for an
        accelerator that this machine need not have."""
        self.run, self.model = run, model
        self._on_host = run.device.type == "cpu" and not on_accelerator
        tensors = dict.fromkeys((*model.parameters(), *model.buffers()))
        self.trained = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
        self.frozen = sum(tensor.numel() for tensor in tensors) - self.trained
        loaded = sum(tensor.nbytes for tensor in tensors if tensor.device.type == run.device.type)
        libraries = _HOST_LIBRARIES if self._on_host else 0
        self._others = 0 if on_accelerator else max(0, held_memory(run.device) - loaded) + libraries
        # The other experts of this rank's group. What ZeRO shards over all ranks is of the whole model.
        absent = [(p.numel() * (run.topology.expert_degree - 1), p.requires_grad) for p in split_parameters(model)]
        self._absent, self._absent_trained = sum(n for n, _ in absent), sum(n for n, trained in absent if trained)
        # DeepSpeed and FSDP2 compute with 16-bit copies of the weights. The others cast them as they go.
        self._autocast = run.precision != "fp32" and run.engine.name in ("single", "ddp")
        self._width = 4 if self._autocast else dtype_of(run.precision).itemsize

    def peak(self, sampler: GlobalBatchSampler, batches: Sequence[np.ndarray]) -> int:
        """Estimate a rank's peak in bytes over these micro-batches of the sampler."""
        return max(
            self.memory(self.cost(sampler, batch.tolist()))
            for batch in heaviest_batches(self.model, sampler.lengths, batches)
        )

    def memory(self, cost: PassCost) -> int:
        """Estimate a rank's peak in bytes, when its largest micro-batch has this cost."""
        run, tensor_degree = self.run, self.run.topology.tensor_degree
        persistent_bytes, gradients, updating = self._engine_bytes()
        on_host, present = self._on_host, gradients
        if run.config.training.gradient_accumulation_steps == 1 and run.engine.name in ("single", "ddp", "zero0"):
            present = (cost.peak_with_gradients - cost.peak) / tensor_degree  # they arrive as the activations go
        in_pass = (_HOST_SLACK if on_host else _DEVICE_SLACK) * cost.peak / tensor_degree + present
        # The host's heap cannot fit an engine's flat buffers into the holes that the activations leave.
        changing = max(in_pass, gradients) + updating if on_host else max(in_pass, gradients + updating)
        return int(self._others + persistent_bytes + changing)

    @property
    def persistent_bytes(self) -> int:
        """Count a rank's bytes of weights and optimizer state."""
        return int(self._engine_bytes()[0])

    def upper_bound(self, tokens: int) -> int:
        """Give a quick bound, far above `memory`, for a micro-batch of this size: as if each linear layer kept its
        input and output four times over."""
        layers = (module for module in self.model.modules() if isinstance(module, torch.nn.Linear))
        size = tokens * 16 * sum(layer.in_features + layer.out_features for layer in layers)
        # And as if every expert got every token.
        size += tokens * 16 * sum(len(p) * sum(p.shape[1:]) for p in self.model.parameters() if p.ndim == 3)
        return self.memory(PassCost(size, size + 4 * self.trained))

    def step_seconds(self, cost: PassCost, passes: int) -> float:
        """Estimate the time of a step with `passes` of this cost, at the device's present speed and without the traffic
        between ranks."""
        run = self.run
        flop_rate, byte_rate = _measure_throughput(run.device, dtype_of(run.precision))
        working = (cost.flops / flop_rate + (cost.traffic + 12 * self.trained) / byte_rate) / run.topology.tensor_degree
        starting = cost.operations * _LAUNCH_SECONDS
        one_pass = working + starting if run.device.type == "cpu" else max(working, starting)
        update = 4 * self.trained * (6 + 2 * _MOMENTS[run.config.optimizer.name]) / byte_rate
        return passes * one_pass + update

    def cost(self, sampler: GlobalBatchSampler, batch: Sequence[int]) -> PassCost:
        """Trace a forward and backward pass over these samples of the sampler."""
        rng = np.random.default_rng(0)
        samples = [source.build(index, rng) for source, index in map(sampler.locate, batch)]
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
    def _tracer(self) -> "Tracer":
        run = self.run
        return Tracer(self.model, run.device, dtype_of(run.precision), self._autocast, run.config.training.recompute)

    def _engine_bytes(self) -> tuple[float, float, float]:
        """Count what the engine always holds, the gradients, and what it needs beside them to update or to save."""
        run, width, engine = self.run, self._width, self.run.engine.name
        on_host, tensor_degree = self._on_host, run.topology.tensor_degree
        trained, weights = self.trained / tensor_degree, (self.trained + self.frozen) / tensor_degree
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

        shards = run.engine.shard_degree if engine == "fsdp2" else run.topology.world_size // tensor_degree
        all_trained, all_weights = trained + self._absent_trained, weights + self._absent
        gathered = 4 * all_trained * on_host  # the first rank, to write a checkpoint
        largest = max(parameter.numel() for parameter in self.model.parameters())
        if engine == "fsdp2":
            return (4 * weights + moments) / shards + 2 * width * largest, 4 * trained / shards, gathered
        masters = 0 if swapped else 4 * all_trained / shards
        bucket = width * elements("reduce_bucket_size", 5e8)
        if on_host:  # it backs only the pages that are used, but gloo works on a copy
            bucket = 2 * min(bucket, width * trained)
        persistent_bytes = masters + moments * all_trained / max(1, trained) / shards
        share = 0 if swapped else width * all_trained / shards
        if engine == "zero3":
            whole = min(weights, largest + elements("stage3_max_live_parameters", 1e9))
            persistent_bytes += width * (whole + (0 if offloads("param") else all_weights / shards)) + share + bucket
            return persistent_bytes, 0, max(masters, gathered)
        gradients = (width * trained if engine == "zero1" else share) + 2 * bucket
        return persistent_bytes + width * weights, gradients, max(masters + share, gathered)


def heaviest_batches(model: Any, lengths: np.ndarray, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pick the micro-batches that may set the peak. The longest chunk does, and it need not be in the longest
    micro-batch. Those of one chunk and of several each give one, as only the latter are sure to hold every gradient."""
    heaviest: dict[bool, tuple[float, np.ndarray]] = {}
    for batch in {lengths[batch].tobytes(): batch for batch in batches}.values():  # a cluster's text repeats them
        sizes = np.bincount(chunk_numbers(model, lengths[batch]), lengths[batch])
        split = bool(np.count_nonzero(sizes) > 1)
        if split not in heaviest or sizes.max() >= heaviest[split][0]:
            heaviest[split] = sizes.max(), batch
    return [batch for _, batch in heaviest.values()]


def upcoming_batches(sampler: GlobalBatchSampler, progress: Progress) -> list[np.ndarray]:
    """List the samples in each micro-batch of the coming steps, from the smallest micro-batch to the largest."""
    training, batches = sampler.training, []
    for number, step in enumerate(sampler.steps(progress.position), 1):
        batches += [sampler.order(step.epoch)[batch] for batch in step.micro_batches if len(batch)]
        if progress.step + number >= (training.steps or math.inf):
            break
        if sampler.epochs_at(step.end) >= (training.epochs or math.inf):
            break
        if number == _STEPS_LOOKED_AHEAD:
            if training.samples_per_batch and (sampler.loader.sort_window or not sampler.loader.shuffle):
                # The longest samples may come together later.
                count = training.samples_per_batch * math.ceil(training.gradient_accumulation_steps / sampler.passes)
                batches.append(np.argsort(sampler.lengths)[-count:])
            break
    return sorted(batches, key=lambda batch: sampler.lengths[batch].sum())


@functools.cache
def _measure_throughput(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measure the FLOPs a second of a matmul, and the bytes a second of a copy."""
    size = 768 if device.type == "cpu" else 4096
    left, right, out = torch.rand(3, size, size, device=device).to(dtype)
    source, target = torch.ones(2, 16 * size * size, device=device)
    flop_rate = 2 * size**3 / _best_seconds(lambda: torch.mm(left, right, out=out), device)
    return flop_rate, 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


def _best_seconds(action: Callable[[], object], device: torch.device) -> float:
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


class Tracer:
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, autocast: bool, recompute: bool = False
    ) -> None:
        """Copy `model`, even from the meta device, with fake tensors. With `autocast` its weights stay in fp32."""
        self.device, self.dtype, self.autocast = device, dtype, autocast
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        loose = [x for module in model.modules() for x in vars(module).values() if isinstance(x, torch.Tensor)]
        self._fakes = {id(x): self._make_fake(x) for x in (*model.parameters(), *model.buffers(), *loose)}
        self.model = copy.deepcopy(model, dict(self._fakes)).train()
        if recompute:
            self.model.activation_checkpointing_enable()

    def trace(self, inputs: dict[str, Any]) -> PassCost:
        """Measure one forward and backward pass. `inputs` stay real, so a model may read their values."""
        inputs = inputs | {k: x.to(self.device, self._dtype_for(x)) for k, x in inputs.items() if torch.is_tensor(x)}
        meter = _Meter(self._fake, [*self._fakes.values(), *_tensors(inputs)])
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        hooks = [parameter.register_post_accumulate_grad_hook(meter.take_gradient) for parameter in trained]
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"), torch.enable_grad(), meter:
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocast):
                loss = self.model(**inputs, num_items_in_batch=1).loss
            loss.backward()
        for hook in hooks:
            hook.remove()
        return meter.cost

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if tensor.is_floating_point() and not self.autocast else tensor.dtype

    def _make_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._fake:
            fake = torch.empty(tensor.shape, dtype=self._dtype_for(tensor), device=self.device)
            return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake


class _Meter(TorchDispatchMode):
    """Sees each operation, and counts its results for as long as their storage lives."""

    def __init__(self, fake: FakeTensorMode, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.fake, self.cost = fake, PassCost()
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._live = self._gradients = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((*args, *kwargs.values()))
        if not inputs and func in _FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point:
            with self.fake:  # a buffer, which could be large
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        outputs, cost = _tensors(result), self.cost
        if func.is_view or not outputs:
            return result
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._known:
                self._known.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        cost.peak = max(cost.peak, self._live)
        cost.peak_with_gradients = max(cost.peak_with_gradients, self._live + self._gradients)
        cost.operations += 1
        if func.overloadpacket in _MATMULS:
            cost.flops += 2 * outputs[0].numel() * args[_MATMULS[func.overloadpacket]].shape[-1]
        elif count := flop_registry.get(func.overloadpacket):
            cost.flops += count(*args, **kwargs, out_val=result)
        else:  # a lookup reads only as much of its table as it writes
            written = sum(tensor.nbytes for tensor in outputs)
            cost.traffic += written + sum(min(tensor.nbytes, written) for tensor in inputs)
        return result

    def take_gradient(self, parameter: torch.Tensor) -> None:
        self._gradients += parameter.nbytes
        parameter.grad = None

    def _release(self, size: int) -> None:
        self._live -= size


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
