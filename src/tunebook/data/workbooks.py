"""Excel workbooks. A sheet becomes tab-separated text with a line for each row, which every reader of tables takes."""

import datetime
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from tunebook.errors import UserError, first_few, first_line
from tunebook.utils.files import read_bytes
from tunebook.utils.text_io import read_text

SUFFIXES = (".xlsx", ".xlsm")
MAX_BYTES = 256 << 20
"""Of the unpacked file."""
_MAX_COLUMNS = 1000


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_sheets(path: Path) -> dict[str, str]:
    """Read the sheets that are neither hidden nor empty, by name. A formula gives the value that was saved with it."""
    import openpyxl

    file = io.BytesIO(read_bytes(path, MAX_BYTES))
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MB")
        with warnings.catch_warnings(action="ignore"):  # about the features that it would lose on saving
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: _as_text(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # the parsers of ZIP, XML and cells raise many unrelated types
        raise UserError(
            f"cannot read the workbook {path} ({first_line(error)}). Save it with no password, or as CSV UTF-8."
        ) from error
    return {name: text for name, text in sheets.items() if text.strip()}


def read_table_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Read a text file of at most `limit` bytes, or a workbook's only sheet."""
    if not is_workbook(path):
        return read_text(path, limit, encoding)
    if len(sheets := read_sheets(path)) > 1:
        raise UserError(f"{path} has several sheets ({first_few(list(sheets))}): hide all but the one to read")
    return "".join(sheets.values())


def _as_text(sheet: Any) -> str:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the rows short
    lines = []
    for row in sheet.iter_rows():
        lines.append("\t".join(map(_quoted, map(_shown, row))).rstrip("\t"))
        if lines[-1].count("\t") >= _MAX_COLUMNS:
            raise ValueError(f"its sheet {sheet.title} has over {_MAX_COLUMNS:,} columns")
    tabs = max((line.count("\t") for line in lines), default=0)
    return "\n".join(line and line + "\t" * (tabs - line.count("\t")) for line in lines)


def _shown(cell: Any) -> str:
    """Write a cell with what its format adds to its meaning: an id's leading zeros, a percent or a currency sign."""
    value = cell.value
    if value is None or isinstance(value, str):
        text = re.sub("_x000[9AD]_", " ", value or "")  # Excel's escapes of line breaks and tabs
        return re.sub(r"[\t\r\n]+", " ", text.replace("\ufeff", ""))
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).removesuffix(" 00:00:00")
    form = cell.number_format
    if "%" in form:
        return f"{100 * value:.12g}%"
    sign = re.search(r"[€£¥₹]|(?<!\[)\$", form)
    if sign:
        return sign[0] + f"{value:.2f}".removesuffix(".00")
    return f"{value:.15g}".zfill(len(form) if set(form) == {"0"} else 0)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if re.search('[",;|]', cell) else cell
