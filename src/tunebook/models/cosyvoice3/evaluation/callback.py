"""Samples and scores inside a training run. Only the first rank speaks, and the others wait for it without a limit."""

import dataclasses
import functools
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainerCallback

from tunebook import report
from tunebook.audio.metrics import aggregate, format_metric
from tunebook.config.base import flag
from tunebook.config.parse import read_saved
from tunebook.device.memory import release_memory
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS
from tunebook.models.cosyvoice3.data.held_out import DATA_REPORT, record_run
from tunebook.models.cosyvoice3.evaluation.comparison import FOLDER, SCORES, compare, write_results
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import AudioIndex, delete_synthesized
from tunebook.models.cosyvoice3.evaluation.run_models import ALL_SEEN, NO_TEST_CLIPS, RunEvaluator
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.text_run import run_evaluator
from tunebook.models.cosyvoice3.evaluation.verdict import CRITERIA, FEWEST_CLIPS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.training.checkpoints import CONFIG, Checkpoint, Progress
from tunebook.training.context import Run
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.console import log_info, warn

T = TypeVar("T")
_LOGGED = "error_rate", "similarity", "runaway_rate", "cut_off_rate"
SCORING_FAILED = "scoring failed"
"""Opens the reason of a verdict that another try may still give."""
SCORE_SETTINGS = "whisper_model", "language", "prompt", "seed", "validation_clips", "flow_steps", "precision"
"""The settings that change a validation score, so that those before and after could not be compared."""


@dataclass(frozen=True)
class _InMemoryCheckpoint(Checkpoint):
    """The weights of a step that may never be written."""

    tensors: dict[str, torch.Tensor]

    def weights(self) -> dict[str, torch.Tensor]:
        return self.tensors


class Judge(TrainerCallback):
    """Writes a run's audio samples, scores and verdict. Create it before the model loads: it then refuses settings that
    cannot work. Later failures only warn."""

    def __init__(self, run: Run[CosyVoice3Config], folder: ModelFolder) -> None:
        config = run.config
        self._run, self._folder, self._config, self._settings = run, folder, config, config.evaluation
        has_flow = folder.flow_weights.is_file()
        self._cannot_speak = None if has_flow else f"{folder.root} has no {FLOW_WEIGHTS} to speak with"
        self._validation_examples: list[EvalExample] = []
        self._trainer: Any = None
        run.topology.on_main(self._check)

    def follow(self, trainer: Any) -> None:
        """Record the clips that the trainer sees, and speak at each validation if the settings ask for that."""
        self._run.topology.on_main(lambda: record_run(self._run.output_dir, trainer.data))
        if self._settings.at_validation != "none":
            self._trainer, best_by = trainer, self._settings.best_by
            trainer.args.metric_for_best_model, trainer.args.greater_is_better = best_by, best_by == "similarity"
            trainer.add_callback(self, first=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **given: Any) -> None:
        """Add the scores of this step's speech to the validation's metrics."""
        if given["eval_dataset"] is not None:  # samples of the user's choice, not a validation
            return
        trainer, step = self._trainer, state.global_step
        checkpoint = _InMemoryCheckpoint(
            Path(f"step-{step}"), Progress(step), trainer.loop.identity, {}, trainer.trained_weights()
        )
        scores = self._run.topology.on_main(lambda: self._try(lambda: self._validate(checkpoint)))
        if isinstance(scores, str):
            warn(f"step {step} has no {self._settings.at_validation}: {scores}")
        elif scores:
            trainer.log(dict(scores))
            metrics |= scores
        metrics.setdefault(f"eval_{self._settings.best_by}", None)

    def conclude(self, best: Path) -> None:
        """Write the samples and the verdict on this checkpoint, for the report and the export's model card."""
        self._run.topology.on_main(lambda: self._conclude(Checkpoint.open(best)))

    @functools.cached_property
    def _evaluator(self) -> RunEvaluator:
        return run_evaluator(self._config, self._folder, self._run.output_dir, self._run.device)

    def _load_scorer(self) -> SpeechScorer:
        """Load Whisper anew for each use, so that it holds none of the device's memory during the steps."""
        return SpeechScorer(self._settings.following(self._config.data), self._run.device)

    def _check(self) -> None:
        settings, resume = self._settings, self._run.resume
        settings.synthesis_options(self._run.device)  # refuses a precision that the device lacks
        if self._cannot_speak and (settings.scores == "on" or settings.at_validation != "none"):
            raise UserError(
                f"--evaluation.scores on and --evaluation.at-validation need speech, but {self._cannot_speak}"
            )
        if resume and (settings.best_by != "loss" or self._config.grpo.enabled):
            then = read_saved(type(self._config)(), resume.path / CONFIG)
            before, now = (config.evaluation.following(config.data) for config in (then, self._config))
            changed = [flag("evaluation", n) for n in SCORE_SETTINGS if getattr(before, n) != getattr(now, n)]
            if changed := changed + ["--sampling"] * (then.sampling != self._config.sampling):
                raise UserError(
                    f"{resume.path} cannot be resumed with another {', '.join(changed)}, as its scores pick the best "
                    "checkpoint. Restore the settings, or give another --training.output-dir."
                )
        if settings.asks_for_scores:
            try:
                self._load_scorer()
            except UserError as error:
                if settings.at_validation == "scores":
                    raise
                raise UserError(f"{str(error).rstrip('.')}. For no verdict, give --evaluation.scores off.") from error

    def _validate(self, checkpoint: _InMemoryCheckpoint) -> dict[str, float]:
        evaluator, settings, name = self._evaluator, self._settings, checkpoint.path.name
        scoring = settings.at_validation == "scores"
        if not self._validation_examples:
            limit = settings.validation_clips if scoring else settings.samples
            examples = evaluator.validation_examples(limit)
            self._validation_examples = examples if scoring else examples[:limit]
        if not self._validation_examples:
            raise UserError("no validation clip can be spoken")
        root = evaluator.output / FOLDER / "validation"
        AudioIndex(root / name).clear()  # what a crash left there may be of other weights
        model = (
            evaluator.checkpoint_model(checkpoint)
            if checkpoint.progress.step
            else dataclasses.replace(evaluator.base, name=name)
        )
        scorer = self._load_scorer() if scoring else None
        result = compare(evaluator.context(root), [model], self._validation_examples, scorer, real=False)
        for generation in result.generations[name][settings.samples :]:
            if generation and generation.audio:
                delete_synthesized(Path(generation.audio.path))
        if settings.samples:
            log_info(f"Samples of step {checkpoint.progress.step} are in {root / name}")
        if not scoring:
            return {}
        suffixes = {"": None} | {f"_{source}": source for source in result.sources if len(result.sources) > 1}
        has_speaker = evaluator.voice is None or evaluator.voice.speaker.any()
        metrics: dict[str, Any] = {
            f"eval_{metric}{suffix}": aggregate([clip.capped() for clip in result.clips(name, source)], metric)
            for suffix, source in suffixes.items()
            for metric in _LOGGED
            if has_speaker or metric != "similarity"
        }
        return {key: value for key, value in metrics.items() if value is not None}

    def _conclude(self, best: Checkpoint) -> None:
        settings, output = self._settings, self._run.output_dir
        command = f"`tunebook cosyvoice3 evaluate --run {shlex.quote(str(output))}`"
        is_slow = self._run.device.type == "cpu" and not self._config.grpo.enabled  # its steps cost far more
        if harm := self._harm(best):
            warn(f"{harm}. Keep the base unless a verdict says otherwise; a lower --optimizer.lr may help.")
        if self._cannot_speak:
            reason = self._cannot_speak
        elif not self._config.data.test_share:
            reason = NO_TEST_CLIPS
        elif settings.scores == "off" or (settings.scores == "auto" and is_slow):
            if self._try(lambda: self._is_scored(best)) is True:
                return
            why = "scores are off" if settings.scores == "off" else "scores are slow on a CPU, so they are off"
            reason = f"{why}; {command} measures it"
            if 0 < (count := self._count_test_clips()) < FEWEST_CLIPS:
                reason += f", though a verdict needs {FEWEST_CLIPS} test clips and this run has {count}"
        elif failure := self._try(lambda: self._evaluator.evaluate(best)):
            reason = failure_reason(failure, command)
        else:
            return
        verdict = report.Verdict("not measured", f"{harm}. As to the test clips, {reason}" if harm else reason)
        if settings.samples and not self._cannot_speak:
            if not (failure := self._try(lambda: self._write_samples(best, verdict))):
                return
            warn(f"there are no audio samples: {failure}")
        judgement = report.Judgement(verdict, step=best.progress.step)
        self._try(lambda: report.write_judgement(output, judgement))
        log_info(judgement.verdict.sentence)

    def _harm(self, best: Checkpoint) -> str | None:
        """Say so if the base spoke better in validation, by the score that the run is meant to improve."""
        best_by = self._settings.best_by
        if not self._trainer or (best_by == "loss" and not self._config.learns_from_readings):
            return None
        metric = "error_rate" if best_by == "loss" else best_by
        history, (name, direction, _) = self._trainer.state.log_history, CRITERIA[metric]
        scores = {line["step"]: line[f"eval_{metric}"] for line in history if f"eval_{metric}" in line}
        base, ours = scores.get(0), scores.get(best.progress.step)
        if base is None or ours is None or (ours - base) * direction >= 0:
            return None
        return (
            f"the base model scored better on validation than {best.path.name}: "
            f"{name} went from {format_metric(metric, base)} to {format_metric(metric, ours)}"
        )

    def _count_test_clips(self) -> int:
        count = self._try(lambda: json.loads((self._run.output_dir / DATA_REPORT).read_bytes())["test"])
        return count if isinstance(count, int) else 0

    def _is_scored(self, best: Checkpoint) -> bool:
        """Tell whether `evaluate` has scored these same weights, as when a finished run is started again."""
        stored = json.loads((self._run.output_dir / FOLDER / SCORES).read_bytes())
        name, judgement = best.path.name, report.read_judgement(self._run.output_dir)
        if not judgement or not judgement.tables or judgement.step != best.progress.step:
            return False
        sampling = self._evaluator.context(self._run.output_dir / FOLDER).sampling
        if stored["settings"]["sampling"] != sampling:  # the export would speak in another way
            return False
        if same := stored["identities"].get(name) == self._evaluator.checkpoint_model(best).identity:
            log_info(judgement.verdict.sentence)
        return same

    def _write_samples(self, best: Checkpoint, verdict: report.Verdict) -> None:
        evaluator = self._evaluator
        context, models = (
            evaluator.context(evaluator.output / FOLDER),
            [evaluator.base, evaluator.checkpoint_model(best)],
        )
        result = compare(context, models, evaluator.sample_examples(), None)
        write_results(evaluator.output, result, best.path.name, verdict, evaluator.sample_notes, best.progress.step)

    def _try(self, action: Callable[[], T]) -> T | str:
        return attempt(action, self._run.device)


def attempt(action: Callable[[], T], device: torch.device) -> T | str:
    """Return an evaluation's result, or the reason why it failed. No such failure may cost a run or its export."""
    try:
        with outside_zero3():
            return action()
    except Exception as error:
        return str(error).rstrip(".") if isinstance(error, UserError) else first_line(error)
    finally:
        if device.type != "cpu":
            release_memory(device)


def failure_reason(failure: str, command: str) -> str:
    """Word the reason of a verdict that is missing. `command` tries again, where that can help."""
    return failure if failure in (NO_TEST_CLIPS, ALL_SEEN) else f"{SCORING_FAILED} ({failure}); {command} tries again"
