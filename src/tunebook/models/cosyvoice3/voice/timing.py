"""How long the stages of `voice` will take here: each network is timed on a small sample of its work."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from tunebook.audio import decode, transcribe
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.device.runtime import available_cores
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.store import LONGEST_SECONDS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS
from tunebook.models.cosyvoice3.modeling.frontend import Frontend, choose_provider
from tunebook.models.cosyvoice3.voice.survey import Survey, cut_excerpt
from tunebook.utils import files

T = TypeVar("T")
_TOKEN_RATE = 25
_SAMPLED_CLIPS = 16
_ENOUGH_SECONDS = 0.5
"""A sample that takes this long is not made any larger."""


class Timer:
    """Its methods return seconds. Ask for `speech` before `export` and `loading`, so that Whisper has gone by then."""

    def __init__(self, found: Survey, config: CosyVoice3Config, folder: ModelFolder, device: torch.device) -> None:
        self._found, self._config, self._folder, self._device = found, config, folder, device
        self._whispers: dict[tuple[str, str | None], float] = {}
        expected: list[float] = []
        if found.backlog:
            cut_excerpt(found, config.data, seconds=1)  # loads the detector
            taken, (length, self._clips) = _timed(lambda: cut_excerpt(found, config.data))
            total = sum(seconds for seconds, _ in found.backlog.values())
            # An excerpt of music or silence says nothing about the rest.
            lengths = [_length(clip) for clip in self._clips] or [float(np.mean(config.data.slice_seconds))]
            self._density = len(lengths) / length if self._clips else 1 / lengths[0]
            self._cutting = taken * total / length
            for whole, _ in found.backlog.values():  # however short, a recording gives a clip
                expected += np.resize(lengths, max(1, round(self._density * whole))).clip(max=whole).tolist()
        else:
            self._clips = []
            for ref in found.audio[:: len(found.audio) // _SAMPLED_CLIPS or 1][:_SAMPLED_CLIPS]:
                with contextlib.suppress(decode.AudioError):
                    if decode.probe(ref)[0] <= LONGEST_SECONDS:
                        self._clips.append(decode.load(ref))
        self._clips = [clip for clip in self._clips if _length(clip) >= 1] or [
            decode.Audio(np.zeros((1, 5 * WHISPER_RATE), np.float32), WHISPER_RATE)
        ]
        self.expected = len(expected)
        """How many clips the backlog will give."""
        self.all_seconds = seconds = np.concatenate([found.seconds, expected])
        kept = seconds[(config.data.min_seconds <= seconds) & (seconds <= config.data.max_seconds)]
        self.seconds = kept if len(kept) else seconds
        """Of the clips whose length the check will accept. With none, it is for the check to say so."""

    def transcription(self) -> float:
        data, backlog = self._config.data, self._found.backlog.values()
        unheard = sum(max(1, self._density * (length - reached)) for length, reached in backlog)
        return self._cutting + self._whisper(data.whisper_model, data.language) * unheard

    def check(self, share: float) -> float:
        """Of this share of the clips."""
        data, clip = self._config.data, self._clips[0]
        frontend = Frontend(self._folder, choose_provider(data.extract_on), available_cores())

        def extract() -> None:
            wave = resample(torch.from_numpy(clip.mono()), clip.rate, WHISPER_RATE)
            frontend.speech_tokens(wave)
            frontend.speaker_vector(wave)

        (first, _), (again, _) = _timed(extract), _timed(extract)
        seconds = first + again / _length(clip) * share * self.all_seconds.sum()
        if data.needs_whisper:
            seconds += self._whisper(data.whisper_model, data.language) * share * len(self.all_seconds)
        return seconds

    def speech(self, count: int, scored: bool, systems: int) -> float:
        """For so many systems to say `count` clips; if `scored`, also for Whisper to hear them and the real ones."""
        seconds = 0.0
        if scored:
            settings = self._config.evaluation.following(self._config.data)
            try:
                whisper = self._whisper(str(settings.whisper_model), settings.language, "evaluation")
            except UserError as error:
                raise UserError(f"{error} To go without a verdict, give --evaluation.scores off.") from error
            seconds += whisper * count * (systems + (systems > 1))
        loading, each = self._speaking
        return seconds + systems * (loading + each * count + self._decoding(count))

    def export(self, size: int) -> float:
        """The files are written, and read twice to compare them. The LM is loaded before that and after."""
        weights = self._folder.weights
        return 3 * _timed(lambda: files.digest(weights))[0] * size / weights.stat().st_size + 2 * self.loading

    @functools.cached_property
    def loading(self) -> float:
        """Of the LM."""
        return _timed(lambda: self._synthesizer.lm)[0]

    @functools.cached_property
    def _synthesizer(self) -> Synthesizer:
        return Synthesizer(self._folder, device=self._device)

    @functools.cached_property
    def _speaking(self) -> tuple[float, float]:
        """The loading, and a clip's work but for its decoding. Its prompt is another clip."""
        synthesizer, tokens = self._synthesizer, math.ceil(_TOKEN_RATE * self.seconds.mean())
        loading = self.loading + _timed(lambda: (synthesizer.flow, synthesizer.vocoder))[0]
        voice = Voice(speaker=torch.ones(synthesizer.flow.config.speaker_size))
        each = _scaled(lambda size: self._decode(1, size, 1), tokens)
        each += _scaled(lambda size: synthesizer.mel([0] * size, voice), 2 * tokens)
        each += _scaled(lambda size: synthesizer.vocoder(torch.zeros(MEL_BINS, FRAMES_PER_TOKEN * size)), tokens)
        return loading, each

    def _decoding(self, count: int) -> float:
        """A batch goes on until its longest clip has ended."""
        size = min(count, self._config.evaluation.batch_size)
        tokens = math.ceil(_TOKEN_RATE * np.quantile(self.seconds, size / (size + 1)))
        return math.ceil(count / size) * _scaled(lambda steps: self._decode(size, 1, steps), tokens, least=2)

    def _decode(self, rows: int, prefix: int, steps: int) -> None:
        request = decoding.Request(np.zeros(prefix, np.int64), np.ones(prefix, bool), steps, steps, (0,))
        decoding.decode(self._synthesizer.lm, [request] * rows, self._synthesizer.sampling, rows)

    def _whisper(self, name: str, language: str | None, section: str = "data") -> float:
        """For one clip."""
        if (name, language) not in self._whispers:
            place = str(folder) if (folder := Path(name).expanduser()).is_dir() else name
            whisper = transcribe.Transcriber(place, language, section)  # not timed: it may have to be downloaded
            batch = self._clips[: whisper.batch_size]
            if self._device.type != "cpu":
                whisper(batch)  # the first call also sets the device's kernels up
            self._whispers[name, language] = _timed(lambda: whisper(batch))[0] / len(batch)
        return self._whispers[name, language]


def _length(clip: decode.Audio) -> float:
    return clip.samples.shape[1] / clip.rate


def _timed(action: Callable[[], T]) -> tuple[float, T]:
    """Each action here ends with its result on the host, so no device is still at work."""
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def _scaled(action: Callable[[int], object], full: int, least: int = 12) -> float:
    """The time of `action(full)`. A slow machine runs smaller sizes only, and the line through the last two goes on."""
    size = min(least, full)
    action(size)  # to warm up
    earlier, (seconds, _) = (0, 0.0), _timed(lambda: action(size))
    while size < full and (seconds < _ENOUGH_SECONDS or not earlier[0]):
        earlier, size = (size, seconds), min(full, size * (2 if seconds > _ENOUGH_SECONDS / 4 else 4))
        seconds, _ = _timed(lambda: action(size))  # noqa: B023 (called at once)
    return seconds + max(0, seconds - earlier[1]) / (size - earlier[0]) * (full - size)
