"""`tunebook cosyvoice3 pairs`: sample readings of each text, rank them, and write the best and the worst as a set."""

import shlex
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from tunebook.config.base import Count, Section, Settings, flag
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import parse_flags
from tunebook.config.sections import ModelSource, TrainingConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_data
from tunebook.models.cosyvoice3.commands.synthesize import SamplingFlags
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.locate import check_local_folder, open_folder
from tunebook.utils import console
from tunebook.utils.files import check_writable, write_json

_FOR_TEXT_FILES = "encoding", "instruct", "max_text_tokens", "cache_dir", "whisper_model", "language"
_SPLIT = "validation_fraction", "test_fraction", "max_validation_clips"


@dataclass(frozen=True, kw_only=True)
class PairsData(SpeechDataConfig):
    """The clips whose texts are read. Their test clips are left out, to judge the run."""

    def problems(self) -> list[str]:
        return SpeechDataConfig.problems(replace(self, path=self.path or ("",)))  # --text-file may stand in


@dataclass(frozen=True, kw_only=True)
class Hearing(Section):
    """Who listens to the readings."""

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
    """In place of --data.path: texts with no recordings, one on each line or in a table, as for `synthesize`."""
    voice: str | None = None
    """With --text-file: the stored voice that reads. If the model has only one, it need not be named."""
    candidates: Annotated[int, Field(ge=1, le=256)] = 8
    """Readings of each text. Raising it later keeps those that were made."""
    max_texts: Count | None = None
    """Read at most this many texts of each source. By default, all."""
    chosen: Literal["best", "recording"] = "best"
    """What the worst reading is paired with: the best one, or the clip's own recording, as in CosyVoice."""
    max_error_rate: Annotated[float, Field(ge=0)] = 0.5
    """A text gets no pair if even its best reading has a higher error rate."""
    min_error_gap: Count = 1
    """A reading is clearly worse if it has this many more errors, or if it runs away or is cut off."""
    min_similarity_gap: Annotated[float, Field(ge=0.001, le=2)] = 0.05
    """So is one with no fewer errors, whose similarity to the speaker is this much lower. 2 turns that off."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the readings. They are never those that `evaluate` draws."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 32
    """Readings that the LM decodes at once. The result does not depend on it."""
    device: Literal["auto", "npu", "cuda", "cpu"] = "auto"
    """auto takes this rank's accelerator if there is one."""
    model: ModelSource = ModelSource(path=PUBLISHED_MODEL)
    sampling: SamplingFlags = SamplingFlags()
    evaluation: Hearing = Hearing()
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
        else:
            names = (field.name for field in fields(self.data) if field.name not in _FOR_TEXT_FILES)
            found += self.data.without_effect("data", *names, reason="with --text-file")
            found += ["--chosen recording needs recordings, so --data.path"] * (self.chosen == "recording")
        if self.chosen == "recording":
            found += self.without_effect("", "max_error_rate", "min_similarity_gap", reason="with --chosen recording")
        return found + ["--output is needed"] * (not self.output)


def main(argv: list[str]) -> None:
    settings = parse_flags(PairsSettings(), argv, prog="tunebook cosyvoice3 pairs")
    check_process_count(Ranks.from_environment())
    check_data(settings.data)
    check_local_folder(settings.model.path)
    check_writable(output := Path(settings.output).expanduser(), "--output")

    from tunebook.device.runtime import set_up_device

    device = set_up_device(TrainingConfig(device=settings.device), "--device")

    from tunebook.models.cosyvoice3.data.prepare_output import claim_output, publish
    from tunebook.models.cosyvoice3.data.report import build_report
    from tunebook.models.cosyvoice3.data.store import read_manifest
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.preference.candidates import make_candidates
    from tunebook.models.cosyvoice3.preference.ranking import REPORT, choose, describe, summarize
    from tunebook.models.cosyvoice3.preference.texts import CorpusTexts, FileTexts

    folder = open_folder(settings.model.path, "synthesize")
    scoring = ScoringConfig(**vars(settings.evaluation)).following(settings.data)
    with claim_output(output, settings.data.path):
        if not read_manifest(output).get("unfinished") and not (output / REPORT).exists():
            raise UserError(f"--output {output} holds a set from `prepare`, which would be lost. Give another folder.")
        origin = CorpusTexts(settings, folder) if settings.text_file is None else FileTexts(settings, folder)
        scorer = SpeechScorer(scoring, device)  # now, as it must not fail to load after hours of sampling
        readings = make_candidates(origin.texts, settings, folder, scorer, device)
        if not console.is_main_process():
            return
        choices = [choose(candidates, settings) for candidates in readings]
        report = describe(origin.texts, choices, settings, scorer.name)
        console.log_info(summarize(report))
        sources = origin.with_pairs(choices)
    write_json(output / REPORT, report)
    publish(output, sources, build_report(sources))
    console.log_info(f"What Whisper heard is in {output / REPORT}. Train with {_training_flags(settings, output)}")


def _training_flags(settings: PairsSettings, output: Path) -> str:
    """With the split, which a set does not store: the run must test on the clips that were left unread for it."""
    words = ["--preset", "dpo", "--model.path", settings.model.path, "--data.path", str(output)]
    for name in _SPLIT:
        if (value := getattr(settings.data, name)) != getattr(PairsData, name):
            words += [flag("data", name), str(value)]
    return shlex.join(words)
