"""A prepared set's pairs of a chosen and a rejected reading, as training samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from tunebook.data.packing import BREAKS, IGNORE
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, Selection, Utterances
from tunebook.models.cosyvoice3.data.store import (
    TOKENS_PER_SECOND,
    holds_pairs,
    lengths,
    member_sets,
    prepared_root,
    ragged,
    read_manifest,
)
from tunebook.models.cosyvoice3.modeling.sequence import Layout

_READINGS = "chosen_tokens", "rejected_tokens"


@dataclass(frozen=True)
class PairSamples:
    utterances: Utterances
    pairs: pa.Table
    """A row of `PAIR_SCHEMA` for each utterance."""
    layout: Layout
    interleave_probability: float
    reference: np.ndarray | None = None
    """[pairs, 2], the readings' log-probabilities under the model that the run starts from."""

    @property
    def lengths(self) -> np.ndarray:
        prompts = self.utterances.token_counts - self.utterances.speech_counts + 2
        return 2 * prompts + reading_lengths(self.pairs, self.utterances.speech_counts).sum(1)

    @property
    def seconds(self) -> np.ndarray:
        return reading_lengths(self.pairs, self.utterances.speech_counts).sum(1) / TOKENS_PER_SECOND

    def name(self, index: int) -> str:
        return self.utterances[index].id

    def text_ids(self) -> np.ndarray:
        return self.utterances.text_ids()

    def fingerprint(self) -> str:
        """Hash what the pairs add to the utterances."""
        hasher = xxhash.xxh3_128(self.pairs["unfinished"].fill_null(False).to_numpy().tobytes())
        for name in _READINGS:
            hasher.update(lengths(self.pairs, name).tobytes() + ragged(self.pairs[name])[0].tobytes())
        return hasher.hexdigest()

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Lay both readings out alike, and the same in every epoch, as the reference model scored them so."""
        if self.reference is None:
            raise UserError("this train.py lacks a step of --preset dpo: add the recipe's call of `with_reference`")
        clip = self.utterances[index]
        cells = (self.pairs[name][index] for name in _READINGS)
        readings = [cell.values.to_numpy() if cell.is_valid else clip.speech for cell in cells]
        interleave = np.random.default_rng(index).random() < self.interleave_probability
        interleave &= all(self.layout.fills_blocks(len(clip.text), len(speech)) for speech in readings)
        chosen, rejected = (self.layout.build(clip.instruct, clip.text, speech, interleave) for speech in readings)
        if self.pairs["unfinished"][index].as_py():  # it never drew an end, and must not be taught to draw none
            rejected["labels"][-1] = IGNORE
        return pair_sample(chosen, rejected, self.reference[index])


def pair_sample(
    chosen: dict[str, np.ndarray], rejected: dict[str, np.ndarray], reference: np.ndarray
) -> dict[str, np.ndarray]:
    """Join two sequences into one sample. Each one's `reference` stands at its last position, so that they keep a
    shared prefix. It is given as the bits of an fp32 number, since engines round a float input to 16 bits."""
    sample = {name: np.concatenate([chosen[name], rejected[name]]) for name in chosen}
    size, ends = len(sample["labels"]), [len(chosen["labels"]) - 1, -1]
    values = np.zeros(size, np.float32)
    values[ends] = reference
    return sample | {BREAKS: np.arange(size) == ends[0], "reference": values.view(np.int32)}


def reading_lengths(pairs: pa.Table, own: np.ndarray) -> np.ndarray:
    """Count the tokens of both readings, as [pairs, 2]. `own` counts those of the clips themselves."""
    chosen, rejected = (lengths(pairs, name) for name in _READINGS)
    return np.column_stack([np.where(pairs["chosen_tokens"].is_valid().to_numpy(), chosen, own), rejected])


def check_sets(paths: Sequence[str]) -> None:
    """Refuse a prepared set with no pairs from its manifest alone, so that a dry run does too."""
    for root in filter(None, map(prepared_root, paths)):
        for member in member_sets(root):
            if not holds_pairs(member, read_manifest(member)):
                raise _no_pairs_error(str(member))


def only_pairs(sources: Sequence[LoadedSplits], token_size: int) -> list[LoadedSplits]:
    """Drop the training and validation clips that have no pair. That comes after the split, so the test clips stay
    those of plain training, and are not only the texts that were hard. A source that the model reads well may be
    left with those alone, and they then show whether it is harmed."""
    found = [_drop_unpaired(source, token_size) for source in sources]
    idle = [source for source in found if not len(source.selection.train)]
    if idle and (len(idle) == len(found) or idle[0].config.weights):
        source = idle[0]
        reasons = (f"{len(rows):,} {r} ({advice(r, source.config)})" for r, rows in source.selection.dropped.items())
        weighted = ", so --data.weights cannot give it a share" * (len(idle) < len(found))
        raise UserError(f"no training clip of {source.path} has a pair{weighted}: {'; '.join(reasons)}")
    return found


def pair_splits(source: LoadedSplits, layout: Layout, interleave_probability: float) -> list[PairSamples]:
    """Build the training and the validation samples of a source from `only_pairs`."""
    pairs = source.prepared.pairs()
    assert pairs is not None
    parts = source.train_and_validation()
    return [PairSamples(part, pairs.take(part.rows), layout, interleave_probability) for part in parts]


def _no_pairs_error(path: str) -> UserError:
    return UserError(
        f"--data.path {path} holds no pairs to train on. `tunebook cosyvoice3 pairs` makes them, and the "
        "reject_speech_token column of CosyVoice's parquet shards is read too."
    )


def _drop_unpaired(source: LoadedSplits, token_size: int) -> LoadedSplits:
    if (pairs := source.prepared.pairs()) is None:
        raise _no_pairs_error(source.path)
    split = source.selection
    rows, dropped = np.union1d(split.train, split.validation), dict(split.dropped)
    problems = np.array([_pair_problem(source.clips, pairs, row, token_size) for row in rows.tolist()])
    dropped |= {str(reason): rows[problems == reason] for reason in np.unique(problems) if reason}
    train, validation = (np.intersect1d(part, rows[problems == ""]) for part in (split.train, split.validation))
    return replace(source, selection=Selection(train, validation, split.test, dropped))


def _pair_problem(clips: pa.Table, pairs: pa.Table, row: int, token_size: int) -> str:
    chosen, rejected = (pairs[name][row] for name in _READINGS)
    if not rejected.is_valid:
        return pairs["problem"][row].as_py() or "no_pair"
    chosen = chosen if chosen.is_valid else clips["speech_tokens"][row]
    readings = chosen.values.to_numpy(), rejected.values.to_numpy()
    usable = all(len(tokens) and tokens.max() < token_size for tokens in readings) and not np.array_equal(*readings)
    return "" if usable else "invalid_pair"
