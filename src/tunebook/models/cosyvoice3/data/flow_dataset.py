"""The prepared corpus as the flow's training samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import FlowTrainingConfig
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER
from tunebook.models.cosyvoice3.data.mels import BYTES_PER_TOKEN, Mels, open_mels
from tunebook.models.cosyvoice3.data.quality import HARD, below_limits, given_limits, require_scores
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, Utterances
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, flow_sample
from tunebook.models.cosyvoice3.modeling.loading import flow_config
from tunebook.utils.console import log_info

_LONGEST_PROMPT = 0.3
"""The longest prompt, as a share of the clip."""


@dataclass(frozen=True)
class FlowSamples:
    utterances: Utterances
    mels: Mels
    vectors: np.ndarray
    """[clips, size]"""
    config: FlowTrainingConfig
    unconditional_rate: float

    @property
    def lengths(self) -> np.ndarray:
        return self.utterances.speech_counts

    @property
    def seconds(self) -> np.ndarray:
        return self.utterances.seconds

    def name(self, index: int) -> str:
        return self.utterances[index].id

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        tokens = self.utterances[index].speech
        mel = self.mels[index][: FRAMES_PER_TOKEN * len(tokens)]
        chunked, prompted, conditioned, time = rng.random(4)
        prompt = int(rng.integers(int(_LONGEST_PROMPT * len(mel)), endpoint=True))
        return flow_sample(
            tokens,
            mel,
            self.vectors[index],
            noise=rng.standard_normal(mel.shape, np.float32),
            time=time,
            known_frames=prompt if prompted < self.config.prompt_probability else 0,
            conditioned=conditioned >= self.unconditional_rate,
            chunked=chunked < self.config.chunked_probability,
        )


def only_clean(source: LoadedSplits, config: FlowTrainingConfig) -> LoadedSplits:
    """Drop the training and validation clips whose sound the flow should not learn. That comes after the split, so the
    flow never trains on a clip that the LM holds out."""
    flags = given_limits("flow", config, HARD)
    require_scores(source.prepared, source.config.check_quality, flags)
    if not source.config.check_quality:
        return source
    split, failed = source.selection, below_limits(source.clips, HARD, config)
    is_clean = ~np.any(list(failed.values()), axis=0)
    if flags and not is_clean[split.train].any():
        raise UserError(f"no training clip of {source.path} is left for the flow: lower {' or '.join(flags)}")
    # A handful of clips may have all its clean ones in another split.
    train, validation = (
        rows[is_clean[rows]] if is_clean[rows].any() else rows for rows in (split.train, split.validation)
    )
    rest, dropped = (
        np.setdiff1d(np.union1d(split.train, split.validation), np.union1d(train, validation)),
        dict(split.dropped),
    )
    for reason, marks in failed.items():
        if marks[rest].any():
            dropped[reason], rest = rest[marks[rest]], rest[~marks[rest]]
    return replace(source, selection=replace(split, train=train, validation=validation, dropped=dropped))


def flow_splits(
    sources: Sequence[LoadedSplits], config: FlowTrainingConfig, folder: ModelFolder
) -> list[list[FlowSamples]]:
    """Build each source's training and validation samples."""
    sizes = flow_config(folder)
    parts = [source.train_and_validation() for source in sources]
    tokens = sum(int(part.speech_counts.sum()) for pair in parts for part in pair)
    keep = tokens * BYTES_PER_TOKEN <= config.mel_cache_gb * 1e9

    def samples(source: LoadedSplits, utterances: Utterances) -> FlowSamples:
        rows = utterances.rows
        mels = open_mels(source, rows, folder, keep)
        vectors = _vectors(source, rows, sizes.speaker_size)
        if config.speaker_vector == "speaker":
            _use_speaker_means(vectors, source, rows)
        return FlowSamples(utterances, mels, vectors, config, sizes.unconditional_rate)

    splits = [[samples(source, part) for part in pair] for source, pair in zip(sources, parts, strict=True)]
    if not all(train.mels.are_cached for train, _ in splits):
        log_info(
            f"The mels take {tokens * BYTES_PER_TOKEN / 1e9:.2g} GB, which is over --flow.mel-cache-gb, so each epoch "
            "decodes the audio again. --loader.num-workers does that in the background."
        )
    return splits


def _vectors(source: LoadedSplits, rows: np.ndarray, size: int) -> np.ndarray:
    table = source.prepared.speaker_vectors().take(rows)
    if (pc.list_value_length(table).fill_null(0).to_numpy() != size).any():
        raise UserError(f"the flow takes speaker vectors of {size} values, which {SPEAKER_ENCODER} does not give")
    return np.array(pc.list_flatten(table).to_numpy()).reshape(-1, size)


def _use_speaker_means(vectors: np.ndarray, source: LoadedSplits, rows: np.ndarray) -> None:
    """Replace each vector with the mean over its speaker's training clips, if the speaker has any."""
    names, train = source.clips["speaker"].fill_null(""), source.selection.train
    known = pc.unique(names.take(train))
    owners, wanted = (pc.index_in(names.take(part), known).fill_null(-1).to_numpy() for part in (train, rows))
    sums = np.zeros((len(known), vectors.shape[1]))
    np.add.at(sums, owners, _vectors(source, train, vectors.shape[1]))
    vectors[wanted >= 0] = (sums / np.bincount(owners)[:, None])[wanted[wanted >= 0]]
