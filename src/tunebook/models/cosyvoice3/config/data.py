"""The `--data.*` settings, which training and `prepare` share."""

import re
from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import Field

from tunebook.audio.corpus_config import CorpusConfig
from tunebook.config.base import Count, Fraction, flag
from tunebook.config.sections import DataConfig, DeviceName

READING_FIELDS = (
    *(field.name for field in fields(CorpusConfig) if not hasattr(DataConfig, field.name)),
    "reuse_tokens",
)
"""Fixed once a set is prepared."""
PROMPT_FIELDS = ("instruct", "speaker_template")
SELECTION_FIELDS = (
    "min_seconds",
    "max_seconds",
    "min_text_tokens",
    "max_text_tokens",
    "min_tokens_per_second",
    "max_tokens_per_second",
    "min_sample_rate",
    "max_clipping",
    "max_silence",
    "max_word_error_rate",
    "drop_unknown_tags",
    "trim_to_mel",
    "shared_speakers",
)
"""Applied each time that a set is opened, so changing them extracts nothing again."""


@dataclass(frozen=True, kw_only=True)
class SpeechDataConfig(CorpusConfig):
    """The recordings to train on, and which of them to leave out."""

    INHERITED = (*SELECTION_FIELDS, *PROMPT_FIELDS)

    test_fraction: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The share of each source that only judges the finished run. By default, the validation fraction."""
    max_validation_clips: Count = 250
    """The most clips that each fraction holds out of one source. More make each score slower, and hardly surer."""
    min_seconds: Annotated[float, Field(ge=0)] = 1
    """Drop shorter clips."""
    max_seconds: Annotated[float, Field(ge=0)] = 30
    """Drop longer clips. Past 30 s, a clip is of use only if the corpus holds its speech tokens."""
    min_text_tokens: Annotated[int, Field(ge=0)] = 1
    """Drop clips with a shorter transcript."""
    max_text_tokens: Annotated[int, Field(ge=0)] = 200
    """Drop clips with a longer transcript."""
    min_tokens_per_second: Annotated[float, Field(ge=0)] = 0.05
    """Drop clips with fewer text tokens per second of audio."""
    max_tokens_per_second: Annotated[float, Field(ge=0)] = 100
    """Drop clips with more text tokens per second of audio."""
    min_sample_rate: Annotated[int, Field(ge=0)] = 16000
    """Drop clips recorded at a lower rate, in Hz."""
    max_clipping: Fraction = 1
    """Drop clips with a larger share of their samples at full scale."""
    max_silence: Fraction = 1
    """Drop clips with a larger share of silence."""
    drop_unknown_tags: bool = False
    """Drop clips whose transcript has a [tag] or <tag> that the model does not know."""
    check_transcripts: bool = False
    """Transcribe each clip with Whisper, and report the transcripts that disagree with it."""
    max_word_error_rate: Annotated[float, Field(ge=0)] | None = None
    """Drop clips that disagree more with Whisper; 0.5 is every second word. It turns the check on."""
    trim_to_mel: bool = False
    """Keep no more speech tokens than half the clip's 24 kHz mel frames, as MindSpeed-MM does."""
    instruct: str | None = None
    """The instruction for clips that have none. By default, the published model's: You are a helpful assistant."""
    speaker_template: str | None = None
    """Words that name the speaker after the instruction, such as "Speak as {speaker}."."""
    shared_speakers: bool = False
    """A speaker's name means the same person in every source. By default each source's speakers are its own."""
    as_prepared: bool = True
    """On a prepared set, a filter or instruction that you do not give takes the value given to `prepare`."""
    reuse_tokens: bool = True
    """Use the speech tokens and speaker vectors that a corpus holds. Turn it off if another model made them."""
    cache_dir: str | None = None
    """Where extracted tokens are kept. By default TUNEBOOK_CACHE, or else ~/.cache/tunebook."""
    processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """Processes per rank that extract tokens. By default one per core, up to 8; one on an accelerator."""
    extract_on: DeviceName = "auto"
    """The device for extraction. auto takes this rank's accelerator if onnxruntime supports it."""

    @property
    def needs_whisper(self) -> bool:
        return self.check_transcripts or self.max_word_error_rate is not None

    @property
    def test_share(self) -> float:
        return self.validation_fraction if self.test_fraction is None else self.test_fraction

    def problems(self) -> list[str]:
        found = super().problems()
        for name in ("seconds", "text_tokens", "tokens_per_second"):
            low, high = f"min_{name}", f"max_{name}"
            if getattr(self, low) > getattr(self, high):
                found.append(f"{flag('data', low)} is above {flag('data', high)}")
        if self.test_fraction and self.test_fraction + self.validation_fraction >= 1:
            found.append("--data.test-fraction and --data.validation-fraction leave nothing to train on")
        if not self.validation_fraction and not self.test_share:
            found += self.without_effect("data", "max_validation_clips", reason="with --data.validation-fraction 0")
        if self.speaker_template is not None and set(re.findall(r"{.*?}", self.speaker_template)) != {"{speaker}"}:
            found.append("--data.speaker-template must hold {speaker}, and nothing else in braces")
        return found
