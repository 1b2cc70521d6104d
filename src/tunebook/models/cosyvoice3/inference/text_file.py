"""A file to speak: an article, a text on each line, or a table with ids."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunebook.audio.corpora.columns import NAMES, as_text, label
from tunebook.data import tables, workbooks
from tunebook.data.tables import Row, Table, column_key, is_filled, parse_table, unprotect
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference.markdown import without_markup
from tunebook.utils.console import warn
from tunebook.utils.text_io import read_text

MAX_BYTES, MAX_ARTICLE_BYTES = 64 << 20, 4 << 20
_TABLE_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", *workbooks.SUFFIXES
_DOCUMENT_SUFFIXES = ".doc", ".docx", ".epub", ".htm", ".html", ".odt", ".pdf", ".rtf"
_NAMES = {"text": NAMES["text"], "id": [*NAMES["id"], *NAMES["audio"], "name"], "instruct": NAMES["instruct"]}
_LONGEST_NAME = 200
_AUDIO_SUFFIX = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a)$", re.IGNORECASE)
_ID = re.compile(r"(?=.*[\d_]|.*\.\w{3,4}$)[\w./\\-]*\w", re.ASCII)


class Line(NamedTuple):
    name: str
    """The name of its audio file: one part of a path, with no suffix."""
    text: str
    origin: str
    instruct: str = ""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def read_article(path: Path, encoding: str | None = None) -> Line:
    """Read the whole file as one text."""
    if is_table(path):
        raise UserError(f"{path} is a table, which gives an audio file for each row: name a folder as --output")
    if path.suffix.lower() in _DOCUMENT_SUFFIXES:
        raise UserError(f"{path} is not plain text: save it as a .txt file")
    text = unicodedata.normalize("NFC", read_text(path, MAX_ARTICLE_BYTES, encoding))
    if path.suffix.lower() in (".md", ".markdown"):
        text, code_blocks = without_markup(text)
        if code_blocks:
            warn(f"{path}: {code_blocks:,} block(s) of code are not read out")
    return Line("", "\n".join(map(as_text, text.splitlines())), str(path))


def read_lines(path: Path, encoding: str | None = None) -> list[Line]:
    content = workbooks.read_table_text(path, MAX_BYTES, encoding)
    rows = list(_rows(table) if (table := _find_table(content, path)) else _read_plain(content, path))
    if not rows:
        raise UserError(f"{path} holds no texts")
    lines: dict[str, Line] = {}
    for count, row in enumerate(rows, 1):
        line = row._replace(name=file_name(row.name) or f"{count:04}")
        if (first := lines.setdefault(line.name.casefold(), line)) is not line:  # some disks ignore letter case
            raise UserError(f"{line.origin} and {first.origin} would both be {line.name}.wav: give them different ids")
    return list(lines.values())


def file_name(name: str) -> str:
    """Keep letters, digits and a few marks, so that no id leads out of the folder or hides its file."""
    name = _AUDIO_SUFFIX.sub("", unicodedata.normalize("NFC", name))
    name = "".join(c if unicodedata.category(c)[0] in "LMN" or c in "-_." else "_" for c in name[: 4 * _LONGEST_NAME])
    return name.lstrip("-_.").encode()[:_LONGEST_NAME].decode(errors="ignore")


def _read_plain(content: str, path: Path) -> Iterator[Line]:
    for number, line in enumerate(content.split("\n"), 1):
        if is_filled(line):
            yield Line("", as_text(_unquote(line, path)), f"{path}, line {number}")


def _unquote(line: str, path: Path) -> str:
    """Remove the quotes that a spreadsheet of one column puts around some of its lines."""
    quoted = is_table(path) and re.fullmatch(r'"((?:[^"]|"")*+)"[,;\s]*', line)
    return quoted[1].replace('""', '"') if quoted else line


def _find_table(content: str, path: Path) -> Table | None:
    """Read the file as a table if it has a header, or an id on every line. Commas alone may be prose."""
    tabular = is_table(path)
    lines = [line for line in content.split("\n") if is_filled(line)]

    def is_header(cells: Sequence[str]) -> bool:
        roles, keys = _roles(cells), [column_key(cell) for cell in cells if cell]
        is_first = "".join(keys) == column_key(lines[0])
        if " ".join(cells) in map(str.strip, lines[:100]) and len(keys) > 1:  # such as `Key words`
            return keys == ["id", "text"]
        if "text" not in roles:
            return is_first and "id" in roles and (tabular or (len(keys) > 1 and "id" in keys))
        if "id" in roles:
            return tabular or is_first or "text" in keys
        return len(keys) == len(roles) and (tabular or is_first)

    if tabular or not content.lstrip().startswith("[") or re.match(r'\s*\[\s*[{"]', content):  # not [breath]
        table = parse_table(content, path, is_header, lambda _: False)
        if table:
            return table
        if path.suffix.lower().startswith(".json") and lines:
            raise UserError(f'{path} must hold records such as {{"id": "a", "text": "Hello."}}')
    for separator in (*tables.SEPARATORS, " "):
        fits = [_has_id(line, separator, tabular) for line in lines]
        if 2 * sum(fits) > len(lines) and (len(lines) > 1 or tabular or separator in "\t|"):
            if all(fits):
                return _read_headerless(content, path, separator)
            raise UserError(
                f"{path} looks like a table, but this line has no id: {lines[fits.index(False)][:60]!r}. "
                "Put a header such as id,text above the rows; or just text, if each line is all to be spoken."
            )
    return None


def _read_headerless(content: str, path: Path, separator: str) -> Table:
    lines = content.split("\n")
    if any(any(map(str.strip, line.split(separator)[2:])) for line in lines if separator in "\t|"):
        raise UserError(f"{path} has more than two columns: put a header above them, with id and text among its names")
    rows = [[cell.strip() for cell in line.split(separator)] for line in lines if is_filled(line)]
    if separator in "\t|" and all(_ID.fullmatch(row[1]) and not _ID.fullmatch(row[0]) for row in rows):
        raise UserError(
            f"{path} seems to have its ids second, as in {rows[0][1]!r}: put a header above the rows, with text and id"
        )
    return tables.csv_table(path, lines, 0, separator, ["id", "text"], lambda _: False)


def _has_id(line: str, separator: str, tabular: bool) -> bool:
    first, *rest = (cell.strip() for cell in tables.split_line(line, separator))
    if not rest or separator in "\t|":
        return bool(rest and first and any(rest))
    if separator == " ":
        return bool(re.fullmatch(r"[A-Za-z][\w-]*\d\d|[A-Za-z\d]+_[\w-]+", first, re.ASCII))
    # Not the start of a sentence such as `Well, yes` or `1,000 people`.
    named = (
        re.search(r"[\d_]", first)
        or _AUDIO_SUFFIX.search(first)
        or (tabular and f"{separator} " not in line[: len(first) + 2])
    )
    return bool(named and re.fullmatch(r"[\w./\\-]+", first) and not re.match(r"\d+,\d{3}\b", line))


def _roles(names: Sequence[str]) -> dict[str, int]:
    keys = [column_key(name) for name in names]
    found = {role: [keys.index(name) for name in known if name in keys] for role, known in _NAMES.items()}
    return {role: places[0] for role, places in found.items() if places}


def _rows(table: Table) -> Iterator[Line]:
    names = [name.strip() for name in table.columns or []]
    while names and not names[-1]:
        names.pop()
    roles = _roles(names)
    if "text" not in roles:
        raise UserError(f"{table.path} has no column named text; it has {', '.join(names[:20])}")
    if [column_key(name) for name in names].count(column_key(names[roles["text"]])) > 1:
        raise UserError(f"{table.path} has two columns named {names[roles['text']]}: rename one")
    if unused := [name for index, name in enumerate(names) if name and index not in roles.values()]:
        warn(f"{table.path}: these columns are not used: {', '.join(unused[:20])}")
    for record in table.rows():
        number, cells, _ = record
        origin = f"{table.path}, {table.unit} {number}"
        if not cells:
            raise UserError(f"{origin} is not valid JSON")
        if table.separator:
            if [cell.strip() for cell in cells[: len(names)]] == names:  # again, where two files were joined
                continue
            cells = [
                unprotect(cell.strip())
                for cell in _merge_text_cells(record, len(names), roles, table.separator, origin)
            ]
            if table.separator == " ":
                cells = [_unquote(cell, table.path) for cell in cells]
        row = {role: as_text(cells[index]) if index < len(cells) else "" for role, index in roles.items()}
        yield Line(row.get("id", ""), row["text"], origin, label(row.get("instruct")))


def _merge_text_cells(row: Row, width: int, roles: dict[str, int], separator: str, origin: str) -> list[Any]:
    """Put back in one cell a text that was typed with no quotes around its commas."""
    cells = row.cells
    while len(cells) > width and not cells[-1].strip():
        cells = cells[:-1]
    if len(cells) <= width:
        return cells
    if roles["text"] == width - 1:
        return row.merge(width - 1, len(cells) - width, separator)[:width]
    raise UserError(f"{origin} has more cells than the header: put its text in quotes")
