"""Converting between the model's tensors and those of a NeuroFlow `LMH2` file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.errors import UserError
from tunebook.models.neuroflow.model import sinusoids

_NAMES = {
    r"embed_tokens\.weight": "w_embed",
    r"layers\.(\d+)\.([qkv])_proj": r"attn\1.w_\2",
    r"layers\.(\d+)\.o_proj": r"attn\1.w_out",
    r"layers\.(\d+)\.": r"attn\1.",
    r"gate\.kernel": "dw_kernel",
    r"gate\.mix_proj": "pw_conv",
    r"mixer\.(gate|up|down)_proj": r"ffn.w_\1",
    r"mixer\.(encode|decode)_proj": r"sae_\1",
    r"mixer\.read_proj": "ntm_read",
    r"mixer\.memory": "ntm_memory",
    "norm": "ln",
    "bridge_proj": "bridge",
    "out_proj": "w_proj",
}
_NEVER_SAVED = re.compile(r"ffn\.|attn\d+\.[qk]_norm")
"""NeuroFlow's own files lack these, so the names are ours."""
_DERIVED = "w_pos", "w_out.weight"
"""A fixed table, and a second copy of the embedding."""
_UNUSED = "ntm_write.weight", "ntm_erase.weight"
"""They never act, so the model has no place for them."""


def file_name(name: str) -> str:
    """Translate the name of a tensor of the base model into its name in the file."""
    return next(re.sub(f"^{ours}", theirs, name) for ours, theirs in _NAMES.items() if re.match(ours, name))


def to_lmh2(model: Any, start: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """Convert the model's tensors for a file. Unused tensors of `start`, the file that it came from, are passed on."""
    tensors = {file_name(name): tensor.numpy() for name, tensor in model.base_model.state_dict().items()}
    table = sinusoids(torch.arange(model.config.max_position_embeddings), model.config.hidden_size)
    unused = {name: tensor for name, tensor in (start or {}).items() if name in _UNUSED}
    return tensors | unused | {"w_pos": table.numpy(), "w_out.weight": tensors["w_embed"]}


def from_lmh2(tensors: Mapping[str, np.ndarray], model: Any, source: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Convert a file's tensors for the base model. Also name the absent ones, which NeuroFlow never saves."""
    left, state, missing = _split_qkv(tensors), {}, []
    for name, like in model.base_model.state_dict().items():
        if (tensor := left.pop(theirs := file_name(name), None)) is None:
            if not _NEVER_SAVED.match(theirs):
                raise UserError(f"{source} is not a whole model: it lacks {theirs}")
            missing.append(theirs)
        elif tensor.shape != like.shape:
            raise UserError(f"{source}: {theirs} has the shape {tensor.shape}, but the model needs {tuple(like.shape)}")
        else:
            state[name] = tensor
    if extra := sorted(left.keys() - {*_DERIVED, *_UNUSED}):
        raise UserError(f"{source} holds {extra[0]!r}, for which the model has no place")
    return state, missing


def sizes_in(tensors: Mapping[str, np.ndarray], heads: int, source: Path) -> dict[str, Any]:
    """Read the model's sizes from the shapes in one of NeuroFlow's own files, given its number of query heads."""
    tensors = _split_qkv(tensors)

    def shape(name: str) -> tuple[int, ...]:
        if name not in tensors or tensors[name].ndim != 2 or not tensors[name].size:
            raise UserError(f"{source} is not a whole model: it lacks the matrix {name}")
        return tensors[name].shape

    vocab_size, width = shape("w_embed")
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": sum(bool(re.fullmatch(r"attn\d+\.w_q\.weight", name)) for name in tensors),
        "num_key_value_heads": heads * shape("attn0.w_k.weight")[0] // width,
        "max_position_embeddings": shape("w_pos")[0],
        "gate_window": shape("dw_kernel")[1],
        "memory_slots": shape("ntm_memory")[0],
        "bridge": "bridge.weight" in tensors,
    }


def _split_qkv(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Split the query, key and value projections, which older files stack in three equal parts."""
    result: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        if ".w_qkv." in name and tensor.ndim and len(tensor) % 3 == 0:
            result |= {name.replace("qkv", kind): part for kind, part in zip("qkv", np.split(tensor, 3), strict=True)}
        else:
            result[name] = tensor
    return result
