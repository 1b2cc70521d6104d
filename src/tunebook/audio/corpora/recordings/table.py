"""The metadata.csv of a work folder. Its rows are the user's, and stay as they were typed."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tunebook.audio.corpora import metadata
from tunebook.audio.corpora.locate import plain_name
from tunebook.audio.corpora.recordings.folder import Recording
from tunebook.audio.corpora.sheet import Cells as Cells
from tunebook.audio.corpora.sheet import Sheet
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data.tables import protect
from tunebook.errors import UserError
from tunebook.utils import files

NAME = "metadata.csv"
COLUMNS = ("file_name", "text", "speaker", "instruct", "recording", "at_seconds", "confidence")


def append(table: Path, rows: Mapping[str, Sequence[Cells]], config: CorpusConfig) -> None:
    """Add the rows of each recording's folder, in the columns and with the separator that the table now has."""
    text, names, separator = "", None, ","
    if table.exists():
        text, saved = metadata.read_for_update(table, config)
        names, separator = saved.columns, saved.separator or separator
    # A folder is there already after a kill just before its mark.
    if not (new := [row for folder, own in rows.items() if folder not in text for row in own]):
        return
    buffer = io.StringIO(newline="")
    buffer.write(text.rstrip("\n").replace("\n", "\r\n") + "\r\n" if text else "")
    writer = csv.DictWriter(buffer, names or COLUMNS, delimiter=separator, extrasaction="ignore")
    if not text:
        writer.writeheader()
    if not {"file_name", "text"} <= set(writer.fieldnames):
        raise UserError(f"{table} needs its columns file_name and text back, so that new rows can be added")
    writer.writerows({name: protect(c) if isinstance(c, str) else c for name, c in row.items()} for row in new)
    files.write_text(table, "\ufeff" + buffer.getvalue())  # Excel needs the mark to read UTF-8


def edit(table: Path, change: Callable[[dict[str, str]], Cells], config: CorpusConfig) -> None:
    """Set the cells that `change` gives for each row."""
    if not {"file_name", "text"} <= set((sheet := Sheet(table, config)).columns):
        return
    changes = {index: cells for index, row in enumerate(sheet.rows) if (cells := change(row))}
    for index, cells in changes.items():
        sheet.set(index, cells)
    if changes:
        sheet.save()


def follow_moves(table: Path, moved: list[Recording], config: CorpusConfig) -> None:
    """Give the rows of a moved recording its new name, and its new speaker if theirs was the old folder's."""
    by_folder = {recording.folder.name: recording for recording in moved}

    def change(row: dict[str, str]) -> Cells:
        new = by_folder.get(Path(row["file_name"]).parent.name)
        if new is None or not {"speaker", "recording"} <= row.keys() or new.name == row["recording"]:
            return {}
        before, after = (plain_name(name).split("/")[:-1] for name in (row["recording"], new.name))
        follows = before != after and set(plain_name(row["speaker"]).split("/")) <= {*before, ""}
        return {"recording": new.name} | ({"speaker": new.speaker} if follows else {})

    edit(table, change, config)
