"""The `--evaluation.*` settings, of training and of `evaluate`."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field

from tunebook.config.base import Count, Section, Seed
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig

USUAL_CLIPS = 250


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(Section):
    """How speech is made and scored. Every model gets the same texts and seed."""

    whisper_model: str | None = None
    """The Whisper model that listens: a folder or a hub name. By default, that of --data.whisper-model."""
    language: str | None = None
    """The language of the texts, such as en or zh. By default --data.language, or else it is found for each source."""
    max_clips: Count | None = None
    """The most clips to judge from each source. By default 250, and all of a Seed-TTS-eval list."""
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """How many clips get audio players in report.html."""
    prompt: Literal["clip", "vector", "mixed"] = "clip"
    """What a model gets of the speaker: another clip to continue (zero-shot), or only that clip's speaker vector.
    mixed gives the base the clip and the others the vector, as a trained voice speaks without a reference."""
    seed: Seed = 0
    """Decides the draws of speech tokens."""
    batch_size: Count = 16
    """Texts that the LM decodes at once. The scores do not depend on it."""

    def following(self, data: SpeechDataConfig) -> Self:
        return replace(
            self, whisper_model=self.whisper_model or data.whisper_model, language=self.language or data.language
        )


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(ScoringConfig):
    """Hearing and scoring the model: at the end of the run on the test clips, and at validations if asked."""

    scores: Literal["auto", "on", "off"] = "auto"
    """Score the base and the best checkpoint at the end, for a verdict. auto is on with an accelerator."""
    at_validation: Literal["none", "samples", "scores"] = "none"
    """At each validation, also write audio samples; or those and their scores, into metrics.jsonl."""
    validation_clips: Count = 32
    """The most clips of each source that such a score covers."""
    best_by: Literal["loss", "error_rate", "similarity"] = "loss"
    """The validation score that picks the best checkpoint, and stops the run early."""

    @property
    def asks_for_scores(self) -> bool:
        return self.scores == "on" or self.at_validation == "scores"

    def problems(self) -> list[str]:
        found = []
        if self.at_validation != "scores":
            reason = "without --evaluation.at-validation scores"
            found += self.without_effect("evaluation", "validation_clips", "best_by", reason=reason)
        if self.at_validation == "samples" and not self.samples:
            found.append("--evaluation.at-validation samples has no effect with --evaluation.samples 0")
        if self.scores == "off":
            idle = ["max_clips", *(() if self.asks_for_scores else ("whisper_model", "language"))]
            found += self.without_effect("evaluation", *idle, reason="with --evaluation.scores off")
        return found

    def problems_with(self, data: SpeechDataConfig) -> list[str]:
        found = []
        if not data.validation_fraction:
            found += self.without_effect("evaluation", "at_validation", reason="with --data.validation-fraction 0")
        if self.scores == "on" and not data.test_share:
            found.append("--evaluation.scores on needs clips to judge on: give --data.test-fraction above 0")
        return found
