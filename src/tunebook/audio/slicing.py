"""Cut a long recording at its pauses, which Silero VAD finds."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.audio.formats import Waveform

Span = tuple[float, float]
_PAD = 0.15  # seconds kept on each side of the speech
_LONG_PAUSE = 2.0  # never left inside a clip
_MIXED_SECONDS = 2
_WINDOW = 600  # seconds of mono or stereo held in memory


def slice_recording(ref: AudioRef, shortest: float, longest: float) -> Iterator[tuple[float, decode.Audio]]:
    """Yield mono clips at the recording's own rate and within full scale, each with its start in seconds."""
    held: list[Waveform] = []
    count = offset = rate = 0
    pieces = decode.stream(ref)
    while True:
        if piece := next(pieces, None):
            held.append(piece.samples)
            count, rate = count + piece.samples.shape[1], piece.rate
            if count < max(_WINDOW * min(2 / len(piece.samples), 1), 4 * longest) * rate:
                continue
        if not count:
            return
        held = [wave := np.concatenate(held, axis=1)]
        done = max(count - round(2 * longest * rate), 0)
        speech = _find_speech(_mix_down(wave, rate), rate, longest)
        for start, end in plan_clips(speech, count / rate, shortest, longest):
            first, last = round(start * rate), round(end * rate)
            if piece and last > count - longest * rate:  # it may go on in the next window
                done = first
                break
            clip = decode.Audio(decode.within_full_scale(wave[:, first:last]), rate)
            yield (offset + first) / rate, decode.Audio(clip.mono()[None], rate)
            done = max(done, last)
        if piece is None:
            return
        held, count, offset = [wave[:, done:]], count - done, offset + done


def speech_of(ref: AudioRef, longest: float) -> list[Span]:
    """List the spans of speech in a recording of any length."""
    spans: list[Span] = []
    held: list[Waveform] = []
    count = offset = rate = 0
    for piece in itertools.chain(decode.stream(ref), [None]):
        if piece:
            held.append(piece.samples)
            count, rate = count + piece.samples.shape[1], piece.rate
        if count and (piece is None or count * len(piece.samples) >= _WINDOW * rate):
            found = _find_speech(_mix_down(np.concatenate(held, axis=1), rate), rate, longest)
            spans += [(offset / rate + start, offset / rate + end) for start, end in found]
            held, count, offset = [], 0, offset + count
    return spans


def plan_clips(speech: list[Span], length: float, shortest: float, longest: float) -> list[Span]:
    """Group spans of speech into clips, cutting at the longest pauses that keep the clips within the limits.

    Speech that has no neighbour near enough stays a short clip; the length filter judges it later.
    """
    if not speech:
        return []
    pauses = [speech[n + 1][0] - speech[n][1] for n in range(len(speech) - 1)]
    starts = [max(start - min(_PAD, pause / 2), 0) for (start, _), pause in zip(speech, [1, *pauses], strict=True)]
    ends = [min(end + min(_PAD, pause / 2), length) for (_, end), pause in zip(speech, [*pauses, 1], strict=True)]
    best = [(0.0, 0)]  # for the first n spans: the least cost, and where their last clip starts
    for last, pause in enumerate([*pauses, 0]):
        choice = (math.inf, last)
        for first in range(last, -1, -1):
            seconds = ends[last] - starts[first]
            if first < last and (seconds > longest or pauses[first] > _LONG_PAUSE):
                break
            # A cut in a pause of over half a second, likely a sentence's end, is a gain; in a shorter one, a cost.
            cost = 0.5 - min(pause, 1) + (100 if seconds < shortest else 0)
            choice = min(choice, (best[first][0] + cost, first))
        best.append(choice)
    clips, stop = [], len(speech)
    while stop:
        first = best[stop][1]
        clips.append((starts[first], ends[stop - 1]))
        stop = first
    return clips[::-1]


def _mix_down(wave: Waveform, rate: int) -> Waveform:
    """Mix down a few seconds at a time: takes that were joined into one file may differ in polarity and level."""
    size = _MIXED_SECONDS * rate
    return np.concatenate([decode.Audio(wave[:, at : at + size], rate).mono() for at in range(0, wave.shape[1], size)])


def _find_speech(wave: Waveform, rate: int, longest: float) -> list[Span]:
    silero, model = _load_detector()
    resampled = resample(torch.from_numpy(wave), rate, WHISPER_RATE).numpy()
    found = silero.get_speech_timestamps_sequence(
        resampled, model, min_speech_duration_ms=100, max_speech_duration_s=longest - 2 * _PAD, speech_pad_ms=0
    )
    return [(span["start"] / WHISPER_RATE, span["end"] / WHISPER_RATE) for span in found]


@functools.cache
def _load_detector() -> tuple[Any, Any]:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # that import leaves the whole process with one thread
    return silero_vad, silero_vad.load_silero_vad(sequence=True)
