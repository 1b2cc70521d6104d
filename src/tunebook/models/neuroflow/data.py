"""The run's tokenizer and samples."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.data.samples import TrainingData
from tunebook.errors import UserError
from tunebook.models.neuroflow.config_registry import DEMO
from tunebook.text.config import TextDataConfig
from tunebook.text.data import choose_tokenizer, load_text_data
from tunebook.text.tokenizers import TextTokenizer, open_tokenizer, size_to_train

if TYPE_CHECKING:
    from tunebook.models.neuroflow.source import Source
    from tunebook.training.run import Run

DEMO_TEXT = Path(__file__).with_name("demo_files") / "text"
_DEMO_WORDS = 330


def load_data(run: "Run", source: "Source") -> tuple[TrainingData, TextTokenizer]:
    """A corpus is prepared first, unless that has been done."""
    config: Any = run.config
    settings = with_demo_text(config.data)
    check_named_tokenizer(settings, source)
    if source.tokenizer and not settings.tokenizer:
        tokenizer = source.tokenizer
    else:
        tokenizer = choose_tokenizer(settings, default_tokenizer(config.data, source))
    source.check_tokenizer(tokenizer, "--data.tokenizer")
    data = load_text_data(settings, tokenizer, config.training, source.positions)
    if not config.dry_run:
        run.topology.collect(None)  # a wait with no time limit, as another machine may still be preparing
    return data, tokenizer


def default_tokenizer(settings: TextDataConfig, source: "Source") -> str:
    """For a new model: a BPE that fills its vocabulary."""
    size = source.rows or (_DEMO_WORDS if settings.path == (DEMO,) else None)
    return f"bpe:{max(size, 260)}" if size else "bpe"


def with_demo_text(settings: TextDataConfig) -> TextDataConfig:
    return replace(settings, path=tuple(str(DEMO_TEXT) if name == DEMO else name for name in settings.path))


def check_named_tokenizer(settings: TextDataConfig, source: "Source") -> None:
    """As much as shows without the corpus."""
    if not settings.tokenizer and source.kind != "new" and source.tokenizer is None:
        raise UserError(f"{source.name} holds no tokenizer: name the one that it was trained with in --data.tokenizer")
    if settings.tokenizer and not size_to_train(settings.tokenizer) and source.tokenizer is None:
        source.check_tokenizer(open_tokenizer(settings.tokenizer), "--data.tokenizer")
