"""Hashes of what a model has seen in training, so that no verdict on it, or on a model made from it, uses them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunebook.errors import UserError
from tunebook.utils.files import atomic

SEEN = "seen.npy"
INCOMPLETE = np.array([2**64 - 1], np.uint64)
"""Ends a record that lacks a part of the model's training. It passes into every record that includes that one."""
_BLOCK = 1 << 20


def write_seen(folder: Path, parts: Sequence[np.ndarray]) -> None:
    """Store the hashes of all parts in the folder, sorted."""
    with atomic(folder / SEEN) as temporary, temporary.open("wb") as file:
        hashes = np.concatenate(parts)
        hashes.sort()  # in place, as there may be very many
        np.save(file, hashes)


def read_seen(folder: Path) -> np.ndarray | None:
    """Map the folder's hashes into memory. Return None if it has no record."""
    if not (path := folder / SEEN).is_file():
        return None
    try:
        hashes = np.lib.format.open_memmap(path, "r")
        if hashes.dtype != np.uint64 or hashes.ndim != 1:
            raise ValueError(hashes.dtype)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: copy it again, or delete it") from error
    return hashes


def find_hashes(wanted: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Find the indices of a few `wanted` hashes among very many, in little memory."""
    wanted, found = np.unique(wanted), [np.empty(0, np.int64)]
    for start in range(0, len(hashes) if len(wanted) else 0, _BLOCK):
        block = hashes[start : start + _BLOCK]
        found.append(start + np.flatnonzero(wanted.take(wanted.searchsorted(block), mode="clip") == block))
    return np.concatenate(found)


def is_seen(hashes: np.ndarray, seen: Sequence[np.ndarray]) -> np.ndarray:
    """Mark each of a few `hashes` that is in any of the arrays `seen`."""
    return np.isin(hashes, np.concatenate([hashes[:0], *(part[find_hashes(hashes, part)] for part in seen)]))
