"""`tunebook cosyvoice3 evaluate`: score a run, or any models on any data."""

import contextlib
import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tunebook.config.base import Section, Settings
from tunebook.config.parse import parse_flags, read_saved
from tunebook.config.sections import DeviceName, TrainingConfig
from tunebook.config.values import override
from tunebook.device.runtime import set_up_device
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_data
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS, ScoringConfig
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.config.sampling import EvalSampling
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.export.choice import CHOICE, Choice, read_choice
from tunebook.models.cosyvoice3.locate import check_local_folder, open_folder
from tunebook.utils.console import log_info
from tunebook.utils.files import check_writable
from tunebook.utils.hub import use_revisions_of

_PROGRAM = "tunebook cosyvoice3 evaluate"


@dataclass(frozen=True, kw_only=True)
class Models(Section):
    """The models to score."""

    path: tuple[str, ...] = ()
    """The models to score: folders or hub names. By default, the published model. With --run, give it only if the run's
    base model has moved."""


@dataclass(frozen=True, kw_only=True)
class EvalData(SpeechDataConfig):
    """The clips whose texts are spoken. With --run, give --data.path only if its data has moved."""

    def problems(self) -> list[str]:
        return super().problems() if self.path else []


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    """Score speech by its errors, its likeness to the speaker, and how often it runs away or is cut off."""

    run: str | None = None
    """A run's output folder: compare its best checkpoint with its base, on its test clips. For a folder of `voice`,
    the networks that it chose are compared, in the stored voice."""
    checkpoints: Literal["best", "all"] = "best"
    """With --run: all also scores every checkpoint that was kept. The verdict is still about the one that validation
    chose."""
    model: Models = Models()
    adapter: tuple[str, ...] = ()
    """LoRA adapters for --model.path: the LM's, the flow's or both. By default they are compared with the same model
    without them."""
    base: str | None = None
    """The model to compare with, for a verdict."""
    voice: str | None = None
    """Let every model speak in this stored voice of the first model, instead of copying a prompt's voice."""
    seed_tts: str | None = None
    """Instead of --data.path: a Seed-TTS-eval list, whose rows are id|prompt text|prompt wav|text[|real wav]."""
    clips: Literal["all", "train", "validation", "test"] = "all"
    """Which clips of --data.path to use, split as training would split them. all and test leave out the clips that a
    model has trained or validated on."""
    output: str = "out/evaluation"
    """The folder for the report, the scores and the audio. What it already holds is not made again."""
    device: DeviceName = "auto"
    """The kind of device. auto takes the first available of npu, cuda and cpu."""
    evaluation: ScoringConfig = ScoringConfig()
    sampling: EvalSampling = EvalSampling()
    data: EvalData = EvalData()

    def problems(self) -> list[str]:
        if self.run:
            found = self.without_effect(
                "", "adapter", "base", "voice", "seed_tts", "clips", "output", reason="with --run"
            )
            return found + ["with --run, --model.path is its one base model"] * (len(self.model.path) > 1)
        found = self.without_effect("", "checkpoints", reason="without --run")
        found += self.data.without_effect("data", "weights", reason="on scores")
        reason = "on scores: each model reads a text as it does in synthesis"
        found += self.data.without_effect("data", "new_tags", "spell_numbers", reason=reason)
        if bool(self.seed_tts) == bool(self.data.path):
            found.append("give one of --run, --data.path and --seed-tts")
        elif self.seed_tts:
            names = tuple(field.name for field in dataclasses.fields(self.data) if field.name != "encoding")
            found += self.data.without_effect("data", *names, reason="with --seed-tts")
            found += self.without_effect("", "clips", "voice", reason="with --seed-tts")
        if self.voice:
            found += self.evaluation.without_effect("evaluation", "prompt", reason="with --voice")
        if self.adapter and len(self.model.path) > 1:
            found.append("--adapter is for one --model.path")
        return found + ["--output is empty"] * (not self.output)


def main(argv: list[str]) -> None:
    settings = parse_flags(EvaluateSettings(), argv, prog=_PROGRAM)
    output = Path(settings.run or settings.output).expanduser().absolute()
    if settings.run:
        _evaluate_run(argv, settings, output)
    else:
        _evaluate_models(settings, output)

    from tunebook.report import write_report

    log_info(f"The report is {write_report(output)}")


def _evaluate_run(argv: list[str], settings: EvaluateSettings, output: Path) -> None:
    if not (file := output / "config.yaml").is_file() or not any(output.glob("checkpoint-*")):
        raise UserError(f"--run {settings.run} is not the output folder of a run that has saved a checkpoint")
    config = read_saved(CosyVoice3Config(), file)
    if choice := read_choice(output):
        config = override(config, choice.settings, str(output / CHOICE))
    trained = config
    # The flags again, this time over the run's own settings.
    sections = {
        name: _copy_fields(getattr(settings, name), getattr(config, name))
        for name in ("evaluation", "sampling", "data")
    }
    settings = parse_flags(EvaluateSettings(**sections | {"data": replace(sections["data"], path=())}), argv, _PROGRAM)
    if config.grpo.enabled and settings.data.path not in ((), config.data.path):
        raise UserError("a GRPO run is judged on its own held-out texts. For others, give its export as --model.path")
    data = replace(settings.data, path=settings.data.path or config.data.path)
    config = replace(
        config, data=data, evaluation=_copy_fields(config.evaluation, settings.evaluation), sampling=settings.sampling
    )
    device = set_up_device(TrainingConfig(device=settings.device), "--device")

    from tunebook.models.cosyvoice3.evaluation.run_models import NothingToJudge
    from tunebook.training.output import claim_output

    with contextlib.ExitStack() as stack:
        claim_output(output, stack, "--run")  # a run that is still training could delete a checkpoint
        try:
            if choice:
                _judge_choice(settings, config, choice, output, device)
            else:
                _judge_best(settings, config, trained, output, device)
        except NothingToJudge as error:
            advice = "Score its export on other clips, with --model.path, --base and --data.path"
            raise UserError(f"{error}. {advice}") from error


def _judge_best(
    settings: EvaluateSettings, config: CosyVoice3Config, trained: CosyVoice3Config, output: Path, device: Any
) -> None:
    from tunebook.models.cosyvoice3.evaluation.text_run import run_evaluator
    from tunebook.models.cosyvoice3.export.model_card import update_card
    from tunebook.models.cosyvoice3.export.sources import ExportSource
    from tunebook.training.checkpoints import Checkpoint, best_checkpoint, list_checkpoints, newest_whole

    if (newest := newest_whole(output)) is None:
        raise UserError(f"--run {settings.run} holds no checkpoint")
    best = best_checkpoint(output, newest.progress)
    paths = list_checkpoints(output).values() if settings.checkpoints == "all" else ()
    use_revisions_of(output)
    folder = open_folder([*settings.model.path, config.model.path][0], "synthesize")
    others = [Checkpoint.open(path) for path in paths if path != best.path]
    run_evaluator(config, folder, output, device).evaluate(best, others)
    update_card(output / "export", [ExportSource([best], trained, trained.model.path, folder)])


def _judge_choice(
    settings: EvaluateSettings, config: CosyVoice3Config, choice: Choice, output: Path, device: Any
) -> None:
    """Judge again what `voice` chose. Its export keeps its weights, whatever the verdict."""
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.evaluation.voice_models import VoiceEvaluator, check_prompt
    from tunebook.models.cosyvoice3.export.model_card import joint_judgement, update_card
    from tunebook.models.cosyvoice3.export.sources import open_chosen_sources

    check_prompt(config)
    sources = open_chosen_sources(output, choice, *settings.model.path)
    open_folder(sources[0].base_name, "synthesize")  # refuses a base that cannot speak
    evaluator = VoiceEvaluator(config, sources, device)
    scorer = SpeechScorer(evaluator.scoring, device)
    evaluator.write(choice, *evaluator.judge(choice, scorer, every_checkpoint=settings.checkpoints == "all"))
    update_card(output / "export", sources, joint_judgement(output))


def _evaluate_models(settings: EvaluateSettings, output: Path) -> None:
    if (output / "run.json").exists():
        raise UserError(f"--output {output} is a run's folder, whose verdict this would replace: use another, or --run")
    check_writable(output, "--output")
    check_data(settings.data)
    for path in settings.model.path:
        check_local_folder(path)
    if settings.base:
        check_local_folder(settings.base, "--base")
    device = set_up_device(TrainingConfig(device=settings.device), "--device")

    from tunebook.models.cosyvoice3.data.held_out import seen_by_export, seen_by_model
    from tunebook.models.cosyvoice3.data.sources import open_sources
    from tunebook.models.cosyvoice3.evaluation.comparison import FOLDER, compare, write_results
    from tunebook.models.cosyvoice3.evaluation.examples import draw_unseen
    from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalContext, name_models, open_model
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.evaluation.seed_tts import read_seed_tts
    from tunebook.models.cosyvoice3.inference.adapters import Adapter
    from tunebook.training.output import check_output, claim_output

    check_output(output, "--output")
    scoring = settings.evaluation.following(settings.data)
    options = scoring.synthesis_options(device)
    paths = settings.model.path or (PUBLISHED_MODEL,)
    if settings.seed_tts:
        examples = read_seed_tts(Path(settings.seed_tts).expanduser(), scoring.max_clips, settings.data.encoding)
    folder, names = open_folder(paths[0], "synthesize"), name_models(paths)
    models = [
        open_model(name, path, settings.adapter, device, options) for name, path in zip(names, paths, strict=True)
    ]
    notes = [f"{name} is {' with '.join([path, *settings.adapter])}." for name, path in zip(names, paths, strict=True)]
    voice = models[0].load().voice(settings.voice) if settings.voice else None
    if base := settings.base or (paths[0] if settings.adapter else None):
        models.insert(0, open_model(BASE, base, (), device, options, "--base"))
        notes.append(f"The base is {base}, and the verdict is about {names[0]}.")
    scorer = SpeechScorer(scoring, device)
    seen = 0
    if not settings.seed_tts:
        sources = open_sources(settings.data, folder)
        if dropped := sum(len(rows) for source in sources for rows in source.selection.dropped.values()):
            log_info(f"{dropped:,} clips are left out, as in training; `tunebook cosyvoice3 prepare` says why")
        records = {path: seen_by_model(open_folder(path, "synthesize"), sources) for path in (*paths, base) if path}
        records |= {path: seen_by_export(Adapter.open(path).root, sources) for path in settings.adapter}
        limit = scoring.max_clips or USUAL_CLIPS
        examples, seen, caveats = draw_unseen(sources, settings.clips, records, limit, prompted=not settings.voice)
        notes += caveats
    with contextlib.ExitStack() as stack:
        claim_output(output, stack, "--output")
        context = EvalContext(scoring, folder, output / FOLDER, settings.sampling, voice)
        result = compare(context, models, examples, scorer)
        result.seen = seen
        write_results(output, result, names[0], result.verdict(names[0]), notes, seed_tts=bool(settings.seed_tts))


def _copy_fields(section: Any, other: Section) -> Any:
    """Copy into `section` the values of the fields that `other` has too."""
    return replace(section, **{name: value for name, value in vars(other).items() if name in vars(section)})
