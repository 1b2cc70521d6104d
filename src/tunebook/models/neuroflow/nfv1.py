"""NeuroFlow's model file, and the names that it gives to the model's tensors. It is float32 and little-endian:

    magic; for each tensor: u32 name length, name, u32 rank, u32 sizes, u32 byte count, data; u32 0

It has no place for a description or a checksum, so ours travel as two more tensors, a byte to a number. NeuroFlow's
reader skips names that it does not know.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tunebook.errors import UserError
from tunebook.models.neuroflow.model import sinusoids
from tunebook.utils.files import atomic

MAX_TENSOR_BYTES = 2**32 - 1
_MAGIC, _OLDER, _UNTRAINED = b"LMH2", b"LMH1", b"NFv1"
_DESCRIPTION, _CHECKSUM = "tunebook.config", "tunebook.checksum"
_MAX_NAME, _MAX_RANK, _MAX_TENSORS = 1024, 8, 100_000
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


def is_nfv1(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".nfv1" or file.read(4) in (_MAGIC, _OLDER, _UNTRAINED)


def write_nfv1(path: Path, tensors: Mapping[str, np.ndarray], description: Mapping[str, Any]) -> None:
    hasher = xxhash.xxh3_128(_MAGIC)
    with atomic(path) as temporary, temporary.open("wb") as file:

        def put(name: str, tensor: np.ndarray) -> None:
            data = np.ascontiguousarray(tensor, "<f4")
            layout = f"<I{len(name)}s{data.ndim + 2}I"
            for part in struct.pack(layout, len(name), name.encode(), data.ndim, *data.shape, data.nbytes), data.data:
                file.write(part)
                hasher.update(part)

        file.write(_MAGIC)
        put(_DESCRIPTION, np.frombuffer(json.dumps(description).encode(), np.uint8))
        for name, tensor in tensors.items():
            put(name, tensor)
        put(_CHECKSUM, np.frombuffer(hasher.digest(), np.uint8))
        file.write(bytes(4))


def read_nfv1(path: Path, verify: bool = True) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """Read the tensors, memory-mapped, and the description, which only our own files have."""
    try:
        data = np.memmap(path, np.uint8, "r")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 'it is empty')}") from error
    if bytes(data[:4]) == _UNTRAINED:
        raise UserError(
            f"{path} holds the network that NeuroFlow saves but never trains: its language model is in "
            "lm_head_final.nfv1, or lm_head.nfv1 in a checkpoint"
        )
    if bytes(data[:4]) not in (_MAGIC, _OLDER):
        raise UserError(f"{path} is not a NeuroFlow model: it does not start with LMH2")
    try:
        tensors, last_start = _entries(data)
        if _DESCRIPTION not in tensors and _CHECKSUM not in tensors:
            return tensors, None
        checksum, description = (tensors.pop(name, np.empty(0)) for name in (_CHECKSUM, _DESCRIPTION))
        if verify and checksum.tolist() != list(xxhash.xxh3_128_digest(data[:last_start].data)):
            raise ValueError("its checksum does not match")
        return tensors, dict(json.loads(bytes(map(int, description.tolist()))))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def _entries(data: np.ndarray) -> tuple[dict[str, np.ndarray], int]:
    """Parse the tensors, and find the offset at which the last one starts."""
    at = last_start = 4

    def take(count: int) -> np.ndarray:
        nonlocal at
        if (at := at + count) > len(data):
            raise ValueError(f"it is cut short at {len(data):,} bytes")
        return data[at - count : at]

    def number(limit: int = MAX_TENSOR_BYTES) -> int:
        if (value := int.from_bytes(take(4).tobytes(), "little")) > limit:
            raise ValueError(f"byte {at - 4:,} holds an impossible size")
        return value

    tensors: dict[str, np.ndarray] = {}
    while length := number(_MAX_NAME):
        last_start, name = at - 4, take(length).tobytes().decode(errors="replace")
        shape = [number() for _ in range(number(_MAX_RANK))]
        if (size := number()) != 4 * math.prod(shape):
            raise ValueError(f"{name!r} has {size:,} bytes for the shape {shape}")
        if name in tensors or len(tensors) == _MAX_TENSORS:
            raise ValueError(f"{name!r} comes twice, or after {_MAX_TENSORS:,} other tensors")
        tensors[name] = take(size).view("<f4").reshape(shape)
    if at != len(data):
        raise ValueError(f"{len(data) - at:,} bytes follow its end")
    return tensors, last_start


def _file_name(name: str) -> str:
    return next(re.sub(f"^{ours}", theirs, name) for ours, theirs in _NAMES.items() if re.match(ours, name))


def to_lmh2(model: Any, start: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """Convert the model's tensors for a file. Unused tensors of `start`, the file that it came from, are passed on."""
    tensors = {_file_name(name): tensor.numpy() for name, tensor in model.base_model.state_dict().items()}
    table = sinusoids(torch.arange(model.config.max_position_embeddings), model.config.hidden_size)
    unused = {name: tensor for name, tensor in (start or {}).items() if name in _UNUSED}
    return tensors | unused | {"w_pos": table.numpy(), "w_out.weight": tensors["w_embed"]}


def from_lmh2(tensors: Mapping[str, np.ndarray], model: Any, source: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Convert a file's tensors for the base model. Also name the absent ones, which NeuroFlow never saves."""
    left, state, missing = _split_qkv(tensors), {}, []
    for name, like in model.base_model.state_dict().items():
        if (tensor := left.pop(theirs := _file_name(name), None)) is None:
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
