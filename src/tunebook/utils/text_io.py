"""Read text files in any encoding: the one that the user names, or the one that chardet finds."""

import codecs
import functools
import io
import itertools
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from tunebook.errors import UserError
from tunebook.utils.console import warn

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# What Notepad and Excel write on Windows in each locale, and Excel's Macintosh and MS-DOS formats.
_CODE_PAGES = ["gb18030", "cp950", "cp932", "cp949", "cp874", "mac_roman", "cp850", "cp866"]
_CODE_PAGES += [f"cp{number}" for number in range(1250, 1259)]
_BLOCK = 1 << 13  # chardet scores twice as many bytes

# Bad bytes become a lone surrogate, so that they cost the text that they are in and not the whole file.
_MARK, _BAD_BYTES = "tunebook.mark", "\udcff"
codecs.register_error(_MARK, lambda error: (_BAD_BYTES, error.end))


def open_text(file: BinaryIO, encoding: str | None = None) -> io.TextIOWrapper:
    """Wrap a seekable file as text, with `\\n` for every line end. `encoding` is for a file that is not Unicode.

    Bytes that cannot be decoded are marked for `is_damaged`.
    """
    return io.TextIOWrapper(file, _detect(file, encoding), _MARK)


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Read a file of at most `limit` bytes, and refuse it if any of them cannot be decoded."""
    data = read_bytes(path, limit)
    try:
        stream = open_text(io.BytesIO(data), encoding)
        text = _without_marks(stream.read())
    except (UserError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if places := [place for place in map(text.find, ("\0", _BAD_BYTES)) if place >= 0]:
        line = text.count("\n", 0, min(places)) + 1
        raise UserError(
            f"{path}, line {line}: this is not {stream.encoding} text. Save the file as UTF-8, or set --data.encoding."
        )
    if not encoding:
        _announce(path, stream.encoding, text)
    return text


def decode_together(files: Sequence[bytes], origin: Path | str, encoding: str | None = None) -> list[str | None]:
    """Decode short files in one encoding, as a sentence is too little to detect it by. A damaged file gives None."""
    try:
        # Sorted, so that the files' order does not matter. Two bytes between them keep UTF-16 aligned.
        name = encoding or _detect(io.BytesIO(b"\n\n".join(sorted(files, key=lambda data: (-len(data), data)))), None)
        texts = [_without_marks(io.TextIOWrapper(io.BytesIO(data), name, _MARK).read()) for data in files]
    except (UserError, UnicodeError) as error:
        raise UserError(f"cannot read the text files in {origin}: {error}") from None
    if not encoding:
        _announce(origin, name, next((text for text in texts if not text.isascii()), ""))
    return [None if is_damaged(text) else text for text in texts]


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


def is_damaged(text: str) -> bool:
    """Tell whether a text holds a zero byte, or a lone surrogate such as the mark of bad bytes."""
    try:
        return 0 in text.encode()
    except UnicodeEncodeError:
        return True


def is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def _detect(file: BinaryIO, encoding: str | None) -> str:
    """Ask chardet about the first part of the file that is not ASCII, and rewind the file."""
    import chardet

    head = file.read(_BLOCK)
    blocks = itertools.chain([head], iter(functools.partial(file.read, _BLOCK), b""))
    sample = next((block for block in blocks if not block.isascii()), head) + file.read(_BLOCK)
    file.seek(0)
    candidates = _UNICODE if encoding else _UNICODE + _CODE_PAGES
    found = chardet.detect(sample, include_encodings=candidates, no_match_encoding="ascii", compat_names=False)
    name = found["encoding"]
    if name is None and b"\0" in sample:  # None alone is no proof: "BMW" starts like a bitmap
        raise UserError("it is not a text file. Save a workbook as 'CSV UTF-8'.")
    return name if name and name != "ascii" else encoding or "utf-8"


def _without_marks(text: str) -> str:
    """Drop the byte order marks of files that were joined, and the Ctrl-Z that ends a DOS file."""
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _announce(origin: Path | str, name: str, text: str) -> None:
    if name not in _UNICODE:
        first = next((index for index, letter in enumerate(text) if not letter.isascii()), 0)
        excerpt = text[max(first - 10, 0) : first + 20].replace("\n", " ")
        warn(f"{origin} is not UTF-8; reading it as {name} ({excerpt!r}). If that is wrong, set --data.encoding.")
