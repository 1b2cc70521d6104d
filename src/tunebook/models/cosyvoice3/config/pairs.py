"""The settings of `tunebook cosyvoice3 pairs`."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field

from tunebook.config.base import Count, Section, Settings
from tunebook.config.sections import DeviceName, ModelSource
from tunebook.models.cosyvoice3.config.data import TEXT_FILE_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.config.sampling import SamplingFlags
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, FlowSteps, Precision
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL


@dataclass(frozen=True, kw_only=True)
class PairsData(SpeechDataConfig):
    """The clips whose texts are read. Their test clips are left out, to judge the run."""

    def problems(self) -> list[str]:
        return SpeechDataConfig.problems(replace(self, path=self.path or ("",)))  # --text-file may stand in


@dataclass(frozen=True, kw_only=True)
class ScorerFlags(Section):
    """The speech recogniser that scores the readings."""

    whisper_model: str | None = None
    """A Whisper folder or hub name. By default, that of --data.whisper-model."""
    language: str | None = None
    """The language of the texts, such as en or zh. By default --data.language, or else it is found for each source."""


@dataclass(frozen=True, kw_only=True)
class PairsSettings(Settings):
    """Make pairs of a good and a bad reading for --preset dpo. The same command again goes on where it stopped."""

    output: str = ""
    """The folder for the set: a new or empty one, or one that this command wrote."""
    text_file: str | None = None
    """Instead of --data.path: a file of texts with no recordings. It has one text per line, or is a table as for
    `synthesize`."""
    voice: str | None = None
    """With --text-file: the stored voice that reads the texts. If the model has only one, you can leave it out."""
    candidates: Annotated[int, Field(ge=1, le=256)] = 8
    """The number of readings generated for each text. If you raise it later, the earlier readings are kept."""
    max_texts: Count | None = None
    """Read at most this many texts of each source. By default, all."""
    chosen: Literal["best", "recording"] = "best"
    """What the worst reading is paired with: the best reading, or the clip's own recording (as in CosyVoice)."""
    max_error_rate: Annotated[float, Field(ge=0)] = 0.5
    """Make no pair for a text whose best reading has a higher error rate than this."""
    min_error_gap: Count = 1
    """A reading counts as clearly worse if it has at least this many more errors, or if it never ends or ends too
    early."""
    min_similarity_gap: Annotated[float, Field(ge=0.001, le=2)] = 0.05
    """A reading also counts as clearly worse if its speaker similarity is this much lower and it has no fewer errors. 2
    turns this rule off."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The random seed for the readings. They always differ from those that `evaluate` generates."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 32
    """The number of readings that the LM decodes at once. The result does not depend on it."""
    flow_steps: FlowSteps = FLOW_STEPS
    """The number of steps in which the flow makes a mel spectrogram. Its time is proportional to them."""
    precision: Precision = "auto"
    """The precision of the matmuls in the LM and the flow. auto is bf16 on an accelerator that supports it, and fp32
    elsewhere. int8 is for CPUs."""
    device: DeviceName = "auto"
    """The kind of device. auto takes this rank's accelerator if there is one."""
    model: ModelSource = ModelSource(path=PUBLISHED_MODEL)
    sampling: SamplingFlags = SamplingFlags()
    evaluation: ScorerFlags = ScorerFlags()
    data: PairsData = PairsData()

    def problems(self) -> list[str]:
        found = []
        if self.chosen == "best" and self.candidates == 1:
            found.append("--candidates must be at least 2, so that there is a best one and a worse one")
        if (self.text_file is None) != bool(self.data.path):
            found.append("give one of --data.path and --text-file")
        elif self.text_file is None:
            found += self.without_effect("", "voice", reason="without --text-file: each clip's own voice reads")
            found += self.data.without_effect("data", "weights", reason="on pairs; give it when training")
            found += self.data.without_effect("data", "new_tags", reason="on pairs: give an export that has the tags")
        else:
            names = (field.name for field in fields(self.data) if field.name not in TEXT_FILE_FIELDS)
            found += self.data.without_effect("data", *names, reason="with --text-file")
            found += ["--chosen recording needs recordings, so --data.path"] * (self.chosen == "recording")
        if self.chosen == "recording":
            found += self.without_effect("", "max_error_rate", "min_similarity_gap", reason="with --chosen recording")
        return found + ["--output is needed"] * (not self.output)
