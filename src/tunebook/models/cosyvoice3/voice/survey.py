"""A quick look at what `voice` was given: whether it has transcripts, who speaks, and about how much."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.names import folder_speakers
from tunebook.audio.corpora.reading import UntranscribedError
from tunebook.audio.corpora.recordings.folder import name_in
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.store import TOKENS_PER_SECOND, numbers, prepared_root
from tunebook.models.cosyvoice3.demo import data_location
from tunebook.models.cosyvoice3.locate import open_folder

_PROBED_CLIPS = 500
"""Of a larger corpus, this many stand for all."""


@dataclass(frozen=True)
class Survey:
    """What the tables and the headers of the audio files tell."""

    inputs: int
    """The number of raw recordings, or else of clips."""
    seconds: np.ndarray
    """The clips' lengths. For raw recordings they are a guess that adds up to the whole."""
    speakers: set[str]
    """The clips' labels, or the names that the folders of raw recordings give."""
    raw_source: Path | None = None
    """The file or folder of recordings that came without transcripts."""


def survey(config: SpeechDataConfig, model: str) -> Survey:
    """Look at the one source of `config`, without decoding audio or writing anything."""
    [path] = config.path
    if prepared_root(path):
        return _survey_set(config, model)
    try:
        return _survey_clips(read_corpus(data_location(path), config, transcribe=False).clips)
    except UntranscribedError as raw:
        return _survey_recordings(raw.source, raw.recordings, config)


def _survey_recordings(source: Path, paths: list[str], config: SpeechDataConfig) -> Survey:
    """Refuse recordings of which the check would keep nothing, before Whisper spends hours on them."""
    headers, errors = [], []
    for path in paths:
        try:
            headers.append(decode.probe(AudioRef(path)))
        except decode.AudioError as error:
            errors.append(error)
    if not headers:
        raise UserError(f"no recording can be read: {errors[0]}")
    lengths, rates = np.array(headers).T
    if (rate := int(rates.max())) < config.min_sample_rate:
        raise UserError(
            f"{config.path[0]} was recorded at {rate:,} Hz, so all of it would be dropped. The voice would sound "
            f"muffled; to train all the same, give --data.min-sample-rate {rate}."
        )
    counts = np.maximum(1, np.ceil(lengths / np.mean(config.slice_seconds))).astype(int)
    speakers = folder_speakers(name_in(source, Path(path)) for path in paths)
    return Survey(len(paths), np.repeat(lengths / counts, counts), set(speakers.values()), source)


def _survey_clips(clips: Iterable[Clip]) -> Survey:
    refs, stored, speakers = [], [], set[str]()
    for clip in (clip for clip in clips if not clip.problem):
        speakers.add(clip.speaker)
        if clip.audio:
            refs.append(clip.audio)
        elif clip.speech_tokens is not None:
            stored.append(len(clip.speech_tokens) / TOKENS_PER_SECOND)
    probed = []
    for ref in refs[:: math.ceil(len(refs) / _PROBED_CLIPS) or 1]:
        with contextlib.suppress(decode.AudioError):
            probed.append(decode.probe(ref)[0])
    seconds = np.concatenate([np.resize(probed, len(refs) if probed else 0), stored])
    return Survey(len(seconds), seconds, speakers)


def _survey_set(config: SpeechDataConfig, model: str) -> Survey:
    source, *others = open_sources(config, open_folder(model, "prepare"))
    if others:
        raise UserError(f"{config.path[0]} holds {len(others) + 1} sources. Give one of them, such as {source.path}.")
    kept = source.selection.kept
    speakers = set(source.clips["speaker"].take(kept).unique().to_pylist())
    return Survey(len(source.clips), numbers(source.clips, "seconds")[kept], speakers)
