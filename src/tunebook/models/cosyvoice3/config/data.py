"""The `--data.*` settings, which training and `prepare` share."""

import re
from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import Field

from tunebook.audio.corpus_config import CorpusConfig
from tunebook.config.base import Count, Fraction, flag
from tunebook.config.sections import DataConfig, DeviceName
from tunebook.errors import UserError
from tunebook.text.languages import parse_language

Score = Annotated[float, Field(ge=0, le=5)]
Loudness = Annotated[float, Field(ge=-70, le=0)]

READING_FIELDS = (
    *(field.name for field in fields(CorpusConfig) if not hasattr(DataConfig, field.name)),
    "reuse_tokens",
)
"""The settings that cannot change once a set is prepared."""
PROMPT_FIELDS = ("instruct", "speaker_template")
TEXT_FILE_FIELDS = "encoding", "instruct", "max_text_tokens", "cache_dir", "whisper_model", "language", "spell_numbers"
"""The settings that also apply to a file of texts with no recordings."""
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
    "check_quality",
    "min_background",
    "min_loudness",
    "max_word_error_rate",
    "drop_unknown_tags",
    "trim_to_mel",
    "shared_speakers",
)
"""The filters. They are applied each time a set is opened, so changing one needs no new extraction."""
_NEW_TAG = re.compile(r"\[\w[\w '-]{0,38}\]|</?\w[\w-]{0,38}>")
_MOST_TAGS = 500
UNCHECKED = "with --data.no-check-quality"


@dataclass(frozen=True, kw_only=True)
class SpeechDataConfig(CorpusConfig):
    """The recordings to train on, and which of them to leave out."""

    INHERITED = (*SELECTION_FIELDS, *PROMPT_FIELDS)

    find_speakers: bool = True
    """Tell the voices in raw recordings apart with the model's speaker encoder: cut where they change, and label them.
    `voice` also does so for clips that have no speaker."""
    speaker: str | None = None
    """Keep only the clips whose speaker has this label, such as speaker-2."""
    speaker_sample: str | None = None
    """Keep only the clips of the person who speaks in this audio file. A few seconds are enough."""
    test_fraction: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The share of each source that is held out to test the finished model. By default, the same as the validation
    fraction."""
    max_validation_clips: Count = 250
    """The most clips that are held out of one source for validation, and the most for the test. More clips make scoring
    slower, but hardly more accurate."""
    min_seconds: Annotated[float, Field(ge=0)] = 1
    """Drop clips shorter than this many seconds."""
    max_seconds: Annotated[float, Field(ge=0)] = 30
    """Drop clips longer than this many seconds. A clip over 30 s can be used only if the corpus already has its speech
    tokens."""
    min_text_tokens: Annotated[int, Field(ge=0)] = 1
    """Drop clips whose transcript has fewer tokens than this."""
    max_text_tokens: Annotated[int, Field(ge=0)] = 200
    """Drop clips whose transcript has more tokens than this."""
    min_tokens_per_second: Annotated[float, Field(ge=0)] = 0.05
    """Drop clips with fewer text tokens per second of audio than this."""
    max_tokens_per_second: Annotated[float, Field(ge=0)] = 100
    """Drop clips with more text tokens per second of audio than this."""
    min_sample_rate: Annotated[int, Field(ge=0)] = 16000
    """Drop clips with a lower sample rate than this, in Hz."""
    max_clipping: Fraction = 1
    """Drop clips in which more than this share of the audio samples is clipped (at full scale)."""
    max_silence: Fraction = 1
    """Drop clips in which more than this share is silence."""
    check_quality: bool = True
    """Measure each clip's background, bandwidth and loudness. The worst clips are dropped, and more of them for the
    flow."""
    min_background: Score | None = None
    """Drop clips with a lower DNSMOS background score than this. Clean speech has about 4. By default 1.5, or less in a
    source that is noisy throughout."""
    min_loudness: Loudness | None = None
    """Drop clips that are quieter than this, in LUFS. By default -55, or less in a source that is quiet throughout."""
    drop_unknown_tags: bool = False
    """Drop clips whose transcript has a [tag] or <tag> that the model does not know."""
    new_tags: tuple[str, ...] = ()
    """Tags in the transcripts for the LM to learn, such as "[gasp]". Each becomes one token, whose row of the embedding
    trains under LoRA too."""
    spell_numbers: bool = True
    """Train on transcripts with their numbers written out, as synthesis reads them."""
    check_transcripts: bool = False
    """Transcribe each clip with Whisper, and report the transcripts that disagree with it."""
    max_word_error_rate: Annotated[float, Field(ge=0)] | None = None
    """Drop clips whose transcript differs from Whisper's by more than this word error rate (0.5 is half the words). It
    turns on --data.check-transcripts."""
    trim_to_mel: bool = False
    """Keep no more speech tokens than half the clip's 24 kHz mel frames, as MindSpeed-MM does."""
    instruct: str | None = None
    """The instruction for clips that have none. By default, the published model's, which is "You are a helpful
    assistant"."""
    speaker_template: str | None = None
    """A sentence that names the speaker, added after the instruction. For example, "Speak as {speaker}." becomes "Speak
    as Ann." for Ann."""
    shared_speakers: bool = False
    """Treat speakers with the same name in different sources as one person. By default they are different people."""
    as_prepared: bool = True
    """With a prepared set, use the filters and the instruction that were given to `prepare`, unless you give them
    again."""
    reuse_tokens: bool = True
    """Use the speech tokens and speaker vectors that a corpus already has. Turn it off if another model made them."""
    cache_dir: str | None = None
    """The folder for extracted tokens. By default, $TUNEBOOK_CACHE if it is set, or else ~/.cache/tunebook."""
    processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """The number of processes per rank that decode audio and, on CPU, extract tokens. By default, one per CPU core, up
    to 8 on CPU and 32 beside an accelerator."""
    extract_on: DeviceName = "auto"
    """The device that extracts tokens. auto is the one that trains. In `prepare`, it is Whisper's device too."""

    @property
    def needs_whisper(self) -> bool:
        return self.check_transcripts or self.max_word_error_rate is not None

    @property
    def chooses_speaker(self) -> bool:
        return self.speaker is not None or self.speaker_sample is not None

    @property
    def language_tag(self) -> str | None:
        return parse_language(self.language, "--data.language") if self.language else None

    @property
    def test_share(self) -> float:
        return self.validation_fraction if self.test_fraction is None else self.test_fraction

    def problems(self) -> list[str]:
        found = super().problems()
        for name in ("seconds", "text_tokens", "tokens_per_second"):
            low, high = f"min_{name}", f"max_{name}"
            if getattr(self, low) > getattr(self, high):
                found.append(f"{flag('data', low)} is above {flag('data', high)}")
        if not self.check_quality:
            found += self.without_effect("data", "min_background", "min_loudness", reason=UNCHECKED)
        if self.test_fraction and self.test_fraction + self.validation_fraction >= 1:
            found.append("--data.test-fraction and --data.validation-fraction leave nothing to train on")
        if not self.validation_fraction and not self.test_share:
            found += self.without_effect("data", "max_validation_clips", reason="with --data.validation-fraction 0")
        if self.speaker is not None:
            found += self.without_effect("data", "speaker_sample", reason="with --data.speaker")
        if self.speaker_template is not None and set(re.findall(r"{.*?}", self.speaker_template)) != {"{speaker}"}:
            found.append("--data.speaker-template must hold {speaker}, and nothing else in braces")
        try:
            _ = self.language_tag
        except UserError as error:
            found.append(str(error))
        for tag in self.new_tags:
            if not _NEW_TAG.fullmatch(tag):
                found.append(f'--data.new-tags {tag} is not a tag: write each as "[gasp]" or "<whisper>", in quotes')
        if not len(set(self.new_tags)) == len(self.new_tags) <= _MOST_TAGS:
            found.append(f"--data.new-tags takes each tag once, and at most {_MOST_TAGS}")
        return found
