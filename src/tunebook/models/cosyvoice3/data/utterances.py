"""The token sequences of one split, read straight from the memory-mapped set."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tunebook.models.cosyvoice3.data.filters import lengths, numbers
from tunebook.models.cosyvoice3.data.store import map_table, ragged


class Utterance(NamedTuple):
    id: str
    instruct: np.ndarray
    text: np.ndarray
    speech: np.ndarray


class Utterances:
    """A sequence of `Utterance`, whose arrays are read-only. A pickled copy maps the same file again."""

    def __init__(self, file: Path, clips: pa.Table, rows: np.ndarray, speech_lengths: np.ndarray) -> None:
        """`clips` is the table in `file`, perhaps with other prompts and speakers; `speech_lengths` is for all rows."""
        self._file, self._rows, self._speech_lengths = file, rows, speech_lengths[rows]
        # Nothing here refers to `clips`, so the pages that the filters and the report read are freed with it.
        self._instruct, self._instruct_offsets = map(np.array, ragged(clips["instruct_tokens"]))
        self._instruct.flags.writeable = False
        self._attach(map_table(file))
        text_lengths = lengths(clips, "instruct_tokens") + lengths(clips, "text_tokens")
        self.token_counts: np.ndarray = text_lengths[rows] + self._speech_lengths
        self.seconds: np.ndarray = numbers(clips, "seconds")[rows]
        self.speakers: pa.DictionaryArray = clips["speaker"].take(rows).combine_chunks().dictionary_encode()

    @property
    def file(self) -> Path:
        return self._file

    @property
    def rows(self) -> np.ndarray:
        """Where each lies in `file`."""
        return self._rows

    @property
    def speech_counts(self) -> np.ndarray:
        return self._speech_lengths

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Utterance:
        row = self._rows.item(index)
        instruct, text, start = self._instruct_offsets.item, self._text_offsets.item, self._speech_offsets.item(row)
        return Utterance(
            self._ids[row].as_py(),
            self._instruct[instruct(row) : instruct(row + 1)],
            self._text[text(row) : text(row + 1)],
            self._speech[start : start + self._speech_lengths.item(index)],
        )

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    def text_ids(self) -> np.ndarray:
        """The distinct instruction and text tokens of the whole set, of which this split may use fewer."""
        return np.union1d(*(pa.array(ids).unique().to_numpy() for ids in (self._instruct, self._text)))

    def fingerprint(self) -> str:
        """Of the tokens and their order, and nothing else."""
        hasher = xxhash.xxh3_128()
        instructs = pa.LargeListArray.from_arrays(self._instruct_offsets, self._instruct).take(self._rows)
        for array in self._hashes[self._rows], self._speech_lengths, self.token_counts, instructs.values.to_numpy():
            hasher.update(array.data)
        return hasher.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        mapped = "_ids", "_hashes", "_text", "_text_offsets", "_speech", "_speech_offsets"
        return {name: value for name, value in vars(self).items() if name not in mapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(map_table(self._file))

    def _attach(self, clips: pa.Table) -> None:
        self._ids = clips["id"].chunk(0)
        self._hashes = clips["token_hash"].to_numpy()
        self._text, self._text_offsets = ragged(clips["text_tokens"])
        self._speech, self._speech_offsets = ragged(clips["speech_tokens"])
