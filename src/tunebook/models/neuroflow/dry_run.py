"""The model without weights and the corpus without tokens, from which a dry run estimates memory and time."""

from typing import Any

from tunebook.models.neuroflow.loading import empty_model
from tunebook.models.neuroflow.parallelize import adapt_model
from tunebook.models.neuroflow.source import open_source
from tunebook.models.text_lm.data import dummy_data
from tunebook.training.context import Run
from tunebook.training.lora import add_lora
from tunebook.training.memory.auto_batch import Sketch


def sketch_run(run: Run) -> Sketch:
    config: Any = run.config
    data, words, assumption = dummy_data(run, source := open_source(config.model))
    return Sketch(add_lora(adapt_model(empty_model(source, words), run), config.lora), data, assumption)
