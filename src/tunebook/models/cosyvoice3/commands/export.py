"""`tunebook cosyvoice3 export`: write checkpoints as a model folder that stock CosyVoice loads."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import ModelSource
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import voice_name_problems
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.folder import best_of, in_folder, weights_file
from tunebook.text.languages import parse_language
from tunebook.training.export import export_targets
from tunebook.utils.console import log_info
from tunebook.utils.files import check_writable

if TYPE_CHECKING:
    from tunebook.models.cosyvoice3.export.model_card import Label


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write checkpoints as a complete model folder, and perhaps upload it."""

    checkpoint: tuple[str, ...] = ()
    """A checkpoint, or a run's output folder to take its best one; a folder of `voice` gives what that command
    chose. An LM checkpoint and a flow checkpoint are combined. Several from one run are averaged. For a checkpoint of
    CosyVoice's own trainer, give its base model as --model.path."""
    output: str | None = None
    """The folder to write; a LoRA adapter goes beside it, with -adapter added to the name.
    For one checkpoint, the default is export/ and adapter/ in the run's output folder."""
    average_best: Annotated[int, Field(ge=2)] | None = None
    """Average this many of each run's best checkpoints, or of its last ones if it had no validation."""
    voice_name: str | None = None
    """The voice's name, if the run has only one. By default, the name of the speaker, or else of the data."""
    vllm: bool = False
    """Also write vllm/, the LM in the Hugging Face layout that vLLM serves."""
    push_to_hub: str | None = None
    """Then list the export's files and upload them to this repository of the Hugging Face hub: NAME or OWNER/NAME."""
    public: bool = False
    """Let anyone download it, with the speaker's clip. By default the repository is private."""
    license: str | None = None
    """The licence for the model card, by the hub's identifier, such as cc-by-nc-4.0."""
    language: tuple[str, ...] = ()
    """The languages for the model card, such as en. By default those of the voices."""
    model: ModelSource = ModelSource()

    def problems(self) -> list[str]:
        found = voice_name_problems("--voice-name", self.voice_name)
        if self.push_to_hub is None:
            found += self.without_effect("", "public", reason="without --push-to-hub")
        elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.push_to_hub, re.ASCII):
            found.append(
                f"--push-to-hub must be NAME or OWNER/NAME, in letters, digits and -_., not {self.push_to_hub!r}"
            )
        if self.license is not None and not re.fullmatch(r"[A-Za-z\d][\w.+-]*", self.license, re.ASCII):
            found.append(f"--license must be an identifier such as apache-2.0 or cc-by-nc-4.0, not {self.license!r}")
        return found if self.checkpoint and all(self.checkpoint) else [*found, "--checkpoint is needed"]


def main(argv: list[str]) -> None:
    settings = parse_flags(
        ExportSettings(),
        argv,
        prog="tunebook cosyvoice3 export",
        description="Write checkpoints as a complete model folder. Give --model.path if the base model has moved.",
    )
    paths = {name: Path(name).expanduser() for name in settings.checkpoint}
    if absent := [name for name, path in paths.items() if not (path.is_dir() or weights_file(path))]:
        raise UserError(f"--checkpoint {absent[0]} is not a folder or a .pt file")
    if settings.output:
        check_writable(Path(settings.output).expanduser(), "--output")
    languages = [parse_language(name, "--language") for name in settings.language]
    is_cosyvoice = any(weights_file(path) or in_folder(path) for path in paths.values())
    theirs = _find_cosyvoice_checkpoints(settings, [path.absolute() for path in paths.values()]) if is_cosyvoice else []

    from tunebook.models.cosyvoice3.export.model_card import Label
    from tunebook.models.cosyvoice3.export.upload import find_repository, upload
    from tunebook.models.cosyvoice3.export.writer import export_cosyvoice_checkpoints

    repository = find_repository(settings.push_to_hub, settings.public) if settings.push_to_hub else None
    label = Label(repository.name if repository else None, settings.license and settings.license.lower(), languages)
    if is_cosyvoice:
        output = Path(settings.output or "").expanduser().resolve()
        export_cosyvoice_checkpoints(theirs, settings.model.path, output, settings.vllm, label)
    else:
        output = _export_runs(settings, [path.resolve() for path in paths.values()], label)
    if repository:
        upload(output, repository)


def _export_runs(settings: ExportSettings, runs: list[Path], label: "Label") -> Path:
    from tunebook.models.cosyvoice3.export.choice import CHOICE, read_choice
    from tunebook.models.cosyvoice3.export.sources import open_chosen_sources, open_export_sources
    from tunebook.models.cosyvoice3.export.writer import write_export
    from tunebook.training.checkpoints import find_checkpoints

    run, *others = runs
    if choice := None if others or settings.average_best else read_choice(run):
        sources = open_chosen_sources(run, choice, settings.model.path)
    else:
        for path in (path for path in runs if (path / CHOICE).exists()):
            log_info(f"Of {path}, only its own checkpoints are taken, whichever networks `voice` kept.")
        found = [one for path in runs for one in find_checkpoints(path, settings.average_best)]
        if len(found) > 1 and not settings.output:
            raise UserError("--output is needed to combine or average checkpoints")
        sources = open_export_sources(found, settings.model.path)
    output, adapter = export_targets(sources[0].run, settings.output)
    write_export(sources, output, adapter, settings.voice_name, settings.vllm, choice, label)
    return output


def _find_cosyvoice_checkpoints(settings: ExportSettings, paths: list[Path]) -> list[Path]:
    """Choose among checkpoints of CosyVoice's own trainer, which name neither their base nor their speakers."""
    if not settings.model.path:
        raise UserError(f"give the model that CosyVoice trained from as --model.path: its folder, or {PUBLISHED_MODEL}")
    if not settings.output:
        raise UserError("--output is needed for CosyVoice's checkpoints")
    if settings.voice_name:
        raise UserError("--voice-name has no effect, as CosyVoice's checkpoints hold no voice")
    found = []
    for path in paths:
        if in_folder(path):
            found += best_of(path, settings.average_best or 1)
        elif not weights_file(path):
            raise UserError(f"--checkpoint {path} is not CosyVoice's, as the others are: export them apart")
        elif settings.average_best:
            raise UserError(f"--average-best needs a run's folder, and {path} is one checkpoint")
        else:
            found.append(path)
    return found
