"""Between the ranks' state and a checkpoint. Only the first rank reads or writes, so nodes need no shared folder."""

import collections
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tunebook.config.parse import dump_config
from tunebook.training.checkpoints import WEIGHT, Checkpoint, Progress, file_name, prune, write_checkpoint
from tunebook.training.engines import EngineState
from tunebook.training.run import Run


def save_state(run: Run, state: EngineState, progress: Progress, identity: Mapping[str, Any]) -> Path:
    tensors = _gathered(state, with_optimizer=progress.updates > 0, keep=run.topology.is_main)

    def write() -> Path:
        try:
            path = write_checkpoint(run.output_dir, progress, identity, dump_config(run.config), tensors)
        finally:
            collections.deque(tensors, 0)  # after a failed write the other ranks still expect every gather
        prune(run.output_dir, progress, run.config.checkpoint.keep)
        return path

    if not run.topology.is_main:
        collections.deque(tensors, 0)
    return run.topology.on_main(write)


def gather_weights(run: Run, state: EngineState) -> dict[str, torch.Tensor]:
    """What a checkpoint's weights would be, on the first rank. All ranks call this. Do not change the tensors."""
    return dict(_gathered(state, with_optimizer=False, keep=run.topology.is_main))[WEIGHT]


def load_state(run: Run, state: EngineState, checkpoint: Checkpoint) -> None:
    @functools.cache
    def file(key: str) -> Any:
        return safe_open(checkpoint.path / file_name(key), framework="pt")

    def read(name: str, key: str) -> torch.Tensor:
        table = state.tables.get(name)
        shape = table.whole_shape if table else state.shapes[name]
        whole = file(key).get_tensor(name).clone() if run.topology.is_main else torch.empty(shape)
        whole = run.topology.broadcast(whole).cpu()
        return table.narrow(whole, key == WEIGHT) if table else whole

    state.load(read, checkpoint.progress.updates)


def _gathered(state: EngineState, with_optimizer: bool, keep: bool) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """One key at a time, so that the host holds one model's worth of tensors."""
    names = collections.defaultdict(list)
    for name in state.parameters:
        for key in (WEIGHT, *(state.keys(name) if with_optimizer else ())):
            names[key].append(name)
    for key, owners in names.items():
        by_name = {}
        for name in owners:
            tensor = state.get(name, key)
            if keep:
                table = state.tables.get(name)
                by_name[name] = table.widen(tensor, key == WEIGHT) if table else tensor.cpu().contiguous()
        yield key, by_name
