"""Scoring generated speech with Whisper and the model's speaker encoder."""

import collections
import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_SECONDS
from tunebook.audio.metrics import ClipScore, counts_characters, score_clip
from tunebook.audio.transcribe import Transcriber, language_code, whisper_identity
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.data.transcripts import without_tags
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import AudioIndex, EvalContext, GeneratedAudio, load_audio
from tunebook.text.languages import AS_TYPED, detect_language, language_by_script
from tunebook.utils import console

_CLIPS_TO_DETECT = 4


class SpeechScorer:
    def __init__(self, config: ScoringConfig, device: torch.device) -> None:
        self.name = str(config.whisper_model)
        self._whisper = Transcriber(self.name, config.language, "evaluation", device)
        self.spellings = self._whisper.spellings
        self.key = whisper_identity(self.name)

    def languages(self, examples: Sequence[EvalExample]) -> list[str]:
        """Choose each example's language before any model speaks, as Whisper would take poor speech for another."""
        scripts = [language_by_script(without_tags(example.text)) for example in examples]
        if not self._whisper.multilingual and any(scripts):
            raise UserError(f"--evaluation.whisper-model {self.name} knows only English, but some texts are not")
        if self._whisper.language:
            return [self._whisper.language] * len(examples)
        groups = collections.defaultdict(list)
        for example, script in zip(examples, scripts, strict=True):
            groups[example.source, script].append(example)
        found = {(source, script): script or self._detect_language(group) for (source, script), group in groups.items()}
        for source, script in groups:  # a short Japanese text may have no kana
            if script == "zh" and len(groups.get((source, "ja"), ())) > len(groups[source, script]):
                found[source, script] = "ja"
        return [found[example.source, script] for example, script in zip(examples, scripts, strict=True)]

    def score(
        self,
        context: EvalContext,
        name: str,
        examples: Sequence[EvalExample],
        languages: Sequence[str],
        generations: Sequence[GeneratedAudio | None],
    ) -> list[ClipScore | None]:
        """Score one model's speech. Only clips that are not in its index are transcribed."""
        index, keys, pending = AudioIndex(context.root / name), [], []
        for i, (language, generation) in enumerate(zip(languages, generations, strict=True)):
            keys.append(key := hash_key(self.key, language, generation and generation.key))
            if generation and generation.sound and key not in index.entries:
                pending.append((i, generation.sound))
        if pending:
            pending.sort(key=lambda item: languages[item[0]])
            size = self._whisper.batch_size
            with console.progress(f"scoring ({name})", len(pending), "clip") as bar:
                for language, group in itertools.groupby(pending, lambda item: languages[item[0]]):
                    while batch := [(i, load_audio(ref)) for i, ref in itertools.islice(group, size)]:
                        hypotheses = self.transcribe([audio for _, audio in batch], language)
                        for (i, _), words in zip(batch, hypotheses, strict=True):
                            index.entries[keys[i]] = {"heard": words}
                        index.save()
                        bar.update(len(batch))
        scores: list[ClipScore | None] = [None] * len(examples)
        similarities = context.similarities(name, examples, generations)
        for i, (example, generation) in enumerate(zip(examples, generations, strict=True)):
            if generation:
                scores[i] = score_clip(
                    without_tags(example.text),
                    index.entries.get(keys[i], {}).get("heard", ""),
                    languages[i],
                    seconds=generation.seconds if keys[i] in index.entries else 0,
                    similarity=similarities[i],
                    hit_limit=generation.hit_limit,
                    real_seconds=real.seconds if (real := context.recording(example)) else None,
                    spellings=self.spellings,
                )
        return scores

    def transcribe(self, clips: Sequence[Audio], language: str) -> list[str]:
        """Transcribe clips. One that is too long for Whisper is cut into equal parts, so that all of it counts."""
        counts = [math.ceil(clip.samples.shape[1] / clip.rate / WHISPER_SECONDS) for clip in clips]
        parts = [
            Audio(samples, clip.rate)
            for clip, count in zip(clips, counts, strict=True)
            for samples in np.array_split(clip.samples, count, axis=1)
        ]
        size = self._whisper.batch_size
        hypotheses = (text for i in range(0, len(parts), size) for text in self._whisper(parts[i : i + size], language))
        return [" ".join(itertools.islice(hypotheses, count)).strip() for count in counts]

    def _detect_language(self, examples: Sequence[EvalExample]) -> str:
        """Detect the language of the real recordings; without them, of the prompts whose script does not show it."""
        letters = {letter for example in examples for letter in without_tags(example.text) if letter.isalpha()}
        prompts = [example.prompt for example in examples if example.prompt]
        refs = [example.real for example in examples if example.real]
        refs = refs or [prompt.audio for prompt in prompts if prompt.audio and not language_by_script(prompt.text)]
        if refs := list(dict.fromkeys(refs))[:_CLIPS_TO_DETECT]:
            # A short clip may sound like Chinese or Korean, which texts with none of their letters rule out.
            spaced = bool(letters) and not any(map(language_by_script, letters))
            clips = list(map(load_audio, refs))
            return self._whisper.detect_language(clips, ruled_out=lambda code: spaced and counts_characters(code))
        expected = examples[0].language if examples[0].language != AS_TYPED else None
        found = detect_language(" ".join(example.text for example in examples), expected)
        with contextlib.suppress(UserError):  # a language that this Whisper lacks
            if code := language_code(self.name, found or ("en" if all(map(str.isascii, letters)) else None)):
                return code
        raise UserError(
            f"there is no recording that shows the language of {examples[0].source}: give --evaluation.language"
        )
