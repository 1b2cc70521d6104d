"""The folder that `prepare` writes."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook import files
from tunebook.config.launcher import Ranks
from tunebook.data.shards import locked
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import prepared
from tunebook.models.cosyvoice3.data_config import PROMPT_FIELDS, SELECTION_FIELDS
from tunebook.models.cosyvoice3.data_report import OpenSource

PARQUET = "parquet"
_SOURCES, _LOCK = "sources", ".prepare.lock"


@contextlib.contextmanager
def claimed(output: Path, paths: Sequence[str]) -> Iterator[None]:
    """Mark `output` as ours, or refuse it. If the block fails before it holds any work, the mark is taken back."""
    check_apart(output, paths)
    try:
        ours = _LOCK, f".{prepared.MANIFEST}."
        in_use = output.exists() and any(not entry.name.startswith(ours) for entry in output.iterdir())
    except OSError as error:
        raise UserError(f"--output {output} cannot be used: {error.strerror}") from error
    if in_use and not (output / prepared.MANIFEST).exists():
        raise UserError(f"--output {output} holds other files. Give a new or empty folder.")
    if in_use:
        prepared.read_manifest(output)
    with locked(output / _LOCK):
        if not (output / prepared.MANIFEST).exists():
            prepared.write_manifest(output, {"unfinished": True})
    try:
        yield
    except UserError:
        alone = Ranks.from_environment().world_size == 1
        if alone and not in_use and {entry.name for entry in output.iterdir()} <= {_LOCK, prepared.MANIFEST}:
            for name in _LOCK, prepared.MANIFEST:
                (output / name).unlink(missing_ok=True)
        raise


def publish(output: Path, sources: Sequence[OpenSource], report: dict[str, Any]) -> None:
    """Copy the sets out of the cache. Sliced recordings and their transcripts are never touched."""
    with locked(output / _LOCK):
        files.remove_leftovers(output)
        prepared.write_manifest(output, {"unfinished": True})
        files.write_json(output / "data_report.json", report)
        if len(sources) == 1:
            if (output / _SOURCES).exists():
                files.discard(output / _SOURCES)
            _copy(sources[0], output)
            return
        with files.atomic(output / _SOURCES) as temporary:
            for source in sources:
                _copy(source, temporary / source.name)
        for name in prepared.CLIPS, prepared.VECTORS, prepared.PAIRS:
            (output / name).unlink(missing_ok=True)
        prepared.write_manifest(output, {"sources": [f"{_SOURCES}/{source.name}" for source in sources]})


def _copy(source: OpenSource, root: Path) -> None:
    vectors = source.prepared.speaker_vectors()  # checks the one file that opening a set does not
    settings = {name: getattr(source.config, name) for name in (*SELECTION_FIELDS, *PROMPT_FIELDS)}
    manifest = {**source.prepared.manifest, "settings": settings}
    pairs = source.prepared.pairs()
    if source.prepared.relocated or pairs is not None:
        prepared.write_set(root, source.prepared.clips, vectors, manifest, pairs)
        return
    (root / prepared.PAIRS).unlink(missing_ok=True)  # of what the folder held before
    for name in prepared.CLIPS, prepared.VECTORS:
        with files.atomic(root / name) as temporary:
            shutil.copyfile(source.prepared.root / name, temporary)
    prepared.write_manifest(root, manifest)


def check_apart(output: Path, paths: Sequence[str]) -> None:
    """A set inside its corpus would be read as part of it the next time, and the reverse could overwrite the corpus."""
    target = Path(os.path.realpath(output))
    for path in paths:
        source = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (never raises)
        inside_output = source.is_relative_to(target) and not source.is_relative_to(target / prepared.RECORDINGS)
        if target.is_relative_to(source) or inside_output:
            raise UserError(f"--output {output} and --data.path {path} must not lie one inside the other")
