"""`tunebook deepseek_v3 export`: write a checkpoint in the published layout, or a saved model in another type."""

from pathlib import Path

from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import ExportSettings
from tunebook.utils.files import check_writable
from tunebook.utils.hub import check_model_name


def main(argv: list[str]) -> None:
    description = f"{ExportSettings.__doc__} With --checkpoint, give --model.path if the base model has moved."
    settings = parse_flags(ExportSettings(), argv, prog="tunebook deepseek_v3 export", description=description)
    path = Path(settings.checkpoint).expanduser()
    if not path.is_dir():
        raise UserError(f"--checkpoint {settings.checkpoint} is not a folder")
    check_model_name(settings.model.path)
    if settings.output:
        check_writable(Path(settings.output).expanduser(), "--output")

    from tunebook.models.deepseek_v3 import export
    from tunebook.training.checkpoints import find_checkpoints

    if settings.checkpoint:
        export.export_trained(find_checkpoints(path.resolve(), None)[0], settings)
    else:
        export.export_saved(settings)
