"""From a reader's clips to a table, with no audio opened yet."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tunebook import console
from tunebook.audio.clip import Clip
from tunebook.data.shards import key_of
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.prepared import REFERENCE, SCHEMA, VECTOR, reference_columns
from tunebook.models.cosyvoice3.tokenizer import END_OF_PROMPT
from tunebook.models.cosyvoice3.transcripts import own_instruction

_VECTOR_SIZE = 192
# What a spreadsheet leaves of a text that it took for a formula, or of letters that its code page lacks.
_LOST_TEXT = re.compile(r"\ufffd|^#(NAME\?|VALUE!|REF!|DIV/0!|N/A|ERROR!)$|^(?=.*\?\?)[\W\d]+$")
_READ = "id", "origin", "problem", "text", "instruct", "speaker", "split", *REFERENCE, "speech_tokens"
_SCHEMA = pa.schema([*map(SCHEMA.field, _READ), ("speaker_vector", VECTOR), ("file_key", pa.string())])


def scan(clips: Iterable[Clip], token_size: int, reuse: bool) -> tuple[pa.Table, str]:
    """The table, and a key that changes with any row or audio file."""
    if token_size > 2**16:
        raise UserError(f"the model has {token_size:,} speech tokens, but a prepared set can hold only 65,536")
    hasher, batches = xxhash.xxh3_128(), []
    rows = (_row(clip, token_size, reuse) for clip in clips)
    while chunk := list(itertools.islice(rows, 4096)):
        batches.append(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
        hasher.update(batches[-1].serialize())
        if len(batches) == 10:
            console.say("Reading a large corpus. A set from `tunebook cosyvoice3 prepare` opens at once.")
    return pa.Table.from_batches(batches, _SCHEMA), hasher.hexdigest()


def _row(clip: Clip, token_size: int, reuse: bool) -> dict[str, Any]:
    row: dict[str, Any] = {name: _printable(getattr(clip, name)) for name in ("id", "origin", "speaker")}
    row |= {"split": clip.split, "text": "", **(reference_columns(clip.audio) if clip.audio else {})}
    if clip.problem:
        return row | {"problem": clip.problem}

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
        tokens = _flat(clip.speech_tokens)
        if tokens is None or not np.all((tokens >= 0) & (tokens < token_size) & (tokens == tokens.round())):
            return row | {"problem": "invalid_speech_tokens"}
        row["speech_tokens"] = tokens.astype(np.uint16)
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
    return key_of([row[name] for name in REFERENCE], status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _flat(values: Sequence[float]) -> np.ndarray | None:
    """None unless they are finite numbers."""
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _printable(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode()
