"""The `--data.*` settings, which training and `prepare` share."""

from dataclasses import dataclass

from tunebook.config.sections import DataConfig


@dataclass(frozen=True, kw_only=True)
class SpeechDataConfig(DataConfig):
    """The recordings to train on, and which of them to leave out."""
