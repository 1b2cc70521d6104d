"""A TOK1 file in the making. Its saved state never runs ahead of the disk, so a kill loses a few seconds at most."""

import collections
import contextlib
import dataclasses
import json
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tunebook.text import tok1
from tunebook.text.prepare.jobs import Job, Result
from tunebook.utils import files

SAMPLES, INDEX, PROBLEMS = "train.tok1", "train.index", "problems.jsonl"
SAVE_SECONDS = 2.0
_SPANS_KEY = "stretches"  # in state.json
_EMPTY_SIZES = {SAMPLES: tok1.HEADER.size, INDEX: tok1.INDEX_HEADER.size, PROBLEMS: 0}


@dataclass
class Cursor:
    """How far a group of files has been read."""

    file: int
    job: int = 0
    taken: int = 0
    """Samples of that job which are written already."""
    samples: int = 0


@dataclass
class State:
    """All that is needed to resume the writing."""

    key: str
    cursors: list[Cursor]
    shares: list[int] = field(default_factory=list)
    """The samples that each group is to reach in this round."""
    spans: list[list[int]] = field(default_factory=list)
    """The file so far, as runs from one group: the group, its bytes and its samples."""
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    checksum: int = 0
    sizes: dict[str, int] = field(default_factory=_EMPTY_SIZES.copy)


class Tok1Writer:
    """The samples, the index and the list of problems of a prepared folder, while they are written."""

    def __init__(self, folder: Path, fresh: State, stack: contextlib.ExitStack) -> None:
        """Resume from the state in `folder` if that has the key of `fresh`."""
        self.folder, self.state = folder, _saved_state(folder, fresh.key) or fresh
        if self.state is fresh:
            (folder / "state.json").unlink(missing_ok=True)
        self._files = {}
        for name, size in self.state.sizes.items():
            self._files[name] = stack.enter_context(self._path(name).open("w+b" if self.state is fresh else "r+b"))
            self._files[name].truncate(size)
            self._files[name].seek(size)
        self._due = time.monotonic() + SAVE_SECONDS

    def add(self, job: Job, result: Result, limit: int) -> None:
        """Write the job's next samples, up to `limit` of them."""
        state, cursor = self.state, self.state.cursors[job.group]
        entries = np.frombuffer(result.entries, tok1.ENTRY)
        before, chosen = entries[: cursor.taken], entries[cursor.taken : cursor.taken + limit]
        start, tokens = 2 * len(before) + 4 * int(before["length"].sum()), int(chosen["length"].sum())
        data = memoryview(result.samples)[start : start + 2 * len(chosen) + 4 * tokens]
        self._files[SAMPLES].write(data)
        self._files[INDEX].write(chosen.tobytes())
        state.checksum = zlib.crc32(data, state.checksum)
        if not cursor.taken:
            state.counts.update(result.stats.counts, bytes_read=job.size)
            for kind, name, cause in result.stats.problems:
                state.counts[kind] += 1
                line = json.dumps({"kind": kind, "file": name, "cause": cause}, ensure_ascii=False)
                self._files[PROBLEMS].write(f"{line}\n".encode(errors="backslashreplace"))
        _, texts, documents = np.bincount(chosen["opens"], minlength=3).tolist()
        state.counts.update(samples=len(chosen), tokens=tokens, texts=texts + documents, documents=documents)
        if not state.spans or state.spans[-1][0] != job.group:
            state.spans.append([job.group, 0, 0])
        state.spans[-1][1] += len(data)
        state.spans[-1][2] += len(chosen)
        cursor.samples, cursor.taken = cursor.samples + len(chosen), cursor.taken + len(chosen)
        if cursor.taken == len(entries):
            (cursor.file, cursor.job), cursor.taken = job.end, 0
        if time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        """Flush the files, and then record how far they go."""
        began = time.monotonic()
        for name, file in self._files.items():
            _flush(file)
            self.state.sizes[name] = file.tell()
        cursors = [dataclasses.astuple(cursor) for cursor in self.state.cursors]
        values = vars(self.state) | {"cursors": cursors}
        values[_SPANS_KEY] = values.pop("spans")
        files.write_text(self.folder / "state.json", json.dumps(values))
        now = time.monotonic()
        self._due = now + max(SAVE_SECONDS, min(20 * (now - began), 30 * SAVE_SECONDS))

    def finish(self, vocab_size: int, max_seq_len: int) -> tuple[dict[str, Path], int]:
        """Complete the files. Return them by their final names, and the samples' checksum."""
        self.save()
        paths, checksum = {name: self._path(name) for name in (PROBLEMS, INDEX, SAMPLES)}, self.state.checksum
        if (groups := [span[0] for span in self.state.spans]) != sorted(groups):
            # A cap's later rounds came back to some folders. Each folder, and so each document, becomes one piece.
            spans, checksum = np.array(self.state.spans), 0
            for name, sizes in (SAMPLES, spans[:, 1]), (INDEX, spans[:, 2] * tok1.ENTRY.itemsize):
                paths[name] = self._path(f"{name}.sorted")
                with paths[name].open("wb") as target:
                    target.write(bytes(_EMPTY_SIZES[name]))
                    for block in self._in_order(name, sizes, spans[:, 0].argsort(kind="stable")):
                        target.write(block)
                        checksum = zlib.crc32(block, checksum) if name == SAMPLES else checksum
        with paths[SAMPLES].open("r+b") as samples, paths[INDEX].open("r+b") as index:
            samples.write(tok1.header(vocab_size, max_seq_len, self.state.counts["samples"]))
            _flush(samples)
            index.write(tok1.index_header(samples, checksum, vocab_size - 1))
            _flush(index)
        return paths, checksum

    def _in_order(self, name: str, sizes: np.ndarray, order: np.ndarray) -> Iterator[bytes]:
        ends = _EMPTY_SIZES[name] + sizes.cumsum()
        for size, end in zip(sizes[order].tolist(), ends[order].tolist(), strict=True):
            for start in range(end - size, end, 1 << 22):
                yield os.pread(self._files[name].fileno(), min(1 << 22, end - start), start)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.part"


def _saved_state(folder: Path, key: str) -> State | None:
    try:
        values = dict(json.loads((folder / "state.json").read_text()))
        state = State(spans=values.pop(_SPANS_KEY), **values)
        if state.key != key or any((folder / f"{name}.part").stat().st_size < n for name, n in state.sizes.items()):
            return None
    except (OSError, ValueError, TypeError, KeyError):
        return None
    state.cursors = [Cursor(*values) for values in state.cursors]  # type: ignore[misc]
    state.counts = collections.Counter(state.counts)
    return state


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
