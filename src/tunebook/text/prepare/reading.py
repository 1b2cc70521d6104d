"""The texts of one corpus file, with counts of what was left out."""

import collections
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tunebook.data import json_records
from tunebook.errors import UserError, first_line
from tunebook.text.config import Preparation
from tunebook.text.prepare.fields import Fields, read_columnar, read_csv, read_json, read_json_lines
from tunebook.text.prepare.sets import SHARD
from tunebook.text.tok1 import DOCUMENT, TEXT
from tunebook.utils.text_io import is_damaged, open_text, read_blocks

MAX_TEXT = 1 << 18
"""Characters. Tokenising takes some hundred bytes for each, so a longer text is cut into several."""
UNREADABLE, PARTLY_READ, NO_TEXT = "unreadable", "partly_read", "no_text"

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
_PROSE = (".txt", ".md")
SUFFIXES = (*_PROSE, *json_records.SUFFIXES, ".csv", ".tsv")


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


@dataclass
class ReadStats:
    """What a reader has met."""

    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    """The kind, the file and the cause."""


class TextReader:
    """Reads the files of one corpus."""

    def __init__(self, root: str, settings: Preparation) -> None:
        self.root, self.encoding, self.shortest = root, settings.encoding, max(1, settings.min_text_len)
        self.fields = Fields.from_names(settings.text_fields)
        self.stats = ReadStats()

    def take_stats(self) -> ReadStats:
        """Return the counts and problems since the last call, and start anew."""
        stats, self.stats = self.stats, ReadStats()
        return stats

    def texts(self, name: str, on_block: Callable[[int], None] | None = None) -> Iterator[tuple[str, int]]:
        """Yield each text, with what it opens. A file of prose is one document; elsewhere each record is."""
        faults: list[str] = []
        found = kept = 0

        def on_fault(cause: str) -> None:
            self.stats.counts["damaged_texts"] += 1
            if not faults:
                faults.append(cause)

        try:
            with open(os.path.join(self.root, name), "rb") as file:  # noqa: PTH118, PTH123 (pathlib is slow per file)
                suffix, encoding = suffix_of(name), "utf-8"
                documents: Iterable[Iterable[str]]
                if suffix == SHARD:
                    documents = read_columnar(Path(self.root, name), self.fields)
                    if on_block:
                        on_block(file.seek(0, os.SEEK_END))
                else:
                    stream = open_text(file, self.encoding)
                    encoding, blocks = stream.encoding, read_blocks(stream)
                    if on_block:
                        blocks = (on_block(file.tell()) or block for block in blocks)
                    documents = self._documents(suffix, blocks, on_fault)
                self.stats.counts[f"encoding:{encoding}"] += 1
                for document in documents:
                    opens = DOCUMENT
                    if document == []:  # a row whose text is missing
                        self.stats.counts["short_texts"] += 1
                    for text in document:
                        found += 1
                        if len(text := text.strip()) < self.shortest:
                            self.stats.counts["short_texts"] += bool(text)
                            found -= not text
                        elif is_damaged(text):
                            on_fault(f"text {found} has bytes that are not {encoding} text")
                        else:
                            for piece in _pieces(text) if len(text) > MAX_TEXT else (text,):
                                yield piece, opens
                                opens, kept = TEXT, kept + 1
        except (OSError, UserError, UnicodeError) as error:
            faults.insert(0, getattr(error, "strerror", None) or first_line(error))
        self.stats.counts["files_read"] += 1
        if faults:
            self.stats.problems.append((PARTLY_READ if kept else UNREADABLE, name, faults[0]))
        elif not found:
            cause = (
                "it is empty" if suffix_of(name) in (*_PROSE, SHARD) else "it has no text under a known key or column"
            )
            self.stats.problems.append((NO_TEXT, name, cause))

    def _documents(
        self, suffix: str, blocks: Iterator[str], on_fault: Callable[[str], None]
    ) -> Iterable[Iterable[str]]:
        if suffix == ".json":
            return read_json(blocks, self.fields)
        if suffix in json_records.SUFFIXES:
            return read_json_lines(blocks, self.fields, on_fault)
        if suffix in (".csv", ".tsv"):
            return read_csv(blocks, self.fields, "," if suffix == ".csv" else "\t")
        return [_paragraphs(blocks)]


def _paragraphs(blocks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *whole, rest = _BLANK_LINE.split(rest + block)
        yield from whole
        if len(rest) > 2 * MAX_TEXT:  # the last two pieces stay, so that no scrap is left that would count as short
            *whole, before, last = _pieces(rest)
            yield from whole
            rest = before + last
    yield rest


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text after a line if there is one, else after a sentence or a word."""
    start = 0
    while len(text) - start > MAX_TEXT:
        cuts = (text.rfind(mark, start + MAX_TEXT // 2, start + MAX_TEXT) + 1 for mark in "\n。 ")
        end = next(filter(None, cuts), start + MAX_TEXT)
        yield text[start:end]
        start = end
    yield text[start:]
