"""Samples joined into one row, with no padding and no mask."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

IGNORE = -100
"""The label of a position that carries no loss."""
BREAKS = "breaks"
"""An optional array of a sample that holds several sequences, true at the end of each but the last. They cannot see
each other, yet always share a row and a pass."""


def pack(samples: Sequence[Mapping[str, np.ndarray]], part: int = 0, parts: int = 1) -> dict[str, Any]:
    """Build a model's keyword arguments, from samples that are each a few arrays of one length, `labels` among them.

    Beside each array as a [1, length] tensor there are `position_ids`, `target_index` (the positions that have a label)
    and `segments`. With `parts`, the row is cut into equal slices and only slice `part` is returned, while `segments`
    still describes the whole.
    """
    import torch

    if spare := -sum(len(sample["labels"]) for sample in samples) % parts:
        samples = [*samples, blank(samples[0], spare)]
    sequences = [sequence for sample in samples for sequence in _sequences(sample)]
    lengths = [len(sequence["labels"]) for sequence in sequences]
    columns = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    columns["position_ids"] = np.concatenate([np.arange(length) for length in lengths])
    segments = Segments(tuple(lengths), _origins(sequences) if parts == 1 and "input_ids" in columns else None)
    if BREAKS in columns:
        segments = Segments(tuple(len(sample["labels"]) for sample in samples), segments.origins, segments)
    size = sum(lengths) // parts
    columns = {name: column[part * size : (part + 1) * size] for name, column in columns.items()}
    return {
        **{name: torch.from_numpy(column)[None] for name, column in columns.items()},
        "target_index": torch.from_numpy(np.flatnonzero(columns["labels"] != IGNORE)),
        "segments": segments,
    }


def blank(like: Mapping[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    """Make a sample with no targets, for a rank that has nothing to do but must take part."""
    return {
        name: np.full((length, *x.shape[1:]), IGNORE if name == "labels" else 0, x.dtype) for name, x in like.items()
    }


def _sequences(sample: Mapping[str, np.ndarray]) -> list[Mapping[str, np.ndarray]]:
    if BREAKS not in sample:
        return [sample]
    bounds = itertools.pairwise([0, *np.flatnonzero(sample[BREAKS]) + 1, None])
    return [{name: x[start:end] for name, x in sample.items()} for start, end in bounds]


def _origins(samples: Sequence[Mapping[str, np.ndarray]]) -> np.ndarray:
    """Compute `Segments.origins`. In sorted order, a sample's longest shared prefix is the one with its neighbour."""
    inputs = [np.column_stack([sample[name] for name in samples[0] if name != "labels"]) for sample in samples]
    starts = [0, *itertools.accumulate(map(len, inputs))]
    origins = np.arange(starts[-1])
    for earlier, later in itertools.pairwise(sorted(range(len(inputs)), key=lambda n: inputs[n].tobytes())):
        reach = min(len(inputs[earlier]), len(inputs[later]))
        differences = np.flatnonzero(inputs[earlier][:reach] != inputs[later][:reach])
        shared = differences[0] // inputs[later].shape[1] if len(differences) else reach
        origins[starts[later] :][:shared] = origins[starts[earlier] :][:shared]
    return origins


@dataclass(frozen=True)
class Segments:
    """The lengths of the sequences in a packed row. They stay on the host, so attention never waits for a copy."""

    lengths: tuple[int, ...]
    origins: np.ndarray | None = field(default=None, compare=False, repr=False)
    """For each position, the one that stands for it: itself, or its place in another sequence that is equal up to
    there, where a causal model computes the same. Known for uncut rows of `input_ids`."""
    inner: "Segments | None" = None
    """For samples with `BREAKS`, their sequences, which attention must be given. `lengths` are then the samples'."""

    @property
    def computed(self) -> int:
        """Count the positions that are left when each shared prefix counts once."""
        return sum(self.lengths) if self.origins is None else len(np.unique(self.origins))

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))
