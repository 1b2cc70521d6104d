"""One model's speech for a set of trials, kept on disk so that nothing is spoken or heard twice."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import xxhash

import tunebook
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.constants import (
    BACKBONE,
    SETTINGS,
    SPEAKER_ENCODER,
    SPEECH_TOKENIZER,
    TEXT_TOKENIZER,
    VOCODER_WEIGHTS,
)
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, Prompt
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.utils import console, files

FORMAT = 1
REAL, BASE = "real", "base"
_INDEX = "index.json"
_SPEAKER_SECONDS = 30


@dataclass(frozen=True)
class EvalModel:
    name: str
    """Also the name of its folder of audio."""
    identity: str
    """Changes whenever its weights do."""
    load: Callable[[], Synthesizer]


@dataclass(frozen=True)
class GeneratedAudio:
    key: str
    """Of all that the sound depends on."""
    audio: AudioRef | None
    """None where the model said nothing."""
    seconds: float
    hit_limit: bool = False


def folder_identity(folder: ModelFolder) -> str:
    """Of every file that the speech depends on."""
    names = VOCODER_WEIGHTS, SETTINGS, SPEECH_TOKENIZER, SPEAKER_ENCODER, f"{BACKBONE}/config.json"
    paths = [folder.weights, folder.flow_weights, *(folder.root / name for name in (*names, *TEXT_TOKENIZER))]
    return files.digest(*filter(Path.is_file, paths))


class Store:
    """What is known about the audio of one system, by key. It is a cache: if it cannot be read, it starts anew."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            stored = json.loads((folder / _INDEX).read_text(encoding="utf-8"))
            self.entries: dict[str, Any] = dict(stored["entries"]) if stored["format"] == FORMAT else {}
        except (OSError, ValueError, KeyError, TypeError):
            self.entries = {}

    def save(self) -> None:
        files.write_json(self.folder / _INDEX, {"format": FORMAT, "entries": self.entries})


@dataclass(eq=False)
class EvalContext:
    """The conditions that all systems share. `folder` has the speaker encoder, and `root` takes the audio."""

    config: ScoringConfig
    folder: ModelFolder
    root: Path
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Changes to each model's own settings."""
    voice: Voice | None = None
    """Speaks the trials that have no prompt."""

    def __post_init__(self) -> None:
        self._frontend = Frontend(self.folder, threads=torch.get_num_threads())
        self.encoder_key = hash_key(files.digest(self.folder.root / SPEAKER_ENCODER), extract.VERSION)
        self._sound_key = functools.cache(_sound_key)
        self.wanted_vector = functools.cache(self._wanted_vector)

    def speak(self, system: EvalModel, trials: Sequence[EvalExample]) -> list[GeneratedAudio]:
        store, keys = Store(self.root / system.name), [self._key(system, trial) for trial in trials]
        paths = [
            store.folder / f"{file_stem(Path(trial.id).name)}-{key[:8]}.wav"
            for trial, key in zip(trials, keys, strict=True)
        ]
        due = [i for i, key in enumerate(keys) if key not in store.entries or not paths[i].is_file()]
        if due:
            synthesizer, size = system.load(), self.config.batch_size
            sampling = dataclasses.replace(synthesizer.sampling, **self.sampling)
            clone = functools.lru_cache(size)(synthesizer.clone)
            with console.progress(f"speaking ({system.name})", len(due), "clip") as bar:
                for batch in (due[start : start + size] for start in range(0, len(due), size)):
                    texts, voices = zip(*(self._request(system, trials[i], clone) for i in batch), strict=True)
                    speeches = synthesizer.speak(
                        texts, voices, seed=self.config.seed, sampling=sampling, clean=False, batch_size=size
                    )
                    for i, speech in zip(batch, speeches, strict=True):
                        _write_wave(paths[i], speech.wave, speech.rate)
                        store.entries[keys[i]] = {"seconds": speech.seconds, "hit_limit": speech.hit_limit}
                    store.save()
                    bar.update(len(batch))
        return [
            GeneratedAudio(key, AudioRef(str(path)) if store.entries[key]["seconds"] else None, **store.entries[key])
            for key, path in zip(keys, paths, strict=True)
        ]

    def recording(self, trial: EvalExample) -> GeneratedAudio | None:
        if trial.real is None:
            return None
        return GeneratedAudio(self._sound_key(trial.real), trial.real, decode.probe(trial.real)[0])

    def speaker_vector(self, audio: decode.Audio) -> np.ndarray:
        return speaker_vector(self._frontend, audio)

    def prompt_key(self, prompt: Prompt | None) -> str:
        if prompt is None:
            voice: Any = self.voice
            return hash_key(voice.speaker.tolist(), voice.prompt, voice.tokens)
        return hash_key(prompt.text, prompt.audio and self._sound_key(prompt.audio), prompt.vector, self.encoder_key)

    def _wanted_vector(self, prompt: Prompt | None) -> np.ndarray:
        """Of the voice that the models were asked to speak in."""
        if prompt is None:
            return np.asarray(self.voice and self.voice.speaker, np.float32)
        return self.speaker_vector(load(prompt.audio)) if prompt.audio else np.array(prompt.vector, np.float32)

    def _prompting(self, system: EvalModel) -> str:
        if self.config.prompt == "mixed":
            return "clip" if system.name == BASE else "vector"
        return self.config.prompt

    def _request(self, system: EvalModel, trial: EvalExample, clone: Callable[..., Voice]) -> tuple[str, Any]:
        prompt = trial.prompt
        if prompt is None:
            return trial.text, self.voice
        if self._prompting(system) == "clip" and prompt.audio:
            return trial.text, clone(prompt.audio, trial.instruction + prompt.text)
        return trial.instruction + trial.text, Voice(speaker=torch.from_numpy(self.wanted_vector(prompt)))

    def _key(self, system: EvalModel, trial: EvalExample) -> str:
        conditions = tunebook.__version__, self._prompting(system), self.config.seed, dict(self.sampling)
        return hash_key(system.identity, conditions, trial.instruction, trial.text, self.prompt_key(trial.prompt))


def speaker_vector(frontend: Frontend, audio: decode.Audio) -> np.ndarray:
    wave = torch.from_numpy(audio.mono()[: _SPEAKER_SECONDS * audio.rate])
    return np.nan_to_num(frontend.speaker_vector(resample(wave, audio.rate, WHISPER_RATE)))


def load(ref: AudioRef) -> decode.Audio:
    try:
        return decode.load(ref)
    except decode.AudioError as error:
        raise UserError(f"cannot read {error}") from error


def file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", re.sub(r"\.\w{2,4}$", "", name))[-50:].strip("_") or "clip"


def _sound_key(ref: AudioRef) -> str:
    audio = load(ref)
    return xxhash.xxh3_128_hexdigest(audio.samples.data, seed=audio.rate)


def _write_wave(path: Path, wave: np.ndarray, rate: int) -> None:
    with files.atomic(path) as temporary:
        try:
            soundfile.write(temporary, decode.within_full_scale(np.nan_to_num(wave)), rate, "PCM_16", format="WAV")
        except soundfile.SoundFileError as error:
            raise UserError(f"cannot write {path}; is the disk full? ({first_line(error)})") from error
