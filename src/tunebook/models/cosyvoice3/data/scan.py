"""From a reader's clips to a dataset, with no audio opened yet."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from tunebook.audio.clip import Clip
from tunebook.audio.corpora.annotation import MAX_CHARACTERS, with_lost_letters
from tunebook.audio.corpora.reviews import KEEP, is_restored
from tunebook.data.cache import as_dataset
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.store import (
    PAIR_SCHEMA,
    REFERENCE,
    SCHEMA,
    VECTOR,
    file_key,
    marked,
    reference_columns,
    with_columns,
    with_missing_columns,
)
from tunebook.models.cosyvoice3.data.transcripts import own_instruction
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT
from tunebook.utils import console

_VECTOR_SIZE = 192
# What a spreadsheet leaves of a text that it took for a formula, or of letters that its code page lacks.
_LOST_TEXT = re.compile(r"\ufffd|^#(NAME\?|VALUE!|REF!|DIV/0!|N/A|ERROR!)$|^(?=.*\?\?)[\W\d]+$")
_READ = "id", "origin", "problem", "text", "instruct", "speaker", "split", *REFERENCE, "speech_tokens"
_JUDGED = "confidence", "review", "original_text"
_SCHEMA = pa.schema([*map(SCHEMA.field, (*_READ, *_JUDGED)), ("speaker_vector", VECTOR), ("file_key", pa.string())])
_REJECTED = PAIR_SCHEMA.field("rejected_tokens")


def scan(clips: Iterable[Clip], token_size: int, reuse: bool) -> tuple[Dataset, str]:
    """Give the clips as a dataset, and a key that changes with any row or audio file.

    It has a prepared set's columns, empty where later steps fill them, and `rejected_tokens` only if a clip does."""
    if token_size > 2**16:
        raise UserError(f"the model has {token_size:,} speech tokens, but a prepared set can hold only 65,536")
    hasher, batches, rejected = xxhash.xxh3_128(), [], []
    rows = (_with_review(_clip_row(clip, token_size, reuse), clip) for clip in clips)
    while chunk := list(itertools.islice(rows, 4096)):
        batches.append(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
        hasher.update(batches[-1].serialize())
        rejected.append(pa.array([row.get(_REJECTED.name) for row in chunk], _REJECTED.type))
        if rejected[-1].null_count < len(chunk):
            hasher.update(pa.record_batch(rejected[-1:], [_REJECTED.name]).serialize())
        if len(batches) == 10:
            console.log_info("Reading a large corpus. A set from `tunebook cosyvoice3 prepare` opens at once.")
    table, column = pa.Table.from_batches(batches, _SCHEMA), pa.chunked_array(rejected, _REJECTED.type)
    if lost := _rows_with_lost_letters(table):
        hasher.update(repr(lost).encode())
        marks = np.isin(np.arange(len(table)), lost)
        table = with_columns(table, {"problem": pc.if_else(marks, "lost_letters", table["problem"])})
    if column.null_count < len(column):
        table = table.append_column(_REJECTED, column)
    return as_dataset(with_missing_columns(table, SCHEMA)), hasher.hexdigest()


def _rows_with_lost_letters(table: pa.Table) -> list[int]:
    asking = pc.and_(pc.match_substring(table["text"], "?"), table["problem"].is_null())
    rows = np.flatnonzero(asking.to_numpy() & ~marked(table, "review", KEEP))
    return [int(rows[index]) for index in with_lost_letters(table["text"].take(rows).to_pylist())]


def _clip_row(clip: Clip, token_size: int, reuse: bool) -> dict[str, Any]:
    row: dict[str, Any] = {name: _escape_surrogates(getattr(clip, name)) for name in ("id", "origin", "speaker")}
    row |= {
        "split": clip.split,
        "confidence": clip.confidence,
        "text": "",
        **(reference_columns(clip.audio) if clip.audio else {}),
    }
    if clip.problem and not is_restored(clip):
        return row | {"problem": clip.problem}
    row |= check_texts(clip.text, clip.instruct, clip.speaker)
    if "problem" in row:
        return row

    if reuse and clip.speech_tokens is not None:
        if (tokens := _checked_tokens(clip.speech_tokens, token_size)) is None:
            return row | {"problem": "invalid_speech_tokens"}
        row["speech_tokens"] = tokens
    if reuse and clip.rejected_tokens is not None:  # bad ones are left empty, which costs plain training no clip
        tokens = _checked_tokens(clip.rejected_tokens, token_size)
        row[_REJECTED.name] = [] if tokens is None else tokens
    vector = _finite_array(clip.embedding) if reuse and clip.embedding is not None else None
    if vector is not None and vector.size == _VECTOR_SIZE:  # any other is made anew
        row["speaker_vector"] = vector.astype(np.float32)

    if clip.audio is None:
        return row if "speech_tokens" in row else row | {"problem": "missing_audio"}
    key = file_key(row)
    return row | ({"file_key": key} if key else {"problem": "missing_audio"})


def _with_review(row: dict[str, Any], clip: Clip) -> dict[str, Any]:
    """Add the verdict, and the text as the corpus has it if the row has another. Corrections refer to that one."""
    original = clip.text if clip.original_text is None else clip.original_text
    return row | {
        "review": clip.review,
        "original_text": None if original == row["text"] else _escape_surrogates(original),
    }


def check_texts(text: str, instruct: str | None, speaker: str) -> dict[str, Any]:
    """Give a clip's `text` and `instruct` columns, and its `problem` if they cannot be trained on."""
    if max(len(text), len(instruct or ""), len(speaker)) > MAX_CHARACTERS:
        return {"problem": "oversized_text", "speaker": ""}
    try:
        (text + (instruct or "")).encode()
        instruct, text = own_instruction(text, instruct)
    except (UnicodeError, UserError):
        return {"problem": "invalid_text"}
    columns = {"text": text, "instruct": instruct}
    if END_OF_PROMPT in speaker or _LOST_TEXT.search(text):
        return columns | {"problem": "invalid_text"}
    return columns if text.strip() else columns | {"problem": "empty_text"}


def _checked_tokens(values: Sequence[int], token_size: int) -> np.ndarray | None:
    """Convert stored tokens. Return None unless all are speech tokens of this model."""
    tokens = _finite_array(values)
    if tokens is None or not np.all((tokens >= 0) & (tokens < token_size) & (tokens == tokens.round())):
        return None
    return tokens.astype(np.uint16)


def _finite_array(values: Sequence[float]) -> np.ndarray | None:
    """Convert values to a flat array. Return None unless they are finite numbers."""
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _escape_surrogates(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode()
