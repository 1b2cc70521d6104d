"""The examples of an evaluation, drawn from a corpus: a text to say, and a prompt clip of its speaker."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.data.held_out import Seen, unseen_rows
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.data.store import audio_ref, numbers
from tunebook.models.cosyvoice3.data.transcripts import prompt_for, without_tags
from tunebook.models.cosyvoice3.inference.voices import read_prompt
from tunebook.utils.console import log_info, warn

_BEST_PROMPT_SECONDS = 6
_PROMPT_TRIES = 8


@dataclass(frozen=True)
class Prompt:
    """A clip of the speaker. If its audio cannot be read, its stored speaker vector is used."""

    id: str
    text: str
    audio: AudioRef | None
    vector: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EvalExample:
    """A text for every model to say, with its prompt and its real recording."""

    id: str
    source: str
    text: str
    instruction: str = ""
    """With its end marker, as training put it before this clip."""
    prompt: Prompt | None
    """None where a named voice speaks."""
    real: AudioRef | None
    row: int | None = None
    """Its row in the source's prepared set."""
    speaker: str | None = None
    """None in a list that does not tell which clips are of one speaker."""
    language: str | None = None
    """Its source's, where that is known without a recording."""


def has_words(text: str) -> bool:
    return any(map(str.isalnum, without_tags(text)))


def corpus_examples(
    sources: Sequence[LoadedSplits], rows_of: Callable[[LoadedSplits], np.ndarray], limit: int, prompted: bool = True
) -> list[EvalExample]:
    """Draw up to `limit` examples from each source's `rows_of`. The sources alternate, so the first few cover all."""
    used_sounds = set[int]()
    found = [
        list(itertools.islice(_source_examples(source, rows_of(source), prompted, used_sounds), limit))
        for source in sources
    ]
    return [example for turn in itertools.zip_longest(*found) for example in turn if example]


def _source_examples(
    source: LoadedSplits, rows: np.ndarray, prompted: bool, used_sounds: set[int]
) -> Iterator[EvalExample]:
    """Yield an example for each row, except for the `used_sounds` that another source has given."""
    clips, prompts, seen = source.clips, _PromptPicker(source, rows), set[tuple[int, str]]()
    # In the order of a hash, so that a limit takes an unbiased sample that stays the same between runs.
    for index in rows[np.argsort(clips["token_hash"].take(rows).to_numpy(), kind="stable")]:
        [row] = clips.slice(index, 1).to_pylist()
        # A second reading would be spoken just like the first, and count the same evidence twice.
        if not has_words(row["text"]) or (reading := (row["text_hash"], row["speaker"])) in seen:
            continue
        if row["sound_hash"] in used_sounds:
            continue
        seen.add(reading)
        prompt = prompts.pick_for(row) if prompted else None
        if prompt or not prompted:
            if row["sound_hash"]:
                used_sounds.add(row["sound_hash"])
            instruction = prompt_for(source.config, row["instruct"], row["speaker"])
            real = _readable_audio(row, decode.probe)
            known = {"id": row["id"], "source": source.name, "text": row["spoken"] or row["text"], "row": int(index)}
            yield EvalExample(**known, instruction=instruction, prompt=prompt, real=real, speaker=row["speaker"] or "")
    if ids := prompts.unprompted_ids:
        warn(f"{len(ids)} clips are not judged, as their speaker has no other to prompt with: {first_few(ids)}")


def draw_unseen(
    sources: Sequence[LoadedSplits], split: str, records: Mapping[str, Seen], limit: int, prompted: bool
) -> tuple[list[EvalExample], int, list[str]]:
    """Draw examples from a split, or from `all`, given each model's record. Seen clips are drawn only from `train` or
    `validation`, or from a corpus that has no others. Returns the examples, how many were seen, and the caveats."""
    unknown = (path for path, record in records.items() if not record.complete)
    notes = [f"{path} has no record of its training clips, and may have seen these." for path in unknown]
    seen = [part for record in records.values() for part in record.hashes]
    rows = {source.name: getattr(source.selection, "kept" if split == "all" else split) for source in sources}
    unseen = {source.name: unseen_rows(source, rows[source.name], seen) for source in sources}
    if split in ("all", "test") and any(map(len, unseen.values())):
        if left_out := sum(len(rows[name]) - len(unseen[name]) for name in rows):
            notes.append(f"Left out: {left_out:,} of the clips, as a model has trained or validated on them.")
            log_info(notes[-1])
        rows = unseen
    if not (examples := corpus_examples(sources, lambda source: rows[source.name], limit, prompted)):
        raise UserError(f"--data.path has no clip to judge among --clips {split}")
    return examples, sum(example.row not in unseen[example.source] for example in examples), notes


class _PromptPicker:
    """Picks one prompt for each speaker: a training clip if there is one, and near the best length."""

    def __init__(self, source: LoadedSplits, judged: np.ndarray) -> None:
        self._source, train = source, source.selection.train
        pool = np.union1d(train, judged)
        distance = np.abs(numbers(source.clips, "seconds")[pool] - _BEST_PROMPT_SECONDS)
        pool = pool[np.lexsort([distance, ~np.isin(pool, train)])]
        table = pa.table({"speaker": source.clips["speaker"].take(pool), "row": pool})
        groups = table.group_by("speaker", use_threads=False).aggregate([("row", "list")])  # keeps the order
        self._rows_of = dict(zip(groups["speaker"].to_pylist(), groups["row_list"], strict=True))
        self._texts = source.clips["text_hash"].fill_null(0).to_numpy()
        self._at = functools.cache(self._prompt_at)
        self.unprompted_ids: list[str] = []

    def pick_for(self, row: dict[str, Any]) -> Prompt | None:
        """Pick a prompt for a row. It never has the row's words, which the model could simply repeat."""
        own = self._rows_of[row["speaker"]].values.to_numpy()
        others = (index for index in own if self._texts[index] != row["text_hash"])
        if not (candidates := list(itertools.islice(others, _PROMPT_TRIES))):
            self.unprompted_ids.append(row["id"])
            return None
        return next((prompt for prompt in map(self._at, candidates) if prompt.audio), self._at(candidates[0]))

    def _prompt_at(self, index: int) -> Prompt:
        [row] = self._source.clips.slice(index, 1).to_pylist()
        audio = _readable_audio(row, read_prompt)
        return Prompt(
            row["id"], row["spoken"] or row["text"], audio, () if audio else tuple(self._vectors[index].as_py())
        )

    @functools.cached_property
    def _vectors(self) -> pa.ChunkedArray:
        return self._source.prepared.speaker_vectors()


def _readable_audio(row: dict[str, Any], read: Callable[[AudioRef], object]) -> AudioRef | None:
    """Give a row's audio, if `read` accepts it. A prepared set trains without its audio, so that may be gone."""
    if row["audio_path"] is None:
        return None
    try:
        read(audio_ref(row))
    except (decode.AudioError, UserError):
        return None
    return audio_ref(row)
