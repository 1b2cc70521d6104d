"""The prepared corpus as the LM's training samples."""

from dataclasses import dataclass

import numpy as np

from tunebook.console import say, warn
from tunebook.data.plan import check_budget
from tunebook.data.samples import TrainingData
from tunebook.models.cosyvoice3.config_registry import CosyVoice3Config
from tunebook.models.cosyvoice3.corpus import Utterances, load_corpus
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.sequence import Layout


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


def load_data(config: CosyVoice3Config, folder: ModelFolder) -> TrainingData:
    """Extracts tokens from whatever has none yet, and sums up on screen what was kept and dropped."""
    layout = Layout(folder.speech_token_size, config.model.mix_ratio or folder.mix_ratio)
    corpus = load_corpus(config.data, folder)
    say(corpus.summary)

    def samples(utterances: Utterances) -> SpeechSamples:
        result = SpeechSamples(utterances, layout, config.model.interleave_probability)
        check_budget(result, config.training)  # now, before the model loads
        return result

    validation = {source.name: samples(source.validation) for source in corpus.sources if len(source.validation)}
    if config.data.validation_fraction and not validation:
        warn("there are too few clips to hold any out, so this run has no validation")
    return TrainingData(
        train={source.name: samples(source.train) for source in corpus.sources},
        validation=validation,
        fingerprint=corpus.fingerprint,
        report=corpus.report,
    )
