"""A prepared folder: train.tok1 with its index, its tokenizer, and the record of how it was made."""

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
from typing import Any, BinaryIO

import numpy as np

from tunebook.text import tok1
from tunebook.text.prepare.jobs import Job, Result
from tunebook.text.prepare.listing import Listing
from tunebook.text.prepare.reading import NO_TEXT, PARTLY_READ, UNREADABLE
from tunebook.utils import files
from tunebook.utils.manifest import read_manifest

FORMAT = 1
SAMPLES, INDEX, PROBLEMS = "train.tok1", "train.index", "problems.jsonl"
MANIFEST, TOKENIZER, REPORT, SCRATCH = "prepared_text.json", "tokenizer", "data_report.json", ".preparing"
SAVE_SECONDS = 2.0
_SPANS_KEY = "stretches"  # in state.json
_EMPTY_SIZES = {SAMPLES: tok1.HEADER.size, INDEX: tok1.INDEX_HEADER.size, PROBLEMS: 0}
_NAMED = 1000  # files of each kind of problem in the report; PROBLEMS has them all
_PROBLEMS = {UNREADABLE: "could not be read", PARTLY_READ: "could be read only in part", NO_TEXT: "had no text"}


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
    """Writes the samples, the index and the list of problems. Its saved state never runs ahead of the disk, so a kill
    loses a few seconds at most."""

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


@dataclass
class Manifest:
    """What a prepared folder was made from."""

    inputs: str
    settings: dict[str, Any]
    tokenizer: str
    checksum: int
    report: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            summarize(self.report, None, "")  # which reads all that is ever needed of it
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError("its report is incomplete") from error


def find_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST).is_file():
        return None
    return read_manifest(folder / MANIFEST, Manifest, version=FORMAT, advice=f"Delete {folder}, and prepare it again.")


def build_report(listing: Listing, state: State, problems: Path) -> dict[str, Any]:
    counts, walk = state.counts, listing.walk
    named: dict[str, dict[str, str]] = collections.defaultdict(dict)
    with problems.open("rb") as lines:
        for problem in map(json.loads, lines):
            if len(named[problem["kind"]]) < _NAMED:
                named[problem["kind"]][problem["file"]] = problem["cause"]
    by_folder: collections.Counter[str] = collections.Counter()
    for (folder, _), cursor in zip(listing.groups, state.cursors, strict=True):
        by_folder[folder[0].decode(errors="replace") if folder else "."] += cursor.samples
    totals = "tokens", "texts", "documents", "files_read", "bytes_read", "short_texts", "damaged_texts"
    return {
        "corpus": str(walk.corpus),
        "kept": counts["samples"],
        "files": walk.files,
        "bytes": walk.size,
        **{name: counts[name] for name in (*totals, "unknown_tokens")},
        "capped": any(cursor.file in files for (_, files), cursor in zip(listing.groups, state.cursors, strict=True)),
        "samples_by_folder": dict(by_folder) if len(listing.groups) > 1 else {},
        "encodings": {key.partition(":")[2]: n for key, n in sorted(counts.items()) if key.startswith("encoding:")},
        "other_files": dict(sorted(walk.other_files.items())),
        "dropped_counts": {kind: counts[kind] for kind in named},
        "dropped": {kind: list(files) for kind, files in named.items()},
        "causes": {name: cause for files in named.values() for name, cause in files.items()},
    }


def summarize(report: dict[str, Any], folder: Path | None, prefix: str) -> str:
    """Put a report into words. `prefix` starts the flags' names, and `folder` holds the full list of problems."""
    lines = [
        f"{report['corpus']}: {report['kept']:,} samples, {report['tokens']:,} tokens, "
        f"from {report['files_read']:,} of {report['files']:,} files"
    ]
    if report["capped"]:
        lines.append(f"  {prefix}max-samples was reached; the folders have equal shares, as far as they fill them")
    if set(report["encodings"]) - {"utf-8", "utf-8-sig"}:
        lines.append(f"  encodings: {_tally(report['encodings'])}; if one is wrong, set {prefix}encoding")
    if report["short_texts"]:
        lines.append(f"  {report['short_texts']:,} text(s) left out as shorter than {prefix}min-text-len")
    if report["damaged_texts"]:
        lines.append(f"  {report['damaged_texts']:,} text(s) left out as damaged")
    if report["other_files"]:
        lines.append(f"  files of other kinds, not read: {_tally(report['other_files'])}")
    if report["unknown_tokens"]:
        lines.append(f"  {report['unknown_tokens']:,} token(s) stand for characters that the tokenizer lacks")
    for kind, names in report["dropped"].items():
        lines.append(f"  {report['dropped_counts'][kind]:,} file(s) {_PROBLEMS[kind]}:")
        lines += [f"    {name}: {report['causes'][name]}" for name in names[:5]]
    causes = " ".join(report["causes"].values())
    if "bytes that are not" in causes:
        lines.append(f"  {prefix}encoding names the encoding; with utf-8, a bad byte costs only its own text")
    if "key or column" in causes or "no column" in causes:
        lines.append(f"  {prefix}text-fields names the keys or columns that hold the text")
    if folder and report["dropped"]:
        lines.append(f"  {folder / PROBLEMS} lists them all")
    return "\n".join(lines).encode(errors="backslashreplace").decode()


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in collections.Counter(counts).most_common(8))
