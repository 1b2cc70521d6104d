"""The end of `voice`: choosing among the trained networks, judging the choice, and exporting it."""

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from tunebook.config.values import to_mapping
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS
from tunebook.models.cosyvoice3.evaluation.callback import attempt, failure_reason
from tunebook.models.cosyvoice3.evaluation.generate import BASE
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.voice_models import ZERO_SHOT, VoiceEvaluator
from tunebook.models.cosyvoice3.export.choice import Choice, write_choice
from tunebook.models.cosyvoice3.export.sources import open_chosen_sources
from tunebook.models.cosyvoice3.export.writer import write_export
from tunebook.report import Judgement, Verdict, write_judgement, write_report
from tunebook.training.export import export_targets
from tunebook.training.output import claim_output
from tunebook.utils.console import log_info, warn


def hand_over(config: CosyVoice3Config, best: Mapping[str, Path], device: torch.device) -> None:
    """Write the choice, the verdict, the export and the report into the folder of the run that has these settings.
    `best` has each network's best checkpoint."""
    root = Path(config.training.output_dir)
    with contextlib.ExitStack() as stack:
        claim_output(root, stack, "--output", CosyVoice3Config)
        decision = _Decision(config, best, device)
        decision.make()
        write_choice(root, decision.choice)
        write_export(decision.sources, *export_targets(root), choice=decision.choice)
        write_report(root)


def why_unscored(config: CosyVoice3Config, can_speak: bool, device: torch.device) -> str | None:
    """Say why no speech is to be scored, if none is."""
    settings = config.evaluation
    if not can_speak:
        return f"the model has no {FLOW_WEIGHTS} to speak with"
    if settings.scores == "off" or (settings.scores == "auto" and settings.given("scores") and device.type == "cpu"):
        return "scores are off"
    return None


class _Decision:
    """Goes from the best checkpoints by loss to what is exported. A failure on the way leaves the choice so far."""

    def __init__(self, config: CosyVoice3Config, best: Mapping[str, Path], device: torch.device) -> None:
        self._config, self._device, self._root = config, device, Path(config.training.output_dir)
        settings = {name: to_mapping(getattr(config, name)) for name in ("export", "sampling", "evaluation")}
        self.choice = Choice(
            checkpoints={network: path.relative_to(self._root).as_posix() for network, path in best.items()},
            settings={"model": {"path": config.model.path}, **settings},
            chosen=list(best),
            kept=list(best),
        )
        self.sources = open_chosen_sources(self._root, self.choice)

    def make(self) -> None:
        """Settle `choice`, and write the judgement."""
        can_speak = self.sources[0].base.flow_weights.is_file()
        command = f"`tunebook cosyvoice3 evaluate --run {shlex.quote(str(self._root))}`"
        if cause := why_unscored(self._config, can_speak, self._device):
            reason = cause + f"; {command} measures it" * can_speak
        elif failure := attempt(self._choose_and_judge, self._device):
            reason = cause = failure_reason(failure, "the same command")
        else:
            return
        if self.choice.by == "loss":
            self.choice = replace(self.choice, reason=cause)
            reason += "; the best checkpoints by validation loss were taken"
        verdict = Verdict("not measured", reason)
        if can_speak and self._config.evaluation.samples:
            if not (failure := attempt(lambda: self._write_samples(verdict), self._device)):
                return
            warn(f"there are no audio samples: {failure}")
        write_judgement(self._root, Judgement(Verdict(verdict.outcome, f"{reason}; {self.choice.content}")))

    def _choose_and_judge(self) -> None:
        log_info("Choosing the networks to keep, by their speech on the validation clips")
        evaluator = VoiceEvaluator(self._config, self.sources, self._device)
        scorer = SpeechScorer(evaluator.scoring, self._device)
        self.choice = evaluator.choose(self.choice, scorer)
        log_info(f"Chosen by {self.choice.by}: {self.choice.reason}.")
        result, verdict = evaluator.judge(self.choice, scorer)
        if verdict.outcome == "worse" or not self.choice.chosen:
            errors = {name: sum(clip.capped().errors for clip in result.clips(name)) for name in (BASE, result.base)}
            reference = result.base == ZERO_SHOT and errors[ZERO_SHOT] <= errors[BASE]
            self.choice = replace(self.choice, kept=(), reference=reference)
        evaluator.write(self.choice, result, verdict)

    def _write_samples(self, verdict: Verdict) -> None:
        evaluator = VoiceEvaluator(self._config, self.sources, self._device)
        evaluator.write(self.choice, evaluator.sample(self.choice), verdict)
