"""An export from the checkpoints of CosyVoice's own trainer, and the base model that they started from."""

from collections.abc import Sequence
from pathlib import Path

from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import SETTINGS, VOICES
from tunebook.models.cosyvoice3.cosyvoice_checkpoints import module_of, weights_file
from tunebook.models.cosyvoice3.export import model_card
from tunebook.models.cosyvoice3.export.assembly import ExportContents, copy_base_files, finish_export
from tunebook.models.cosyvoice3.export.weights import (
    FILES,
    ExpectedNetwork,
    average_networks,
    load_network,
    write_network,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.training.export import check_target, new_export
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import write_text
from tunebook.utils.hub import absolute_model_name


def write_export(checkpoints: Sequence[Path], base_name: str, output: Path, vllm: bool = False) -> None:
    """Average the checkpoints of each network, and write them with the base's other files."""
    groups: dict[str, list[Path]] = {}
    for path in checkpoints:
        if checkpoints.count(path) > 1:
            raise UserError(f"--checkpoint names {path} twice")
        groups.setdefault(module_of(weights_file(path) or path), []).append(path)
    base = open_folder("+".join([base_name, *(str(group[0]) for group in groups.values())]))
    base_name, jobs = absolute_model_name(base_name), sorted({hash_key(str(path.parent)) for path in checkpoints})
    for path in checkpoints:
        check_target(output, {"base model": base.root, "checkpoint": path}, jobs)
    entry = {"base_model": base_name, "lora": False, "verdict": "Trained with CosyVoice, and not scored."}
    history = model_card.earlier_history(base.root)
    history += [entry | {"module": module, "steps": [path.stem for path in group]} for module, group in groups.items()]
    description = {"base_model": base_name, "step": None, "eval_loss": None, "jobs": jobs, "history": history}
    voices = list(read_voices(base.root / VOICES))

    with new_export(output, description) as folder:
        folder.mkdir()
        networks = [_write_mean(module, group, base, folder) for module, group in groups.items()]
        contents = ExportContents(networks, voices, vllm)
        copy_base_files(base, folder, contents, also=(SETTINGS, VOICES))
        remarks = finish_export(folder, output, contents)
        missing = model_card.missing_files(folder)
        write_text(folder / model_card.CARD, model_card.card_text(output.name, [], history, voices, remarks, missing))

    names = (
        f"{'the mean of ' * (len(group) > 1)}{', '.join(path.name for path in group)} as {FILES[module]}"
        for module, group in groups.items()
    )
    log_info("\n  ".join([f"Exported {' and '.join(names)} to {output}", *remarks]))
    if missing:
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


def _write_mean(module: str, checkpoints: Sequence[Path], base: ModelFolder, folder: Path) -> ExpectedNetwork:
    model = average_networks(lambda path: load_network(base.with_checkpoint(path), module), checkpoints)
    return write_network(model, module, folder)
