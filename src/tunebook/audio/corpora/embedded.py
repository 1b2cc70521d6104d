"""Parquet and Arrow files, which usually hold the audio itself: shard lists, loose files and `datasets` sets."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import columns
from tunebook.audio.corpora.locate import AudioFolder, bases
from tunebook.audio.corpora.names import join_splits, split_of
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data import sets
from tunebook.data.columnar import ColumnarFile
from tunebook.errors import UserError, first_line, nearest
from tunebook.utils.text_io import read_text

SUFFIXES = (".parquet", ".arrow", ".tar")
_MAX_LIST_BYTES = 64 << 20


def read_shard(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    return Corpus("parquet", _read_shards([path], config, folder), [path])


def read_list(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Read a text file that names one shard on each line."""
    shards: list[Path] = []
    for number, line in enumerate(read_text(path, _MAX_LIST_BYTES, config.encoding).split("\n"), 1):
        written = line.strip(' \t,;"\xa0').replace("\\", "/")
        is_title = not shards and "/" not in written and not written.lower().endswith(SUFFIXES)
        if not written or written.startswith("#") or is_title:
            continue
        # A set that was moved keeps its old paths, so the ends of them are tried beside the list too.
        parts = written.split("/")
        places = [Path(base, written) for base in bases(path.parent)]
        places += [path.parent.joinpath(*parts[start:]) for start in range(1, len(parts))]
        shard = next(filter(os.path.isfile, places), None)
        if shard is None:
            raise UserError(f"{path}, line {number}: the shard {written} is not in or above {path.parent}")
        shards.append(Path(os.path.normpath(shard)))
    if not shards:
        raise UserError(f"{path} lists no shards")
    return Corpus("parquet list", _read_shards(shards, config, folder), [path, *shards])


def read_saved(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Read one split as `save_to_disk` writes it."""
    shards = sets.saved_shards(path)
    return Corpus("datasets", _read_shards(shards, config, folder), [path / "state.json", *shards])


def fetch(name: str, config: CorpusConfig) -> Corpus | Path:
    """Open a set on the hub if it is in Parquet or Arrow; otherwise return the folder that it was downloaded to."""
    choose = functools.partial(_choose_splits, name, config.split)
    # Not converted: the library's loaders of audio folders need torchcodec.
    found = sets.fetch(name, config.subset, choose, config.split or "", convert=False)
    if sets.FOLDER in found:
        return Path(found[sets.FOLDER][0])
    shards = [list(map(Path, paths)) for paths in found.values()]
    config = dataclasses.replace(config, split=None)
    parts = [_read_shards(paths, config, AudioFolder(paths[0].parent)) for paths in shards]
    clips = join_splits(parts, list(map(split_of, found)), [""] * len(parts))
    return Corpus("datasets", clips, [path for paths in shards for path in paths])


def _choose_splits(name: str, wanted: str | None, splits: list[str]) -> list[str]:
    if wanted:
        if wanted not in splits:
            raise UserError(f"--data.split: {name} has no split {wanted}. {nearest(wanted, splits)}")
        return [wanted]
    if "train" in map(split_of, splits):
        return [split for split in splits if split_of(split) in ("train", "validation")]
    if len(splits) > 1:
        raise UserError(f"{name} has no training split. Choose one of {', '.join(splits)} with --data.split.")
    return splits


def _read_shards(paths: Sequence[Path], config: CorpusConfig, folder: AudioFolder) -> Iterator[Clip]:
    for path in paths:
        try:
            yield from _clips(path, config, folder)
        except (ValueError, OSError) as error:
            raise UserError(f"{path} is not a whole Parquet or Arrow file: {first_line(error)}") from None


def _fields(kind: Any) -> list[str]:
    return [field.name for field in kind] if pa.types.is_struct(kind) else []


def _is_bytes(kind: Any) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def _find_columns(file: ColumnarFile, path: Path, config: CorpusConfig) -> dict[str, str]:
    names = file.schema.names
    roles = columns.assign_roles(names, config, path)
    holders = [i for i, kind in enumerate(file.schema.types) if {"bytes", "array"} & set(_fields(kind))]
    if len(holders) == 1 and config.audio_column is None:
        roles["audio"] = holders[0]
    if "tokens" not in roles:  # the LM needs nothing else
        columns.require("audio", roles, names, path)
    columns.require("text", roles, names, path)
    kind = file.schema.types[roles["audio"]] if "audio" in roles else pa.null()
    if _fields(kind) or _is_bytes(kind):  # embedded audio is cut already; times say where it came from
        roles = {role: index for role, index in roles.items() if role not in ("start", "end", "duration")}
    return {role: names[index] for role, index in roles.items()}


def _clips(path: Path, config: CorpusConfig, folder: AudioFolder) -> Iterator[Clip]:
    file = ColumnarFile(path)
    roles = _find_columns(file, path, config)
    column = roles.pop("audio", "")
    kind = file.schema.field(column).type if column else pa.null()
    fields = _fields(kind)
    # The audio itself is read only where it takes that to learn which rows have none.
    full = _is_bytes(kind) or "array" in fields or ("bytes" in fields and file.is_full(f"{column}.bytes"))
    wanted = [column] if column and not full else [f"{column}.path"] if "path" in fields else []
    row, location = 0, str(path)
    for batch in file.batches([*dict.fromkeys(roles.values()), *wanted], 1024 if full else 64):
        values = {role: _column_values(batch.column(name), role, path) for role, name in roles.items()}
        cells = batch.column(column) if wanted else None
        names, inside = [None] * len(batch), [full] * len(batch)
        if cells is not None:
            names = cells.field("path").to_pylist() if "path" in fields else names if fields else cells.to_pylist()
            inside = cells.field("bytes").is_valid().to_pylist() if "bytes" in fields and not full else inside
        for index, name in enumerate(names):
            name = name if isinstance(name, str) else columns.as_text(name)
            cell = {role: items[index] for role, items in values.items()}
            found: tuple[AudioRef | None, str | None] = AudioRef(location, row, column), None
            if not column:
                found = None, "no_speech_tokens" if cell["tokens"] is None else None
            elif not inside[index]:
                found = folder.locate(name, path.parent)
            row += 1
            yield columns.make_clip(cell, name or f"{path.name}:{row}", f"{location}, row {row}", *found, config)


def _column_values(array: Any, role: str, path: Path) -> list[Any]:
    if role not in columns.LISTS or pa.types.is_null(array.type):
        return list(array.to_pylist())
    if not hasattr(array, "value_lengths") or not pa.types.is_primitive(array.type.value_type):
        what = "rejected tokens" if role == "rejected" else role
        raise UserError(f"{path}: the stored {what} must be lists of numbers, not {array.type}")
    # Views of one array: Python lists of numbers would take most of the time.
    flat, start, found = array.flatten().to_numpy(zero_copy_only=False), 0, []
    for length in array.value_lengths().to_pylist():
        found.append(None if length is None else flat[start : start + length])
        start += length or 0
    return found
