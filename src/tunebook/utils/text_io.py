"""Read text files in any encoding: the one that the user names, or the one that chardet finds."""

import codecs
import functools
import io
import itertools
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from tunebook.errors import UserError
from tunebook.utils.console import warn

BLOCK = 1 << 20
"""The characters that a streamed file gives at a time."""
MAX_LINE = 64 << 20

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# What Notepad and Excel write on Windows in each locale, and Excel's Macintosh and MS-DOS formats.
_CODE_PAGES = ["gb18030", "cp950", "cp932", "cp949", "cp874", "mac_roman", "cp850", "cp866"]
_CODE_PAGES += [f"cp{number}" for number in range(1250, 1259)]
_SAMPLE = 1 << 13  # chardet scores twice as many bytes
# UTF-8 with a bad byte scores 0.02 or less as a code page, unless it is in Latin script. Of real code pages only
# cp1252 scores as low, in English with a few curly quotes.
_MIN_CONFIDENCE = 0.04
_FEW_BYTES = 16  # so little GBK can be valid UTF-8 too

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
        text = _without_boms(stream.read())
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
    """Read a text of any size in parts."""
    while block := stream.read(BLOCK):
        yield _without_boms(block)


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Turn the parts of a text into its lines, without their line ends."""
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            whole[0], pending = "".join([*pending, whole[0]]), []
            yield from whole
        pending.append(rest)
        if sum(map(len, pending)) > MAX_LINE:
            raise UserError(f"it has a line of more than {MAX_LINE:,} characters")
    yield "".join(pending)


def decode_together(files: Sequence[bytes], origin: Path | str, encoding: str | None = None) -> list[str | None]:
    """Decode short files. A damaged one gives None.

    A sentence is too little to detect a code page by, so the files that are not Unicode go to chardet together.
    """
    names = [_ask_chardet(data, _UNICODE) or "utf-8" for data in files]
    pooled = [
        index
        for index, (data, name) in enumerate(zip(files, names, strict=True))
        if not data.isascii() and (name == "ascii" or (name == "utf-8" and len(data) <= _FEW_BYTES))
    ]
    sample = b"\n".join(sorted(files[index] for index in pooled))  # so that the files' order does not matter
    shared = encoding or _detect(io.BytesIO(sample.replace(b"\0", b"")), None)
    for index in pooled:
        names[index] = shared
    texts = [io.StringIO(data.decode(name, _MARK), None).read() for data, name in zip(files, names, strict=True)]
    if pooled and not encoding:
        _announce(origin, shared, texts[pooled[0]])
    return [None if is_damaged(text) else _without_boms(text) for text in texts]


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file of at most `limit` bytes, or explain why not."""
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
    head = file.read(_SAMPLE)
    blocks = itertools.chain([head], iter(functools.partial(file.read, _SAMPLE), b""))
    sample = next((block for block in blocks if not block.isascii()), head) + file.read(_SAMPLE)
    file.seek(0)
    name = _ask_chardet(sample, _UNICODE if encoding else _UNICODE + _CODE_PAGES)
    if name is None and b"\0" in sample:  # None alone is no proof: "BMW" starts like a bitmap
        raise UserError("it is not a text file. Save a workbook as 'CSV UTF-8'.")
    return name if name and name != "ascii" else encoding or "utf-8"


def _ask_chardet(sample: bytes, candidates: list[str]) -> str | None:
    """Return the likeliest of the candidates, `ascii` if none fits, or None for a binary file."""
    if sample.isascii() and 0 not in sample:  # spares most commands the tenth of a second that chardet takes to load
        return "ascii"
    import chardet

    found = chardet.detect(sample, include_encodings=candidates, no_match_encoding="ascii", compat_names=False)
    return found["encoding"] if found["confidence"] >= _MIN_CONFIDENCE or found["encoding"] == "cp1252" else "ascii"


def _without_boms(text: str) -> str:
    """Drop the byte order marks, of which files that were joined have several."""
    return text.replace("\ufeff", "")


def _announce(origin: Path | str, name: str, text: str) -> None:
    if name not in _UNICODE:
        first = next((index for index, letter in enumerate(text) if not letter.isascii()), 0)
        excerpt = text[max(first - 10, 0) : first + 20].replace("\n", " ")
        warn(f"{origin} is not UTF-8; reading it as {name} ({excerpt!r}). If that is wrong, set --data.encoding.")
