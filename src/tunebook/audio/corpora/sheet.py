"""A CSV file that both its user and tunebook edit. What is not set stays as typed, which a CSV writer would not do."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tunebook.audio.corpora import metadata
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data.tables import Row, continues_sentence, parse_table, protect, split_line, unprotect
from tunebook.errors import UserError
from tunebook.utils import files

Cells = Mapping[str, str | float]
"""Some cells of a row, by column."""


class Sheet:
    """The file as it was read, with the changes since. Setting a row and saving again parses nothing."""

    def __init__(self, path: Path, config: CorpusConfig, header: Sequence[str] = ()) -> None:
        """Read the file. With a `header`, one that does not exist is empty."""
        self.path, self._digest = path, _digest(path)
        if header and not self._digest:
            text = ",".join(header) + "\n"
            table = parse_table(text, path, lambda _: True, lambda _: False)
            assert table is not None
        else:
            text, table = metadata.read_for_update(path, config)
        self._names, self._separator = table.columns or [], table.separator or ""
        self.columns = [name.lower().replace(" ", "_") for name in self._names]
        self._lines: list[str | None] = list(text.removesuffix("\n").split("\n"))
        self._sources = [row for row in table.rows() if row.cells]
        self.rows = [self._read(row) for row in self._sources]
        """Each row's cells, by column."""

    def require(self, *columns: str) -> None:
        if missing := [name for name in columns if name not in self.columns]:
            raise UserError(f"{self.path} has lost its column {missing[0]}: put it back")

    def origin(self, index: int) -> str:
        return f"{self.path}, line {self._sources[index].number}"

    def set(self, index: int, cells: Cells) -> None:
        """Change a row. Cells of columns that the table lacks are left out."""
        typed = self._typed(index)
        for name in cells.keys() & self.columns:
            typed[self.columns.index(name)] = self._as_cell(cells[name])
        self._replace(index, typed)

    def append(self, cells: Cells) -> int:
        """Add a row, and return its index."""
        self._lines.append("")
        self._sources.append(Row(len(self._lines), [""]))
        self.rows.append({})
        self.set(len(self.rows) - 1, cells)
        return len(self.rows) - 1

    def add_column(self, name: str) -> None:
        """Put it after the text. As a last column that is often empty, it would hide a stray comma in a text."""
        at, rows = self.columns.index("text") + 1, [self._typed(index) for index in range(len(self.rows))]
        cells = ([cell.strip() for cell in split_line(line or "", self._separator)] for line in self._lines)
        header = next(index for index, names in enumerate(cells) if names == self._names)
        for names in self._names, self.columns:
            names.insert(at, name)
        self._lines[header] = self._separator.join(map(self._as_cell, self._names))
        for index, typed in enumerate(rows):
            self._replace(index, [*typed[:at], "", *typed[at:]])

    def is_stale(self) -> bool:
        """Tell whether the file differs from what was last read or saved."""
        return _digest(self.path) != self._digest

    def save(self) -> None:
        """Replace the file in one step, unless another program has changed it."""
        expected, self._digest = self._digest, "unsaved"  # so that a failure leaves the sheet stale
        text = "\n".join(line for line in self._lines if line is not None) + "\n"
        with files.atomic(self.path) as temporary:
            with temporary.open("w", encoding="utf-8-sig", newline="\r\n") as file:  # Excel needs the mark
                file.write(text)
                file.flush()
                os.fsync(file)  # the slow part comes before the check, which the rename must follow closely
            written = files.digest(temporary)
            if _digest(self.path) != expected:
                raise UserError(f"another program has just changed {self.path}: try again")
        self._digest = written

    def _spare(self, row: Row) -> int:
        """Count the cells that come of a text which was typed with commas and no quotes."""
        if (spare := len(row.cells) - len(self.columns)) <= 0 or "text" not in self.columns:
            return 0
        if row.overflows(len(self.columns)):
            return spare
        return min(spare, sum(continues_sentence(row.typed(self._separator), self._separator)))

    def _read(self, row: Row) -> dict[str, str]:
        spare = self._spare(row)
        cells = row.merge(self.columns.index("text"), spare, self._separator) if spare else row.cells
        cells = [unprotect(cell.strip()) for cell in cells] + [""] * (len(self.columns) - len(cells))
        return dict(zip(self.columns, cells, strict=False))

    def _typed(self, index: int) -> list[str]:
        row = self._sources[index]
        typed = [*row.typed(self._separator), *[""] * (len(self.columns) - len(row.cells))]
        if spare := self._spare(row):
            at = self.columns.index("text")
            typed[at : at + spare + 1] = [self._as_cell(self.rows[index]["text"])]
        return typed

    def _replace(self, index: int, typed: list[str]) -> None:
        old, source = self._sources[index], self._separator.join(typed)
        more = old.source.count("\n")
        self._lines[old.number - 1 : old.number + more] = [source, *[None] * more]  # the other rows keep their places
        self._sources[index] = Row(old.number, split_line(source, self._separator), source)
        self.rows[index] = self._read(self._sources[index])

    def _as_cell(self, value: str | float) -> str:
        cell = protect(value) if isinstance(value, str) else str(value)
        # Among tabs or pipes, quotes may be read as text, so only a cell that must have them gets them.
        special = r'[",;|\t\n]' if self._separator in ",;" else rf'["\n{self._separator}]'
        return '"' + cell.replace('"', '""') + '"' if re.search(special, cell) else cell


def _digest(path: Path) -> str | None:
    return files.digest(path) if path.is_file() else None
