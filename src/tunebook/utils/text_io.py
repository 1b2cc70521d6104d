"""Read text files in any encoding: the one that the user names, or the one that chardet finds."""

import codecs
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from tunebook.errors import UserError
from tunebook.utils.console import warn
from tunebook.utils.files import read_bytes

BLOCK = 1 << 20
"""The characters that a streamed file gives at a time."""
MAX_LINE = 64 << 20

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# What Notepad and Excel write on Windows in each locale, and Excel's Macintosh and MS-DOS formats.
_CODE_PAGES = ["gb18030", "cp950", "cp932", "cp949", "cp874", "mac_roman", "cp850", "cp866"]
_CODE_PAGES += [f"cp{number}" for number in range(1250, 1259)]
_BOM = "\ufeff"
_SAMPLE = 1 << 13  # chardet scores twice as many bytes
# UTF-8 with a bad byte scores 0.02 or less as a code page, unless it is in Latin script. Of real code pages only
# cp1252 scores as low, in English with a few curly quotes.
_MIN_CONFIDENCE = 0.04
_FEW_BYTES = 16  # so little GBK can be valid UTF-8 too

# Bad bytes become a lone surrogate, so that they cost the text that they are in and not the whole file.
_HANDLER, _BAD_BYTES = "tunebook.bad_bytes", "\udcff"
codecs.register_error(_HANDLER, lambda error: (_BAD_BYTES, error.end))


def open_text(file: BinaryIO, encoding: str | None = None) -> io.TextIOWrapper:
    """Wrap a seekable file as text, with `\\n` for every line end. `encoding` is for a file that is not Unicode.

    Bytes that cannot be decoded are marked for `is_damaged`.
    """
    head = file.read(_SAMPLE)
    blocks = itertools.chain([head], iter(lambda: file.read(_SAMPLE), b""))
    sample = next((block for block in blocks if not block.isascii()), head) + file.read(_SAMPLE)  # ASCII tells nothing
    file.seek(0)
    if not (name := _detect(sample, encoding)):
        raise UserError("it is not a text file. Save a workbook as .xlsx or 'CSV UTF-8'.")
    return io.TextIOWrapper(file, name, _HANDLER)


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Read a file of at most `limit` bytes, and refuse it if any of them cannot be decoded."""
    data = read_bytes(path, limit)
    try:
        stream = open_text(io.BytesIO(data), encoding)
        text = "".join(read_blocks(stream))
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


def read_blocks(stream: TextIO) -> Iterator[str]:
    """Read a text of any size in parts, without byte order marks, of which files that were joined have several."""
    while block := stream.read(BLOCK):
        yield block.replace(_BOM, "")


def decode_together(files: Sequence[bytes], origin: Path | str, encoding: str | None = None) -> list[str | None]:
    """Decode short files. A damaged one gives None.

    A sentence is too little to detect a code page by, so the files that are not Unicode go to chardet together.
    """
    names = {data: _detect(data, "ascii") for data in files}
    pooled = sorted(  # so that the files' order does not matter
        data
        for data in files
        if not data.isascii() and (names[data] == "ascii" or (names[data] == "utf-8" and len(data) <= _FEW_BYTES))
    )
    shared = encoding or _detect(b"\n".join(pooled).replace(b"\0", b""), None) or "utf-8"
    if pooled and not encoding:
        _announce(origin, shared, pooled[0].decode(shared, "replace"))
    names |= dict.fromkeys(pooled, shared)
    texts = (io.StringIO(data.decode(names[data] or "utf-8", _HANDLER), None).read() for data in files)
    return [None if is_damaged(text) else text.replace(_BOM, "") for text in texts]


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


def _detect(sample: bytes, encoding: str | None) -> str | None:
    """Ask chardet for the encoding. It tries code pages only if no `encoding` is named. None is for a binary file."""
    if sample.isascii() and 0 not in sample:  # spares most commands the tenth of a second that chardet takes to load
        return encoding or "utf-8"
    import chardet

    candidates = _UNICODE if encoding else _UNICODE + _CODE_PAGES
    found = chardet.detect(sample, include_encodings=candidates, no_match_encoding="ascii", compat_names=False)
    name = found["encoding"]
    if name is None and 0 in sample:  # None alone is no proof: "BMW" starts like a bitmap
        return None
    is_likely = name == "cp1252" or found["confidence"] >= _MIN_CONFIDENCE
    return name if is_likely and name not in (None, "ascii") else encoding or "utf-8"


def _announce(origin: Path | str, name: str, text: str) -> None:
    if name not in _UNICODE:
        first = next((index for index, letter in enumerate(text) if not letter.isascii()), 0)
        excerpt = text[max(first - 10, 0) : first + 20].replace("\n", " ")
        warn(f"{origin} is not UTF-8; reading it as {name} ({excerpt!r}). If that is wrong, set --data.encoding.")
