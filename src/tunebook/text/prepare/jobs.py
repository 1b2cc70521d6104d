"""A corpus cut into jobs, and the processes that turn each into TOK1 samples.

The cuts depend on the corpus and the settings alone, so any number of workers gives the same bytes.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tunebook.data.pool import process_pool
from tunebook.device.cpu import cores
from tunebook.text import tok1
from tunebook.text.prepare.reading import ReadStats, TextReader
from tunebook.text.tokenizers import TextTokenizer

JOB_BYTES = 1 << 18
_MAX_FILES = 1000
_STREAMED = 16  # a file of this many jobs' size is read by the main process, and its texts are handed out
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_ENTRY = struct.Struct("<HB")


@dataclass
class Job:
    """Some small files, or some texts of a large one."""

    group: int
    start: tuple[int, int]
    """The number of its first file, and of the job within that file."""
    end: tuple[int, int]
    size: int
    names: list[str] = field(default_factory=list)
    texts: list[tuple[str, int]] = field(default_factory=list)
    stats: ReadStats = field(default_factory=ReadStats)


@dataclass
class Result:
    """A job's samples and index entries, as they are stored."""

    samples: bytes
    entries: bytes
    stats: ReadStats


def cut_jobs(
    group: int, files: Iterable[tuple[int, str, int]], skip: int, job_bytes: int, reader: TextReader
) -> Iterator[Job]:
    """Cut a group's files into jobs. `skip` jobs of the first file are done already."""
    job = None
    for number, name, size in files:
        streamed = size > _STREAMED * job_bytes
        if job and (streamed or job.size >= job_bytes or len(job.names) >= _MAX_FILES):
            yield job
            job = None
        if streamed:
            yield from (part for part in _parts(group, number, name, job_bytes, reader) if part.start[1] >= skip)
        else:
            job = job or Job(group, (number, 0), (number, 0), 0)
            job.names.append(name)
            job.end, job.size = (number + 1, 0), job.size + size
        skip = 0
    if job:
        yield job


def _parts(group: int, number: int, name: str, job_bytes: int, reader: TextReader) -> Iterator[Job]:
    job, characters, position = Job(group, (number, 0), (number, 1), 0), 0, 0

    def advance(now: int) -> None:
        nonlocal position
        job.size, position = job.size + now - position, now

    reader.take_stats()  # what a file that was left half read still had there
    for text in reader.texts(name, advance):
        job.texts.append(text)
        if (characters := characters + len(text[0]) + 8) >= job_bytes:
            job.stats = reader.take_stats()
            yield job
            job, characters = Job(group, job.end, (number, job.end[1] + 1), 0), 0
    job.stats, job.end = reader.take_stats(), (number + 1, 0)
    yield job


@dataclass(frozen=True)
class Worker:
    reader: TextReader
    tokenizer: TextTokenizer
    max_seq_len: int

    def __call__(self, job: Job) -> Result:
        texts, stats = job.texts, job.stats
        if job.names:
            texts = [text for name in job.names for text in self.reader.texts(name)]
            stats = self.reader.take_stats()
        tokenizer, longest = self.tokenizer, self.max_seq_len
        before, after = ([] if id_ is None else [id_] for id_ in (tokenizer.bos_id, tokenizer.eos_id))
        unk_id = tokenizer.unk_id if getattr(tokenizer.backend.model, "unk_token", True) else None  # never, over bytes
        samples, entries, unknown = [], [], 0
        for first in range(0, len(texts), 256):
            batch = texts[first : first + 256]
            encodings = tokenizer.backend.encode_batch_fast([text for text, _ in batch], add_special_tokens=False)
            for encoding, (_, opens) in zip(encodings, batch, strict=True):
                ids = encoding.ids
                unknown += 0 if unk_id is None else ids.count(unk_id)
                ids = before + ids + after
                # Windows overlap by one token, so that each token is a target exactly once.
                for start in range(0, len(ids) - 1, longest - 1):
                    window = ids[start : start + longest]
                    samples.append(tok1.pack(window))
                    entries.append(_ENTRY.pack(len(window), tok1.WINDOW if start else opens))
        stats.counts["unknown_tokens"] += unknown
        return Result(b"".join(samples), b"".join(entries), stats)


@contextlib.contextmanager
def worker_pool(worker: Worker, processes: int) -> Iterator[Callable[[Iterable[Job]], Iterator[tuple[Job, Result]]]]:
    """Yield a function from jobs to their results, in order."""
    # Each worker is one thread. Unless this is set before the fork, the library also prints a warning in each.
    before, os.environ[_PARALLELISM] = os.environ.get(_PARALLELISM), "false"
    try:
        with process_pool(functools.partial(_run_in_thread, worker), processes, initializer=cores.spread_out) as run:
            yield run
    finally:
        del os.environ[_PARALLELISM]
        if before is not None:
            os.environ[_PARALLELISM] = before


def _run_in_thread(worker: Worker, job: Job) -> Result:
    """Run the job on a thread's own heap. On the main one, the tokenizer's many small allocations would go to the
    holes that loading it left. That is slower, and makes a worker copy pages that it could share."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(worker, job).result()
