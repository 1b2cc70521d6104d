"""Samples and scores inside a training run. Only the first rank speaks, and the others wait for it without a limit."""

import dataclasses
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainerCallback

from tunebook import report
from tunebook.audio.metrics.scores import total
from tunebook.audio.metrics.verdict import FEWEST_CLIPS, Verdict
from tunebook.config.base import flag
from tunebook.config.parse import read_saved
from tunebook.device.memory import release_memory
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS
from tunebook.models.cosyvoice3.evaluation.comparison import compare
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.held_out import record_run
from tunebook.models.cosyvoice3.evaluation.results import FOLDER, SCORES, publish
from tunebook.models.cosyvoice3.evaluation.run_models import ALL_SEEN, NO_TEST_CLIPS, RunSystems
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.training.checkpoints import CONFIG, Checkpoint, Progress
from tunebook.training.context import Run
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import discard

T = TypeVar("T")
_LOGGED = "error_rate", "similarity", "runaway_rate", "cut_off_rate"
SHAPE_THE_SCORE = "whisper_model", "language", "prompt", "seed", "validation_clips"


@dataclass(frozen=True)
class _Unsaved(Checkpoint):
    """The weights of a step that may never be written."""

    tensors: dict[str, torch.Tensor]

    def weights(self) -> dict[str, torch.Tensor]:
        return self.tensors


class Judge(TrainerCallback):
    """Make it before the model loads: it refuses what was asked for and cannot be done. Later failures only warn."""

    def __init__(self, run: Run, folder: ModelFolder) -> None:
        config: Any = run.config
        self._run, self._folder, self._config, self._settings = run, folder, config, config.evaluation
        self._mute = None if folder.flow_weights.is_file() else f"{folder.root} has no {FLOW_WEIGHTS} to speak with"
        self._run_systems: RunSystems | None = None
        self._validation_trials: list[EvalExample] = []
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
        checkpoint = _Unsaved(
            Path(f"step-{step}"), Progress(step), trainer.loop.identity, {}, trainer.trained_weights()
        )
        scores = self._run.topology.on_main(lambda: self._guarded(lambda: self._at_validation(checkpoint)))
        if isinstance(scores, str):
            warn(f"step {step} has no {self._settings.at_validation}: {scores}")
        elif scores:
            trainer.log(dict(scores))
            metrics |= scores
        metrics.setdefault(f"eval_{self._settings.best_by}", None)

    def conclude(self, best: Path) -> None:
        """Write the samples and the verdict on this checkpoint, for the report and the export's model card."""
        self._run.topology.on_main(lambda: self._conclude(Checkpoint.open(best)))

    @property
    def _systems(self) -> RunSystems:
        if self._run_systems is None:
            self._run_systems = RunSystems(self._config, self._folder, self._run.output_dir, self._run.device)
        return self._run_systems

    def _listener(self) -> SpeechScorer:
        """Loaded for each use, so that it holds none of the device's memory during the steps."""
        return SpeechScorer(self._settings.following(self._config.data), self._run.device)

    def _check(self) -> None:
        settings, resume = self._settings, self._run.resume
        if self._mute and (settings.scores == "on" or settings.at_validation != "none"):
            raise UserError(f"--evaluation.scores on and --evaluation.at-validation need speech, but {self._mute}")
        if resume and settings.best_by != "loss":
            then = read_saved(type(self._config)(), resume.path / CONFIG)
            changed = [
                flag("evaluation", n) for n in SHAPE_THE_SCORE if getattr(then.evaluation, n) != getattr(settings, n)
            ]
            if changed := changed + ["--sampling"] * (then.sampling != self._config.sampling):
                raise UserError(
                    f"{resume.path} cannot be resumed with another {', '.join(changed)}, as its scores pick the best "
                    "checkpoint. Restore the settings, or give another --training.output-dir."
                )
        if settings.asks_for_scores:
            self._listener()

    def _at_validation(self, checkpoint: _Unsaved) -> dict[str, float]:
        systems, settings, name = self._systems, self._settings, checkpoint.path.name
        scoring = settings.at_validation == "scores"
        if not self._validation_trials:
            most = settings.validation_clips if scoring else settings.samples
            trials = systems.trials(lambda source: source.selection.validation, most)
            self._validation_trials = trials if scoring else trials[:most]
        if not self._validation_trials:
            raise UserError("no validation clip can be spoken")
        root = systems.output / FOLDER / "validation"
        if (root / name).exists():  # from before a crash, perhaps with other weights
            discard(root / name)
        system = (
            systems.system(checkpoint) if checkpoint.progress.step else dataclasses.replace(systems.base, name=name)
        )
        listener = self._listener() if scoring else None
        result = compare(systems.stage(root), [system], self._validation_trials, listener, real=False)
        for rendering in result.renderings[name][settings.samples :]:
            if rendering and rendering.audio:
                Path(rendering.audio.path).unlink(missing_ok=True)
        if settings.samples:
            log_info(f"Samples of step {checkpoint.progress.step} are in {root / name}")
        if not scoring:
            return {}
        suffixes = {"": None} | {f"_{source}": source for source in result.sources if len(result.sources) > 1}
        metrics: dict[str, Any] = {
            f"eval_{metric}{suffix}": total(result.clips(name, source), metric)
            for suffix, source in suffixes.items()
            for metric in _LOGGED
        }
        return {key: value for key, value in metrics.items() if value is not None}

    def _conclude(self, best: Checkpoint) -> None:
        settings, output = self._settings, self._run.output_dir
        command = f"`tunebook cosyvoice3 evaluate --run {shlex.quote(str(output))}`"
        if self._mute:
            reason = self._mute
        elif not self._config.data.test_share:
            reason = NO_TEST_CLIPS
        elif settings.scores == "off" or (settings.scores == "auto" and self._run.device.type == "cpu"):
            if self._guarded(lambda: self._is_judged(best)) is True:
                return
            why = "scores are off" if settings.scores == "off" else "scores are slow on a CPU, so they are off"
            reason = f"{why}; {command} measures it"
            if 0 < (count := self._test_clips()) < FEWEST_CLIPS:
                reason += f", though a verdict needs {FEWEST_CLIPS} test clips and this run has {count}"
        elif failure := self._guarded(lambda: self._score(best)):
            is_final = failure in (NO_TEST_CLIPS, ALL_SEEN)
            reason = failure if is_final else f"scoring failed ({failure}); {command} tries again"
        else:
            return
        verdict = Verdict("not measured", reason)
        if settings.samples and not self._mute:
            if not (failure := self._guarded(lambda: self._sample(best, verdict))):
                return
            warn(f"there are no audio samples: {failure}")
        judgement = report.Judgement(report.Verdict(*verdict), step=best.progress.step)
        self._guarded(lambda: report.write_judgement(output, judgement))
        log_info(judgement.verdict.sentence)

    def _test_clips(self) -> int:
        count = self._guarded(lambda: json.loads((self._run.output_dir / "data_report.json").read_bytes())["test"])
        return count if isinstance(count, int) else 0

    def _is_judged(self, best: Checkpoint) -> bool:
        """Whether `evaluate` has scored these very weights, as when a finished run is started again."""
        stored = json.loads((self._run.output_dir / FOLDER / SCORES).read_bytes())
        name, judgement = best.path.name, report.read_judgement(self._run.output_dir)
        if not judgement or not judgement.tables or judgement.step != best.progress.step:
            return False
        if stored["settings"]["sampling"] != self._systems.sampling:  # the export would speak in another way
            return False
        if same := stored["identities"].get(name) == self._systems.system(best).identity:
            log_info(judgement.verdict.sentence)
        return same

    def _score(self, best: Checkpoint) -> None:
        if not (trials := self._systems.test_trials()):
            raise UserError(self._systems.why_no_trials)
        self._systems.judge(trials, self._listener(), best, ())

    def _sample(self, best: Checkpoint, verdict: Verdict) -> None:
        systems, count, notes = self._systems, self._settings.samples, []
        if not (trials := systems.test_trials(count)):
            trials = systems.trials(lambda source: source.selection.train, count)
            notes = ["These clips were trained on, so they may sound better than new texts will."]
        if not trials:
            raise UserError("no clip has another of its speaker to prompt with")
        stage = systems.stage(systems.output / FOLDER)
        result = compare(stage, [systems.base, systems.system(best)], trials[:count], None)
        publish(systems.output, result, best.path.name, verdict, notes, best.progress.step)

    def _guarded(self, action: Callable[[], T]) -> T | str:
        """The result, or why there is none. Nothing that goes wrong here may cost the run or its export."""
        try:
            with outside_zero3():
                return action()
        except Exception as error:
            return str(error).rstrip(".") if isinstance(error, UserError) else first_line(error)
        finally:
            if (device := self._run.device).type != "cpu":
                release_memory(device)
