"""Converting between our tensors and those of DeepSeek-V3's published files, one matrix at a time.

The files have three matrices for each expert, where we stack a layer's experts in two tensors. They number the
multi-token layers on from the last layer, each with its own copy of the embedding and the output layer. Projections may
be in FP8, with one scale for each block.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunebook.models.deepseek_v3.model import BIAS, empty_model

BLOCK = (128, 128)
FP8 = torch.float8_e4m3fn
SCALE = "_scale_inv"
"""Ends the key of an FP8 matrix's scales. Despite the name, the stored values are multiplied by them."""
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PROJECTION = re.compile(r"\.(self_attn|mlp)\..*_proj(_with_mqa)?\.weight$")


@dataclass(frozen=True)
class Part:
    """One published tensor, and where it lies in ours."""

    key: str
    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0
    is_copy: bool = False
    """Another part has the same values, so this one is written and never read."""

    @property
    def is_projection(self) -> bool:
        """Tell whether the published model has this tensor in FP8."""
        return bool(_PROJECTION.search(self.key))

    def cut(self, whole: Any, first_expert: int = 0) -> Tensor:
        """Take this part from our tensor, or from one in a file that is read by indexing."""
        if self.expert is None:
            return whole[:]
        return whole[self.expert - first_expert, self.first_row : self.first_row + self.shape[0]]


def layout(config: Any) -> list[Part]:
    """List every tensor of the published files for this architecture, but for the scales."""
    shapes = {name: tuple(tensor.shape) for name, tensor in empty_model(config).state_dict().items()}
    head = _EMBEDDING if config.tie_word_embeddings else _HEAD
    parts = []
    for name, shape in shapes.items():
        key = _published_key(name, config)
        owner, _, last = key.rpartition(".")
        if len(shape) == 3:
            kinds = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            rows = shape[1] // len(kinds)
            parts += [
                Part(f"{owner}.{expert}.{kind}.weight", name, (rows, shape[2]), expert, place * rows)
                for expert in range(shape[0])
                for place, kind in enumerate(kinds)
            ]
        elif name != _HEAD or head == _HEAD:
            parts.append(Part(key, name, shape))
        if key.endswith(".eh_proj.weight"):
            for copy, original in ("embed_tokens", _EMBEDDING), ("shared_head.head", head):
                parts.append(Part(key.replace("eh_proj", copy), original, shapes[original], is_copy=True))
    return parts


def _published_key(name: str, config: Any) -> str:
    if not (found := re.fullmatch(r"mtp\.(\d+)\.(?:mtp_block\.)?(.*)", name)):
        return name
    rest = found[2].replace("post_norm", "shared_head.norm")
    return f"model.layers.{config.num_hidden_layers + int(found[1])}.{rest}"


def to_published(part: Part, values: Tensor, dtype: torch.dtype, in_fp8: bool) -> dict[str, Tensor]:
    """Give a part's tensors by key, in memory of their own."""
    if in_fp8:
        return dict(zip((part.key, part.key + SCALE), quantize(values), strict=True))
    dtype = torch.float32 if part.name.endswith(BIAS) else dtype  # 16 bits would lose the routing bias's steps
    return {part.key: values.to(dtype, copy=True).contiguous()}


def from_published(part: Part, stored: Mapping[str, Any], block: Sequence[int] = BLOCK) -> Tensor:
    """Read a part's values from `stored`, which has the published tensors by key."""
    if part.key not in stored:  # transformers can save the experts stacked, as we hold them
        return part.cut(stored[stacked_key(part)])
    values = stored[part.key][:]
    return dequantize(values, stored[part.key + SCALE][:], block) if values.dtype == FP8 else values


def stacked_key(part: Part) -> str:
    """Give the key of the tensor that holds this part for all of a layer's experts."""
    return part.key if part.expert is None else f"{part.key.rsplit('.', 3)[0]}.{part.name.rpartition('.')[2]}"


def scale_shape(shape: Sequence[int], block: Sequence[int] = BLOCK) -> tuple[int, ...]:
    return tuple(math.ceil(size / side) for size, side in zip(shape, block, strict=True))


def quantize(matrix: Tensor, block: Sequence[int] = BLOCK) -> tuple[Tensor, Tensor]:
    """Quantize a matrix into FP8 values and fp32 scales. Blocks start at the top left, so the last of a row or column
    may be partial. transformers' own functions take whole blocks only, and the published model has others."""
    tiles, limit = _tile(matrix, block), torch.finfo(FP8).max
    scales = (tiles.abs().amax((1, 3)) / limit).clamp_(min=torch.finfo(torch.float32).tiny)
    return _untile((tiles / scales[:, None, :, None]).clamp_(-limit, limit), matrix).to(FP8).contiguous(), scales


def dequantize(values: Tensor, scales: Tensor, block: Sequence[int] = BLOCK) -> Tensor:
    """Multiply FP8 values by their blocks' scales, in fp32."""
    return _untile(_tile(values, block).mul_(scales.float()[:, None, :, None]), values)


def _tile(matrix: Tensor, block: Sequence[int]) -> Tensor:
    """Reshape a matrix to [blocks down, rows, blocks across, columns] in fp32, padded with zeros."""
    height, width = map(min, block, matrix.shape)
    filled = pad(matrix.float(), (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return filled.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def _untile(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]
