"""Fit subtitles to the speech that a detector found: plan their clips, or find that their times are off."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tunebook.audio.corpora.annotation import join_lines
from tunebook.audio.corpora.subtitles import ANNOTATED, Cue

Span = tuple[float, float]
UNCUT = "unaligned_subtitle"
_PAD = 0.15  # seconds kept on each side of the speech
_LONG_PAUSE = 2.0  # never left inside a clip
_REACH, _CLOSE = 0.5, 0.15
"""How far a cue's edge may move to a pause: at punctuation, and inside a phrase, where it would soon pass a word."""
_WINDOW, _FEWEST_CUES = 24, 8
_SHIFTS = np.arange(-400, 401) * 0.05

_SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMs)(?<!\bDr)(?<!\bMrs)[.!?…。！？؟।]\W*$")
_PUNCTUATED = re.compile(r"[^\w\s]$")


def find_shift(cues: Sequence[Cue], speech: Sequence[Span]) -> tuple[float, float] | None:
    """Find a run of cues that fit the speech only when they are moved. Give its time, and how late they are."""
    starts, onsets = np.array([cue.start for cue in _sentence_starts(cues)]), np.array([start for start, _ in speech])
    if len(starts) < _FEWEST_CUES or not len(onsets):
        return None
    last = max(len(starts) - _WINDOW, 0)
    for first in (*range(0, last, _WINDOW // 2), last):
        window = starts[first : first + _WINDOW]
        hits = (np.abs(_lags(window - _SHIFTS[:, None], onsets)) < _CLOSE).mean(axis=1)
        if hits.max() >= max(0.7, 2 * hits[np.abs(_SHIFTS) < _REACH].max()):
            best = _SHIFTS[hits.argmax()]
            return float(window[0]), float(np.median(_SHIFTS[(hits == hits.max()) & (abs(_SHIFTS - best) < _REACH)]))
    return None


def plan_clips(
    cues: Sequence[Cue], speech: Sequence[Span], length: float, shortest: float, longest: float
) -> list[Cue]:
    """Join cues into clips that start and end in pauses, at the ends of sentences where the limits allow.

    Every cue is in one of them. What cannot be used has a problem."""
    if not speech:
        return [cue._replace(problem="no_speech") for cue in cues]
    # Subtitles often lead or trail the speech by the same moment throughout.
    lags = _lags(np.array([cue.start for cue in _sentence_starts(cues)]), np.array([start for start, _ in speech]))
    lag = float(np.median(near)) if len(near := lags[np.abs(lags) < _REACH]) >= _FEWEST_CUES else 0.0
    cues = [cue._replace(start=cue.start - lag, end=cue.end - lag) for cue in cues]
    edges = [-math.inf, *itertools.chain(*speech), math.inf]
    pauses = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if end - start > 0.05]
    phrases = list(_phrases(cues, pauses))
    clips = [_joined(group) for group in _grouped(phrases, shortest - 2 * _PAD, longest - 2 * _PAD)]
    return [_padded(clip, pauses, length) for clip in clips]


def _sentence_starts(cues: Sequence[Cue]) -> list[Cue]:
    """Pick the cues before which a speaker would pause; of subtitles with no punctuation, all."""
    cues = [cue for cue in cues if cue.text]
    after = [b for a, b in itertools.pairwise(cues) if _SENTENCE_END.search(a.text) or b.start - a.end > _REACH]
    return [*cues[:1], *after] if 10 * len(after) > len(cues) else list(cues)


def _lags(times: np.ndarray, onsets: np.ndarray) -> np.ndarray:
    """Measure how long after the nearest onset each time is."""
    return times - onsets[np.searchsorted((onsets[1:] + onsets[:-1]) / 2, times)]


def _nearest(pauses: list[Span], time: float) -> tuple[float, int]:
    """Give the distance to the nearest pause, and its index."""
    before = bisect.bisect(pauses, (time, math.inf)) - 1
    near = range(before, min(before + 2, len(pauses)))
    return min((max(pauses[index][0] - time, time - pauses[index][1], 0), index) for index in near)


def _phrases(cues: list[Cue], pauses: list[Span]) -> Iterator[Cue]:
    """Join the cues that have no pause between them, and give each such run the times of its speech."""
    # Of the cues that start near a pause, the nearest follows it. A cue's end says less, as it lingers on the screen.
    claims: dict[int, tuple[float, int]] = {}
    gaps = [0, len(cues)]
    for index, cue in enumerate(cues):
        distance, pause = _nearest(pauses, cue.start)
        if cue.start - _REACH > pauses[pause][0] and cue.end + _CLOSE < pauses[pause][1]:  # shown during a silence
            cues[index] = cue._replace(problem="no_speech")
            gaps += [index, index + 1]
            continue
        if is_gap := not index or cue.start - cues[index - 1].end > _REACH:
            gaps.append(index)
        if distance <= (_REACH if is_gap or _PUNCTUATED.search(cues[index - 1].text) else _CLOSE):
            claims[pause] = min(claims.get(pause, (math.inf, 0)), (distance, index))
    opens = {index: pause for pause, (_, index) in claims.items()}
    apart = set(gaps)
    for first, stop in itertools.pairwise(sorted({*gaps, *opens})):
        phrase, opening = _joined(cues[first:stop]), opens.get(first)
        distance, closing = _nearest(pauses, phrase.end) if stop in apart else (0.0, opens[stop])
        if opening is None or distance > _REACH or closing <= opening:
            yield phrase._replace(problem=phrase.problem or UNCUT)
            continue
        # A cue that spans a long pause, or a change of speaker with none, makes no clip.
        has_hole = any(end - start > _LONG_PAUSE for start, end in pauses[opening + 1 : closing])
        problem = ANNOTATED if any(cue.new_voice for cue in cues[first + 1 : stop]) else UNCUT if has_hole else None
        # Speech that no cue has lies between this phrase and the one before, unless they share a pause.
        follows = first and (first not in apart or _nearest(pauses, cues[first - 1].end)[1] == opening)
        start, end = pauses[opening][1], pauses[closing][0]
        yield Cue(phrase.text, start, end, phrase.problem or problem, phrase.new_voice or not follows)


def _joined(cues: Sequence[Cue]) -> Cue:
    problem = next((cue.problem for cue in cues if cue.problem), None)
    return Cue(join_lines(cue.text for cue in cues), cues[0].start, cues[-1].end, problem, cues[0].new_voice)


def _grouped(phrases: list[Cue], shortest: float, longest: float) -> list[list[Cue]]:
    """Choose the cheapest cuts. One at a sentence's end is a gain, and so is one at a long pause."""
    phrases = [p._replace(problem=p.problem or UNCUT) if p.end - p.start > longest else p for p in phrases]
    best = [(0.0, 0)]  # for the first n phrases: the least cost, and where their last clip starts
    is_punctuated = 10 * sum(bool(_SENTENCE_END.search(phrase.text)) for phrase in phrases) > len(phrases)
    for last, phrase in enumerate(phrases):
        pause = phrases[last + 1].start - phrase.end if last + 1 < len(phrases) else 0
        inside = (2 if _PUNCTUATED.search(phrase.text) else 4) if is_punctuated else 0.5
        cut = (0 if _SENTENCE_END.search(phrase.text) else inside) - min(pause, 1)
        choice = (math.inf, last)
        for first in range(last, -1, -1):
            seconds = phrase.end - phrases[first].start
            if first < last and (seconds > longest or not _can_join(*phrases[first : first + 2])):
                break
            choice = min(choice, (best[first][0] + cut + (100 if seconds < shortest else 0), first))
        best.append(choice)
    groups, stop = [], len(phrases)
    while stop:
        groups.append(phrases[best[stop][1] : stop])
        stop = best[stop][1]
    return groups[::-1]


def _can_join(first: Cue, second: Cue) -> bool:
    return not (first.problem or second.problem or second.new_voice) and second.start - first.end <= _LONG_PAUSE


def _padded(clip: Cue, pauses: list[Span], length: float) -> Cue:
    if clip.problem:
        return clip._replace(start=max(clip.start, 0))
    before, after = (pauses[_nearest(pauses, time)[1]] for time in (clip.start, clip.end))
    lead, tail = (min(_PAD, (end - start) / 2) for start, end in (before, after))
    return clip._replace(start=max(clip.start - lead, 0), end=min(clip.end + tail, length))
