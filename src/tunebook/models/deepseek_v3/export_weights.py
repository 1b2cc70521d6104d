"""An export's config.json and files of weights. Only one file's tensors are in memory at a time."""

import copy
import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tunebook.errors import UserError, first_line
from tunebook.models.deepseek_v3 import state_dict_adapter as adapter
from tunebook.models.deepseek_v3.config import ExportSettings
from tunebook.models.deepseek_v3.loading import INDEX, ROUTING, SINGLE
from tunebook.models.deepseek_v3.state_dict_adapter import BLOCK, Part
from tunebook.utils.console import log_info, progress, warn
from tunebook.utils.files import write_json

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}


def write_model(folder: Path, config: Any, read: Callable[[Part], torch.Tensor], settings: ExportSettings) -> None:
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
    tensors = adapter.to_published(bar, read, dtype, in_fp8.__contains__)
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
