"""Settings for text data."""

from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import Field

from tunebook.config.base import Count, Section, flag
from tunebook.config.sections import DataConfig
from tunebook.utils.text_io import is_encoding

DEMO = "builtin:demo"
"""As a source, the few pages of text that come with the package."""


@dataclass(frozen=True, kw_only=True)
class Preparation(Section):
    """How a corpus becomes samples."""

    tokenizer: str = ""
    """The tokenizer: a Hugging Face folder, file or hub name, or a JSON file with `vocab` and `merges` (characters:FILE
    ignores its merges). bpe or bpe:SIZE trains a new one on the corpus."""
    max_seq_len: Annotated[int, Field(ge=2, le=65535)] = 128
    """The most tokens in a sample. A longer text becomes several samples."""
    max_samples: Annotated[int, Field(ge=1, le=2**32 - 1)] | None = None
    """Take at most this many samples from a corpus, in equal shares from its folders."""
    min_text_len: Annotated[int, Field(ge=0)] = 10
    """Leave out texts with fewer characters than this."""
    text_fields: tuple[str, ...] = ()
    """The JSON keys or table columns that hold the text. By default the usual ones, such as text and content."""
    encoding: str | None = None
    """The encoding of the files that are not Unicode, such as gb18030. By default it is detected for each file."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of processes that read and tokenise. By default, one per CPU core. The result is the same for any
    number."""

    def preparation_problems(self, prefix: str) -> list[str]:
        if self.encoding is None or is_encoding(self.encoding):
            return []
        return [f"{flag(prefix, 'encoding')} {self.encoding} is not an encoding; try gb18030 or cp1252"]

    def sample_settings(self) -> dict[str, object]:
        """Return the settings that decide the samples, apart from the tokenizer."""
        values = {field.name: getattr(self, field.name) for field in fields(Preparation)}
        del values["tokenizer"], values["workers"]
        return values | {"text_fields": list(self.text_fields)}


@dataclass(frozen=True, kw_only=True)
class TextDataConfig(Preparation, DataConfig):
    """What to train on."""

    path: tuple[str, ...] = ()
    """One or more sources: a folder or file of text, a prepared folder, a TOK1 file, or a `datasets` set (Parquet,
    a saved folder, or OWNER/NAME[:SUBSET] on the hub)."""
    prepared_dir: str | None = None
    """The folder for tokenised corpora. By default, a folder in tunebook's cache ($TUNEBOOK_CACHE)."""
    validation_limit: Count = 2000
    """Hold out at most about this many samples of a source, however large it is."""

    def problems(self) -> list[str]:
        found = DataConfig.problems(self) + self.preparation_problems("data")
        if not self.validation_fraction:
            found += self.without_effect("data", "validation_limit", reason="with --data.validation-fraction 0")
        return found
