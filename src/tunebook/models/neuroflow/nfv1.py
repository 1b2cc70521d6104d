"""NeuroFlow's container of named float32 tensors, all little-endian:

    magic; for each tensor: u32 name length, name, u32 rank, u32 sizes, u32 byte count, data; u32 0

It has no place for a description or a checksum, so ours travel as two more tensors, a byte to a number. NeuroFlow's
reader skips names that it does not know.
"""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tunebook.errors import UserError
from tunebook.utils.files import atomic

FINAL = "model_final.nfv1"
MAX_TENSOR_BYTES = 2**32 - 1
_MAGIC, _OLDER, _UNTRAINED = b"LMH2", b"LMH1", b"NFv1"
_DESCRIPTION, _CHECKSUM = "tunebook.config", "tunebook.checksum"
_MAX_NAME, _MAX_RANK, _MAX_TENSORS = 1024, 8, 100_000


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
