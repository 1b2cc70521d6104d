"""What `voice` says before the heavy work: the stages that are left, and about how long each will take."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import constants as names
from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.voice.resume import Done
from tunebook.models.cosyvoice3.voice.sizing import CLIPS_FOR_A_VERDICT, describe
from tunebook.models.cosyvoice3.voice.survey import Survey
from tunebook.models.cosyvoice3.voice.timing import Timer
from tunebook.training.arguments import MAX_VALIDATION_INTERVAL
from tunebook.training.memory.auto_batch import Estimate
from tunebook.utils.console import log_info, warn


@dataclass(frozen=True)
class Stage:
    what: str
    seconds: float | None


def can_speak(folder: ModelFolder) -> bool:
    return folder.flow_weights.is_file()


def held_out(config: CosyVoice3Config, clips: int) -> tuple[int, int]:
    """About how many clips validate, and how many test."""
    data = config.data
    validation, test = (
        min(max(round(share * clips), 1), data.max_validation_clips) if share else 0
        for share in (data.validation_fraction, data.test_share)
    )
    return validation, test


def training_clips(config: CosyVoice3Config, seconds: np.ndarray) -> np.ndarray:
    return seconds[: max(1, len(seconds) - sum(held_out(config, len(seconds))))]


def data_stages(timer: Timer, found: Survey, config: CosyVoice3Config, checked: int) -> dict[str, Stage]:
    """`checked` clips have been through the check before."""
    stages, count = {}, len(timer.all_seconds)
    if found.backlog:
        length = sum(length - reached for length, reached in found.backlog.values())
        what = f"cut {duration(length)} at its pauses, for {config.data.whisper_model}"
        stages["transcribe"] = Stage(what, timer.transcription())
    what = f"{'about ' * bool(found.backlog)}{count:,} clips, and extract their speech tokens"
    return stages | {"check": Stage(what, timer.check(max(timer.expected, count - checked) / count))}


def run_stages(
    timer: Timer, config: CosyVoice3Config, folder: ModelFolder, device: str, found: Estimate | None, done: Done
) -> dict[str, Stage]:
    settings, (validation, test) = config.evaluation, held_out(config, len(timer.seconds))
    scored = bool(test) and (settings.scores == "on" or (settings.scores == "auto" and device != "cpu"))
    count = min(test, settings.max_clips or USUAL_CLIPS) if scored else settings.samples
    judge = {}
    if count and can_speak(folder) and not done.judged:
        what = f"the base and the best checkpoint say {count:,} clips{', for a verdict' * scored}"
        judge["judge"] = Stage(what, timer.speech(count, scored, systems=2))
    if scored and count < FEWEST_CLIPS:
        warn(
            f"a verdict needs {FEWEST_CLIPS} test clips, and this voice has {count}. It gets them from "
            f"{CLIPS_FOR_A_VERDICT} clips in all, or with a larger --data.test-fraction."
        )

    train = Stage(describe(config, found) + f"; from step {done.steps:,}" * bool(done.steps), None)
    if found and not done.trained:
        steps, clips = max(0, found.steps - done.steps), len(training_clips(config, timer.seconds))
        per_epoch = math.ceil(clips / found.samples_per_step)
        scores = 1 + steps // (config.validation.interval or min(per_epoch, MAX_VALIDATION_INTERVAL))
        # Scoring is the forward pass alone: half of an adapter's step, and a third of a full one.
        scoring = found.step_seconds * validation / found.samples_per_step / (2 if config.lora.enabled else 3)
        if settings.at_validation != "none" and can_speak(folder):
            listens = settings.at_validation == "scores"
            spoken = min(validation, settings.validation_clips if listens else settings.samples)
            scoring += timer.speech(spoken, listens, systems=1)
        train = replace(train, seconds=timer.loading + steps * found.step_seconds + scores * scoring)
    size = export_size(folder)
    what = f"a model of {_gigabytes(size)} with the voice {config.export.voice_name}, and the report"
    return ({} if done.trained else {"train": train}) | judge | {"export": Stage(what, timer.export(size))}


def export_size(folder: ModelFolder) -> int:
    others = *names.SYNTHESIS_FILES, names.SPEECH_TOKENIZER, names.SPEAKER_ENCODER
    return sum(path.stat().st_size for path in (folder.weights, *map(folder.root.joinpath, others)) if path.is_file())


def check_disk(output: Path, folder: ModelFolder) -> None:
    """The export comes last, so a disk that cannot take it would show only after the training."""
    free, size = shutil.disk_usage(next(p for p in (output, *output.parents) if p.exists())).free, export_size(folder)
    if free < size:
        raise UserError(f"--output {output} has {_gigabytes(free)} free, and the export needs {_gigabytes(size)}")


def show(stages: Mapping[str, Stage], device: str, stop_after: str | None) -> None:
    log_info(f"The plan, with the times on this {device.upper()}:")
    for number, (name, stage) in enumerate(stages.items(), 1):
        time = "unknown" if stage.seconds is None else duration(stage.seconds)
        log_info(f"  {number}. {name:<10} {time:>8}   {stage.what}")
        if (name, stop_after) in (("transcribe", "transcription"), ("check", "check")):
            log_info("     It stops here, for you to correct the text.")
    if None not in (times := [stage.seconds for stage in stages.values()]):
        less = ", or less if validation ends the training early" * ("train" in stages)
        log_info(f"About {duration(sum(filter(None, times)))} in all{less}.")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
