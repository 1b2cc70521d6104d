"""Which clips a model has not seen. A clip is known by its words and by its sound, as ids may repeat or change."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.data.samples import TrainingData
from tunebook.data.seen import INCOMPLETE, is_seen, read_seen, write_seen
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.data.store import lengths, map_table
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.training.export import MARK

DATA_REPORT = "data_report.json"
_KEYS = "text_hash", "sound_hash"


class Seen(NamedTuple):
    hashes: list[np.ndarray]
    complete: bool
    """False if a part of the model's fine-tuning left no record."""


def record_run(output: Path, data: TrainingData) -> None:
    """Store the hashes of a run's training and validation clips. A train.py with samples of its own gets no record."""
    parts: list[Any] = [*data.train.values(), *data.validation.values()]
    if all(hasattr(part, "utterances") for part in parts):
        write_seen(output, [_hashes(map_table(part.utterances.file), part.utterances.rows) for part in parts])


def unseen_rows(source: LoadedSplits, rows: np.ndarray, seen: Sequence[np.ndarray]) -> np.ndarray:
    """Keep the rows of which neither the words nor the sound were seen."""
    for key in _KEYS:
        rows = rows[~is_seen(source.clips[key].take(rows).fill_null(0).to_numpy(), seen)]
    return rows


def reported_sources(run: Path) -> list[dict[str, Any]]:
    try:
        sources = json.loads((run / DATA_REPORT).read_text(encoding="utf-8"))["sources"]
        return [{key: source[key] for key in ("path", "kept", "text_tokens", "test_ids")} for source in sources]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{run / DATA_REPORT} is missing or damaged, so the run's test clips are not known") from error


def listed_rows(source: LoadedSplits, reported: Mapping[str, Any]) -> np.ndarray:
    """Find a run's test clips. In a corpus that has changed since, trained clips with the same ids may come too."""
    if _is_unchanged(source, reported):
        return source.selection.test
    kept, ids = source.selection.kept, pa.array(reported["test_ids"], pa.large_string())
    return kept[pc.is_in(source.clips["id"].take(kept), ids).to_numpy()]


def seen_by_run(run: Path, sources: Iterable[tuple[LoadedSplits, Mapping[str, Any]]]) -> list[np.ndarray]:
    """Read a run's record. Without one, count every clip of these sources but those that it certainly held out."""
    if (record := read_seen(run)) is not None:
        return [record]
    found = []
    for source, reported in sources:
        test, kept = np.intersect1d(source.selection.test, listed_rows(source, reported)), source.selection.kept
        if not _is_unchanged(source, reported):
            uses = Counter(source.ids(kept))
            test = test[np.array([uses[name] == 1 for name in source.ids(test)], bool)]
        found.append(_hashes(source.clips, np.setdiff1d(kept, test)))
    return found


def seen_by_model(folder: ModelFolder, sources: Sequence[LoadedSplits]) -> Seen:
    """Read a model's record. A checkpoint of CosyVoice's own trainer, as in BASE+FILE, has none."""
    hashes, complete = seen_by_export(folder.root, sources)
    return Seen(hashes, complete and folder.weights.parent == folder.root and not folder.flow_checkpoint)


def seen_by_export(root: Path, sources: Sequence[LoadedSplits]) -> Seen:
    """Read the record of an export or an adapter. Without one, the run that it lies in may tell a part."""
    if not (root / MARK).is_file():
        return Seen([], True)
    if (record := read_seen(root)) is not None:
        return Seen([record], not np.array_equal(record[-1:], INCOMPLETE))
    run = root.resolve().parent
    if not ((run / DATA_REPORT).is_file() and (run / "run.json").is_file()):
        return Seen([], False)
    reported = {Path(source["path"]).expanduser().resolve(): source for source in reported_sources(run)}
    matched = [(s, reported[path]) for s in sources if (path := Path(s.path).expanduser().resolve()) in reported]
    return Seen(seen_by_run(run, matched), False)


def _is_unchanged(source: LoadedSplits, reported: Mapping[str, Any]) -> bool:
    kept = source.selection.kept
    now = len(kept), int(lengths(source.clips, "text_tokens")[kept].sum()), source.ids(source.selection.test)
    return now == (reported["kept"], reported["text_tokens"], reported["test_ids"])


def _hashes(clips: pa.Table, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([clips[key].take(rows).drop_null().to_numpy() for key in _KEYS])
