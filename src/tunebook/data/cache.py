"""A cache of costly per-row results, filled shard by shard by any number of processes.

Results are found by a key per row, so adding, removing or reordering rows redoes nothing. The cache of `datasets` is
keyed by the whole dataset, and would redo every row. Processes share the work through file locks alone: nothing can
time out, no process group is needed, and a killed process frees its shard.
"""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tunebook.data.pool import process_pool
from tunebook.errors import UserError
from tunebook.utils import console, files

if TYPE_CHECKING:
    from datasets import Dataset

KEY = "key"
_FORMAT = "shards-1"
_POLL_SECONDS = 0.1
_TAKEN_ROWS = 4096

BATCHED: dict[str, Any] = {"batched": True, "batch_size": 8192, "new_fingerprint": "uncached"}
"""Options of `Dataset.map` for a dataset from `as_dataset`. With no fingerprint it would hash the function's models."""

ShardFunction = Callable[[list[dict[str, Any]]], Iterable[dict[str, Any]]]
"""From a shard's rows to a result for each. A column that a result leaves out is null."""


def hash_key(*parts: object) -> str:
    """Hash plain values: strings, bytes, numbers, None, and tuples, lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def as_dataset(table: pa.Table) -> "Dataset":
    """Wrap a table with no copy. The dataset gives Arrow tables, and `datasets` caches nothing that is made from it."""
    from datasets import Dataset  # takes a second, which the users of `hash_key` need not wait for

    return Dataset(table, fingerprint="uncached").with_format("arrow")


@contextlib.contextmanager
def datasets_progress(shown: bool) -> Iterator[None]:
    """Show or hide the progress bars of `datasets` inside the block."""
    import datasets

    switch = {True: datasets.enable_progress_bars, False: datasets.disable_progress_bars}
    before = not datasets.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # that HF_DATASETS_DISABLE_PROGRESS_BARS wins, as it should
        switch[shown]()
    try:
        yield
    finally:
        switch[before]()


@dataclass(frozen=True)
class ShardCache:
    """The results of one function. The folder's name must cover all that they depend on, apart from the row."""

    folder: Path
    schema: pa.Schema
    """The columns that the function returns."""
    shard_rows: int = 128
    """The most rows in a shard, and so the most that a killed process loses."""

    def map(self, function: ShardFunction, rows: pa.Table, description: str, processes: int = 1) -> pa.Table:
        """Return the results for `rows`, in order. `function` gets one row for each new value in their `key` column.

        A row with no key gets nulls. Each process gets its own copy of `function`, which should load what is
        heavy on its first call.
        """
        self.fill(function, rows, description, processes)
        keys = rows[KEY].cast(pa.string())
        stored = self.stored(keys)
        places = pc.index_in(keys, stored[KEY])
        if places.null_count > keys.null_count:
            raise UserError(f"files in the cache {self.folder} were removed while in use: run the command again")
        # In slices, as Arrow takes from a list column with 8 bytes of index for every element.
        stored, starts = stored.drop_columns(KEY).combine_chunks(), range(0, max(1, len(places)), _TAKEN_ROWS)
        return pa.concat_tables(stored.take(places.slice(start, _TAKEN_ROWS)) for start in starts)

    def fill(self, function: ShardFunction, rows: pa.Table, description: str, processes: int = 1) -> None:
        """Store the results that `rows` lack, without gathering them in memory."""
        keys = rows[KEY].combine_chunks().cast(pa.string())
        if shards := self._plan(keys):
            total = len(pc.unique(keys).drop_null())
            writer, done = _ShardWriter(function, rows, self._stored_schema), total - sum(map(len, shards.values()))
            with (
                console.progress(description, total, "clip", initial=done) as bar,
                process_pool(writer, min(processes, len(shards))) as run,
            ):
                while shards:
                    for (path, _), exists in run(list(shards.items())):
                        bar.update(len(shards.pop(path)) if exists else 0)
                    if shards:  # other processes have them, unless they die
                        time.sleep(_POLL_SECONDS)

    def stored(self, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
        """Memory-map the shards that hold any of `keys`, with their `key` column."""
        wanted = set(keys.to_pylist())
        shards = (shard for shard in self._shards() if not wanted.isdisjoint(shard[KEY].to_pylist()))
        return pa.concat_tables([self._stored_schema.empty_table(), *shards])

    @property
    def _stored_schema(self) -> pa.Schema:
        return self.schema.insert(0, pa.field(KEY, pa.string()))

    def _plan(self, keys: pa.Array) -> dict[Path, np.ndarray]:
        """List each shard still to be made, and its rows.

        The bounds are drawn over all rows, done or not, so that a process which comes late draws the same ones.
        """
        unique = pc.unique(keys).drop_null()
        rows = pc.index_in(unique, keys).to_numpy()
        stored = pa.chunked_array([shard[KEY].to_pylist() for shard in self._shards()], pa.string())
        missing = ~pc.is_in(unique, stored).to_numpy(zero_copy_only=False)
        size = min(max(len(rows) // 16, 32), self.shard_rows)  # a small job is still split between processes
        parts = (rows[start : start + size][missing[start : start + size]] for start in range(0, len(rows), size))
        return {self.folder / _FORMAT / _shard_name(keys.take(part)): part for part in parts if len(part)}

    def _shards(self) -> Iterator[pa.Table]:
        """Memory-map the finished shards. A damaged one is deleted, to be made again."""
        for path in sorted((self.folder / _FORMAT).glob("*.arrow")):
            try:
                with pa.memory_map(str(path)) as source:
                    shard = pa.ipc.open_stream(source).read_all().replace_schema_metadata()
                shard.validate(full=True)
                whole = shard.schema == self._stored_schema and _shard_name(shard[KEY]) == path.name
            except (pa.ArrowException, OSError):
                whole = False
            if whole:
                yield shard
            else:
                path.unlink(missing_ok=True)


def _shard_name(keys: pa.Array | pa.ChunkedArray) -> str:
    return f"{hash_key(keys.to_pylist())}.arrow"


@dataclass(frozen=True)
class _ShardWriter:
    function: ShardFunction
    rows: pa.Table
    schema: pa.Schema

    def __call__(self, shard: tuple[Path, np.ndarray]) -> bool:
        """Make the shard unless another process is at it. Return whether it exists now."""
        path, indices = shard
        if not path.exists():
            # A folder per shard, so that the lock's holder may clear what a killed process left.
            scratch = path.parent / "work" / path.stem
            with files.locked(scratch.with_suffix(".lock"), wait=False) as mine:
                if mine and not path.exists():
                    self._write(self.rows.take(indices), scratch, path)
        return path.exists()

    def _write(self, rows: pa.Table, scratch: Path, path: Path) -> None:
        pairs = zip(rows[KEY].to_pylist(), self.function(rows.to_pylist()), strict=True)
        results = pa.Table.from_pylist([{**result, KEY: key} for key, result in pairs], self.schema)
        if scratch.exists():
            files.discard(scratch)
        with files.atomic(scratch / path.name) as temporary, pa.ipc.new_stream(str(temporary), self.schema) as writer:
            writer.write_table(results)
        (scratch / path.name).replace(path)
        files.discard(scratch)
