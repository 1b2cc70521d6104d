"""The records that every corpus reader gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class AudioRef:
    """Where a clip's audio lies. It is small and can be stored; `audio.decode.load` follows it."""

    path: str
    """An absolute path: an audio file, or a Parquet or Arrow file that embeds the audio."""
    row: int | None = None
    """For embedded audio, its row in that file."""
    column: str | None = None
    """For embedded audio, its column."""
    start: float | None = None
    """For a part of a recording, its start in seconds."""
    end: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Clip:
    """One row of a corpus, usable or not."""

    id: str
    """The name that reports use: the corpus's own id, or else the audio path as the user wrote it."""
    origin: str
    """The file and row that it came from, for messages."""
    audio: AudioRef | None
    text: str
    speaker: str = ""
    instruct: str | None = None
    split: str | None = None
    """`train` or `validation`, if the corpus says so."""
    speech_tokens: Sequence[int] | None = None
    """Tokens that the corpus already holds."""
    embedding: Sequence[float] | None = None
    """A speaker vector that the corpus already holds."""
    rejected_tokens: Sequence[int] | None = None
    """The tokens of a worse reading of the text, for preference training."""
    confidence: float | None = None
    """For a text that is Whisper's, the geometric mean of its tokens' probabilities."""
    language: str | None = None
    """Whisper's code for the language of the recording that it was cut from."""
    review: str | None = None
    """A person's verdict: `checked`, `keep` or `drop`."""
    original_text: str | None = None
    """The corpus's own text, if `text` is a correction."""
    problem: str | None = None
    """Why the reader could not complete it: a reason for the data report, such as `missing_audio`."""


@dataclass(frozen=True)
class Corpus:
    """The clips of one source, and how they were listed."""

    layout: str
    """A name for the report."""
    clips: Iterator[Clip]
    """Every row, usable or not, in the same order each time. No audio is opened."""
    files: list[Path]
    """The metadata files read. Sidecar transcripts are not listed."""
    has_speakers: bool = True
    """False if the listing has no place for speakers, so that its folders may name them."""
