"""The model without weights and the corpus without tokens, from which a dry run estimates memory and time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.data.samples import TrainingData
from tunebook.models.neuroflow.config_registry import DEMO
from tunebook.models.neuroflow.data import default_tokenizer, load_data
from tunebook.models.neuroflow.loading import empty_model
from tunebook.models.neuroflow.parallelize import adapt_model
from tunebook.models.neuroflow.source import open_source
from tunebook.text.draft import SAMPLES
from tunebook.text.tokenizers import open_tokenizer, size_to_train
from tunebook.training.fitting import Sketch
from tunebook.training.lora import add_lora
from tunebook.training.run import Run


@dataclass(frozen=True)
class _FullSamples:
    lengths: np.ndarray

    @property
    def seconds(self) -> np.ndarray:
        return np.zeros(len(self.lengths))

    def name(self, index: int) -> str:
        return "a full sample"

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return dict.fromkeys(["input_ids", "labels"], np.zeros(self.lengths[index], np.int64))


def sketch_run(run: Run) -> Sketch:
    """Reads data that is already tokenised, but no corpus of the user's."""
    config: Any = run.config
    source, assumption = open_source(config.model), ""
    if all(name == DEMO or name.endswith(".tok1") or Path(name, SAMPLES).is_file() for name in config.data.path):
        data, tokenizer = load_data(run, source)
        words = tokenizer.vocab_size
    else:
        name = config.data.tokenizer or default_tokenizer(config.data, source)
        words = source.rows or size_to_train(name) or open_tokenizer(name).vocab_size
        samples = _FullSamples(np.full(4096, config.data.max_seq_len - 1))
        data = TrainingData(train=dict.fromkeys(config.data.path, samples), fingerprint="", report={})
        assumption = "that every sample is full; after `tunebook neuroflow prepare` their sizes are known"
    return Sketch(add_lora(adapt_model(empty_model(source, words), run), config.lora), data, assumption)
