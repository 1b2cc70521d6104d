"""`tunebook cosyvoice3 evaluate`: score a run, or any models on any data."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tunebook.config.base import Section, Settings
from tunebook.config.parse import parse_flags, read_saved
from tunebook.config.sections import DeviceName
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_data
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS, ScoringConfig
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, SamplingConfig
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import check_local_folder, open_folder
from tunebook.utils.console import log_info
from tunebook.utils.files import check_writable
from tunebook.utils.hub import use_revisions_of

if TYPE_CHECKING:
    from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
    from tunebook.models.cosyvoice3.evaluation.generate import EvalModel

_PROGRAM = "tunebook cosyvoice3 evaluate"


@dataclass(frozen=True, kw_only=True)
class Models(Section):
    """The models to score."""

    path: tuple[str, ...] = ()
    """Folders or hub names; by default the published model. With --run: where its base has moved to."""


@dataclass(frozen=True, kw_only=True)
class JudgedData(SpeechDataConfig):
    """The clips whose texts are spoken. With --run, give --data.path only if its data has moved."""

    def problems(self) -> list[str]:
        return super().problems() if self.path else []


@dataclass(frozen=True, kw_only=True)
class JudgedSampling(SamplingConfig):
    """How every model draws speech tokens. By default, as its cosyvoice3.yaml says."""

    win_size: Annotated[int, Field(ge=0)] | None = None
    """Look for repetition among this many recent tokens; 0 turns that off."""
    max_ratio: Annotated[float, Field(ge=2)] | None = None
    """Speech is stopped at this many tokens for each token of text. By default 20."""


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    """Score speech by its errors, its likeness to the speaker, and how often it runs away or is cut off."""

    run: str | None = None
    """A run's output folder: compare its best checkpoint with its base, on its test clips."""
    checkpoints: Literal["best", "all"] = "best"
    """With --run: all scores each kept checkpoint too. The verdict stays with the one that validation picked."""
    model: Models = Models()
    adapter: tuple[str, ...] = ()
    """LoRA adapters for --model.path: of the LM, the flow or both. By default the model without them is the base."""
    base: str | None = None
    """The model to compare with, for a verdict."""
    voice: str | None = None
    """Every model speaks in this voice of the first one, in place of a prompt."""
    seed_tts: str | None = None
    """In place of --data.path: a Seed-TTS-eval list, whose rows are id|prompt text|prompt wav|text[|real wav]."""
    clips: Literal["all", "train", "validation", "test"] = "all"
    """The clips of --data.path to draw from, as training would split them. Of all and test, those that a model has
    trained or validated on are left out."""
    output: str = "out/evaluation"
    """The folder for the report, the scores and the audio. What it already holds is not made again."""
    device: DeviceName = "auto"
    """auto takes the first of npu, cuda and cpu that is present."""
    evaluation: ScoringConfig = ScoringConfig()
    sampling: JudgedSampling = JudgedSampling()
    data: JudgedData = JudgedData()

    def problems(self) -> list[str]:
        if self.run:
            found = self.without_effect(
                "", "adapter", "base", "voice", "seed_tts", "clips", "output", reason="with --run"
            )
            return found + ["with --run, --model.path is its one base model"] * (len(self.model.path) > 1)
        found = self.without_effect("", "checkpoints", reason="without --run")
        found += self.data.without_effect("data", "weights", reason="on scores")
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
    config = trained = read_saved(CosyVoice3Config(), file)
    # The flags again, this time over the run's own settings.
    sections = {
        name: _like(getattr(settings, name), getattr(config, name)) for name in ("evaluation", "sampling", "data")
    }
    settings = parse_flags(EvaluateSettings(**sections | {"data": replace(sections["data"], path=())}), argv, _PROGRAM)
    data = replace(settings.data, path=settings.data.path or config.data.path)
    config = replace(
        config, data=data, evaluation=_like(config.evaluation, settings.evaluation), sampling=settings.sampling
    )

    from tunebook.models.cosyvoice3.evaluation.run_models import RunSystems
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.export.model_card import update_card
    from tunebook.models.cosyvoice3.export.sources import ExportSource
    from tunebook.training.checkpoints import Checkpoint, best_checkpoint, list_checkpoints, newest_whole

    with _claimed(output, "--run"):
        if (newest := newest_whole(output)) is None:
            raise UserError(f"--run {settings.run} holds no checkpoint")
        best = best_checkpoint(output, newest.progress)
        paths = list_checkpoints(output).values() if settings.checkpoints == "all" else ()
        use_revisions_of(output)
        folder = open_folder([*settings.model.path, config.model.path][0], "synthesize")
        run = RunSystems(config, folder, output, _device(settings))
        if not (trials := run.test_trials()):
            raise UserError(
                f"{run.why_no_trials}. Score its export on other clips, with --model.path, --base and --data.path"
            )
        others = [Checkpoint.open(path) for path in paths if path != best.path]
        run.judge(trials, SpeechScorer(run.scoring, run.device), best, others)
        update_card(output / "export", ExportSource([best], trained, trained.model.path, folder))


def _evaluate_models(settings: EvaluateSettings, output: Path) -> None:
    if (output / "run.json").exists():
        raise UserError(f"--output {output} is a run's folder, whose verdict this would replace: use another, or --run")
    check_writable(output, "--output")
    check_data(settings.data)
    for path in settings.model.path:
        check_local_folder(path)
    if settings.base:
        check_local_folder(settings.base, "--base")

    from tunebook.models.cosyvoice3.evaluation.comparison import compare
    from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalContext
    from tunebook.models.cosyvoice3.evaluation.results import FOLDER, publish
    from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
    from tunebook.models.cosyvoice3.evaluation.seed_tts import list_trials
    from tunebook.training.output import check_output

    check_output(output, "--output")
    scoring, device, paths = settings.evaluation.following(settings.data), _device(settings), settings.model.path
    paths = paths or (PUBLISHED_MODEL,)
    if settings.seed_tts:
        trials = list_trials(Path(settings.seed_tts).expanduser(), scoring.max_clips, settings.data.encoding)
    folder = open_folder(paths[0], "synthesize")
    names = _names(paths)
    systems = [_system(name, path, settings.adapter, device.type) for name, path in zip(names, paths, strict=True)]
    notes = [f"{name} is {' with '.join([path, *settings.adapter])}." for name, path in zip(names, paths, strict=True)]
    voice = systems[0].load().voice(settings.voice) if settings.voice else None
    if base := settings.base or (paths[0] if settings.adapter else None):
        systems.insert(0, _system(BASE, base, (), device.type, "--base"))
        notes.append(f"The base is {base}, and the verdict is about {names[0]}.")
    listener = SpeechScorer(scoring, device)
    seen = 0
    if not settings.seed_tts:
        trials, seen = _corpus_trials(settings, folder, [*paths, *filter(None, [base])], notes)
    with _claimed(output, "--output"):
        sampling = {key: value for key, value in dataclasses.asdict(settings.sampling).items() if value is not None}
        result = compare(EvalContext(scoring, folder, output / FOLDER, sampling, voice), systems, trials, listener)
        result.seen = seen
        publish(output, result, names[0], result.verdict(names[0]), notes, seed_tts=bool(settings.seed_tts))


def _corpus_trials(
    settings: EvaluateSettings, folder: ModelFolder, models: list[str], notes: list[str]
) -> tuple[list["EvalExample"], int]:
    """Draw the clips to judge, and count those that a model has seen. Adds what was left out to `notes`."""
    from tunebook.models.cosyvoice3.data.sources import open_sources
    from tunebook.models.cosyvoice3.evaluation.examples import corpus_trials
    from tunebook.models.cosyvoice3.evaluation.held_out import seen_by_model, unseen
    from tunebook.models.cosyvoice3.inference.adapters import Adapter

    sources, seen = open_sources(settings.data, folder), []
    if dropped := sum(len(rows) for source in sources for rows in source.selection.dropped.values()):
        log_info(f"{dropped:,} clips are left out, as in training; `tunebook cosyvoice3 prepare` says why")
    roots = {path: open_folder(path, "synthesize").root for path in models}
    for path, root in (roots | {path: Adapter.open(path).root for path in settings.adapter}).items():
        hashes, complete = seen_by_model(root, sources)
        seen += hashes
        notes += [f"{path} has no record of its training clips, and may have seen these."] * (not complete)

    rows = {s.name: getattr(s.selection, "kept" if settings.clips == "all" else settings.clips) for s in sources}
    new = {source.name: unseen(source, rows[source.name], seen) for source in sources}
    left_out = sum(map(len, rows.values())) - sum(map(len, new.values()))
    if settings.clips in ("all", "test") and left_out and any(map(len, new.values())):
        rows = new
        notes.append(f"Left out: {left_out:,} of the clips, as a model has trained or validated on them.")
        log_info(notes[-1])
    most = settings.evaluation.max_clips or USUAL_CLIPS
    if not (trials := corpus_trials(sources, lambda source: rows[source.name], most, not settings.voice)):
        raise UserError(f"--data.path has no clip to judge among --clips {settings.clips}")
    return trials, sum(trial.row not in new[trial.source] for trial in trials)


def _system(name: str, path: str, adapters: tuple[str, ...], device: str, flag: str = "--model.path") -> "EvalModel":
    from tunebook.data.cache import hash_key
    from tunebook.models.cosyvoice3.evaluation.generate import EvalModel, folder_identity
    from tunebook.models.cosyvoice3.inference.adapters import Adapter
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.utils.files import digest

    parts = [file for adapter in adapters for file in sorted(Adapter.open(adapter).root.glob("adapter_*"))]
    identity = hash_key(folder_identity(open_folder(path, "synthesize", flag)), digest(*parts))
    return EvalModel(name, identity, lambda: Synthesizer.load(path, adapters, device))


def _names(paths: tuple[str, ...]) -> list[str]:
    """A run's export takes the name of the run."""
    from tunebook.models.cosyvoice3.evaluation.generate import BASE, REAL, file_stem

    names = [BASE, REAL]
    for path in (Path(path).expanduser().resolve() for path in paths):
        name = file_stem(path.parent.name if path.name == "export" else path.name)
        while name in names:
            name += f"-{len(names) - 1}"
        names.append(name)
    return names[2:]


def _like(section: Any, other: Section) -> Any:
    """`section` with the values of the fields that `other` has too."""
    return replace(section, **{name: value for name, value in vars(other).items() if name in vars(section)})


def _device(settings: EvaluateSettings) -> Any:
    from tunebook.config.sections import TrainingConfig
    from tunebook.device.runtime import set_up_device

    return set_up_device(TrainingConfig(device=settings.device), "--device")


@contextlib.contextmanager
def _claimed(output: Path, flag: str) -> Iterator[None]:
    """With a run's own lock: one that is still training could delete a checkpoint under us."""
    from tunebook.training.output import claim_output

    with contextlib.ExitStack() as stack:
        claim_output(output, stack, flag)
        yield
