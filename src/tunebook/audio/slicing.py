"""Cut a long recording at its pauses, which Silero VAD finds."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.audio.formats import Waveform
from tunebook.errors import UserError

Span = tuple[float, float]
_PAD = 0.15  # seconds kept on each side of the speech
_LONG_PAUSE = 2.0  # never left inside a clip
_MIXED_SECONDS = 2
_LEAKED = 0.25  # 6 dB
_WINDOW = 600  # seconds of mono or stereo held in memory


def slice_recording(
    ref: AudioRef,
    shortest: float,
    longest: float,
    channel: int | None = None,
    voice_in: Callable[[float, float], int] = lambda start, end: 0,
) -> Iterator[tuple[float, decode.Audio]]:
    """Yield mono clips at the recording's own rate and within full scale, each with its start in seconds.

    `channel` is counted from 1. `voice_in` tells who speaks between two times."""

    def plan(speech: list[Span], offset: float, length: float) -> list[Span]:
        return plan_clips(speech, length, shortest, longest, [voice_in(offset + a, offset + b) for a, b in speech])

    return _slices(ref, longest, channel, plan)


def slice_speech(ref: AudioRef, longest: float, channel: int | None = None) -> Iterator[tuple[float, decode.Audio]]:
    """Yield each span of speech as a clip."""
    return _slices(ref, longest, channel, lambda speech, *_: speech)


def speech_of(ref: AudioRef, longest: float, channel: int | None = None) -> list[Span]:
    """List the spans of speech in a recording of any length."""
    return [(at, at + audio.samples.shape[1] / audio.rate) for at, audio in slice_speech(ref, longest, channel)]


def as_clip(wave: Waveform, rate: int, channel: int | None) -> decode.Audio:
    """Give one channel, or the mix of all, within full scale."""
    samples = decode.within_full_scale(wave if channel is None else wave[channel - 1 : channel])
    return decode.Audio(decode.Audio(samples, rate).mono()[None], rate)


def _slices(
    ref: AudioRef, longest: float, channel: int | None, plan: Callable[[list[Span], float, float], list[Span]]
) -> Iterator[tuple[float, decode.Audio]]:
    """Hold a few minutes at a time, and yield the clips that `plan` makes of their speech, offset and length."""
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
        if (channel or 0) > len(wave):
            raise UserError(f"--data.channel is {channel}, but {ref.path} has only {len(wave)}")
        done = max(count - round(2 * longest * rate), 0)
        for start, end in plan(_speech_in(wave, rate, longest, channel), offset / rate, count / rate):
            first, last = round(start * rate), round(end * rate)
            if piece and last > count - longest * rate:  # it may go on in the next window
                done = first
                break
            yield (offset + first) / rate, as_clip(wave[:, first:last], rate, channel)
            done = max(done, last)
        if piece is None:
            return
        held, count, offset = [wave[:, done:]], count - done, offset + done


def plan_clips(
    speech: list[Span], length: float, shortest: float, longest: float, voices: Sequence[int] = ()
) -> list[Span]:
    """Group spans of speech into clips, cutting at the longest pauses that keep the clips within the limits.

    Speech that has no neighbour near enough stays a short clip; the length filter judges it later. A
    clip never joins spans whose `voices` differ.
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
            if voices and voices[first] != voices[last]:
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


def _speech_in(wave: Waveform, rate: int, longest: float, channel: int | None) -> list[Span]:
    """Find the speech of the mix, or of one channel. What is much louder on another has only leaked into this one."""
    if channel is None:
        return _find_speech(_mix_down(wave, rate), rate, longest)
    spans = _find_speech(as_clip(wave, rate, channel).mono(), rate, longest)
    powers = (wave[:, round(start * rate) : round(end * rate)].var(1) for start, end in spans)
    return [span for span, power in zip(spans, powers, strict=True) if power[channel - 1] >= _LEAKED * power.max()]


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
