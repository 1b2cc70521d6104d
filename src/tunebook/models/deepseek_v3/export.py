"""Exporting a checkpoint or a saved model in the published layout, with one file's tensors in memory at a time."""

import copy
import functools
import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tunebook.config.parse import read_saved
from tunebook.config.sections import LoraConfig
from tunebook.errors import UserError, first_line
from tunebook.models.deepseek_v3 import state_dict_adapter as adapter
from tunebook.models.deepseek_v3.config import FLAVOURS, DeepseekRecipeConfig, ExportSettings
from tunebook.models.deepseek_v3.loading import EXTRAS, INDEX, ROUTING, SINGLE, LazyTensor, SavedModel, open_tensors
from tunebook.models.deepseek_v3.model import empty_model
from tunebook.models.deepseek_v3.state_dict_adapter import BLOCK, Part
from tunebook.models.text_lm.source import own_tokenizer
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training import export, lora
from tunebook.training.checkpoints import CONFIG, WEIGHT, Checkpoint, file_name
from tunebook.training.context import Run
from tunebook.training.export import MARK, check_target, new_export
from tunebook.training.pretrained import open_config, quietly
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.console import log_info, progress, warn
from tunebook.utils.files import write_json
from tunebook.utils.hub import absolute_model_name, use_revisions_of
from tunebook.utils.manifest import read_manifest

ARCHITECTURE = "architecture"
"""A run's folder of all that its export holds but for the weights."""
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}


@dataclass
class _ArchitectureMark:
    files: dict[str, Any]
    base_mtp_layers: int


def record_model(run: Run, config: Any, tokenizer: TextTokenizer) -> None:
    """Write the run's architecture/ folder, so that the checkpoints of a killed run can be exported too."""
    name, target = run.config.model.path, run.output_dir / ARCHITECTURE
    with outside_zero3():
        base = None if name in FLAVOURS or Path(name).is_file() else SavedModel(name)
        config = copy.deepcopy(config)
        config.use_cache = base.config.use_cache if base else True  # Trainer has turned it off
        check_target(target, {})
        with new_export(target, {"base_mtp_layers": base.mtp_layers if base else 0}) as folder, quietly():
            folder.mkdir()
            config.to_json_file(folder / "config.json")
            tokenizer.save(folder)
            _copy(_extras(base) if base else [], folder)


def export_checkpoint(path: Path, run: Run, config: Any, tokenizer: TextTokenizer) -> None:
    """Write export/ with the tokenizer, and adapter/ for a LoRA run."""
    record_model(run, config, tokenizer)
    with outside_zero3():
        export_trained(Checkpoint.open(path), ExportSettings(), run.config.model.path)


def export_trained(checkpoint: Checkpoint, settings: ExportSettings, base_name: str = "") -> None:
    """Export a checkpoint. Its base model is where it was, unless the settings or `base_name` give another place."""
    run, file = checkpoint.path.parent, checkpoint.path / CONFIG
    recipe = read_saved(DeepseekRecipeConfig(), file)
    config, base_depth, files = _read_architecture(run)
    output, adapter_output = export.export_targets(run, settings.output)
    targets, inputs = [output, *[adapter_output] * recipe.lora.enabled], {"checkpoint": checkpoint.path}
    inputs["run's architecture"] = run / ARCHITECTURE

    use_revisions_of(run)
    base, name = None, absolute_model_name(settings.model.path or base_name or recipe.model.path)
    if recipe.lora.enabled or base_depth > config.num_mtp_layers:
        base = _open_base(name, checkpoint)
    elif settings.model.path:
        raise UserError(f"--model.path has no effect, as {checkpoint.path} holds all the weights")
    for target in targets:
        check_target(target, inputs | ({"base model": Path(name)} if Path(name).is_dir() else {}), [checkpoint.job])

    checkpoint.verify(file_name(WEIGHT))
    held = open_tensors(checkpoint.path / file_name(WEIGHT))
    model = lora.add_lora(empty_model(config), recipe.lora)
    expected = {**lora.trained_parameters(model), **lora.trained_buffers(model)}
    if {key: tuple(x.shape) for key, x in expected.items()} != {key: x.shape for key, x in held.items()}:
        raise UserError(f"the weights in {checkpoint.path} do not fit {run / ARCHITECTURE}: is it of another run?")

    description = export.describe(checkpoint, name)
    if recipe.lora.enabled:
        _write_adapter(model, held, adapter_output, description)
    whole = copy.deepcopy(config)
    whole.num_mtp_layers = max(config.num_mtp_layers, base_depth)  # layers that were not trained are passed on
    _write(output, whole, functools.partial(_trained_part, held, base, recipe.lora), files, description, settings)
    log_info(f"Exported {checkpoint.path.name} to {' and '.join(map(str, targets))}")
    if untrained := whole.num_mtp_layers - config.num_mtp_layers:
        log_info(
            f"{untrained} multi-token layer(s) are the base model's, untrained; --training.num-mtp-modules trains them"
        )


def export_saved(settings: ExportSettings) -> None:
    """Write a saved model in another type, or in files of another size."""
    saved, output = SavedModel(absolute_model_name(settings.model.path)), Path(settings.output).expanduser().resolve()
    check_target(output, {"model": saved.folder})
    saved.check()
    jobs = sorted(export.jobs_of(saved.folder)) or [saved.fingerprint()]
    check_target(output, {}, jobs)
    config = copy.deepcopy(saved.config)
    config.num_mtp_layers = saved.mtp_layers
    originals = {part.name: part for part in saved.parts if not part.is_copy}

    def read(part: Part) -> torch.Tensor:
        return saved.read(originals[part.name] if part.is_copy else part)

    description = {"base_model": saved.name, "jobs": jobs}
    _write(output, config, read, _extras(saved), description, settings, own_tokenizer(saved.name))
    log_info(f"Exported {saved.name} to {output}")


def _write(
    output: Path,
    config: Any,
    read: Callable[[Part], torch.Tensor],
    files: Iterable[Path],
    description: dict[str, Any],
    settings: ExportSettings,
    tokenizer: TextTokenizer | None = None,
) -> None:
    with new_export(output, description | {"dtype": settings.dtype}) as folder, quietly():
        folder.mkdir()
        _write_model(folder, config, read, settings)
        _copy(files, folder)
        if tokenizer:
            tokenizer.save(folder)
        SavedModel(str(folder)).check()


def _trained_part(held: dict[str, LazyTensor], base: Any, settings: LoraConfig, part: Part) -> torch.Tensor:
    if part.name in held:
        return part.cut(held[part.name])
    values = base.read(Part(part.name, part.name, part.shape) if part.is_copy else part)
    down, up = (part.name.replace(".weight", f".lora_{side}.weight") for side in "AB")
    if down == part.name or down not in held:
        return values
    return torch.addmm(values.float(), held[up][:], held[down][:], alpha=settings.alpha / settings.rank)


def _write_adapter(model: Any, held: dict[str, LazyTensor], target: Path, description: dict[str, Any]) -> None:
    """Load only the adapters into `model`, which is on the meta device, and export them."""
    for name, parameter in lora.trained_parameters(model).items():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(held[name][:]))
    model.peft_config["default"].task_type = "CAUSAL_LM"  # or peft would note our training class as the one to load
    export.export_adapter(model, target, description)


def _open_base(name: str, checkpoint: Checkpoint) -> SavedModel:
    advice = "If it has moved, give its folder as --model.path of `tunebook deepseek_v3 export`."
    try:
        (base := SavedModel(name)).check()
    except UserError as error:
        raise UserError(f"the export needs the model that the run started from, but {error}. {advice}") from error
    export.check_base(checkpoint, name, base.fingerprint(), advice)
    return base


def _read_architecture(run: Path) -> tuple[Any, int, list[Path]]:
    """Read the config, the number of the base model's multi-token layers, and the list of files to pass on."""
    folder = run / ARCHITECTURE
    advice = (
        "A DeepSeek-V3 run leaves its sizes and tokenizer there, beside its checkpoints: copy that folder too, or give "
        "the run's command again."
    )
    mark = read_manifest(folder / MARK, _ArchitectureMark, version=export.FORMAT, advice=advice)
    files = [folder / name for name in mark.files if Path(name).name == name != "config.json"]
    if absent := [file for file in files if not file.is_file()]:
        raise UserError(f"{absent[0]} is missing. {advice}")
    with quietly():
        return open_config(str(folder)), mark.base_mtp_layers, files


def _extras(saved: SavedModel) -> list[Path]:
    return [file for pattern in EXTRAS for file in saved.folder.glob(pattern) if file.is_file()]


def _copy(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        shutil.copyfile(file, folder / file.name)


def _write_model(folder: Path, config: Any, read: Callable[[Part], torch.Tensor], settings: ExportSettings) -> None:
    config, parts = copy.deepcopy(config), adapter.layout(config)
    dtype = torch.float32 if settings.dtype == "fp32" else torch.bfloat16
    config.update(ROUTING | {"architectures": ["DeepseekV3ForCausalLM"], "dtype": dtype})
    in_fp8: set[Part] = set()
    if settings.dtype == "fp8":
        in_fp8, config.quantization_config = _choose_fp8(parts, settings.partial_blocks)

    size = sum(math.prod(part.shape) * (1 if part in in_fp8 else dtype.itemsize) for part in parts)
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"the export takes {size / 1e9:,.1f} GB, and {folder.parent} has {free / 1e9:,.1f} GB free. Make room, or "
            "run `tunebook deepseek_v3 export` with another --output or a smaller --dtype."
        )
    config.to_json_file(folder / "config.json")
    bar = progress("Exporting", len(parts), "tensor", iterable=parts, delay=5)
    tensors = (adapter.to_published(part, read(part), dtype, part in in_fp8) for part in bar)
    _write_shards(folder, tensors, settings.shard_gb * 1e9)


def _choose_fp8(parts: list[Part], partial_blocks: bool) -> tuple[set[Part], dict[str, Any]]:
    """Choose the parts to quantise, and describe them for the config. Where transformers has to dequantise, it takes a
    matrix's blocks to be equal, so it refuses or misreads one whose last is partial."""
    projections = [part for part in parts if part.is_projection]
    partial = [part for part in projections if any(size % side for size, side in zip(part.shape, BLOCK, strict=True))]
    if not partial:
        return set(projections), _FP8
    kinds = ", ".join(sorted({part.key.split(".")[-2] for part in partial}))
    if partial_blocks:
        warn(f"transformers may misread the partial blocks of {kinds} on a device without FP8")
        return set(projections), _FP8
    if len(partial) == len(projections):
        raise UserError("no projection of this model has sizes that are multiples of 128: add --partial-blocks")
    log_info(f"In bf16, as their sizes are no multiples of 128: {len(partial):,} matrices of the kinds {kinds}")
    modules = sorted({adapter.stacked_key(part).rpartition(".")[0] for part in partial})
    return set(projections) - set(partial), _FP8 | {"modules_to_not_convert": ["lm_head", *modules]}


def _write_shards(folder: Path, groups: Iterable[dict[str, torch.Tensor]], limit: float) -> None:
    """Write the tensors, each group within one file. The files get their names once their number is known."""
    shard: dict[str, torch.Tensor] = {}
    written: list[list[str]] = []
    filled = total = 0

    def flush() -> None:
        try:
            save_file(shard, folder / str(len(written)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        written.append(list(shard))
        shard.clear()

    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if shard and filled + size > limit:
            flush()
            filled = 0
        shard |= group
        filled, total = filled + size, total + size
    flush()

    count = len(written)
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)] if count > 1 else [SINGLE]
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if count > 1:
        places = {key: name for name, keys in zip(names, written, strict=True) for key in keys}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
