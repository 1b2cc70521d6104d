"""The step that keeps one speaker of a set, and the model folder's encoder that tells them apart."""

import functools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.speakers import SEVERAL, is_numbered, numbered
from tunebook.audio.corpora.reviews import KEEP
from tunebook.audio.slicing import slice_speech
from tunebook.audio.speakers import ALIKE, Encoder, Voices, encode_windows, is_discerning, unit
from tunebook.device.runtime import available_cores
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.filters import OTHER_SPEAKER
from tunebook.models.cosyvoice3.demo import SMALL_FILES
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.utils.console import log_info

_PROBED_CLIPS, _MOST_THREADS = 16, 4
_SAMPLE_SECONDS = 30
_LEAD = 0.1  # the cosine by which a sample must prefer one label


class SpeakerFinder:
    """Tells the speakers of a model folder's data apart, as the settings ask."""

    def __init__(self, config: SpeechDataConfig, folder: ModelFolder) -> None:
        self._config, self._folder = config, folder

    def find_encoder(self) -> Encoder | None:
        return self._encoder if self._config.find_speakers else None

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        """Load the folder's encoder, and try it on the built-in clips."""
        encoder = Frontend(self._folder, threads=min(available_cores(), _MOST_THREADS)).speaker_vector
        clips = (decode.load(AudioRef(str(path))) for path in sorted(SMALL_FILES.glob("clips/*.ogg"))[:_PROBED_CLIPS])
        if is_discerning(np.array([vector for clip in clips for *_, vector in encode_windows(clip, encoder)])):
            return encoder
        log_info("This model's speaker encoder is too weak to tell voices apart, so other speakers are not noticed.")
        return None

    def check_sample(self) -> None:
        """Refuse a sample that cannot serve, before any slow work."""
        _ = self._sample

    @functools.cached_property
    def _sample(self) -> np.ndarray | None:
        """Encode the first speech of `--data.speaker-sample`."""
        if (name := self._config.speaker_sample) is None:
            return None
        if not (encoder := self._encoder):
            raise UserError(
                "--data.speaker-sample needs a stronger speaker encoder: label the rows, for --data.speaker"
            )
        windows: list[tuple[float, float, np.ndarray]] = []
        try:
            for _, speech in slice_speech(AudioRef(str(Path(name).expanduser())), _SAMPLE_SECONDS):
                windows += encode_windows(speech, encoder)
                if sum(end - start for start, end, _ in windows) > _SAMPLE_SECONDS:
                    break
        except decode.AudioError as error:
            raise UserError(f"--data.speaker-sample {error}") from error
        if sum(end - start for start, end, _ in windows) < 1:
            raise UserError(f"--data.speaker-sample {name} has under a second of speech")
        return unit(np.sum([(end - start) * vector for start, end, vector in windows], axis=0))

    def keep_chosen(self, prepared: store.PreparedSet) -> store.PreparedSet:
        """Drop all but the speaker that the settings choose, unless the set was prepared with that choice."""
        if not self._config.chooses_speaker or prepared.manifest.get("chosen") == self._choice:
            return prepared
        people = People(prepared)
        return self.keep(people, {self.choose(people)})

    def choose(self, people: "People", unnamed: Collection[str] = ("",)) -> str:
        """Give the label that the settings choose, having told the `unnamed` clips apart if need be."""
        if (label := self._config.speaker) not in people.names():
            self.tell_apart(people, unnamed)
        if (sample := self._sample) is not None:
            (best, label), (second, rival), *_ = *people.by_likeness(sample), (-1, ""), (-1, "")
            if best < ALIKE:
                raise UserError(f"nobody in the data sounds like --data.speaker-sample {self._config.speaker_sample}")
            if best - second < _LEAD:
                raise UserError(f"--data.speaker-sample sounds like both {label} and {rival}: give --data.speaker")
        if label not in people.names():
            known = first_few([name for name in people.names() if name]) or "none; see --data.speaker-column"
            raise UserError(f"--data.speaker {label} is not a speaker of the data, which has {known}")
        return label

    def tell_apart(self, people: "People", unnamed: Collection[str]) -> None:
        """Label the `unnamed` clips by their voices, which may be those of numbered clips. One voice gets no label."""
        people.labels[rows := np.isin(people.labels, list(unnamed))] = ""
        rows &= people.has_vector
        if not rows.any() or not self.find_encoder():
            return
        names = [name for name in people.names() if is_numbered(name)]
        voices = Voices(np.array([people.total(name) for name in names]))
        found = voices.label(people.vectors[rows], store.numbers(people.prepared.clips, "seconds")[rows])
        spare = [name for name in map(numbered, range(len(voices.sums))) if name not in names]
        people.labels[rows] = np.array([*names, *(spare if len(voices.sums) > 1 else [""]), SEVERAL], object)[found]

    def keep(self, people: "People", chosen: Collection[str], rename: str | None = None) -> store.PreparedSet:
        """Give the set with its new labels, in which the clips of all other speakers have a problem."""
        prepared, clips = people.prepared, people.prepared.clips
        is_kept = np.isin(people.labels, list(chosen)) | store.marked(clips, "review", KEEP)
        others = pc.if_else(is_kept | (people.labels == SEVERAL), None, pa.scalar(OTHER_SPEAKER, pa.large_string()))
        labels = people.labels if rename is None else np.where(is_kept, rename, people.labels)
        columns = {"problem": pc.coalesce(clips["problem"], others), "speaker": pa.array(labels, pa.large_string())}
        manifest = prepared.manifest | {"prompts": None, "chosen": self._choice}  # prompts may name the speaker
        return replace(prepared, clips=store.with_columns(clips, columns), manifest=manifest, is_edited=True)

    @property
    def _choice(self) -> list[str | None]:
        return [self._config.speaker, self._config.speaker_sample]


class People:
    """The label and the unit vector of each row of a set."""

    def __init__(self, prepared: store.PreparedSet) -> None:
        self.prepared, self.labels = prepared, prepared.clips["speaker"].to_numpy().copy()
        self.is_usable = prepared.clips["problem"].is_null().to_numpy()

    def names(self) -> list[str]:
        return sorted(set(self.labels[self.is_usable]) - {SEVERAL})

    def total(self, name: str) -> np.ndarray:
        return self.vectors[self.labels == name].sum(0)

    def by_likeness(self, vector: np.ndarray) -> list[tuple[float, str]]:
        """List each name after the cosine of its voice with a unit vector, the most alike first."""
        return sorted(((float(unit(self.total(name)) @ vector), name) for name in self.names()), reverse=True)

    @functools.cached_property
    def has_vector(self) -> np.ndarray:
        return np.asarray(self.vectors.any(1))

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        """Read the vectors. That of an unusable row is 0."""
        stored = self.prepared.speaker_vectors()
        rows = np.flatnonzero(self.is_usable & stored.is_valid().to_numpy())
        vectors = np.zeros((len(stored), len(stored[rows[0]]) if len(rows) else 0), np.float32)
        vectors[rows] = unit(pc.list_flatten(stored.take(rows)).to_numpy().reshape(len(rows), vectors.shape[1]))
        return vectors
