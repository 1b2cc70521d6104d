"""Samples joined into one row, with no padding and no mask."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

IGNORE = -100
"""The label of a position that carries no loss."""


def pack(samples: Sequence[Mapping[str, np.ndarray]], part: int = 0, parts: int = 1) -> dict[str, Any]:
    """A model's keyword arguments, from samples that are each a few arrays of one length, `labels` among them.

    Beside each array as a [1, length] tensor there are `position_ids`, `target_index` (the positions that have a
    label) and `segments`. With `parts`, the row is cut into equal slices and only slice `part` is returned, while
    `segments` still describes the whole.
    """
    import torch

    if spare := -sum(len(sample["labels"]) for sample in samples) % parts:
        samples = [*samples, blank(samples[0], spare)]
    lengths = [len(sample["labels"]) for sample in samples]
    columns = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    columns["position_ids"] = np.concatenate([np.arange(length) for length in lengths])
    size = sum(lengths) // parts
    columns = {name: column[part * size : (part + 1) * size] for name, column in columns.items()}
    return {
        **{name: torch.from_numpy(column)[None] for name, column in columns.items()},
        "target_index": torch.from_numpy(np.flatnonzero(columns["labels"] != IGNORE)),
        "segments": Segments(tuple(lengths)),
    }


def blank(like: Mapping[str, np.ndarray], length: int) -> dict[str, np.ndarray]:
    """A sample with no targets, for a rank that has nothing to do but must take part."""
    return {name: np.full(length, IGNORE if name == "labels" else 0, array.dtype) for name, array in like.items()}


@dataclass(frozen=True)
class Segments:
    """The lengths of the sequences in a packed row. They stay on the host, so attention never waits for a copy."""

    lengths: tuple[int, ...]

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))
