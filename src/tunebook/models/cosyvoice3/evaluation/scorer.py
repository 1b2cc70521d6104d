"""Whisper and the speaker encoder, turning renderings into scores."""

import collections
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_SECONDS
from tunebook.audio.metrics.error_rate import language_by_script
from tunebook.audio.metrics.scores import ClipScore, cosine_similarity, score_clip
from tunebook.audio.transcribe import Transcriber
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.data.store import SHORTEST_SECONDS
from tunebook.models.cosyvoice3.data.transcripts import without_tags
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import EvalContext, GeneratedAudio, Store, load
from tunebook.utils import console, files

_CLIPS_TO_DETECT = 4


class SpeechScorer:
    def __init__(self, config: ScoringConfig, device: torch.device) -> None:
        self.name = str(config.whisper_model)
        folder = Path(self.name).expanduser()
        self._whisper = Transcriber(
            str(folder) if folder.is_dir() else self.name, config.language, "evaluation", device
        )
        self.spellings = self._whisper.spellings
        self.key = files.digest(*sorted(filter(Path.is_file, folder.iterdir()))) if folder.is_dir() else self.name

    def languages(self, trials: Sequence[EvalExample]) -> list[str]:
        """Settled before any model speaks: left to itself, Whisper would take poor speech for another language."""
        scripts = [language_by_script(without_tags(trial.text)) for trial in trials]
        if not self._whisper.multilingual and any(scripts):
            raise UserError(f"--evaluation.whisper-model {self.name} knows only English, but some texts are not")
        if self._whisper.language:
            return [self._whisper.language] * len(trials)
        groups = collections.defaultdict(list)
        for trial, script in zip(trials, scripts, strict=True):
            groups[trial.source, script].append(trial)
        found = {(source, script): script or self._detect(group) for (source, script), group in groups.items()}
        for source, script in groups:  # a short Japanese text may have no kana
            if script == "zh" and len(groups.get((source, "ja"), ())) > len(groups[source, script]):
                found[source, script] = "ja"
        return [found[trial.source, script] for trial, script in zip(trials, scripts, strict=True)]

    def score(
        self,
        stage: EvalContext,
        name: str,
        trials: Sequence[EvalExample],
        languages: Sequence[str],
        renderings: Sequence[GeneratedAudio | None],
    ) -> list[ClipScore | None]:
        store = Store(stage.root / name)
        keys = [
            hash_key(self.key, language, stage.encoder_key, stage.prompt_key(trial.prompt), rendering and rendering.key)
            for trial, language, rendering in zip(trials, languages, renderings, strict=True)
        ]
        due = [
            (i, rendering.audio)
            for i, rendering in enumerate(renderings)
            if rendering and rendering.audio and rendering.seconds >= SHORTEST_SECONDS and keys[i] not in store.entries
        ]
        if due:
            with console.progress(f"listening ({name})", len(due), "clip") as bar:
                due.sort(key=lambda item: languages[item[0]])
                for language, group in itertools.groupby(due, lambda item: languages[item[0]]):
                    while batch := [(i, load(ref)) for i, ref in itertools.islice(group, self._whisper.batch_size)]:
                        heard = self.transcribe([audio for _, audio in batch], language)
                        for (i, audio), words in zip(batch, heard, strict=True):
                            vectors = stage.speaker_vector(audio), stage.wanted_vector(trials[i].prompt)
                            store.entries[keys[i]] = {"heard": words, "similarity": cosine_similarity(*vectors)}
                        store.save()
                        bar.update(len(batch))
        return [
            score_clip(
                without_tags(trial.text),
                language=language,
                **store.entries.get(key, {"heard": "", "similarity": 0.0}),
                seconds=rendering.seconds if key in store.entries else 0,
                hit_limit=rendering.hit_limit,
                real_seconds=real.seconds if (real := stage.recording(trial)) else None,
                spellings=self.spellings,
            )
            if rendering
            else None
            for trial, language, rendering, key in zip(trials, languages, renderings, keys, strict=True)
        ]

    def transcribe(self, clips: Sequence[Audio], language: str) -> list[str]:
        """Speech that is too long for Whisper is heard in equal parts, so that all of a runaway counts."""
        counts = [math.ceil(clip.samples.shape[1] / clip.rate / WHISPER_SECONDS) for clip in clips]
        parts = [
            Audio(samples, clip.rate)
            for clip, count in zip(clips, counts, strict=True)
            for samples in np.array_split(clip.samples, count, axis=1)
        ]
        size = self._whisper.batch_size
        heard = (text for i in range(0, len(parts), size) for text in self._whisper(parts[i : i + size], language))
        return [" ".join(itertools.islice(heard, count)).strip() for count in counts]

    def _detect(self, trials: Sequence[EvalExample]) -> str:
        """From the real recordings; without them, from the prompts that are written in such a script too."""
        prompts = (trial.prompt for trial in trials if trial.prompt and not language_by_script(trial.prompt.text))
        refs = [trial.real for trial in trials if trial.real] or [prompt.audio for prompt in prompts if prompt.audio]
        if refs:
            return self._whisper.detect_language([load(ref) for ref in list(dict.fromkeys(refs))[:_CLIPS_TO_DETECT]])
        if all(letter.isascii() for trial in trials for letter in trial.text if letter.isalpha()):
            return "en"
        raise UserError(
            f"there is no recording that shows the language of {trials[0].source}: give --evaluation.language"
        )
