"""Whole fp32 weights and optimizer state by name, out of and into whichever engine runs."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tunebook.training import workarounds
from tunebook.training.checkpoints import WEIGHT, Checkpoint, file_name
from tunebook.training.distributed.expert_parallel import gather_experts, held_experts, split_parameters
from tunebook.training.distributed.topology import Topology
from tunebook.training.lora import trained_buffers, trained_parameters
from tunebook.training.optimizers import state_keys
from tunebook.training.subset_embedding import subset_embeddings

Reader = Callable[[str, str], torch.Tensor]
"""(parameter name, key) to the whole tensor."""


def detect_engine(wrapped: torch.nn.Module) -> str:
    """Name the engine that really wraps the model. Several launch modes silently give another than was asked for."""
    if type(wrapped).__name__ == "DeepSpeedEngine":
        engine: Any = wrapped
        return f"zero{int(engine.zero_optimization_stage())}"
    if isinstance(wrapped, FSDPModule):
        return "fsdp2"
    return "ddp" if isinstance(wrapped, DistributedDataParallel) and dist.get_world_size() > 1 else "single"


class EngineState:
    """The weights and optimizer state of an engine whose optimizer holds one tensor per parameter. Every rank must make
    the same calls."""

    def __init__(self, model: torch.nn.Module, shapes: Mapping[str, torch.Size], optimizer: Any) -> None:
        """Wrap an engine's state. `optimizer` is the outermost wrapper, and `shapes` are from before any sharding."""
        self.parameters: Mapping[str, Any] = trained_parameters(model)
        self.shapes, self.buffers = shapes, trained_buffers(model)
        # Of what a checkpoint holds, a parameter in `tables` is only some rows, and one in `split` only some experts.
        self.tables, split = subset_embeddings(model), split_parameters(model)
        self.split = {name for name, parameter in self.parameters.items() if parameter in split}
        self.wrapper = self.optimizer = optimizer
        while hasattr(self.optimizer, "optimizer"):
            self.wrapper, self.optimizer = self.optimizer, self.optimizer.optimizer
        self._masters = dict(workarounds.stage0_masters(self.wrapper))

    def keys(self, name: str) -> tuple[str, ...]:
        """Name the tensors that the optimizer keeps for this parameter, once it has taken a step."""
        return state_keys(self.optimizer, self._master(name))

    def get(self, name: str, key: str) -> torch.Tensor:
        master = self._master(name)
        tensor = master.detach() if key == WEIGHT else self.optimizer.state[master][key]
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @torch.no_grad()
    def load(self, read: Reader, updates: int) -> None:
        """Set every weight, and the state that `updates` optimizer steps had left."""
        saved = self.optimizer.state_dict() | {"state": {}}
        held = [master for group in self.optimizer.param_groups for master in group["params"]]
        numbers = {master: number for number, master in enumerate(held)}
        for name, parameter in self.parameters.items():
            master = self._master(name)
            master.copy_(_shard_like(master, read(name, WEIGHT)))
            if master is not parameter:
                parameter.copy_(master)
            if updates:
                state = {key: _shard_like(master, read(name, key)) for key in self.keys(name)}
                saved["state"][numbers[master]] = state | {"step": torch.tensor(float(updates))}
        self.optimizer.load_state_dict(saved)

    def _master(self, name: str) -> torch.Tensor:
        return self._masters.get(self.parameters[name], self.parameters[name])


class ZeroState(EngineState):
    """The same for ZeRO 1 to 3, which cut flat buffers among the ranks, and for AutoTP, which cuts the layers first."""

    _linked = False

    def get(self, name: str, key: str) -> torch.Tensor:
        from deepspeed.utils import groups, safe_get_full_fp32_param, safe_get_full_optimizer_state

        if key != WEIGHT and not self._linked:
            workarounds.link_zero_state(self.wrapper)
            self._linked = True
        parameter = self.parameters[name]
        tensor = safe_get_full_fp32_param(parameter) if key == WEIGHT else safe_get_full_optimizer_state(parameter, key)
        if (axis := self._split_axis(name)) is None:
            return tensor
        group = groups.get_tensor_model_parallel_group()
        pieces = [torch.empty_like(tensor) for _ in range(group.size())]
        dist.all_gather(pieces, tensor.contiguous(), group)
        return torch.cat(pieces, axis)

    @torch.no_grad()
    def load(self, read: Reader, updates: int) -> None:
        keys = state_keys(self.optimizer, None) if updates else ()
        if keys:
            for flat in workarounds.zero_partitions(self.wrapper):
                step = torch.tensor(float(updates), device=flat.device if self.optimizer.defaults["fused"] else "cpu")
                self.optimizer.state[flat] = {key: torch.zeros_like(flat) for key in keys} | {"step": step}
            workarounds.link_zero_state(self.wrapper)
        for name in self.parameters:
            for key in (WEIGHT, *keys):
                self._set(name, key, read(name, key))
        workarounds.refresh_zero_weights(self.wrapper)

    def _set(self, name: str, key: str, whole: torch.Tensor) -> None:
        from deepspeed import utils

        parameter = self.parameters[name]
        if hasattr(parameter, "ds_id"):
            # Stage 3's setters for whole tensors fail when the ranks do not divide the size, so we pad and cut.
            size = parameter.ds_tensor.numel()
            value = whole.flatten()[dist.get_rank(parameter.ds_process_group) * size :][:size]
            value = torch.nn.functional.pad(value, (0, size - len(value)))
            set_weight, set_state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        else:
            value = whole
            if (axis := self._split_axis(name)) is not None:
                value = whole.split(parameter.shape[axis], axis)[utils.groups.get_tensor_model_parallel_rank()]
            set_weight, set_state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if key == WEIGHT:
            set_weight(parameter, value)
        else:
            set_state(parameter, value, key)

    def _split_axis(self, name: str) -> int | None:
        parameter = self.parameters[name]
        held = getattr(parameter, "ds_shape", parameter.shape)
        return next((axis for axis, size in enumerate(self.shapes[name]) if size != held[axis]), None)


def _shard_like(parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole


def load_state(state: EngineState, topology: Topology, checkpoint: Checkpoint) -> None:
    """Load a checkpoint into the engine. Only the first rank reads it, so nodes need no shared folder."""

    @functools.cache
    def file(key: str) -> Any:
        return safe_open(checkpoint.path / file_name(key), framework="pt")

    def fetch(name: str, key: str, shape: Sequence[int]) -> torch.Tensor:
        whole = file(key).get_tensor(name).clone() if topology.is_main else torch.empty(shape)
        return topology.broadcast(whole)

    def read(name: str, key: str) -> torch.Tensor:
        table = state.tables.get(name)
        shape = table.whole_shape if table else state.shapes[name]
        if name in state.split:
            held = held_experts(count := shape[0] * topology.expert_degree, topology)
            return fetch(name, key, (count, *shape[1:]))[held.start : held.stop].to("cpu", copy=True)
        whole = fetch(name, key, shape).cpu()
        return table.narrow(whole, key == WEIGHT) if table else whole

    state.load(read, checkpoint.progress.updates)
    for name, buffer in state.buffers.items():
        buffer.copy_(fetch(name, WEIGHT, buffer.shape))


def gather_state(
    state: EngineState, topology: Topology, with_optimizer: bool
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Yield each key with its whole tensors by name, on the first rank. All ranks must iterate to the end. Going key by
    key, the host holds only one model's worth of tensors."""
    names = collections.defaultdict(list)
    for name in state.parameters:
        for key in (WEIGHT, *(state.keys(name) if with_optimizer else ())):
            names[key].append(name)
    for key, owners in names.items():
        by_name = {name: x.to("cpu", copy=True) for name, x in state.buffers.items()} if key == WEIGHT else {}
        for name in owners:
            tensor = state.get(name, key)
            if name in state.split:
                tensor = gather_experts(tensor, topology)
            if topology.is_main:
                table = state.tables.get(name)
                by_name[name] = table.widen(tensor, key == WEIGHT) if table else tensor.cpu().contiguous()
        yield key, by_name
