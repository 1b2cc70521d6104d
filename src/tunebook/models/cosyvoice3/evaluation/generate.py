"""One model's speech for a set of examples, cached on disk so that nothing is synthesized or transcribed twice."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

import tunebook
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.audio.metrics import cosine_similarity
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.config.presets import SamplingConfig
from tunebook.models.cosyvoice3.constants import (
    BACKBONE,
    SETTINGS,
    SPEAKER_ENCODER,
    SPEECH_TOKENIZER,
    TEXT_TOKENIZER,
    VOCODER_WEIGHTS,
)
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.data.store import SHORTEST_SECONDS
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, Prompt
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.adapters import open_adapters
from tunebook.models.cosyvoice3.inference.output import is_replaceable, write_audio
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.utils import console, files
from tunebook.utils.hub import split_model_name
from tunebook.utils.manifest import read_manifest

FORMAT = 1
REAL, BASE = "real", "base"
_INDEX = "index.json"
_SPEAKER_SECONDS = 30


@dataclass(frozen=True)
class EvalModel:
    """A model to evaluate, which is loaded only when it has to speak."""

    name: str
    """Also the name of its folder of audio."""
    identity: str
    """Changes whenever its weights, its precision or its flow's steps do."""
    load: Callable[[], Synthesizer]
    voice: Voice | None = None
    """Takes the place of the context's voice."""


@dataclass(frozen=True)
class GeneratedAudio:
    """A model's speech for one example, or the real recording."""

    key: str
    """A hash of everything that the sound depends on."""
    audio: AudioRef | None
    """None where the model said nothing."""
    seconds: float
    hit_limit: bool = False

    @property
    def sound(self) -> AudioRef | None:
        """Give the audio, if it is long enough to be scored."""
        return self.audio if self.seconds >= SHORTEST_SECONDS else None


def folder_identity(folder: ModelFolder) -> str:
    """Hash every file of a model that its speech depends on."""
    names = VOCODER_WEIGHTS, SETTINGS, SPEECH_TOKENIZER, SPEAKER_ENCODER, f"{BACKBONE}/config.json"
    paths = [folder.weights, folder.flow_weights, *(folder.root / name for name in (*names, *TEXT_TOKENIZER))]
    return files.digest(*filter(Path.is_file, paths))


def open_model(
    name: str,
    path: str,
    adapters: Sequence[str],
    device: torch.device,
    options: dict[str, Any],
    flag: str = "--model.path",
) -> EvalModel:
    parts = [file for adapter in open_adapters(adapters) for file in sorted(adapter.root.glob("adapter_*"))]
    identity = hash_key(folder_identity(open_folder(path, "synthesize", flag)), files.digest(*parts), options)
    return EvalModel(name, identity, lambda: Synthesizer.load(path, adapters, device.type, **options))


def name_models(paths: Sequence[str]) -> list[str]:
    """Give each model a name of its own. A run's export takes that of the run, and BASE+FILE that of the file."""
    names = [BASE, REAL]
    for path in paths:
        base, checkpoints = split_model_name(path)
        last = Path([base, *checkpoints][-1]).expanduser().resolve()
        name = _file_stem(last.parent.name if last.name == "export" else last.name)
        while name in names:
            name += f"-{len(names) - 1}"
        names.append(name)
    return names[2:]


class AudioIndex:
    """One model's folder of audio, with a cache of what is known about each clip. A damaged cache starts anew."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(UserError):
            self.entries = read_manifest(folder / _INDEX, _StoredIndex, version=FORMAT).entries

    def save(self) -> None:
        files.write_json(self.folder / _INDEX, {"format": FORMAT, "entries": self.entries})

    def audio_path(self, clip_id: str, key: str) -> Path:
        """Name a clip's file. A name that holds a file of the user's is skipped: that is not replaced or scored."""
        stem = f"{_file_stem(Path(clip_id).name)}-{key[:8]}"
        names = itertools.chain([f"{stem}.wav"], (f"{stem}-{number}.wav" for number in itertools.count(2)))
        return next(path for path in map(self.folder.joinpath, names) if is_replaceable(path))

    def clear(self) -> None:
        """Delete the cache and the synthesized audio, but no file of the user's."""
        self.entries = {}
        (self.folder / _INDEX).unlink(missing_ok=True)
        for path in self.folder.glob("*.wav"):
            delete_synthesized(path)


@dataclass(frozen=True)
class _StoredIndex:
    entries: dict[str, dict[str, Any]]


@dataclass(eq=False)
class EvalContext:
    """The conditions that all models share. `folder` has the speaker encoder, and `root` takes the audio."""

    config: ScoringConfig
    folder: ModelFolder
    root: Path
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    """Changes to each model's own settings."""
    voice: Voice | None = None
    """Speaks the examples that have no prompt."""
    instructed: bool = False
    """Whether such an example's instruction takes the place of the voice's own."""

    def __post_init__(self) -> None:
        self.sampling = {k: v for k, v in dataclasses.asdict(self.sampling_config).items() if v is not None}
        self.frontend = Frontend(self.folder, threads=torch.get_num_threads())
        self.encoder_key = hash_key(files.digest(self.folder.root / SPEAKER_ENCODER), extract.VERSION)
        self._sound_key = functools.cache(_sound_key)
        self._vector_of = functools.cache(lambda ref: speaker_vector(self.frontend, load_audio(ref)))

    def speak(self, model: EvalModel, examples: Sequence[EvalExample]) -> list[GeneratedAudio]:
        """Synthesize each example that is not on disk yet. The model is loaded only if there is one."""
        index, keys = AudioIndex(self.root / model.name), [self._key(model, example) for example in examples]
        paths = [index.audio_path(example.id, key) for example, key in zip(examples, keys, strict=True)]
        pending = [i for i, key in enumerate(keys) if key not in index.entries or not paths[i].is_file()]
        if pending:
            synthesizer, size = model.load(), self.config.batch_size
            sampling = dataclasses.replace(synthesizer.sampling, **self.sampling)
            clone = functools.lru_cache(size)(synthesizer.clone)
            with console.progress(f"speaking ({model.name})", len(pending), "clip") as bar:
                for batch in (pending[start : start + size] for start in range(0, len(pending), size)):
                    texts, voices = zip(*(self._request(model, examples[i], clone) for i in batch), strict=True)
                    speeches = synthesizer.speak(
                        texts, voices, seed=self.config.seed, sampling=sampling, clean=False, batch_size=size
                    )
                    for i, speech in zip(batch, speeches, strict=True):
                        paths[i] = index.audio_path(examples[i].id, keys[i])  # again, as hours may have passed
                        write_audio(paths[i], decode.within_full_scale(np.nan_to_num(speech.wave)), speech.rate)
                        index.entries[keys[i]] = {"seconds": speech.seconds, "hit_limit": speech.hit_limit}
                    index.save()
                    bar.update(len(batch))
        return [
            GeneratedAudio(key, AudioRef(str(path)) if index.entries[key]["seconds"] else None, **index.entries[key])
            for key, path in zip(keys, paths, strict=True)
        ]

    def recording(self, example: EvalExample) -> GeneratedAudio | None:
        if example.real is None:
            return None
        return GeneratedAudio(self._sound_key(example.real), example.real, decode.probe(example.real)[0])

    def similarities(
        self, name: str, examples: Sequence[EvalExample], generations: Sequence[GeneratedAudio | None]
    ) -> list[float]:
        """Measure how like the speaker each clip of a model's speech sounds. Empty speech scores 0."""
        index, values = AudioIndex(self.root / name), []
        known = len(index.entries)
        for generation, target in zip(generations, self._targets(examples), strict=True):
            key = hash_key(self.encoder_key, generation and generation.key, target.tolist())
            if generation and generation.sound and key not in index.entries:
                vector = speaker_vector(self.frontend, load_audio(generation.sound))
                index.entries[key] = {"similarity": cosine_similarity(vector, target)}
            values.append(index.entries.get(key, {}).get("similarity", 0.0))
        if len(index.entries) > known:
            index.save()
        return values

    def _targets(self, examples: Sequence[EvalExample]) -> Iterator[np.ndarray]:
        """Yield for each example the mean vector of its speaker's other recordings among these.

        The prompt is left out, as it would favour a model that copies it. It stands in only where there is no other."""
        own = collections.defaultdict[tuple[str, str | None], dict[AudioRef | None, np.ndarray]](dict)
        for example in examples:
            if example.real and example.speaker is not None:
                vector = self._vector_of(example.real)
                own[example.source, example.speaker][example.real] = vector / (np.linalg.norm(vector) or 1)
        totals = {speaker: np.sum(list(vectors.values()), axis=0) for speaker, vectors in own.items()}
        for example in examples:
            vectors = own[speaker := (example.source, example.speaker)]
            refs = dict.fromkeys([example.real, example.prompt.audio if example.prompt else None])
            left_out = [vectors[ref] for ref in refs if ref in vectors]
            yield totals[speaker] - sum(left_out) if len(vectors) > len(left_out) else self._asked_for(example.prompt)

    def _asked_for(self, prompt: Prompt | None) -> np.ndarray:
        """Give the speaker vector of the voice that the models were asked to speak in."""
        if prompt is None:
            return np.asarray(self.voice and self.voice.speaker, np.float32)
        return self._vector_of(prompt.audio) if prompt.audio else np.array(prompt.vector, np.float32)

    def _prompt_key(self, model: EvalModel, prompt: Prompt | None) -> str:
        if prompt is None:
            voice: Any = model.voice or self.voice
            return hash_key(voice.speaker.tolist(), voice.prompt, voice.tokens)
        return hash_key(prompt.text, prompt.audio and self._sound_key(prompt.audio), prompt.vector, self.encoder_key)

    def _prompt_mode(self, model: EvalModel) -> str:
        if self.config.prompt == "mixed":
            return "clip" if model.name == BASE else "vector"
        return self.config.prompt

    def _request(self, model: EvalModel, example: EvalExample, clone: Callable[..., Voice]) -> tuple[str, Any]:
        prompt = example.prompt
        if prompt is None:
            return example.instruction * self.instructed + example.text, model.voice or self.voice
        if self._prompt_mode(model) == "clip" and prompt.audio:
            return example.text, clone(prompt.audio, example.instruction + prompt.text)
        return example.instruction + example.text, Voice(speaker=torch.from_numpy(self._asked_for(prompt)))

    def _key(self, model: EvalModel, example: EvalExample) -> str:
        conditions = tunebook.__version__, self._prompt_mode(model), self.config.seed, self.sampling
        prompt = self._prompt_key(model, example.prompt)
        return hash_key(model.identity, conditions, example.instruction, example.text, prompt)


def speaker_vector(frontend: Frontend, audio: decode.Audio) -> np.ndarray:
    wave = torch.from_numpy(audio.mono()[: _SPEAKER_SECONDS * audio.rate])
    return np.nan_to_num(frontend.speaker_vector(resample(wave, audio.rate, WHISPER_RATE)))


def load_audio(ref: AudioRef) -> decode.Audio:
    try:
        return decode.load(ref)
    except decode.AudioError as error:
        raise UserError(f"cannot read {error}") from error


def delete_synthesized(path: Path) -> None:
    """Delete a file of audio, unless the user has edited or replaced it."""
    if is_replaceable(path):
        path.unlink(missing_ok=True)


def _file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", re.sub(r"\.\w{2,4}$", "", name))[-50:].strip("_") or "clip"


def _sound_key(ref: AudioRef) -> str:
    audio = load_audio(ref)
    return xxhash.xxh3_128_hexdigest(audio.samples.data, seed=audio.rate)
