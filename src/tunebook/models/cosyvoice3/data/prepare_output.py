"""The folder that `prepare` writes."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook.config.launcher import Ranks
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, SELECTION_FIELDS
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.utils import files

PARQUET = "parquet"
_LOCK = ".prepare.lock"


@contextlib.contextmanager
def claim_output(output: Path, paths: Sequence[str]) -> Iterator[None]:
    """Mark `output` as ours, or refuse it. If the block fails before it holds any work, the mark is taken back."""
    check_apart(output, paths)
    try:
        ours = _LOCK, f".{store.MANIFEST}."
        in_use = output.exists() and any(not entry.name.startswith(ours) for entry in output.iterdir())
    except OSError as error:
        raise UserError(f"--output {output} cannot be used: {error.strerror}") from error
    if in_use and not (output / store.MANIFEST).exists():
        raise UserError(f"--output {output} holds other files. Give a new or empty folder.")
    if in_use:
        store.read_manifest(output)
    with files.locked(output / _LOCK):
        if not (output / store.MANIFEST).exists():
            store.write_manifest(output, {"unfinished": True})
    try:
        yield
    except UserError:
        alone = Ranks.from_environment().world_size == 1
        if alone and not in_use and {entry.name for entry in output.iterdir()} <= {_LOCK, store.MANIFEST}:
            for name in _LOCK, store.MANIFEST:
                (output / name).unlink(missing_ok=True)
        raise


def publish(output: Path, sources: Sequence[LoadedSplits], report: dict[str, Any]) -> None:
    """Copy the sets out of the cache. Sliced recordings and their transcripts are never touched."""
    with files.locked(output / _LOCK):
        files.remove_leftovers(output)
        store.write_manifest(output, {"unfinished": True})
        files.write_json(output / "data_report.json", report)
        if len(sources) == 1:
            if (output / store.SOURCES).exists():
                files.discard(output / store.SOURCES)
            _copy(sources[0], output)
            return
        with files.atomic(output / store.SOURCES) as temporary:
            for source in sources:
                _copy(source, temporary / source.name)
        for name in store.CLIPS, store.VECTORS, store.PAIRS:
            (output / name).unlink(missing_ok=True)
        store.write_manifest(output, {"sources": [f"{store.SOURCES}/{source.name}" for source in sources]})


def _copy(source: LoadedSplits, root: Path) -> None:
    vectors = source.prepared.speaker_vectors()  # checks the one file that opening a set does not
    settings = {name: getattr(source.config, name) for name in (*SELECTION_FIELDS, *PROMPT_FIELDS)}
    manifest = {**source.prepared.manifest, "settings": settings}
    pairs = source.prepared.pairs()
    if source.prepared.is_edited or pairs is not None:
        store.write_set(root, source.prepared.clips, vectors, manifest, pairs)
        return
    (root / store.PAIRS).unlink(missing_ok=True)  # of what the folder held before
    for name in store.CLIPS, store.VECTORS:
        with files.atomic(root / name) as temporary:
            shutil.copyfile(source.prepared.root / name, temporary)
    store.write_manifest(root, manifest)


def check_apart(output: Path, paths: Sequence[str]) -> None:
    """Refuse an output inside its corpus, which would be read as part of it, and a corpus inside the output."""
    target = Path(os.path.realpath(output))
    for path in paths:
        source = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (never raises)
        inside_output = source.is_relative_to(target) and not source.is_relative_to(target / store.RECORDINGS)
        if target.is_relative_to(source) or inside_output:
            raise UserError(f"--output {output} and --data.path {path} must not lie one inside the other")
