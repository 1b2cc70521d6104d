"""An export from the checkpoints of CosyVoice's own trainer, and the base model that they started from."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import SETTINGS, VOICES
from tunebook.models.cosyvoice3.cosyvoice_checkpoints import module_of, weights_file
from tunebook.models.cosyvoice3.export import model_card
from tunebook.models.cosyvoice3.export.weights import FILES, Expected, probe, save_weights
from tunebook.models.cosyvoice3.export.writer import check_export, copy_rest
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import state_fingerprint, to_published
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

    with new_export(output, description) as temporary:
        temporary.mkdir()
        expected = [_write_mean(module, group, base, temporary) for module, group in groups.items()]
        copies, stale = copy_rest(base, temporary, list(groups), vllm)
        for source in filter(Path.is_file, (base.root / SETTINGS, base.root / VOICES)):
            copies[Path(shutil.copyfile(source, temporary / source.name))] = source
        remarks = check_export(temporary, output, expected, copies, stale, voices, vllm)
        missing = model_card.missing_files(temporary)
        write_text(
            temporary / model_card.CARD, model_card.card_text(output.name, [], history, voices, remarks, missing)
        )

    names = (
        f"{'the mean of ' * (len(group) > 1)}{', '.join(path.name for path in group)} as {FILES[module]}"
        for module, group in groups.items()
    )
    log_info("\n  ".join([f"Exported {' and '.join(names)} to {output}", *remarks]))
    if missing:
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


@torch.no_grad()
def _write_mean(module: str, checkpoints: Sequence[Path], base: ModelFolder, folder: Path) -> Expected:
    """Keep a running mean, so that two networks are in memory however many there are."""

    def load(path: Path) -> Any:
        return (load_model if module == "llm" else load_flow)(base.with_checkpoint(path))

    model = load(checkpoints[0])
    mean = model.state_dict()
    for count, path in enumerate(checkpoints[1:], start=2):
        for name, tensor in load(path).state_dict().items():
            mean[name].lerp_(tensor, 1 / count)
    save_weights(to_published(mean) if module == "llm" else dict(mean), folder / FILES[module])
    return Expected(module, probe(model, module), state_fingerprint(mean, checkpoints[0]))
