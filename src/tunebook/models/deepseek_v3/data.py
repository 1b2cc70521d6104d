"""Samples of text with the further targets that multi-token prediction needs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tunebook.data.packing import IGNORE
from tunebook.data.samples import TrainingData
from tunebook.models.text_lm import data as text_data
from tunebook.models.text_lm.config import TextRecipeConfig
from tunebook.models.text_lm.source import TextModelSource
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.context import Run


def load_data(run: Run[TextRecipeConfig], source: TextModelSource) -> tuple[TrainingData, TextTokenizer]:
    data, tokenizer = text_data.load_data(run, source)
    return with_later_labels(data, source.config.num_mtp_layers), tokenizer


def with_later_labels(data: TrainingData, depth: int) -> TrainingData:
    """Add the later targets to the training samples. Validation scores the next token alone."""
    return replace(data, train={name: LaterLabels(s, depth) for name, s in data.train.items()}) if depth else data


@dataclass(frozen=True, eq=False)
class LaterLabels:
    """Adds `later_labels`, whose column k holds the label k + 1 places on. Made before packing, it cannot reach into
    the next sample, and stays with its position when a row is cut among ranks."""

    samples: Any
    depth: int

    @property
    def lengths(self) -> np.ndarray:
        return self.samples.lengths

    @property
    def seconds(self) -> np.ndarray:
        return self.samples.seconds

    @property
    def hashes(self) -> np.ndarray:
        return self.samples.hashes

    def name(self, index: int) -> str:
        return self.samples.name(index)

    def tokens(self, index: int) -> np.ndarray:
        return self.samples.tokens(index)

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        sample = self.samples.build(index, rng)
        later = np.pad(sample["labels"][1:], (0, self.depth), constant_values=IGNORE)
        return sample | {"later_labels": np.lib.stride_tricks.sliding_window_view(later, self.depth)}
