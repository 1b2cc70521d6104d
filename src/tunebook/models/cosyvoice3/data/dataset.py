"""The prepared corpus as training samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.data.cache import hash_key
from tunebook.data.sampler import check_budget
from tunebook.data.samples import Samples, TrainingData
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.flow_dataset import flow_splits, only_clean
from tunebook.models.cosyvoice3.data.pair_dataset import only_pairs, pair_splits
from tunebook.models.cosyvoice3.data.report import build_report, summarize
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, Utterances, data_fingerprint
from tunebook.models.cosyvoice3.data.user_steps import Step
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.utils.console import log_info, warn


@dataclass(frozen=True)
class SpeechSamples:
    utterances: Utterances
    layout: Layout
    interleave_probability: float

    @property
    def lengths(self) -> np.ndarray:
        return self.utterances.token_counts + 2

    @property
    def seconds(self) -> np.ndarray:
        return self.utterances.seconds

    def name(self, index: int) -> str:
        return self.utterances[index].id

    def text_ids(self) -> np.ndarray:
        return self.utterances.text_ids()

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        clip = self.utterances[index]
        return self.layout.build(clip.instruct, clip.text, clip.speech, rng.random() < self.interleave_probability)


def load_data(config: CosyVoice3Config, folder: ModelFolder, steps: Sequence[Step] = ()) -> TrainingData:
    """Prepare each `--data.path` that needs it, show what was kept and dropped, and return the samples.

    Each of `steps` takes a source's clips as a `datasets.Dataset`, and returns them after its `map` or `filter`. It may
    change `text`, `instruct`, `speaker` and `split`. The report lists the clips that it drops under its name.
    """
    if config.grpo.enabled:
        raise UserError("this train.py lacks a step of --preset grpo: add the recipe's call of `load_texts`")
    sources = open_sources(config.data, folder, steps=steps)
    if config.dpo.enabled:
        sources = only_pairs(sources, folder.speech_token_size)
    if config.model.train_module == "flow":
        sources = [only_clean(source, config.flow) for source in sources]
    report, fingerprint = build_report(sources), data_fingerprint(sources)
    log_info(summarize(report, config.data))

    _check_tags_occur(config.data.new_tags, sources)

    splits: Sequence[Any]
    layout = Layout(folder.speech_token_size, config.model.mix_ratio or folder.mix_ratio)
    interleave = config.model.interleave_probability
    if config.model.train_module == "flow":
        splits = flow_splits(sources, config.flow, folder)
    elif config.dpo.enabled:
        splits = [pair_splits(source, layout, interleave) for source in sources]
        fingerprint = hash_key(fingerprint, [[part.fingerprint() for part in split] for split in splits])
    else:
        splits = [[SpeechSamples(part, layout, interleave) for part in s.train_and_validation()] for s in sources]
    named = {source.name: split for source, split in zip(sources, splits, strict=True)}
    del sources  # with the pages that the filters and the report have read
    pa.default_memory_pool().release_unused()

    train: dict[str, Samples] = {name: split[0] for name, split in named.items() if len(split[0].lengths)}
    validation: dict[str, Samples] = {name: split[1] for name, split in named.items() if len(split[1].lengths)}
    for samples in *train.values(), *validation.values():
        check_budget(samples, config.training)  # now, before the model loads
    if config.data.validation_fraction and not validation:
        warn("there are too few clips to hold any out, so this run has no validation")
    return TrainingData(train=train, validation=validation, fingerprint=fingerprint, report=report)


def _check_tags_occur(tags: Sequence[str], sources: Sequence[LoadedSplits]) -> None:
    for tag in tags:
        counts = (pc.match_substring(s.clips["text"], tag).to_numpy()[s.selection.train].sum() for s in sources)
        if not (count := sum(counts)):
            raise UserError(
                f"--data.new-tags {tag} is in no transcript that is trained on; upper and lower case differ"
            )
        log_info(f"The new tag {tag} is in {count:,} of the training clips.")
