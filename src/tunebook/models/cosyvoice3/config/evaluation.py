"""The `--evaluation.*` settings, of training and of `evaluate`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from tunebook.config.base import Count, Section, Seed
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, FlowSteps, Precision, synthesis_precision

USUAL_CLIPS = 250


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(Section):
    """How speech is generated and scored. Every model gets the same texts and seed."""

    whisper_model: str | None = None
    """The Whisper model that transcribes the generated speech: a folder or a hub name. By default, the same as
    --data.whisper-model."""
    language: str | None = None
    """The language of the texts, such as en or zh. By default --data.language, or else it is detected for each
    source."""
    max_clips: Count | None = None
    """The most clips to score from each source. By default 250, or all clips of a Seed-TTS-eval list."""
    samples: Annotated[int, Field(ge=0, le=100)] = 3
    """The number of clips that you can listen to in report.html."""
    prompt: Literal["clip", "vector", "mixed"] = "clip"
    """How a model learns who should speak. clip gives it another clip of the speaker (zero-shot cloning). vector gives
    it only that clip's speaker vector. mixed gives the clip to the base model and the vector to the others, as a
    trained voice needs no reference audio."""
    seed: Seed = 0
    """The random seed for sampling speech tokens."""
    batch_size: Count = 16
    """The number of texts that the LM decodes at once. It changes the speech only by rounding."""
    flow_steps: FlowSteps = FLOW_STEPS
    """The number of steps in which the flow makes a mel spectrogram. Its time is proportional to them."""
    precision: Precision = "auto"
    """The precision of the matmuls when the LM and the flow speak. auto is bf16 on an accelerator that supports it, and
    fp32 elsewhere. int8 is for CPUs."""

    def synthesis_options(self, device: Any) -> dict[str, Any]:
        """Give the arguments of a `Synthesizer` on this device. They are part of a model's identity."""
        precision = synthesis_precision(self.precision, device, "--evaluation.precision")
        return {"precision": precision, "flow_steps": self.flow_steps}

    def following(self, data: SpeechDataConfig) -> Self:
        """Fill in the Whisper model and the language from the data's settings, where none is given here."""
        return replace(
            self, whisper_model=self.whisper_model or data.whisper_model, language=self.language or data.language
        )


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(ScoringConfig):
    """Generating and scoring speech: on the test clips at the end of the run, and optionally at each validation."""

    scores: Literal["auto", "on", "off"] = "auto"
    """At the end, score the base model and the best checkpoint, and say which is better. auto is on if there is an
    accelerator, and in GRPO."""
    at_validation: Literal["none", "samples", "scores"] = "none"
    """What each validation does besides computing the loss. samples writes audio samples. scores also scores the
    speech, into metrics.jsonl."""
    validation_clips: Count = 32
    """The most clips from each source that are scored at a validation."""
    best_by: Literal["loss", "error_rate", "similarity"] = "loss"
    """The validation score that chooses the best checkpoint, and decides early stopping."""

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
            unused = ["max_clips", *(() if self.asks_for_scores else ("whisper_model", "language"))]
            found += self.without_effect("evaluation", *unused, reason="with --evaluation.scores off")
        return found

    def problems_with(self, data: SpeechDataConfig) -> list[str]:
        found = []
        if not data.validation_fraction:
            found += self.without_effect("evaluation", "at_validation", reason="with --data.validation-fraction 0")
        if self.scores == "on" and not data.test_share:
            found.append("--evaluation.scores on needs clips to judge on: give --data.test-fraction above 0")
        return found
