"""The files of a corpus in a fixed order. The list lives on disk, so that millions of files take no memory."""

import collections
import contextlib
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from tunebook.errors import UserError
from tunebook.text.prepare.reading import SUFFIXES, suffix_of
from tunebook.text.prepare.sets import SHARD
from tunebook.utils import console
from tunebook.utils.outputs import is_output

_READ = (*SUFFIXES, SHARD)
_MAX_GROUPS = 10_000
_MAX_DEPTH = 200


@dataclass
class CorpusWalk:
    """One walk through a corpus. It follows links, and passes over hidden files and tunebook's own output."""

    corpus: Path
    files: int = 0
    size: int = 0
    digest: int = 0
    """A hash of every file's name, size and times, in any order."""
    other_files: collections.Counter[str] = field(default_factory=collections.Counter)
    folders_by_depth: collections.Counter[int] = field(default_factory=collections.Counter)

    @property
    def root(self) -> str:
        return str(self.corpus if self.corpus.is_dir() else self.corpus.parent)

    def entries(self) -> Iterator[tuple[bytes, bytes, int]]:
        """Yield each file's folder, name and size. What cannot be looked at is listed too; reading it tells why."""
        alone = [] if self.corpus.is_dir() else [("", self.corpus.name, self.corpus.stat())]
        found = alone or self._scan_folder("", (self.corpus.stat(),))
        for folder, name, status in console.progress("Listing", None, " files", iterable=found, delay=2):
            size, times = (status.st_size, (status.st_mtime_ns, status.st_ctime_ns)) if status else (0, ())
            self.digest ^= xxhash.xxh3_128_intdigest(os.fsencode(f"{folder}{name}\0{size}{times}"))
            self.files, self.size = self.files + 1, self.size + size
            yield os.fsencode(folder), os.fsencode(name), size

    def _scan_folder(
        self, folder: str, above: tuple[os.stat_result, ...]
    ) -> Iterator[tuple[str, str, os.stat_result | None]]:
        self.folders_by_depth[len(above) - 1] += 1
        if len(above) > _MAX_DEPTH:
            raise UserError(f"{self.corpus} has folders nested more than {_MAX_DEPTH} deep")
        try:
            with os.scandir(f"{self.corpus}/{folder}") as entries:
                for entry in entries:
                    name = entry.name
                    if name.startswith((".", "~$")) or name == "__MACOSX" or is_output(entry):
                        continue
                    try:
                        if entry.is_dir():
                            status = entry.stat()
                            if not any(os.path.samestat(status, s) for s in above):
                                yield from self._scan_folder(f"{folder}{name}/", (*above, status))
                        elif (suffix := suffix_of(name)) in _READ and (status := entry.stat()) and entry.is_file():
                            yield folder, name, status
                        else:
                            known = suffix in self.other_files or len(self.other_files) < 100
                            self.other_files[suffix if suffix and known else "other"] += 1
                    except OSError:
                        yield folder, name, None
        except OSError:
            yield folder, "", None


def digest_of(corpus: Path) -> int:
    walk = CorpusWalk(corpus)
    collections.deque(walk.entries(), maxlen=0)
    return walk.digest


def check_corpus(corpus: Path) -> None:
    """Refuse a path that holds no text files, and look no further than the first."""
    if not corpus.exists():
        raise UserError(f"{corpus} does not exist")
    if not corpus.is_dir() and not (corpus.is_file() and suffix_of(corpus.name) in SUFFIXES):
        raise UserError(f"{corpus} is not a folder of text, nor a {', '.join(SUFFIXES)} file")
    walk = CorpusWalk(corpus)
    if not any(walk.entries()):
        others = ", ".join(f"{n:,} {suffix}" for suffix, n in walk.other_files.most_common(5))
        raise UserError(f"{corpus} has no {', '.join(SUFFIXES)} files" + (others and f", only {others}"))


class Listing:
    """The files by folder and name, in groups that share a sample cap.

    With `by_folder` each folder is a group. If there are too many, the deepest join the folder above them, and their
    files are taken in a fixed random order. Without it there is one group.
    """

    def __init__(self, corpus: Path, database: sqlite3.Connection, by_folder: bool) -> None:
        self.walk = walk = CorpusWalk(corpus)
        self._database, run = database, database.execute
        for setting in "journal_mode = OFF", "synchronous = OFF":
            run(f"PRAGMA {setting}")
        run("CREATE TABLE found (folder, name, size)")
        database.executemany("INSERT INTO found VALUES (?, ?, ?)", walk.entries())
        depths, depth = walk.folders_by_depth, 0
        while depth + 1 in depths and sum(depths[above] for above in range(depth + 2)) <= _MAX_GROUPS:
            depth += 1
        database.create_function("head", 1, lambda folder: b"/".join([*folder.split(b"/")[:-1][:depth], b""]))
        database.create_function("mixed", 2, lambda folder, name: xxhash.xxh32_intdigest(folder + name))
        group = "head(folder)" if by_folder else "x''"
        order = "1, mixed(folder, name), folder, name" if by_folder and depth + 1 in depths else "folder, name"
        run(f"CREATE TABLE files AS SELECT {group} AS part, folder, name, size FROM found ORDER BY {order}")
        parts = run("SELECT part, min(rowid), max(rowid) FROM files GROUP BY part ORDER BY 2")
        self.groups = [(tuple(part.split(b"/")[:-1]), range(first, last + 1)) for part, first, last in parts]
        """Each one's folder, and its files' numbers."""

    def files(self, numbers: range) -> Iterator[tuple[int, str, int]]:
        """Yield each file's number, its path below the root, and its size."""
        query = "SELECT rowid, folder, name, size FROM files WHERE rowid >= ? AND rowid < ? ORDER BY rowid"
        for number, folder, name, size in self._database.execute(query, (numbers.start, numbers.stop)):
            yield number, os.fsdecode(folder + name), size


@contextlib.contextmanager
def list_files(corpus: Path, scratch: Path, by_folder: bool) -> Iterator[Listing]:
    (path := scratch / "files.sqlite").unlink(missing_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            yield Listing(corpus, database, by_folder)
    except sqlite3.Error as error:
        raise UserError(f"cannot write the list of files in {scratch} or the temporary folder: {error}") from error


def fair_shares(total: int, folders: list[tuple[bytes, ...]], limits: list[int | None]) -> list[int]:
    """Share `total` equally at each level of the tree, and pass on what a folder with a limit cannot take."""
    shares = [0] * len(folders)

    def capacity(members: list[int]) -> int:
        return sum(total if (limit := limits[member]) is None else limit for member in members)

    def distribute(amount: int, members: list[int], depth: int) -> None:
        if len(members) == 1:
            shares[members[0]] = amount
            return
        branches = collections.defaultdict(list)
        for member in members:
            branches[folders[member][depth : depth + 1]].append(member)
        for done, branch in enumerate(sorted(branches.values(), key=lambda branch: min(capacity(branch), amount))):
            share = min(capacity(branch), amount // (len(branches) - done))
            distribute(share, branch, depth + 1)
            amount -= share

    everyone = list(range(len(folders)))
    distribute(min(total, capacity(everyone)), everyone, 0)
    return shares
