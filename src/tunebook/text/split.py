"""Choosing the samples to hold out, and keeping their copies out of training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tunebook.data.seen import places_of
from tunebook.text import tok1

_UNITS = {tok1.DOCUMENT: "document", tok1.TEXT: "text", tok1.WINDOW: "sample"}
_DRAWS = 200_000


class Split(NamedTuple):
    """Sample numbers of one source, in order."""

    held: np.ndarray
    copies: np.ndarray = np.empty(0, np.int64)
    """Those that equal a held-out sample of any source, and so are not trained on either."""


def hold_out(opens: np.ndarray, fraction: float, limit: int) -> tuple[np.ndarray, str]:
    """Choose the samples to hold out. Return their numbers in order, and the unit that is never on both sides.

    That is the largest unit of which there are enough.
    The choice depends on the data alone, so that runs with different seeds are scored on the same samples.
    """
    count = len(opens)
    wanted = min(max(1, round(fraction * count)), limit, count - 1) if fraction else 0
    if wanted <= 0:
        return np.empty(0, np.int64), "sample"
    draws = np.random.default_rng(0).choice(count, min(count, max(_DRAWS, 4 * wanted)), replace=False)
    for level in tok1.DOCUMENT, tok1.TEXT:
        starts = draws[opens[draws] >= level].tolist()
        # A few long documents still make a split, if a coarser one.
        for most in min(wanted + wanted // 4, count - 1), min(count // 3, 2 * limit):
            chosen: list[int] = []
            for start in starts:
                if len(chosen) < wanted and (size := _extent(opens, start, level, most - len(chosen))):
                    chosen += range(start, start + size)
            if 2 * len(chosen) >= wanted:
                return np.sort(chosen), _UNITS[level]
    return np.sort(draws[:wanted]), _UNITS[tok1.WINDOW]


def without_leaks(hashes: Sequence[np.ndarray], held: Sequence[np.ndarray]) -> list[Split]:
    """Take the copies of the `held` samples out of training, in all sources.

    A text whose copies would cost too much of the training data, such as a footer, is trained on and not held out.
    """
    held_hashes = [own[numbers] for own, numbers in zip(hashes, held, strict=True)]
    keys, first = np.unique(np.concatenate(held_hashes), return_index=True)
    copies = [np.setdiff1d(places_of(keys, own), numbers) for own, numbers in zip(hashes, held, strict=True)]
    copied = [keys.searchsorted(own[numbers]) for own, numbers in zip(hashes, copies, strict=True)]

    costs, count = np.bincount(np.concatenate(copied), minlength=len(keys)).astype(float), sum(map(len, held))
    costs[costs > count] = np.inf
    for own, numbers, which in zip(hashes, held, copied, strict=True):
        if len(numbers) + len(which) == len(own):  # every source keeps something to train on
            costs[which[:1]] = np.inf
    order = np.lexsort([first, costs])
    stays = np.empty(len(keys), bool)
    stays[order] = costs[order].cumsum() <= max(count, sum(map(len, hashes)) // 10)
    return [
        Split(numbers[stays[keys.searchsorted(own)]], others[stays[which]])
        for numbers, own, others, which in zip(held, held_hashes, copies, copied, strict=True)
    ]


def _extent(opens: np.ndarray, start: int, level: int, most: int) -> int:
    """Count the samples in the unit that opens at `start`; 0 if there are more than `most`."""
    later = np.flatnonzero(opens[start + 1 : start + 1 + max(most, 0)] >= level)
    size = int(later[0]) + 1 if len(later) else len(opens) - start
    return size if size <= most else 0
