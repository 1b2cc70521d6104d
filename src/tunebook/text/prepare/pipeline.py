"""From a corpus to a prepared folder: once, in parallel, and from where a killed run stopped."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook.data.cache import hash_key
from tunebook.device.runtime import available_cores
from tunebook.errors import UserError
from tunebook.text import tok1
from tunebook.text.config import Preparation
from tunebook.text.prepare import jobs
from tunebook.text.prepare.folder import (
    FORMAT,
    INDEX,
    MANIFEST,
    PROBLEMS,
    REPORT,
    SAMPLES,
    SCRATCH,
    TOKENIZER,
    Cursor,
    State,
    Tok1Writer,
    build_report,
    find_manifest,
    summarize,
)
from tunebook.text.prepare.listing import Listing, check_corpus, digest_of, fair_shares, list_files
from tunebook.text.prepare.reading import TextReader
from tunebook.text.tokenizers import TextTokenizer, open_tokenizer
from tunebook.utils import console, files

TRAINING_CHARACTERS = 20_000_000
"""How much text a new tokenizer learns from."""
_NO_CAP = 1 << 62


def prepare(corpus: Path, output: Path, tokenizer: TextTokenizer, settings: Preparation, prefix: str = "--") -> bool:
    """Make `output` hold the corpus as it is now. Return False if it did already.

    Any number of processes may call this at once: one works, and the others wait on a file lock, with no time limit.
    """
    check_folders(corpus, output)
    wanted = {"settings": settings.sample_settings(), "tokenizer": tokenizer.fingerprint}
    if _is_current(corpus, output, wanted):
        return False
    with contextlib.ExitStack() as stack:
        if not stack.enter_context(files.locked(output / ".lock", wait=False)):
            console.log_info(f"Waiting for another process, which is preparing {output}")
            stack.enter_context(files.locked(output / ".lock"))
        if _is_current(corpus, output, wanted):  # another may have finished since, even if the lock was free
            return False
        scratch = output / SCRATCH
        try:
            scratch.mkdir(exist_ok=True)
            files.remove_leftovers(output)
            listing = stack.enter_context(list_files(corpus, scratch, settings.max_samples is not None))
            manifest = {"format": FORMAT, "inputs": f"{listing.walk.digest:x}", **wanted}
            fresh = State(hash_key(manifest, jobs.JOB_BYTES), [Cursor(numbers.start) for _, numbers in listing.groups])
            writer = Tok1Writer(scratch, fresh, stack)
            if writer.state is not fresh:
                console.log_info(f"Resuming after {writer.state.counts['samples']:,} samples")
            _write_samples(writer, listing, tokenizer, settings)
            paths, checksum = writer.finish(tokenizer.vocab_size, settings.max_seq_len)
            report = build_report(listing, writer.state, paths[PROBLEMS])
            if not report["kept"]:
                raise UserError(f"there is no text to train on in {summarize(report, None, prefix)}")
            _publish(output, paths, tokenizer, manifest | {"checksum": checksum, "report": report})
        except OSError as error:
            raise UserError(f"cannot write {output}: {error.strerror or error}. The same command resumes.") from error
        files.discard(scratch)
    return True


def check_folders(corpus: Path, output: Path) -> None:
    """Refuse an output that would replace or join the user's own files."""
    check_corpus(corpus)
    if output.exists() and not output.is_dir():
        raise UserError(f"the output {output} is a file, not a folder")
    if output.resolve() == corpus.resolve():
        raise UserError(f"the output {output} is the corpus itself: choose another folder")
    if not (output / MANIFEST).exists() and not (output / SCRATCH).exists():
        for name in SAMPLES, INDEX, PROBLEMS, TOKENIZER, REPORT:
            if (output / name).exists():
                raise UserError(f"{output / name} was not written by this command: move it, or choose another folder")
        if output.resolve().is_relative_to(corpus.resolve()) and any(output.glob("[!.]*")):
            raise UserError(f"the output {output} is a part of the corpus: choose another folder")


def _is_current(corpus: Path, output: Path, wanted: dict[str, Any]) -> bool:
    manifest = find_manifest(output)
    if not manifest or any(getattr(manifest, key) != value for key, value in wanted.items()):
        return False
    try:
        whole = (output / INDEX).exists() and tok1.Reader(output / SAMPLES).checksum == manifest.checksum
    except UserError:
        return False
    whole = whole and (output / TOKENIZER / "tokenizer.json").exists()
    return whole and manifest.inputs == f"{digest_of(corpus):x}"


def _write_samples(writer: Tok1Writer, listing: Listing, tokenizer: TextTokenizer, settings: Preparation) -> None:
    """Tokenise the corpus. Under a cap it goes in rounds, which share out what exhausted folders could not take."""
    state, walk, cap = writer.state, listing.walk, settings.max_samples or _NO_CAP
    groups = list(zip(listing.groups, state.cursors, strict=True))
    # A job is a small part of a group's share, so that little is tokenised in vain.
    job_bytes = min(max(cap * 8 // len(groups), 1 << 12), jobs.JOB_BYTES)

    def samples_left(group: int) -> int:
        (_, numbers), cursor = groups[group]
        left = min(state.shares[group] - cursor.samples, cap - state.counts["samples"])
        return max(0, left) if cursor.file in numbers else 0

    def wanted_jobs() -> Iterator[jobs.Job]:
        reader = TextReader(walk.root, settings)
        for group, ((_, numbers), cursor) in enumerate(groups):
            if samples_left(group):
                remaining = listing.files(range(cursor.file, numbers.stop))
                cut = jobs.cut_jobs(group, remaining, cursor.job, job_bytes, reader)
                yield from itertools.takewhile(lambda job: samples_left(job.group), cut)

    worker = jobs.Worker(TextReader(walk.root, settings), tokenizer, settings.max_seq_len)
    processes = settings.workers or min(available_cores(), 1 + walk.size // (4 * jobs.JOB_BYTES) + walk.files // 5000)
    counted, total, unit = ("samples", cap, " samples") if settings.max_samples else ("bytes_read", walk.size, "B")
    with (
        jobs.worker_pool(worker, processes) as run,
        console.progress("Tokenising", total, unit, initial=state.counts[counted], unit_scale=True) as bar,
    ):
        while True:
            if not state.shares or not any(map(samples_left, range(len(groups)))):
                limits = [None if cursor.file in numbers else cursor.samples for (_, numbers), cursor in groups]
                state.shares = fair_shares(cap, [folder for folder, _ in listing.groups], limits)
                if not any(map(samples_left, range(len(groups)))):
                    return
            for job, result in run(wanted_jobs()):
                if left := samples_left(job.group):
                    writer.add(job, result, left)
                    bar.update(state.counts[counted] - bar.n)


def _publish(output: Path, paths: dict[str, Path], tokenizer: TextTokenizer, manifest: dict[str, Any]) -> None:
    """Move the finished files into place. The samples go first and come last, so a folder with them is whole."""
    (output / SAMPLES).unlink(missing_ok=True)
    with files.atomic(output / TOKENIZER) as temporary:
        dataclasses.replace(tokenizer, original=None).save(temporary)
    files.write_json(output / REPORT, manifest["report"])
    files.write_json(output / MANIFEST, manifest)
    for name, path in paths.items():
        path.replace(output / name)


def train_tokenizer(name: str, corpora: Sequence[Path], settings: Preparation) -> TextTokenizer:
    """Train the BPE that `name` asks for, once for these corpora. After that it comes from the cache."""
    reading = settings.min_text_len, settings.text_fields, settings.encoding
    key = hash_key(FORMAT, name, reading, [digest_of(corpus) for corpus in corpora])
    folder = files.cache_root() / "text" / "tokenizers" / key
    with files.locked(folder.with_suffix(".lock")):
        if not folder.exists():
            console.log_info(f"Training the tokenizer {name}")
            share = TRAINING_CHARACTERS // len(corpora)
            texts = [text for corpus in corpora for text in _sample_texts(corpus, settings, share, folder.parent)]
            with files.atomic(folder) as temporary:
                open_tokenizer(name, texts).save(temporary)
    return open_tokenizer(str(folder))


def _sample_texts(corpus: Path, settings: Preparation, budget: int, scratch: Path) -> Iterator[str]:
    """Yield about `budget` characters, from the starts of files all over the corpus."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, list_files(corpus, Path(folder), False) as listing:
        walk = listing.walk
        reader = TextReader(walk.root, settings)
        rate, owed = budget / max(walk.size, 1), 0.0
        for _, name, size in listing.files(listing.groups[0][1]):
            if (owed := owed + rate * size) > 0:
                for text, _ in reader.texts(name):
                    yield text
                    if (owed := owed - len(text)) <= 0:
                        break
                reader.take_stats()
