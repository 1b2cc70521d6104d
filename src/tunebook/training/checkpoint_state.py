"""Between the ranks' state and a checkpoint. Only the first rank reads or writes, so nodes need no shared folder."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tunebook.config.parse import dump_config
from tunebook.training.checkpoints import WEIGHT, Checkpoint, Progress, file_name, prune, write_checkpoint
from tunebook.training.context import Run
from tunebook.training.distributed.engines import EngineState
from tunebook.training.distributed.expert_parallel import held_experts, joined
from tunebook.training.distributed.topology import Topology
from tunebook.training.jobs import job_of


def save_state(
    run: Run, state: EngineState, progress: Progress, identity: Mapping[str, Any], callbacks: Mapping[str, Any]
) -> Path:
    tensors = _gathered(state, run.topology, with_optimizer=progress.updates > 0)
    job, changes = job_of(run, identity), run.resume.changes if run.resume else ()

    def write() -> Path:
        try:
            path = write_checkpoint(
                run.output_dir, progress, identity, dump_config(run.config), tensors, job, changes, callbacks
            )
        finally:
            collections.deque(tensors, 0)  # after a failed write the other ranks still expect every gather
        prune(run.output_dir, progress, run.config.checkpoint.keep)
        return path

    if not run.topology.is_main:
        collections.deque(tensors, 0)
    return run.topology.on_main(write)


def gather_weights(run: Run, state: EngineState) -> dict[str, torch.Tensor]:
    """What a checkpoint's weights would be, on the first rank. All ranks call this. Do not change the tensors."""
    return dict(_gathered(state, run.topology, with_optimizer=False))[WEIGHT]


def load_state(run: Run, state: EngineState, checkpoint: Checkpoint) -> None:
    @functools.cache
    def file(key: str) -> Any:
        return safe_open(checkpoint.path / file_name(key), framework="pt")

    def fetch(name: str, key: str, shape: Sequence[int]) -> torch.Tensor:
        whole = file(key).get_tensor(name).clone() if run.topology.is_main else torch.empty(shape)
        return run.topology.broadcast(whole)

    def read(name: str, key: str) -> torch.Tensor:
        table = state.tables.get(name)
        shape = table.whole_shape if table else state.shapes[name]
        if name in state.split:
            held = held_experts(count := shape[0] * run.topology.expert_degree, run.topology)
            return fetch(name, key, (count, *shape[1:]))[held.start : held.stop].to("cpu", copy=True)
        whole = fetch(name, key, shape).cpu()
        return table.narrow(whole, key == WEIGHT) if table else whole

    state.load(read, checkpoint.progress.updates)
    for name, buffer in state.buffers.items():
        buffer.copy_(fetch(name, WEIGHT, buffer.shape))


def _gathered(
    state: EngineState, topology: Topology, with_optimizer: bool
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """One key at a time, so that the host holds one model's worth of tensors."""
    names = collections.defaultdict(list)
    for name in state.parameters:
        for key in (WEIGHT, *(state.keys(name) if with_optimizer else ())):
            names[key].append(name)
    for key, owners in names.items():
        by_name = {name: x.to("cpu", copy=True) for name, x in state.buffers.items()} if key == WEIGHT else {}
        for name in owners:
            tensor = state.get(name, key)
            if name in state.split:
                tensor = joined(tensor, topology)
            if topology.is_main:
                table = state.tables.get(name)
                by_name[name] = table.widen(tensor, key == WEIGHT) if table else tensor.cpu().contiguous()
        yield key, by_name
