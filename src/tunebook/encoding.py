"""Text files as editors and spreadsheets save them, in any locale."""

import codecs
import re
import stat
from pathlib import Path

from tunebook import codepages
from tunebook.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """The text of a file of at most `limit` bytes, with `\\n` for every line end.

    `encoding` is for files that are not Unicode; without it, one is chosen only where the text leaves no doubt.
    """
    return decode(read_bytes(path, limit), path, encoding)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise UserError(f"{path} is a folder, not a file")
        with path.open("rb") as file:
            # A pipe or a device has no size to go by.
            data = b"" if status.st_size > limit else file.read((status.st_size or limit) + 1)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    if max(status.st_size, len(data)) > limit:
        size = f"{limit / 2**20:g} MB" if limit >= 2**20 else f"{limit:,} bytes"
        raise UserError(f"{path} is too large: the limit for such a file is {size}")
    return data


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """`read_text` for bytes that came from `path`."""
    if data.startswith(_WORKBOOKS):
        raise UserError(f"{path} is a workbook or an archive, not text. Save it as 'CSV UTF-8' or plain text.")
    chosen = unicode_encoding(data)
    if chosen is None and b"\0" in data and not encoding:
        raise UserError(f"{path} is not a text file")
    if chosen is None or (encoding and _is_utf8_by_chance(data, encoding)):
        chosen = encoding or codepages.guess(data, path)
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(chosen, "replace").count("\n") + 1
        remedy = "Check --data.encoding." if chosen == encoding else "It is cut short, or mixes encodings."
        raise UserError(f"{path}, line {line}: this is not {chosen} text. {remedy}") from None
    except (LookupError, UnicodeError):
        raise UserError(f"cannot read {path} as {chosen}. Check --data.encoding.") from None
    if found := _CONTROL.search(text, 0, 1 << 16) or re.search("\0", text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(f"{path} is not a text file: line {line} holds the control character {found[0]!r}")
    # Files that were joined together have marks in the middle; DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def unicode_encoding(data: bytes) -> str | None:
    """The form of Unicode that `data` is in, if any."""
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    head = data[:4096]
    if 0 < 10 * head.count(0) < len(head) and _decodes(data, "utf-8"):  # stray zero bytes, which `decode` points out
        return "utf-8"
    if b"\0" in head:  # UTF-16 with no mark: each separator and line end has a zero byte, always on the same side
        name = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        return name if _decodes(data, name) else None
    return "utf-8" if data.isascii() or _decodes(data, "utf-8") else None


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except (UnicodeError, LookupError):
        return False
    return True


def _is_utf8_by_chance(data: bytes, encoding: str) -> bool:
    """A word or two of Chinese can be valid UTF-8 too, spelling Cyrillic or the like. Then the user's word decides."""
    if len(data) > 16 or not _decodes(data, encoding) or not _decodes(data, "utf-8"):
        return False
    text = data.decode()
    return "\u0250" <= max(text, default="") < "\u0800" and len(data.decode(encoding)) == len(text)
