"""A quick look at what `voice` was given: how much speech there is, and how much of it Whisper has yet to hear."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora import read_corpus, recordings
from tunebook.audio.corpora.reading import UntranscribedError
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.filters import examples
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.store import numbers, prepared_root
from tunebook.models.cosyvoice3.locate import open_folder

_OPENED_CLIPS = 500
"""Of a larger corpus, this many stand for all."""


@dataclass(frozen=True)
class Survey:
    seconds: np.ndarray
    """Of each clip that has a transcript."""
    audio: Sequence[AudioRef]
    """Some of those clips."""
    speakers: set[str]
    source: Path | None = None
    """Set for recordings that came without transcripts."""
    backlog: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each of them that is yet to be listed: its length, and the second that Whisper has reached."""


def survey(config: SpeechDataConfig, model: str, home: Path | None) -> Survey:
    """Reads tables and the headers of audio files, and writes nothing. `home` has the transcripts made so far."""
    [path] = config.path
    if prepared_root(path):
        return _of_set(config, model)
    if path == DEMO:
        from tunebook.models.cosyvoice3.demo import demo_clips

        path = str(demo_clips())
    try:
        return _of_clips(read_corpus(path, config, transcribe=False).clips)
    except UntranscribedError as raw:
        lengths = _lengths(raw.recordings, config)
        rows: list[Clip] = []
        reached = dict.fromkeys(lengths, 0.0)
        if home:
            rows, reached = recordings.work_so_far(home, raw.source, list(lengths), config)
        listed = _of_clips(rows)
        backlog = {name: (lengths[name], second) for name, second in reached.items()}
        return Survey(listed.seconds, listed.audio, listed.speakers, raw.source, backlog)


def cut_excerpt(found: Survey, config: SpeechDataConfig, seconds: float = 120) -> tuple[float, list[decode.Audio]]:
    """The length of an excerpt from the middle of the backlog's longest recording, and the clips that it gives."""
    from tunebook.audio.slicing import slice_recording

    path, (length, _) = max(found.backlog.items(), key=lambda item: item[1][0])
    start = max(0, (length - seconds) / 2)
    ref = AudioRef(path, start=start, end=start + seconds if start else None)
    with tempfile.NamedTemporaryFile(suffix=".wav") as file, contextlib.suppress(decode.AudioError):
        file.write(decode.read_bytes(ref))  # the slicer takes whole files
        file.flush()
        clips = [audio for _, audio in slice_recording(AudioRef(file.name), *config.slice_seconds)]
        return min(length, seconds), clips
    return min(length, seconds), []


def _lengths(paths: Sequence[str], config: SpeechDataConfig) -> dict[str, float]:
    """Of the recordings that can be read. Whisper is spared those from which the check would keep nothing."""
    lengths, rates, errors = {}, [], []
    for path in paths:
        try:
            lengths[path], rate = decode.probe(AudioRef(path))
            rates.append(rate)
        except decode.AudioError as error:
            errors.append(str(error))
    if not lengths:
        raise UserError(f"no recording can be read: {examples(errors[:1])}")
    if max(rates) < config.min_sample_rate:
        raise UserError(
            f"{config.path[0]} was recorded at {max(rates):,} Hz, so all of it would be dropped. The voice would sound "
            f"muffled; to train all the same, give --data.min-sample-rate {max(rates)}."
        )
    return lengths


def _of_clips(clips: Iterable[Clip]) -> Survey:
    refs, stored, speakers = [], [], set[str]()
    for clip in (clip for clip in clips if not clip.problem):
        speakers.add(clip.speaker)
        if clip.audio:
            refs.append(clip.audio)
        elif clip.speech_tokens is not None:
            stored.append(len(clip.speech_tokens) / 25)
    opened = {}
    for ref in refs[:: math.ceil(len(refs) / _OPENED_CLIPS) or 1]:
        with contextlib.suppress(decode.AudioError):
            opened[ref] = decode.probe(ref)[0]
    seconds = np.resize(list(opened.values()), len(refs) if opened else 0)
    return Survey(np.concatenate([seconds, stored]), list(opened), speakers)


def _of_set(config: SpeechDataConfig, model: str) -> Survey:
    source, *others = open_sources(config, open_folder(model, "prepare"))
    if others:
        raise UserError(f"{config.path[0]} holds {len(others) + 1} sources. Give one of them, such as {source.path}.")
    kept = source.selection.kept
    rows = source.clips.select(list(store.REFERENCE)).take(kept[:_OPENED_CLIPS]).to_pylist()
    audio = [store.audio_ref(row) for row in rows if row["audio_path"]]
    speakers = set(source.clips["speaker"].take(kept).unique().to_pylist())
    return Survey(numbers(source.clips, "seconds")[kept], audio, speakers)
