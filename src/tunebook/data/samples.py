"""What a recipe hands to the Trainer as its data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

Batch = dict[str, Any]


class Samples(Protocol):
    """An indexed set of samples whose sizes are known without reading them."""

    @property
    def lengths(self) -> np.ndarray:
        """Give the number of positions that each sample takes in a packed row."""

    @property
    def seconds(self) -> np.ndarray:
        """Give the seconds of audio behind each sample; zeros where there is none."""

    def name(self, index: int) -> str:
        """Name a sample, for messages."""

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Build a sample's arrays for `packing.pack`. All randomness comes from `rng`, which is the same on any layout
        of ranks."""


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    train: Mapping[str, Samples]
    """By source, in the order of `--data.path`."""
    validation: Mapping[str, Samples] = field(default_factory=dict)
    fingerprint: str
    """Changes whenever the samples or their split do."""
    report: Mapping[str, Any]
    """The content of data_report.json."""
    rollouts: Callable[[Any, list[Batch]], tuple[list[Batch], dict[str, float]]] | None = None
    """For training on the model's own output. Before each step every rank calls it with the loop's state and its
    micro-batches, and gets those to train on and the step's metrics. Such a run has no validation loss: a callback
    scores its validations."""
