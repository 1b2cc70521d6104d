"""TOK1 files: a header, then each sample as a 16-bit length and 32-bit ids, all little-endian.

The format has no index. Ours is a second file: `prepare` writes it beside the samples, and for any other TOK1 file
it is made in one pass and kept in the cache.
"""

import array
import functools
import mmap
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.utils import console, files

MAGIC = b"TOK1"
HEADER = struct.Struct("<4sHIII")  # magic, version, vocabulary size, longest sample allowed, samples
INDEX_HEADER = struct.Struct("<4sHQII")  # magic, version, `_partial_hash` of the file, CRC-32 of its samples, top id
ENTRY = np.dtype([("length", "<u2"), ("opens", "u1")])
WINDOW, TEXT, DOCUMENT = range(3)
"""What a sample opens: only the next window of a text, a new text, or a new document as well."""

_INDEX_MAGIC = b"TOKI"
_STRIDE = 256  # samples between the offsets that are held in memory
_BLOCK = 1 << 23
_FEW_TOKENS = 16
_CACHED_HASHES = 1_000_000  # fewer samples are hashed in about a second


def pack(ids: Sequence[int]) -> bytes:
    return _layout(len(ids)).pack(len(ids), *ids)


@functools.cache  # struct's own cache is too small for the lengths in a corpus
def _layout(length: int) -> struct.Struct:
    return struct.Struct(f"<H{length}I")


def header(vocab_size: int, max_seq_len: int, count: int) -> bytes:
    if count >= 1 << 32:
        raise UserError("a TOK1 file holds at most 4,294,967,295 samples: prepare the corpus in parts")
    return HEADER.pack(MAGIC, 1, vocab_size, max_seq_len, count)


def index_header(file: BinaryIO, checksum: int, top_id: int) -> bytes:
    return INDEX_HEADER.pack(_INDEX_MAGIC, 1, _partial_hash(file), checksum, top_id)


def _partial_hash(file: BinaryIO) -> int:
    """Hash parts of a file, to tell files apart without reading them whole. A copy has the same hash."""
    size = os.fstat(file.fileno()).st_size
    parts = (os.pread(file.fileno(), 1 << 16, start) for start in range(0, size, max(1 << 16, size // 16)))
    return xxhash.xxh3_64_intdigest(b"".join(parts), seed=size)


class Reader:
    """The samples of a file, memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._read_header(file.read(HEADER.size))
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                if not self._open_index(path.with_suffix(".index"), file):
                    self._open_cached_index(file)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror or error}") from error

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        length, before = int(self.lengths[index]), self.lengths[index - index % _STRIDE : index]
        start = int(self._offsets[index // _STRIDE]) + 2 * len(before) + 4 * int(before.sum())
        ids = np.frombuffer(self._map, "<u4", length, start + 2).astype(np.int64)
        if int.from_bytes(self._map[start : start + 2], "little") != length or ids.max(initial=0) > self.top_id:
            raise UserError(f"{self.path} is damaged at sample {index + 1:,}. Delete it and prepare it again.")
        return ids

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Reader, (self.path,)

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """Hash each sample's tokens. Those of a large file are kept in the cache, and all ranks map that one copy."""
        if len(self) < _CACHED_HASHES:
            return np.fromiter(self._each_hash(), np.uint64, len(self))
        key = hash_key(self.checksum, len(self), len(self._map), bool(self.opens[0]))
        path = files.cache_root() / "text" / "indexes" / f"{key}.hashes"
        with files.locked(path.with_suffix(".lock")):
            if not path.is_file() or path.stat().st_size != 8 * len(self):
                console.log_info(f"Looking for repeated texts in {self.path}")
                with files.atomic(path) as temporary:
                    np.fromiter(self._each_hash(), np.uint64, len(self)).tofile(temporary)
        return np.memmap(path, np.uint64, "r")

    def _each_hash(self) -> Iterator[int]:
        """Yield each sample's hash. A short last window is hashed with the one before it, as many texts end alike."""
        view, before, end = memoryview(self._map), HEADER.size, HEADER.size
        for first in range(0, len(self), 1 << 16):
            lengths, opens = (column[first : first + (1 << 16)] for column in (self.lengths, self.opens))
            # In another program's file no sample opens a text, and each stands alone.
            tails = (opens == WINDOW) & (lengths < _FEW_TOKENS) & (self.opens[0] != WINDOW)
            for length, is_tail in zip(lengths.tolist(), tails.tolist(), strict=True):
                start, end = end, end + 2 + 4 * length
                yield xxhash.xxh3_64_intdigest(view[before if is_tail else start : end])
                before = start

    def _read_header(self, data: bytes) -> None:
        if not MAGIC.startswith(data[:4]):
            raise UserError(f"{self.path} is not a TOK1 file: it starts with {data[:4]!r}")
        if len(data) < HEADER.size:
            raise UserError(f"{self.path} is truncated: its {len(data)} bytes are less than a TOK1 header")
        _, version, self.vocab_size, self.max_seq_len, self._count = HEADER.unpack(data)
        if version != 1:
            raise UserError(f"{self.path} is TOK1 version {version}, and only version 1 can be read")

    def _open_index(self, path: Path, file: BinaryIO) -> bool:
        """Map `path` if it is a sound index of this file, and tell whether it is."""
        try:
            with path.open("rb") as index:
                data = mmap.mmap(index.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return False
        if len(data) != INDEX_HEADER.size + ENTRY.itemsize * len(self):
            return False
        magic, version, partial_hash, self.checksum, self.top_id = INDEX_HEADER.unpack_from(data)
        if (magic, version, partial_hash) != (_INDEX_MAGIC, 1, _partial_hash(file)):
            return False
        entries = np.frombuffer(data, ENTRY, offset=INDEX_HEADER.size)
        self.lengths, self.opens = entries["length"], entries["opens"]
        whole = len(self) - len(self) % _STRIDE
        sizes = 2 * _STRIDE + 4 * self.lengths[:whole].reshape(-1, _STRIDE).sum(axis=1, dtype=np.int64)
        self._offsets = np.concatenate([[HEADER.size], sizes]).cumsum()
        end = self._offsets[-1] + 2 * (len(self) - whole) + 4 * int(self.lengths[whole:].sum())
        return bool(end == len(self._map))

    def _open_cached_index(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        key = hash_key(str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        path = files.cache_root() / "text" / "indexes" / f"{key}.index"
        with files.locked(path.with_suffix(".lock")):
            if not self._open_index(path, file):
                with files.atomic(path) as temporary, temporary.open("wb") as index:
                    self._scan(file, index)
                if not self._open_index(path, file):
                    raise UserError(f"{self.path} changed while it was being read")

    def _scan(self, file: BinaryIO, index: BinaryIO) -> None:
        """Check every length and id, and write the index."""
        index.seek(INDEX_HEADER.size)
        count, checksum, top_id, position, size = 0, 0, 0, HEADER.size, len(self._map)
        with console.progress(f"Indexing {self.path.name}", size >> 20, "MB") as bar:
            while count < len(self):
                block = os.pread(file.fileno(), _BLOCK, position)
                words = np.frombuffer(block, "<u2", len(block) // 2)
                bounds = _bounds(words)[: len(self) - count + 1]
                lengths = words[bounds[:-1]]
                first_cut = words[bounds[-1] : bounds[-1] + 1] if count + len(lengths) < len(self) else words[:0]
                if len(long := np.flatnonzero(np.append(lengths, first_cut) > self.max_seq_len)):
                    raise UserError(
                        f"{self.path} is damaged: sample {count + long[0] + 1:,} is longer than the "
                        f"{self.max_seq_len} tokens that its header allows"
                    )
                if not len(lengths):
                    raise UserError(
                        f"{self.path} is truncated: it holds {count:,} of its {len(self):,} samples. "
                        "Copy or prepare it again."
                    )
                ids = np.delete(words[: bounds[-1]], bounds[:-1]).view("<u4")
                if (top_id := max(top_id, int(ids.max(initial=0)))) >= self.vocab_size:
                    sample = count + lengths.cumsum().searchsorted(ids.argmax(), "right") + 1
                    raise UserError(
                        f"{self.path} is damaged: sample {sample:,} holds the id {top_id}, "
                        f"but the vocabulary has {self.vocab_size}"
                    )
                entries = np.zeros(len(lengths), ENTRY)
                entries["length"] = lengths
                index.write(entries.tobytes())
                checksum = zlib.crc32(words[: bounds[-1]].data, checksum)
                count, position = count + len(lengths), position + 2 * int(bounds[-1])
                bar.update((position >> 20) - bar.n)
        if position < size:
            fault = "is damaged" if count else "is truncated, as its writer was interrupted"
            raise UserError(
                f"{self.path} {fault}: {size - position:,} bytes follow the {count:,} samples that its header counts. "
                "Prepare it again."
            )
        index.seek(0)
        index.write(index_header(file, checksum, top_id))


def _bounds(words: np.ndarray) -> np.ndarray:
    """Find where each whole sample starts among these 16-bit words, and where the last ends."""
    view, end = words.astype(np.uint16, copy=False).data, len(words)
    found, position = array.array("q"), 0
    while position < end:
        found.append(position)
        position += 1 + 2 * view[position]
    if position == end:
        found.append(position)
    return np.frombuffer(found, np.int64)
