"""Parquet and Arrow files, read a few rows at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunebook.errors import first_line


class ColumnarFile:
    """A Parquet or Arrow file, told apart by its content. A damaged file raises ValueError or OSError."""

    def __init__(self, path: Path) -> None:
        self.parquet: Any = None
        self.table: Any = None
        with _as_value_error():
            with path.open("rb") as file:
                magic = file.read(6)
            if magic.startswith(b"PAR1"):
                # Unbuffered, a read would take in a whole row group's audio at once.
                self.parquet = pq.ParquetFile(pa.OSFile(bytes(path)), buffer_size=1 << 20, pre_buffer=False)
                self.schema = self.parquet.schema_arrow
            else:
                open_ = pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream
                self.table = open_(pa.memory_map(bytes(path))).read_all()  # mapped, not copied
                self.table.validate(full=True)  # a wrong offset would be followed out of the file, and crash
                self.schema = self.table.schema

    def batches(self, columns: Sequence[str], size: int, group: int | None = None) -> Iterator[Any]:
        """Yield record batches that hold at least `columns`. `a.b` names one field of a struct."""
        with _as_value_error():
            if self.parquet is None:
                batches = iter(self.table.to_batches(size))
            else:
                groups = None if group is None else [group]
                batches = self.parquet.iter_batches(size, groups, list(columns), use_threads=False)
        while True:
            with _as_value_error():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch  # outside any handler: a reader that is left open is closed at exit, when `pa` is gone

    def is_full(self, leaf: str) -> bool:
        """Tell whether Parquet's statistics show that a column has no empty cell."""
        if self.parquet is None:
            return False
        groups = map(self.parquet.metadata.row_group, range(self.parquet.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        found = [chunk.statistics for chunk in chunks if chunk.path_in_schema == leaf]
        return all(stats is not None and stats.has_null_count and not stats.null_count for stats in found)


class CellReader:
    """Single cells of one column. Going through them in order reads the file once."""

    def __init__(self, path: Path, column: str) -> None:
        self._file, self._column = ColumnarFile(path), column
        if column not in self._file.schema.names:
            raise ValueError(f"it has no column {column}")
        self._batches: Iterator[Any] = iter(())
        self._cells: Any = ()
        self._first = self._group_end = 0

    def get(self, row: int) -> Any:
        """Return a row's cell, or None beyond the last row."""
        if self._file.parquet is None:
            return self._file.table[self._column][row].as_py() if row < len(self._file.table) else None
        if not self._first <= row < self._group_end and not self._enter_group(row):
            return None
        while row >= self._first + len(self._cells):
            batch = next(self._batches, None)
            if batch is None:
                raise ValueError("its rows are damaged")
            self._first += len(self._cells)
            self._cells = batch.column(0)
        return self._cells[row - self._first].as_py()

    def _enter_group(self, row: int) -> bool:
        first = 0
        for group in range(self._file.parquet.num_row_groups):
            end = first + self._file.parquet.metadata.row_group(group).num_rows
            if row < end:
                self._batches = self._file.batches([self._column], 16, group)
                self._cells, self._first, self._group_end = (), first, end
                return True
            first = end
        return False


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(first_line(error)) from None
