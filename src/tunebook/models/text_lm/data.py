"""A text recipe's tokenizer and samples, and dummy ones for a dry run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tunebook import text
from tunebook.data.samples import TrainingData
from tunebook.errors import UserError
from tunebook.models.text_lm.config import TextRecipeConfig
from tunebook.models.text_lm.source import TextModelSource
from tunebook.text.config import DEMO, TextDataConfig
from tunebook.text.dataset import check_paths, choose_tokenizer, load_text_data
from tunebook.text.prepare import sets
from tunebook.text.prepare.folder import SAMPLES
from tunebook.text.tokenizers import TextTokenizer, open_tokenizer, size_to_train
from tunebook.training.context import Run

DEMO_TEXT = Path(text.__file__).with_name("demo_files") / "text"
_DEMO_VOCAB_SIZE = 330


def load_data(run: Run[TextRecipeConfig], source: TextModelSource) -> tuple[TrainingData, TextTokenizer]:
    """Load the run's samples and tokenizer. A corpus is prepared first, unless that has been done."""
    config = run.config
    settings = with_demo_text(config.data)
    settings = replace(settings, path=tuple(str(sets.corpus_of(n)) if sets.is_set(n) else n for n in settings.path))
    check_named_tokenizer(settings, source)
    if source.tokenizer and not settings.tokenizer:
        tokenizer = source.tokenizer
    else:
        tokenizer = choose_tokenizer(settings, default_tokenizer(config.data, source))
    source.check_tokenizer(tokenizer, "--data.tokenizer")
    resumed = run.resume.identity.get("data") if run.resume else None
    data = load_text_data(settings, tokenizer, config.training, source.max_positions, resumed)
    if not config.dry_run:
        run.topology.all_gather_object(None)  # a wait with no time limit, as another machine may still be preparing
    return data, tokenizer


def default_tokenizer(settings: TextDataConfig, source: TextModelSource) -> str:
    """Name the tokenizer of a new model: a BPE that fills its vocabulary."""
    size = source.vocab_size or (_DEMO_VOCAB_SIZE if settings.path == (DEMO,) else None)
    return f"bpe:{max(size, 260)}" if size else "bpe"


def with_demo_text(settings: TextDataConfig) -> TextDataConfig:
    return replace(settings, path=tuple(str(DEMO_TEXT) if name == DEMO else name for name in settings.path))


def check_named_tokenizer(settings: TextDataConfig, source: TextModelSource) -> None:
    """Check the tokenizer against the model, as far as that is possible without reading the corpus."""
    if not settings.tokenizer and source.kind != "new" and source.tokenizer is None:
        raise UserError(f"{source.name} holds no tokenizer: name the one that it was trained with in --data.tokenizer")
    if settings.tokenizer and not size_to_train(settings.tokenizer) and source.tokenizer is None:
        source.check_tokenizer(open_tokenizer(settings.tokenizer), "--data.tokenizer")


def check_sources(settings: TextDataConfig) -> None:
    """Check the local paths of `--data.path`. A `datasets` set is not opened yet."""
    if corpora := tuple(name for name in settings.path if not sets.is_set(name)):
        unused: dict[str, Any] = {"workers": None, "prepared_dir": None} if corpora != settings.path else {}
        check_paths(with_demo_text(replace(settings, path=corpora, **unused)))


def dummy_data(run: Run[TextRecipeConfig], source: TextModelSource) -> tuple[TrainingData, int, str]:
    """Give a dry run its samples, the tokenizer's size, and what was assumed. Tokenised data is read, but no corpus of
    the user's."""
    config = run.config
    if all(name == DEMO or name.endswith(".tok1") or Path(name, SAMPLES).is_file() for name in config.data.path):
        data, tokenizer = load_data(run, source)
        return data, tokenizer.vocab_size, ""
    name = config.data.tokenizer or default_tokenizer(config.data, source)
    vocab_size = source.vocab_size or size_to_train(name) or open_tokenizer(name).vocab_size
    return full_samples(config.data), vocab_size, "that every sample is full; after `prepare` their sizes are known"


def full_samples(settings: TextDataConfig) -> TrainingData:
    """Make dummy data in which every sample has the greatest length."""
    samples = _FullSamples(np.full(4096, settings.max_seq_len - 1))
    return TrainingData(train=dict.fromkeys(settings.path, samples), fingerprint="", report={})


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
