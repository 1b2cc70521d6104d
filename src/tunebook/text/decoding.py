"""A corpus file of any size and encoding, as blocks of text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from tunebook import codepages
from tunebook.encoding import unicode_encoding
from tunebook.errors import UserError

BLOCK = 1 << 20

# Bad bytes become a lone surrogate, so that they cost the text that they are in and not the whole file.
_MARK_BAD_BYTES = "tunebook.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))
_BINARY = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff")
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")
# The commonest Chinese characters whose bytes are rare in the other East Asian code pages.
_COMMON_CHINESE = re.compile("[，的一是在有我他这中上为以要时也子之说生用于下自文无行所作天]")


def decode(file: BinaryIO, encoding: str | None) -> tuple[str, Iterator[str]]:
    """The file's encoding, and its text with `\\n` for every line end. `encoding` is for a file that is not Unicode."""
    head = file.read(BLOCK)
    if head.startswith(_BINARY):
        raise UserError("it is a workbook, an archive, a PDF or an image, not text")
    name = _identify(head, file, encoding)
    return name, _blocks(head, file, name)


def is_damaged(text: str) -> bool:
    try:
        return 0 in text.encode()
    except UnicodeEncodeError:
        return True


def _identify(head: bytes, file: BinaryIO, encoding: str | None) -> str:
    sample = head
    if len(head) == BLOCK:
        while len(sample) == BLOCK and sample.isascii() and b"\0" not in sample[:4096]:  # which tells nothing yet
            sample = file.read(BLOCK)
        if sample is not head:
            sample += file.readline(BLOCK)
        elif b"\0" not in head[:4096]:  # end on a whole character
            sample = head[: head.rfind(b"\n") + 1] or head
        elif head[-1] & 0xFC == 0xD8 or head[-2] & 0xFC == 0xD8:
            sample = head[:-2]
        file.seek(BLOCK)
    if name := unicode_encoding(sample):
        return name
    if _is_damaged_utf8(sample):
        return "utf-8"
    if encoding:
        return encoding
    if b"\0" in sample:
        raise UserError("it is not a text file")
    if _is_plainly_chinese(sample[: 1 << 14]):  # a detector costs more than tokenising a small file
        return "gb18030"
    name, readings = codepages.identify(sample)
    if not name:
        raise UserError(f"it is not UTF-8, and its encoding is in doubt.{readings}")
    return name


def _is_damaged_utf8(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return 10 * text.count("\ufffd") < len(text) - len(text.encode("ascii", "ignore"))


def _is_plainly_chinese(data: bytes) -> bool:
    text = data.decode("gb18030", "replace")
    wide = len(text) - len(text.encode("ascii", "ignore"))
    common = len(_COMMON_CHINESE.findall(text))
    return common >= max(3, wide / 16) and text.count("\ufffd") <= wide / 200


def _blocks(block: bytes, file: BinaryIO, encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(_MARK_BAD_BYTES), translate=True)
    first = True
    while True:
        last = len(block) < BLOCK
        text = decoder.decode(block, last).replace("\ufeff", "")
        if first and len(_CONTROL.findall(text, 0, 512)) > 2 + min(len(text), 512) / 32:
            raise UserError("it is not a text file")
        yield text.removesuffix("\x1a") if last else text
        if last:
            return
        block, first = file.read(BLOCK), False


def lines(blocks: Iterator[str], limit: int) -> Iterator[str]:
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        if whole:
            whole[0], pending = "".join([*pending, whole[0]]), []
            yield from whole
        pending.append(rest)
        if sum(map(len, pending)) > limit:
            raise UserError(f"it has a line of more than {limit:,} characters")
    yield "".join(pending)
