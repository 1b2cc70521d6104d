"""The `--data.*` settings that the corpus readers take."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tunebook.config.sections import DataConfig
from tunebook.utils.text_io import is_encoding


@dataclass(frozen=True, kw_only=True)
class CorpusConfig(DataConfig):
    """Where the speech is, and how to read it."""

    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as gb18030 or cp1251. By default it is detected."""
    audio_column: str | None = None
    """The column with the audio or its path: a name, or a number counted from 1. By default it is found by its name."""
    text_column: str | None = None
    """The column with the transcript."""
    speaker_column: str | None = None
    """The column with the speaker's name."""
    instruct_column: str | None = None
    """The column with the instruction."""
    audio_dir: str | None = None
    """The folder with the audio, if it is not where the metadata says."""
    subset: str | None = None
    """The subset (configuration) of a set on the hub."""
    split: str | None = None
    """Read only this split. By default, the training split is used for training and the validation split for
    validation."""
    whisper_model: str = "openai/whisper-large-v3-turbo"
    """The Whisper model that transcribes: a folder or a hub name."""
    language: str | None = None
    """The language of the speech, such as en or pt-BR, for Whisper and for writing out numbers. By default it is
    detected for each recording, or from the transcripts."""
    slice_seconds: tuple[float, float] = (3.0, 20.0)
    """The shortest and the longest clip to cut from raw recordings, in seconds."""
    check_subtitles: bool = True
    """Have Whisper hear a sample of a recording's subtitles. Turn it off for a language that Whisper does not know."""
    channel: Annotated[int, Field(ge=1, le=9)] | None = None
    """The channel of raw recordings that has the speaker: 1 is the left, and 2 the right. By default all are mixed."""

    def problems(self) -> list[str]:
        found = super().problems()
        if self.encoding is not None and not is_encoding(self.encoding):
            found.append(f"--data.encoding {self.encoding} is not known; examples are utf-8, gb18030 and cp1252")
        shortest, longest = self.slice_seconds
        if not 1 <= 2 * shortest <= longest <= 30:
            found.append("--data.slice-seconds needs two lengths from 0.5 to 30, the second at least twice the first")
        if not self.whisper_model:
            found.append("--data.whisper-model is empty")
        return found
