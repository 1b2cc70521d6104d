"""What `pairs` and GRPO share: asking the LM for a reading of a text, voicing it, and scoring what is heard."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tunebook.audio.decode import Audio
from tunebook.audio.metrics import ClipScore, cosine_similarity, score_clip
from tunebook.models.cosyvoice3.data.store import SHORTEST_SECONDS, TOKENS_PER_SECOND
from tunebook.models.cosyvoice3.data.transcripts import without_tags
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import speaker_vector
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.inference.decoding import Request
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.models.cosyvoice3.modeling.sequence import Layout


@dataclass(frozen=True)
class Hearing:
    """What was heard of a reading. By default, nothing."""

    heard: str = ""
    similarity: float = 0.0
    seconds: float = 0.0
    wave: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))


@dataclass(frozen=True)
class Script:
    """A text to read. The LM gets the same prompt as in training, so that the readings are its own under it."""

    example: EvalExample
    instruct_ids: list[int]
    text_ids: list[int]
    speaker: str
    voice: Voice
    """Only the flow gets it."""
    real_seconds: float | None = None

    def request(self, layout: Layout, sampling: Sampling, seed: Sequence[int]) -> Request:
        row = layout.build(self.instruct_ids, self.text_ids, ())
        return Request(row["input_ids"], row["is_speech"], *sampling.length_limits(len(self.text_ids)), seed=seed)

    def score(self, hearing: Hearing | None, tokens: int, language: str, scorer: SpeechScorer) -> ClipScore:
        """Score a reading. One that the LM did not end is the slowest to voice and sure to lose, so it has no
        `hearing`, and counts as all wrong."""
        found = hearing or Hearing(seconds=tokens / TOKENS_PER_SECOND)
        return score_clip(
            without_tags(self.example.text),
            found.heard,
            language,
            seconds=found.seconds,
            similarity=found.similarity,
            real_seconds=self.real_seconds,
            hit_limit=hearing is None,
            spellings=scorer.spellings,
        )


class Listener:
    """Voices readings, transcribes them, and compares their speaker with the voice that was asked for."""

    def __init__(self, synthesizer: Synthesizer, scorer: SpeechScorer) -> None:
        self._synthesizer, self._scorer = synthesizer, scorer
        self._frontend = Frontend(synthesizer.folder, threads=torch.get_num_threads())

    def __call__(
        self, readings: Sequence[Sequence[int]], voices: Sequence[Voice], languages: Sequence[str]
    ) -> list[Hearing]:
        rate, found = self._synthesizer.rate, [Hearing()] * len(readings)
        clips: dict[str, dict[int, Audio]] = {}
        for number, wave in enumerate(map(np.nan_to_num, self._synthesizer.render_batch(readings, voices))):
            if len(wave) / rate >= SHORTEST_SECONDS:
                clips.setdefault(languages[number], {})[number] = Audio(wave[None], rate)
        for language, group in clips.items():
            transcripts = self._scorer.transcribe(list(group.values()), language)
            for (number, audio), words in zip(group.items(), transcripts, strict=True):
                vector, [wave] = speaker_vector(self._frontend, audio), audio.samples
                similarity = cosine_similarity(vector, np.asarray(voices[number].speaker))
                found[number] = Hearing(words, similarity, len(wave) / rate, wave)
        return found
