"""From checkpoints to a model folder that stock CosyVoice loads, and the `export` command."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import ModelSource
from tunebook.errors import UserError
from tunebook.files import check_writable
from tunebook.models.cosyvoice3.config_registry import CosyVoice3Config, voice_name_problems


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write checkpoints as a complete model folder."""

    checkpoint: tuple[str, ...] = ()
    """A checkpoint, or a run's output folder for its best one. An LM's and a flow's are combined, and several of one
    run are averaged."""
    output: str | None = None
    """The folder to write; a LoRA adapter goes beside it, with -adapter added to the name.
    For one checkpoint, the default is export/ and adapter/ in the run's output folder."""
    average_best: int | None = None
    """Average this many of each run's best checkpoints; without validation, its last."""
    voice_name: str | None = None
    """The name of the run's only voice. By default its speaker's, or else that of its data."""
    vllm: bool = False
    """Also write vllm/, the LM in the Hugging Face layout that vLLM serves."""
    model: ModelSource = ModelSource()

    def problems(self) -> list[str]:
        found = self.out_of_range("", "average_best", low=2) + voice_name_problems("--voice-name", self.voice_name)
        return found if self.checkpoint and all(self.checkpoint) else [*found, "--checkpoint is needed"]


def main(argv: list[str]) -> None:
    settings = parse_flags(
        ExportSettings(),
        argv,
        prog="tunebook cosyvoice3 export",
        description="Write checkpoints as a complete model folder. Give --model.path if the base model has moved.",
    )
    paths = {name: Path(name).expanduser() for name in settings.checkpoint}
    if absent := [name for name, path in paths.items() if not path.is_dir()]:
        raise UserError(f"--checkpoint {absent[0]} is not a folder")
    if settings.output:
        check_writable(Path(settings.output).expanduser(), "--output")

    from tunebook.models.cosyvoice3.export_folder import write_export
    from tunebook.models.cosyvoice3.export_sources import find_checkpoints, open_trained

    found = [one for path in paths.values() for one in find_checkpoints(path.resolve(), settings.average_best)]
    if len(found) > 1 and not settings.output:
        raise UserError("--output is needed to combine or average checkpoints")
    parts = open_trained(found, settings.model.path)
    output, adapter = parts[0].run / "export", parts[0].run / "adapter"
    if settings.output:
        output = Path(settings.output).expanduser().resolve()
        adapter = Path(f"{output}-adapter")
    write_export(parts, output, adapter, settings.voice_name, settings.vllm)


def export_checkpoint(
    path: Path, output: Path, adapter: Path, model_path: str = "", config: CosyVoice3Config | None = None
) -> None:
    """Write the model to `output` and, for a LoRA run, merge the adapter and write it to `adapter` too.
    The base model and the settings are the checkpoint's, unless `model_path` or `config` gives others."""
    from tunebook.models.cosyvoice3.export_folder import write_export
    from tunebook.models.cosyvoice3.export_sources import open_trained
    from tunebook.training.checkpoints import Checkpoint

    write_export(open_trained([Checkpoint.open(path)], model_path, config), output, adapter)
