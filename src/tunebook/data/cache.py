"""A cache of costly per-row results, filled shard by shard by any number of processes.

Results are found by a key per row, so adding, removing or reordering rows redoes nothing. Processes share the work
through file locks alone: nothing can time out, no process group is needed, and a killed process frees its shard.
"""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tunebook.errors import UserError
from tunebook.utils import console, files
from tunebook.utils.files import locked

KEY = "key"
_FORMAT = "shards-1"
_POLL_SECONDS = 0.1

ShardFunction = Callable[[list[dict[str, Any]]], Iterable[dict[str, Any]]]
"""From a shard's rows to a result for each. A column that a result leaves out is null."""


def hash_key(*parts: object) -> str:
    """A digest of plain values: strings, bytes, numbers, None, and tuples, lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


@dataclass(frozen=True)
class ShardCache:
    """The results of one function. The folder's name must cover all that they depend on, apart from the row."""

    folder: Path
    schema: pa.Schema
    """The columns that the function returns."""
    shard_rows: int = 128
    """The most rows in a shard, and so the most that a killed process loses."""

    def map(
        self, function: ShardFunction, rows: pa.Table, description: str, processes: int = 1, start_method: str = "fork"
    ) -> pa.Table:
        """The results for `rows`, in order. `function` gets one row for each new value in their `key` column.

        A row with no key gets nulls. Each process gets its own copy of `function`, which should load what is
        heavy on its first call.
        """
        self.fill(function, rows, description, processes, start_method)
        keys = rows[KEY].cast(pa.string())
        stored = self.stored(keys)
        places = pc.index_in(keys, stored[KEY])
        if places.null_count > keys.null_count:
            raise UserError(f"files in the cache {self.folder} were removed while in use: run the command again")
        return stored.drop_columns(KEY).take(places)

    def fill(
        self, function: ShardFunction, rows: pa.Table, description: str, processes: int = 1, start_method: str = "fork"
    ) -> None:
        """As `map`, for results too large to gather in memory."""
        keys = rows[KEY].combine_chunks().cast(pa.string())
        if shards := self._plan(keys):
            total = len(pc.unique(keys).drop_null())
            with (
                console.progress(description, total, "clip", initial=total - sum(map(len, shards.values()))) as bar,
                _pool(_Filler(function, rows, self._stored_schema), min(processes, len(shards)), start_method) as run,
            ):
                while shards:
                    for path, done in zip(list(shards), run(list(shards.items())), strict=True):
                        bar.update(len(shards.pop(path)) if done else 0)
                    if shards:  # other processes have them, unless they die
                        time.sleep(_POLL_SECONDS)

    def stored(self, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
        """The shards that hold any of `keys`, memory-mapped, with their `key` column."""
        wanted = set(keys.to_pylist())
        shards = (shard for shard in self._shards() if not wanted.isdisjoint(shard[KEY].to_pylist()))
        return pa.concat_tables([self._stored_schema.empty_table(), *shards])

    @property
    def _stored_schema(self) -> pa.Schema:
        return self.schema.insert(0, pa.field(KEY, pa.string()))

    def _plan(self, keys: pa.Array) -> dict[Path, np.ndarray]:
        """Each shard still to be made, and its rows.

        The bounds are drawn over all rows, done or not, so that a process which comes late draws the same ones.
        """
        unique = pc.unique(keys).drop_null()
        rows = pc.index_in(unique, keys).to_numpy()
        stored = pa.chunked_array([shard[KEY].to_pylist() for shard in self._shards()], pa.string())
        missing = ~pc.is_in(unique, stored).to_numpy(zero_copy_only=False)
        size = min(max(len(rows) // 16, 32), self.shard_rows)  # a small job is still split between processes
        parts = (rows[start : start + size][missing[start : start + size]] for start in range(0, len(rows), size))
        return {self.folder / _FORMAT / _name(keys.take(part)): part for part in parts if len(part)}

    def _shards(self) -> Iterator[pa.Table]:
        """The finished shards, memory-mapped. A damaged one is deleted, to be made again."""
        for path in sorted((self.folder / _FORMAT).glob("*.arrow")):
            try:
                with pa.memory_map(str(path)) as source:
                    shard = pa.ipc.open_stream(source).read_all().replace_schema_metadata()
                shard.validate(full=True)
                whole = shard.schema == self._stored_schema and _name(shard[KEY]) == path.name
            except (pa.ArrowException, OSError):
                whole = False
            if whole:
                yield shard
            else:
                path.unlink(missing_ok=True)


def _name(keys: pa.Array | pa.ChunkedArray) -> str:
    return f"{hash_key(keys.to_pylist())}.arrow"


_Shard = tuple[Path, np.ndarray]


@dataclass(frozen=True)
class _Filler:
    function: ShardFunction
    rows: pa.Table
    schema: pa.Schema

    def __call__(self, shard: _Shard) -> bool:
        """Make the shard unless another process is at it. Returns whether it exists now."""
        path, indices = shard
        if not path.exists():
            # A folder per shard, so that the lock's holder may clear what a killed process left.
            scratch = path.parent / "work" / path.stem
            with locked(scratch.with_suffix(".lock"), wait=False) as mine:
                if mine and not path.exists():
                    self._write(self.rows.take(indices), scratch, path)
        return path.exists()

    def _results(self, rows: pa.Table) -> pa.Table:
        pairs = zip(rows[KEY].to_pylist(), self.function(rows.to_pylist()), strict=True)
        return pa.Table.from_pylist([{**result, KEY: key} for key, result in pairs], self.schema)

    def _write(self, rows: pa.Table, scratch: Path, path: Path) -> None:
        import datasets

        if scratch.exists():
            files.discard(scratch)
        quiet = datasets.are_progress_bars_disabled()
        datasets.disable_progress_bars()
        try:
            with files.atomic(scratch / path.name) as temporary:
                # Given fingerprints keep `datasets` from hashing the function, and with it the models.
                datasets.Dataset(rows, fingerprint="rows").with_format("arrow").map(
                    self._results,
                    batched=True,
                    batch_size=None,
                    features=datasets.Features.from_arrow_schema(self.schema),
                    cache_file_name=str(temporary),
                    new_fingerprint=path.stem,
                )
            (scratch / path.name).replace(path)
            files.discard(scratch)
        finally:
            if not quiet:
                datasets.enable_progress_bars()


@contextlib.contextmanager
def _pool(filler: _Filler, processes: int, start_method: str) -> Iterator[Callable[[list[_Shard]], Iterator[bool]]]:
    if processes <= 1:
        yield lambda shards: map(filler, shards)
        return
    import datasets  # noqa: F401  once, for all forked workers

    pool = ProcessPoolExecutor(processes, multiprocessing.get_context(start_method), _start_worker, (filler,))
    try:
        yield lambda shards: pool.map(_fill, shards)
    except BrokenProcessPool as error:
        raise UserError(
            "a preparing process was killed, perhaps for lack of memory. Finished shards are kept: "
            "run the command again, with fewer processes."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


_filler: _Filler


def _start_worker(filler: _Filler) -> None:
    global _filler
    _filler = filler
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _fill(shard: _Shard) -> bool:
    try:
        return _filler(shard)
    except KeyboardInterrupt:  # else the worker would take the next queued shard, and the user would wait for it
        os._exit(130)
