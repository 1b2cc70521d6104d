"""From a reader's clips to a table, with no audio opened yet."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tunebook.audio.clip import Clip
from tunebook.audio.corpora.annotation import MAX_CHARACTERS
from tunebook.audio.corpora.lost_letters import with_lost_letters
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.store import PAIR_SCHEMA, REFERENCE, SCHEMA, VECTOR, reference_columns
from tunebook.models.cosyvoice3.data.transcripts import own_instruction
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT
from tunebook.utils import console

_VECTOR_SIZE = 192
# What a spreadsheet leaves of a text that it took for a formula, or of letters that its code page lacks.
_LOST_TEXT = re.compile(r"\ufffd|^#(NAME\?|VALUE!|REF!|DIV/0!|N/A|ERROR!)$|^(?=.*\?\?)[\W\d]+$")
_READ = "id", "origin", "problem", "text", "instruct", "speaker", "split", *REFERENCE, "speech_tokens"
_SCHEMA = pa.schema([*map(SCHEMA.field, _READ), ("speaker_vector", VECTOR), ("file_key", pa.string())])
_REJECTED = PAIR_SCHEMA.field("rejected_tokens")


def scan(clips: Iterable[Clip], token_size: int, reuse: bool) -> tuple[pa.Table, str]:
    """The table, and a key that changes with any row or audio file. It has `rejected_tokens` only if a clip does."""
    if token_size > 2**16:
        raise UserError(f"the model has {token_size:,} speech tokens, but a prepared set can hold only 65,536")
    hasher, batches, rejected = xxhash.xxh3_128(), [], []
    rows = (_row(clip, token_size, reuse) for clip in clips)
    while chunk := list(itertools.islice(rows, 4096)):
        batches.append(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
        hasher.update(batches[-1].serialize())
        rejected.append(pa.array([row.get(_REJECTED.name) for row in chunk], _REJECTED.type))
        if rejected[-1].null_count < len(chunk):
            hasher.update(pa.record_batch(rejected[-1:], [_REJECTED.name]).serialize())
        if len(batches) == 10:
            console.log_info("Reading a large corpus. A set from `tunebook cosyvoice3 prepare` opens at once.")
    table, column = pa.Table.from_batches(batches, _SCHEMA), pa.chunked_array(rejected, _REJECTED.type)
    if lost := _lost_letters(table):
        hasher.update(repr(lost).encode())
        marks = np.isin(np.arange(len(table)), lost)
        problems = pc.if_else(marks, "lost_letters", table["problem"])
        table = table.set_column(_SCHEMA.get_field_index("problem"), _SCHEMA.field("problem"), problems)
    return table.append_column(_REJECTED, column) if column.null_count < len(column) else table, hasher.hexdigest()


def _lost_letters(table: pa.Table) -> list[int]:
    asking = pc.and_(pc.match_substring(table["text"], "?"), table["problem"].is_null())
    rows = np.flatnonzero(asking.to_numpy())
    return [int(rows[index]) for index in with_lost_letters(table["text"].take(rows).to_pylist())]


def _row(clip: Clip, token_size: int, reuse: bool) -> dict[str, Any]:
    row: dict[str, Any] = {name: _printable(getattr(clip, name)) for name in ("id", "origin", "speaker")}
    row |= {"split": clip.split, "text": "", **(reference_columns(clip.audio) if clip.audio else {})}
    if clip.problem:
        return row | {"problem": clip.problem}
    if max(len(clip.text), len(clip.instruct or ""), len(clip.speaker)) > MAX_CHARACTERS:
        return row | {"problem": "oversized_text", "speaker": ""}

    try:
        (clip.text + (clip.instruct or "")).encode()
        row["instruct"], row["text"] = own_instruction(clip.text, clip.instruct)
    except (UnicodeError, UserError):
        return row | {"problem": "invalid_text"}
    if END_OF_PROMPT in clip.speaker or _LOST_TEXT.search(row["text"]):
        return row | {"problem": "invalid_text"}
    if not row["text"].strip():
        return row | {"problem": "empty_text"}

    if reuse and clip.speech_tokens is not None:
        if (tokens := _tokens(clip.speech_tokens, token_size)) is None:
            return row | {"problem": "invalid_speech_tokens"}
        row["speech_tokens"] = tokens
    if reuse and clip.rejected_tokens is not None:  # bad ones are left empty, which costs plain training no clip
        tokens = _tokens(clip.rejected_tokens, token_size)
        row[_REJECTED.name] = [] if tokens is None else tokens
    vector = _flat(clip.embedding) if reuse and clip.embedding is not None else None
    if vector is not None and vector.size == _VECTOR_SIZE:  # any other is made anew
        row["speaker_vector"] = vector.astype(np.float32)

    if clip.audio is None:
        return row if "speech_tokens" in row else row | {"problem": "missing_audio"}
    key = file_key(row)
    return row | ({"file_key": key} if key else {"problem": "missing_audio"})


def file_key(row: dict[str, Any]) -> str | None:
    """Changes when the row's audio file does. None if there is no such file."""
    try:
        status = os.stat(row["audio_path"])  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError):
        return None
    # The change time also shows a rewrite that kept the size and put the old date back.
    return hash_key([row[name] for name in REFERENCE], status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _tokens(values: Sequence[int], token_size: int) -> np.ndarray | None:
    """None unless all are speech tokens of this model."""
    tokens = _flat(values)
    if tokens is None or not np.all((tokens >= 0) & (tokens < token_size) & (tokens == tokens.round())):
        return None
    return tokens.astype(np.uint16)


def _flat(values: Sequence[float]) -> np.ndarray | None:
    """None unless they are finite numbers."""
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _printable(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode()
