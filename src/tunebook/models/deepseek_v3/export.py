"""From a checkpoint to a model folder in the published layout, and the `export` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import ModelSource
from tunebook.errors import UserError
from tunebook.utils.files import check_writable
from tunebook.utils.hub import check_model_name

if TYPE_CHECKING:
    from tunebook.text.tokenizers import TextTokenizer
    from tunebook.training.context import Run


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write a checkpoint as a model folder in the published layout, or a saved model in another type."""

    checkpoint: str = ""
    """A checkpoint, or a run's output folder for its best one. Without it, --model.path is converted."""
    output: str = ""
    """The folder to write; a LoRA adapter goes beside it, with -adapter added to the name.
    For a checkpoint in fp32, the default is export/ and adapter/ in the run's output folder."""
    dtype: Literal["fp32", "bf16", "fp8"] = "fp32"
    """fp32 is exact. fp8 has the projections in blocks of 128 x 128 with a scale each, and the rest in bf16."""
    partial_blocks: bool = False
    """Also put in FP8 the projections whose sizes are no multiples of 128, as the published model does. transformers
    may then fail on the export, or misread it, on a device without FP8."""
    shard_gb: Annotated[float, Field(ge=1e-6, le=1000)] = 4
    """The size of a file of weights, which is also about the memory that the export takes."""
    model: ModelSource = ModelSource()

    def problems(self) -> list[str]:
        found = []
        if self.dtype != "fp8":
            found += self.without_effect("", "partial_blocks", reason="without --dtype fp8")
        if not self.checkpoint and not self.model.path:
            found.append("--checkpoint is needed, or --model.path to convert a saved model")
        elif not self.output and (self.dtype != "fp32" or not self.checkpoint):
            found.append("--output is needed for anything but a run's own export in fp32")
        return found


def main(argv: list[str]) -> None:
    description = f"{ExportSettings.__doc__} With --checkpoint, give --model.path if the base model has moved."
    settings = parse_flags(ExportSettings(), argv, prog="tunebook deepseek_v3 export", description=description)
    path = Path(settings.checkpoint).expanduser()
    if not path.is_dir():
        raise UserError(f"--checkpoint {settings.checkpoint} is not a folder")
    check_model_name(settings.model.path)
    if settings.output:
        check_writable(Path(settings.output).expanduser(), "--output")

    from tunebook.models.deepseek_v3 import export_folder
    from tunebook.training.checkpoints import find_checkpoints

    if settings.checkpoint:
        export_folder.export_trained(find_checkpoints(path.resolve(), None)[0], settings)
    else:
        export_folder.export_saved(settings)


def record_model(run: "Run", config: Any, tokenizer: "TextTokenizer") -> None:
    """Leave what an export needs beside a checkpoint in the run's folder, so that a killed run can be exported too."""
    from tunebook.models.deepseek_v3.export_folder import write_architecture
    from tunebook.training.workarounds import outside_zero3

    with outside_zero3():
        write_architecture(run.output_dir, run.config.model.path, config, tokenizer)


def export_checkpoint(path: Path, run: "Run", config: Any, tokenizer: "TextTokenizer") -> None:
    """Writes export/ with the tokenizer, and adapter/ for a LoRA run."""
    from tunebook.models.deepseek_v3.export_folder import export_trained
    from tunebook.training.checkpoints import Checkpoint
    from tunebook.training.workarounds import outside_zero3

    record_model(run, config, tokenizer)
    with outside_zero3():
        export_trained(Checkpoint.open(path), ExportSettings(), run.config.model.path)
