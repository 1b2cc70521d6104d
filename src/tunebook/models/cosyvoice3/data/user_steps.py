"""A user's own steps of the data pipeline: functions from a `datasets.Dataset` of clips to another.

They run at every start, and a prepared set is found in the cache by what they return. A key made from their code would
miss a word list that they read, or a function that they call.
"""

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.distributed as dist
from datasets import Dataset

from tunebook.data.cache import as_dataset, datasets_progress, hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.filters import STEP_REASON
from tunebook.models.cosyvoice3.data.scan import check_texts
from tunebook.models.cosyvoice3.data.store import with_columns
from tunebook.utils.console import is_main_process

Step = Callable[[Dataset], Dataset]

_EDITABLE = "text", "instruct", "speaker", "split"
_FIXED = "row", "id", "audio_path", "seconds", "sample_rate"
_SPLITS = None, "train", "validation"


def apply_user_steps(clips: Dataset, steps: Sequence[Step]) -> tuple[Dataset, dict[str, Any]]:
    """Run the steps on the usable clips. Return all clips, and the manifest's entries on what the steps did."""
    if not steps:
        return clips, {}
    table, records = clips[:], []
    problems = table["problem"].to_numpy()
    shown = _usable_clips(table)
    for number, step in enumerate(steps, 1):
        name = _step_name(step, number)
        result = _call_step(step, name, shown)
        dropped = np.setdiff1d(shown["row"], result["row"], assume_unique=True)
        problems[dropped] = STEP_REASON + name
        changes = _find_changes(name, shown, result)
        shown = _check_changed_rows(name, result, changes, problems)
        counts = {column: int(rows.sum()) for column, rows in changes.items() if rows.any()}
        records.append({"name": name, "changed": counts, "dropped": len(dropped)})

    columns = {column: _replace_rows(table[column], shown["row"], shown[column]) for column in _EDITABLE}
    columns["problem"] = pa.array(problems, pa.large_string())
    key = hash_key([hash_key(values.to_pylist()) for values in columns.values()])
    _check_ranks_agree(key)
    # A rate that Whisper gave is about the old text.
    columns["word_error_rate"] = pc.if_else(pc.equal(columns["text"], table["text"]), table["word_error_rate"], None)
    return as_dataset(with_columns(table, columns)), {"steps": records, "steps_result": key}


def _usable_clips(table: pa.Table) -> pa.Table:
    """Give the rows and columns that a step sees."""
    paths = [path and os.fsdecode(path).encode(errors="backslashreplace") for path in table["audio_path"].to_pylist()]
    table = with_columns(table, {"row": np.arange(len(table)), "audio_path": pa.array(paths, pa.large_string())})
    return table.select([*_FIXED, *_EDITABLE]).filter(table["problem"].is_null())


def _step_name(step: Step, number: int) -> str:
    function = step.func if isinstance(step, functools.partial) else step
    name = getattr(function, "__name__", type(function).__name__)
    return str(number) if name == "<lambda>" else name


def _call_step(step: Step, name: str, shown: pa.Table) -> pa.Table:
    """Return the step's clips in the order of the corpus. Columns that it added stay, for later steps."""
    # Cached files of an earlier run are never found: `datasets` keeps none for a dataset in memory.
    with datasets_progress(is_main_process()):
        result = step(as_dataset(shown).with_format(None))
    if not isinstance(result, Dataset):
        raise UserError(f"the data step {name} returned {type(result).__name__}: return a Dataset, as its map does")
    if result.format["type"] == "custom":
        raise UserError(f"the data step {name} sets a transform, which training would never call: use map")
    if missing := [column for column in (*_FIXED, *_EDITABLE) if column not in result.column_names]:
        raise UserError(f"the data step {name} removed {', '.join(missing)}: keep the columns that it is given")
    if not len(result):
        return shown.slice(0, 0)
    table = _gather_rows(result)
    rows = table["row"]
    if rows.type != pa.int64() or len(rows.unique()) < len(rows) or not pc.all(pc.is_in(rows, shown["row"])).as_py():
        raise UserError(
            f"the data step {name} added or repeated clips, or changed their `row`. A step can edit and drop clips; "
            "to train on some more often, make them a source of their own and give --data.weights."
        )
    for column in _EDITABLE:
        if (kind := table[column].type) not in (pa.null(), pa.string(), pa.large_string()):
            raise UserError(f"the data step {name} made `{column}` a column of {kind}: it must hold strings")
    texts = {column: table[column].cast(pa.large_string()) for column in _EDITABLE}
    return with_columns(table, texts).sort_by("row")


def _gather_rows(dataset: Dataset) -> pa.Table:
    """Give a dataset's table, with only the rows that a filter kept."""
    # The public ways, slicing and `flatten_indices`, gather row by row. That would take most of a large corpus's start.
    table, indices = dataset.data.table, dataset._indices
    return table if indices is None else table.take(indices.column(0))


def _find_changes(name: str, before: pa.Table, after: pa.Table) -> dict[str, np.ndarray]:
    """Mark, for each editable column, the rows of `after` that differ. Refuse a change to any other column."""
    before = before.filter(pc.is_in(before["row"], after["row"]))
    changes = {column: _as_objects(before[column]) != _as_objects(after[column]) for column in (*_FIXED, *_EDITABLE)}
    if fixed := [column for column in _FIXED if changes.pop(column).any()]:
        raise UserError(f"the data step {name} changed {', '.join(fixed)}: a step can change {', '.join(_EDITABLE)}")
    return changes


def _as_objects(column: pa.ChunkedArray) -> np.ndarray:
    return np.fromiter(column.to_pylist(), object, len(column))


def _check_changed_rows(name: str, clips: pa.Table, changes: dict[str, np.ndarray], problems: np.ndarray) -> pa.Table:
    """Treat the changed texts as a corpus's own. A clip that fails is left out, and gets its reason in `problems`."""
    places = np.flatnonzero(np.any(list(changes.values()), axis=0))
    rows = clips.select(["row", *_EDITABLE]).take(places).to_pylist()
    for row, has_new_split in zip(rows, changes["split"][places], strict=True):
        if has_new_split and row["split"] not in _SPLITS:
            raise UserError(f"the data step {name} gave the split {row['split']!r}: give train, validation or None")
        row["speaker"] = row["speaker"] or ""
        row |= check_texts(row["text"] or "", row["instruct"], row["speaker"])
        problems[row["row"]] = row.get("problem")
    checked = pa.Table.from_pylist(rows, clips.select(_EDITABLE).schema)
    clips = with_columns(clips, {column: _replace_rows(clips[column], places, checked[column]) for column in _EDITABLE})
    return clips.filter(pa.array(problems[clips["row"].to_numpy()], pa.large_string()).is_null())


def _replace_rows(column: pa.ChunkedArray, rows: Any, values: pa.ChunkedArray) -> pa.ChunkedArray:
    indices = np.arange(len(column))
    indices[np.asarray(rows)] = len(column) + np.arange(len(values))
    return pa.chunked_array([*column.chunks, *values.chunks], column.type).take(indices)


def _check_ranks_agree(key: str) -> None:
    """Refuse steps whose result differs between the ranks, each of which has run them."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    # A node with a cache of its own can come hours late, long past the timeout of the default group.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    keys: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(keys, key, group=group)
    dist.destroy_process_group(group)
    if len(set(keys)) > 1:
        raise UserError(
            "the data steps gave other clips on one rank than on another. Give their randomness a fixed seed, "
            "and do not let them depend on the rank or on the order of a set."
        )
