"""Whole fp32 weights and optimizer state by name, out of and into whichever engine runs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tunebook.training import workarounds
from tunebook.training.checkpoints import WEIGHT
from tunebook.training.optimizers import state_keys
from tunebook.training.subset_embedding import SubsetEmbedding

Reader = Callable[[str, str], torch.Tensor]
"""(parameter name, key) to the whole tensor."""


def observed_engine(wrapped: torch.nn.Module) -> str:
    """Read from the wrapped model, since several launch modes silently give another engine than was asked for."""
    if type(wrapped).__name__ == "DeepSpeedEngine":
        engine: Any = wrapped
        return f"zero{int(engine.zero_optimization_stage())}"
    if isinstance(wrapped, FSDPModule):
        return "fsdp2"
    return "ddp" if isinstance(wrapped, DistributedDataParallel) and dist.get_world_size() > 1 else "single"


class EngineState:
    """For engines whose optimizer holds one tensor per parameter. Every rank must make the same calls."""

    def __init__(
        self,
        parameters: Mapping[str, Any],
        shapes: Mapping[str, torch.Size],
        optimizer: Any,
        tables: Mapping[str, SubsetEmbedding] | None = None,
        buffers: Mapping[str, torch.Tensor] | None = None,
        split: Collection[str] = (),
    ) -> None:
        """`optimizer` is the outermost wrapper, and `shapes` are those of the whole parameters. A parameter that is
        named in `tables` is only some rows of what a checkpoint holds, and one in `split` only this rank's experts.
        `buffers` are saved among the weights."""
        self.buffers, self.split = buffers or {}, split
        self.parameters, self.shapes, self.tables = parameters, shapes, tables or {}
        self.wrapper = self.optimizer = optimizer
        while hasattr(self.optimizer, "optimizer"):
            self.wrapper, self.optimizer = self.optimizer, self.optimizer.optimizer
        self._masters = dict(workarounds.stage0_masters(self.wrapper))

    def keys(self, name: str) -> tuple[str, ...]:
        """The optimizer's state for this parameter, once it has taken a step."""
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
            master.copy_(_placed_like(master, read(name, WEIGHT)))
            if master is not parameter:
                parameter.copy_(master)
            if updates:
                state = {key: _placed_like(master, read(name, key)) for key in self.keys(name)}
                saved["state"][numbers[master]] = state | {"step": torch.tensor(float(updates))}
        self.optimizer.load_state_dict(saved)

    def _master(self, name: str) -> torch.Tensor:
        return self._masters.get(self.parameters[name], self.parameters[name])


class ZeroState(EngineState):
    """For ZeRO 1 to 3, which cut flat buffers among the ranks, and for AutoTP, which cuts the layers first."""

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


def _placed_like(parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole
