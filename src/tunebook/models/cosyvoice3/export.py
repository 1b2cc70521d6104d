"""From a checkpoint to a model folder that stock CosyVoice loads, and the `export` command."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tunebook.config.base import Settings
from tunebook.config.documents import MAX_BYTES, read_document
from tunebook.config.parse import parse_flags, with_document
from tunebook.config.sections import ModelSource
from tunebook.console import say, warn
from tunebook.encoding import read_text
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3 import folder as files
from tunebook.models.cosyvoice3.config_registry import CosyVoice3Config
from tunebook.models.cosyvoice3.folder import ModelFolder, open_folder
from tunebook.training.export import check_target, describe, export_adapter, new_export, with_trained_weights

# By name, so that other LM weights and a `vllm/` folder made from the old ones stay behind.
_COPIED = (
    f"{files.BACKBONE}/*",
    "*.onnx",
    "flow.pt",
    "hift.pt",
    "spk2info.pt",
    "config.json",
    "configuration.json",
)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write a checkpoint as a complete model folder."""

    checkpoint: str = ""
    """A checkpoint, or a run's output folder for its best one."""
    output: str | None = None
    """The folder to write; a LoRA adapter goes beside it, with -adapter added to the name.
    By default, export/ and adapter/ in the run's output folder."""
    model: ModelSource = ModelSource()

    def problems(self) -> list[str]:
        return [] if self.checkpoint else ["--checkpoint is needed"]


def main(argv: list[str]) -> None:
    settings = parse_flags(
        ExportSettings(),
        argv,
        prog="tunebook cosyvoice3 export",
        description="Write a checkpoint as a complete model folder. Give --model.path if the base model has moved.",
    )
    path = Path(settings.checkpoint).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"--checkpoint {settings.checkpoint} is not a folder")

    from tunebook.training.checkpoints import MANIFEST, best_checkpoint, newest_whole

    if not (path / MANIFEST).exists():
        if (newest := newest_whole(path)) is None:
            raise UserError(f"--checkpoint {settings.checkpoint} is not a checkpoint, and holds none")
        path = best_checkpoint(path, newest.progress).path
    if settings.output:
        output = Path(settings.output).expanduser().resolve()
        export_checkpoint(path, output, Path(f"{output}-adapter"), settings.model.path)
    else:
        export_checkpoint(path, path.parent / "export", path.parent / "adapter", settings.model.path)


def export_checkpoint(
    path: Path, output: Path, adapter: Path, model_path: str = "", config: CosyVoice3Config | None = None
) -> None:
    """Write the model to `output` and, for a LoRA run, merge the adapter and write it to `adapter` too.
    The base model and the settings are the checkpoint's, unless `model_path` or `config` gives others."""
    import torch

    from tunebook.models.cosyvoice3.state_dict_adapter import to_published
    from tunebook.training.checkpoints import CONFIG, Checkpoint

    checkpoint = Checkpoint.open(path)
    config = config or with_document(CosyVoice3Config(), read_document(path / CONFIG), str(path / CONFIG))
    base_name = model_path or config.model.path
    base = open_folder(base_name)
    for target in (output, adapter) if config.lora.enabled else (output,):
        check_target(target, {"base model": base.root, "checkpoint": path})
    model = _trained_model(checkpoint, config, base)
    description = describe(checkpoint, base_name)

    if config.lora.enabled:
        export_adapter(model, adapter, description)
        model = model.merge_and_unload()
    with new_export(output, description) as temporary:
        for source in (file for pattern in _COPIED for file in base.root.glob(pattern) if file.is_file()):
            copy = temporary / source.relative_to(base.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        (temporary / files.SETTINGS).write_text(settings_text(base, config), encoding="utf-8")
        try:
            torch.save(to_published(model.state_dict()), temporary / files.LM_WEIGHTS)
        except RuntimeError as error:
            raise UserError(f"cannot write {output}; is the disk full? ({first_line(error)})") from error

    say(f"Exported {path.name} to {output}" + (f", and its adapter to {adapter}" if config.lora.enabled else ""))
    if base_name == files.DEMO:
        say("The demo model has no flow or vocoder, so it cannot speak.")
    elif missing := [name for name in files.SYNTHESIS_FILES if not (output / name).is_file()]:
        warn(f"CosyVoice also needs {', '.join(missing)}: add them to {base.root}, and export again")


def settings_text(base: ModelFolder, config: CosyVoice3Config) -> str:
    """The base's cosyvoice3.yaml, changed only in the values that the run sets."""
    path = base.root / files.SETTINGS
    text = read_text(path, MAX_BYTES)
    changes: dict[tuple[str, ...], Any] = {
        ("llm", "sampling", key): value for key, value in dataclasses.asdict(config.sampling).items()
    }
    changes["llm", "mix_ratio"] = config.model.mix_ratio and list(config.model.mix_ratio)
    for keys, value in changes.items():
        if value is None:
            continue
        node: Any = yaml.compose(text, yaml.SafeLoader)
        for key in keys:
            children = node.value if isinstance(node, yaml.MappingNode) else []
            if (node := next((child for name, child in children if name.value == key), None)) is None:
                raise UserError(f"{path} has no {'.'.join(keys)} to set")
        old = text[node.start_mark.index : node.end_mark.index]
        text = text[: node.start_mark.index] + str(value) + old[len(old.rstrip()) :] + text[node.end_mark.index :]
    return text


def _trained_model(checkpoint: Any, config: CosyVoice3Config, base: ModelFolder) -> Any:
    from tunebook.models.cosyvoice3.loading import load_model

    model = load_model(base)
    if model.fingerprint != checkpoint.identity["model weights"]:
        raise UserError(f"{base.weights} is not the model that {checkpoint.path} started from: give it as --model.path")
    return with_trained_weights(model, checkpoint, config.lora, config.lora.also_train)
