"""A source as one run sees it: its training, validation and test clips, and their token sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tunebook.data.cache import hash_key
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.filters import drop_reasons
from tunebook.models.cosyvoice3.data.store import CLIPS, PreparedSet, lengths, map_table, marked, numbers, ragged


class Utterance(NamedTuple):
    id: str
    instruct: np.ndarray
    text: np.ndarray
    speech: np.ndarray


class Utterances:
    """A sequence of `Utterance`, whose arrays are read-only. A pickled copy maps the same file again."""

    def __init__(self, file: Path, clips: pa.Table, rows: np.ndarray, speech_lengths: np.ndarray) -> None:
        """Take `rows` of `clips`, which is the table in `file`, perhaps with other prompts and speakers."""
        self.file, self.rows, self.speech_counts = file, rows, speech_lengths[rows]
        # Nothing here refers to `clips`, so the pages that the filters and the report read are freed with it.
        self._instruct, self._instruct_offsets = map(np.array, ragged(clips["instruct_tokens"]))
        self._instruct.flags.writeable = False
        self._attach(map_table(file))
        text_lengths = lengths(clips, "instruct_tokens") + lengths(clips, "text_tokens")
        self.token_counts: np.ndarray = text_lengths[rows] + self.speech_counts
        self.seconds: np.ndarray = numbers(clips, "seconds")[rows]
        self.speakers: pa.DictionaryArray = clips["speaker"].take(rows).combine_chunks().dictionary_encode()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Utterance:
        row = self.rows.item(index)
        instruct, text, start = self._instruct_offsets.item, self._text_offsets.item, self._speech_offsets.item(row)
        return Utterance(
            self._ids[row].as_py(),
            self._instruct[instruct(row) : instruct(row + 1)],
            self._text[text(row) : text(row + 1)],
            self._speech[start : start + self.speech_counts.item(index)],
        )

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    def text_ids(self) -> np.ndarray:
        """List the distinct instruction and text tokens of the whole set, of which this split may use fewer."""
        return np.union1d(*(pa.array(ids).unique().to_numpy() for ids in (self._instruct, self._text)))

    def fingerprint(self) -> str:
        """Hash the tokens and their order, and nothing else."""
        hasher = xxhash.xxh3_128()
        instructs = pa.LargeListArray.from_arrays(self._instruct_offsets, self._instruct).take(self.rows)
        for array in self._hashes[self.rows], self.speech_counts, self.token_counts, instructs.values.to_numpy():
            hasher.update(array.data)
        return hasher.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        mapped = "_ids", "_hashes", "_text", "_text_offsets", "_speech", "_speech_offsets"
        return {name: value for name, value in vars(self).items() if name not in mapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(map_table(self.file))

    def _attach(self, clips: pa.Table) -> None:
        self._ids = clips["id"].chunk(0)
        self._hashes = clips["token_hash"].to_numpy()
        self._text, self._text_offsets = ragged(clips["text_tokens"])
        self._speech, self._speech_offsets = ragged(clips["speech_tokens"])


@dataclass(frozen=True)
class Selection:
    """Row numbers, each list in the source's order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    dropped: dict[str, np.ndarray]

    @property
    def kept(self) -> np.ndarray:
        return np.sort(np.concatenate([self.train, self.validation, self.test]))


@dataclass(frozen=True)
class LoadedSplits:
    """One `--data.path`, after this run's filters and split."""

    name: str
    path: str
    prepared: PreparedSet
    clips: pa.Table
    """The prepared rows, with this run's instructions."""
    config: SpeechDataConfig
    """This run's settings, over those that the set was prepared with."""
    selection: Selection

    @property
    def language(self) -> str | None:
        return self.prepared.manifest.get("language") or self.config.language_tag

    def ids(self, rows: np.ndarray) -> list[str]:
        return self.clips["id"].take(rows).to_pylist()

    def hours(self, rows: np.ndarray) -> float:
        return round(float(np.nansum(numbers(self.clips, "seconds")[rows])) / 3600, 6)

    def utterances(self, rows: np.ndarray) -> Utterances:
        """Give the token sequences of these rows, such as `selection.train`."""
        return Utterances(self.prepared.root / CLIPS, self.clips, rows, speech_lengths(self.clips, self.config))

    def train_and_validation(self) -> tuple[Utterances, Utterances]:
        return self.utterances(self.selection.train), self.utterances(self.selection.validation)


def data_fingerprint(sources: Sequence[LoadedSplits]) -> str:
    """Hash the tokens, their order and the split, which a resumed run must find unchanged. No path counts."""
    parts = [source.train_and_validation() for source in sources]
    fingerprint = hash_key([(train.fingerprint(), validation.fingerprint()) for train, validation in parts])
    if any("speaker" in step["changed"] for source in sources for step in source.prepared.steps):
        # The speakers decide the voices of the export and the flow's mean vectors, though no token shows them.
        return hash_key(fingerprint, [train.speakers.to_pylist() for train, _ in parts])
    return fingerprint


def select(clips: pa.Table, config: SpeechDataConfig) -> Selection:
    """Apply the filters, and split the clips that are left."""
    dropped = drop_reasons(clips, config)
    kept = np.ones(len(clips), bool)
    for rows in dropped.values():
        kept[rows] = False
    validation = _validation_clips(clips, kept, config)
    test = _test_clips(clips, kept, validation, config)
    train = kept & ~validation & ~test
    return Selection(np.flatnonzero(train), np.flatnonzero(validation), np.flatnonzero(test), dropped)


def speech_lengths(clips: pa.Table, config: SpeechDataConfig) -> np.ndarray:
    counts = lengths(clips, "speech_tokens")
    if not config.trim_to_mel:
        return counts
    samples = np.ceil(np.nan_to_num(numbers(clips, "seconds")) * 24_000 - 1e-6).astype(np.int64)
    return np.minimum(counts, samples // 480 // 2)


def has_own_split(clips: pa.Table, kept: np.ndarray) -> bool:
    held_out = marked(clips, "split", "validation")[kept]
    return bool(held_out.any() and not held_out.all())


def _validation_clips(clips: pa.Table, kept: np.ndarray, config: SpeechDataConfig) -> np.ndarray:
    """Mark the corpus's own validation clips, or else those whose words hash lowest.

    So the split survives new rows and a new order, and readings of one sentence stay on one side.
    """
    total = int(kept.sum())
    if not config.validation_fraction or total < 2:
        return np.zeros(len(clips), bool)
    if has_own_split(clips, kept):
        return kept & marked(clips, "split", "validation")
    count = min(max(round(config.validation_fraction * total), 1), total - 1)
    return _mark_first(clips, _sort_by_hash(clips, kept), count, config.max_validation_clips)


def _test_clips(clips: pa.Table, kept: np.ndarray, validation: np.ndarray, config: SpeechDataConfig) -> np.ndarray:
    """Mark the clips whose words hash highest, so that they stay the same when validation takes more or fewer."""
    rest, texts = kept & ~validation, _hashes(clips, "text_hash")
    # A share that merely follows a large validation fraction must not take what training has left.
    most = int(rest.sum()) // 2 if config.test_fraction is None else int(rest.sum()) - 1
    if not config.test_share or most < 1:
        return np.zeros(len(clips), bool)
    order = _sort_by_hash(clips, rest & ~np.isin(texts, texts[validation]))[::-1]
    count = max(round(config.test_share * int(kept.sum())), 1)
    return _mark_first(clips, order, count, min(most, config.max_validation_clips))


def _sort_by_hash(clips: pa.Table, among: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(among)
    return rows[np.lexsort([_hashes(clips, name)[rows] for name in ("token_hash", "text_hash")])]


def _mark_first(clips: pa.Table, order: np.ndarray, count: int, most: int) -> np.ndarray:
    """Mark about `count` rows from the start of `order`, ending between two sentences where it can."""
    count, chosen = min(count, most), np.zeros(len(clips), bool)
    ends = np.flatnonzero(np.diff(_hashes(clips, "text_hash")[order])) + 1  # of each sentence's readings
    if len(near := ends[(ends * 2 >= count) & (ends <= min(count * 2, most))]):
        count = near[np.abs(near - count).argmin()]
    chosen[order[:count]] = True
    return chosen


def _hashes(clips: pa.Table, column: str) -> np.ndarray:
    return clips[column].fill_null(0).to_numpy()
