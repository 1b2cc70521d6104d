"""Whose voice `voice` learns: the speaker that the user chose, or else the main one."""

import collections
import contextlib
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.speakers import SEVERAL, is_numbered
from tunebook.audio.speakers import ALIKE, unit
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.speakers import People, SpeakerFinder
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, select
from tunebook.models.cosyvoice3.voice.request import VoiceRequest
from tunebook.models.cosyvoice3.voice.survey import Survey
from tunebook.utils import files
from tunebook.utils.console import log_info

SAMPLES = "speakers"
_UNWRITTEN = "no_speech", "other_language", "empty_text"
_LEAD = 2  # a main speaker talks this many times as long as any other
_FEWEST_NAMED, _LITTLE = 3, 0.1
_MOST_SAMPLES, _SAMPLE_SECONDS = 10, 4


def check_speakers(request: VoiceRequest, survey: Survey) -> None:
    """Refuse a corpus that names several people, unless it is known which to take."""
    named = sorted(name for name in survey.speakers if name and not is_numbered(name))
    if request.config().data.chooses_speaker:
        if request.merge_speakers:
            raise UserError("--merge-speakers keeps every speaker, so it cannot go with the choice of one")
    elif request.transcribed and len(named) > 1 and not request.merge_speakers and request.name not in named:
        raise UserError(
            f"{request.recordings} has {len(named):,} speakers ({first_few(named)}). Choose one with --data.speaker. "
            "If they are one person, give --merge-speakers; for several voices in one model, use "
            "`tunebook cosyvoice3 train`."
        )


def keep_one_speaker(
    source: LoadedSplits, request: VoiceRequest, survey: Survey, finder: SpeakerFinder
) -> LoadedSplits:
    """Drop the other speakers' clips, and give the rest the voice's name if the set has several labels."""
    people, data = People(source.prepared), request.config().data
    labels = set(people.labels)
    # The folders of raw recordings are sessions here. Nor does a label on only some rows say that the rest differ.
    is_loose = not request.transcribed or ("" in survey.speakers and len(survey.speakers) == 2)
    unnamed = {"", *(survey.speakers - {request.name} if is_loose else ())}
    # Rows that the user has given the voice's name either say who it is, or only mend a few wrong labels.
    is_renamed = request.name in labels - survey.speakers
    if request.merge_speakers or not (data.chooses_speaker or source.config.find_speakers or request.transcribed):
        chosen = labels
    elif data.chooses_speaker:
        label, totals = finder.choose(people, unnamed), _totals(people)
        joins = is_renamed and (request.transcribed or _LEAD * totals[request.name] < totals[label])
        chosen = {label, request.name} if joins else {label}
    else:
        finder.tell_apart(people, unnamed)
        chosen = _likely_labels(people, source, request, finder, is_renamed)
    if len(labels | set(people.labels)) < 2 and not data.chooses_speaker:
        return source
    if len(merged := sorted(set(source.clips["speaker"].filter(np.isin(people.labels, [*chosen])).to_pylist()))) > 1:
        log_info(f"The clips of {first_few(list(filter(None, merged)))} are all taken as {request.name}'s.")
    prepared = finder.keep(people, chosen, rename=request.name)
    source = replace(source, prepared=prepared, clips=prepared.clips, selection=select(prepared.clips, source.config))
    if not len(source.selection.kept):
        raise UserError(f"the filters leave no clip of {first_few(sorted(chosen))} in {request.recordings}")
    _report(source, people, chosen, request.name)
    return source


def _likely_labels(
    people: People, source: LoadedSplits, request: VoiceRequest, finder: SpeakerFinder, is_renamed: bool
) -> set[str]:
    """Take the speaker who bears the voice's name, or else the main one. In doubt, stop for the user to choose."""
    name, totals = request.name, _totals(people)
    (main, longest), (_, second), *_ = *(pair for pair in totals.most_common() if pair[0] != name), ("", 0), ("", 0)
    only_join = is_renamed and (request.transcribed or np.sum(people.labels == name) < _FEWEST_NAMED)
    if only_join or not (own := _own_labels(people, name, finder)):
        if longest >= _LEAD * second:
            return {main, name}
        raise _choice_error(f"{request.recordings} has no clear main speaker", people, source, request)
    is_little = totals[name] < max(sum(totals[label] for label in own - {name}), _LITTLE * longest)
    if is_renamed and is_little and main not in own:
        raise _choice_error(f"the rows of {name} do not sound like the main speaker", people, source, request)
    return own


def _own_labels(people: People, name: str, finder: SpeakerFinder) -> set[str]:
    """If rows bear the voice's name, give it with the label of the clips that nobody has named and may be theirs."""
    if name not in people.names():
        return set()
    spare = [label for label in people.names() if not label or is_numbered(label)]
    if not spare or not finder.find_encoder():
        return {name, ""}
    ranked = people.by_likeness(unit(people.total(name)))
    cosine, nearest = next(pair for pair in ranked if pair[1] in spare)
    return {name, nearest} if cosine >= ALIKE else {name}


def _seconds_spoken(people: People) -> np.ndarray:
    """Give each row's length, though a filter drops it or Whisper could not write it down. Else a host who talks over
    music, or in another language, would lose to the guest."""
    clips = people.prepared.clips
    seconds = np.where(people.is_usable, store.numbers(clips, "seconds"), 0)
    is_unwritten = np.any([store.marked(clips, "problem", reason) for reason in _UNWRITTEN], axis=0)
    for row in np.flatnonzero(is_unwritten & (people.labels != "") & clips["audio_path"].is_valid().to_numpy()):
        with contextlib.suppress(decode.AudioError):
            seconds[row] = decode.probe(_audio_of(clips, int(row)))[0]
    return seconds


def _audio_of(clips: pa.Table, row: int) -> AudioRef:
    return store.audio_ref(clips.select([*store.REFERENCE]).slice(row, 1).to_pylist()[0])


def _totals(people: People) -> collections.Counter[str]:
    totals = collections.Counter[str]()
    for label, length in zip(people.labels, _seconds_spoken(people), strict=True):
        if length and label != SEVERAL:
            totals[label] += length
    return totals


def _choice_error(cause: str, people: People, source: LoadedSplits, request: VoiceRequest) -> UserError:
    """Write a sample of each speaker, and list them."""
    seconds, ranked = _seconds_spoken(people), _totals(people).most_common(_MOST_SAMPLES)
    usable, lines = np.flatnonzero(seconds), [f"{cause}. Listen to each:"]
    for number, (label, total) in enumerate(ranked, 1):
        rows = usable[people.labels[usable] == label]
        # The most typical clip, but rather a sound one of some length.
        scores = people.vectors[rows] @ unit(people.total(label)) + (seconds[rows] >= _SAMPLE_SECONDS)
        scores += np.isin(rows, source.selection.kept)
        path = request.output / SAMPLES / f"{label if is_numbered(label) else f'sample-{number}'}.wav"
        is_written = _write_sample(source, rows[scores.argmax()], path)
        lines.append(f"  {label or 'no label'}, {_minutes(total)}: {path if is_written else 'its audio is gone'}")
    lines.append(
        f"Then choose one, as in --data.speaker {shlex.quote(ranked[0][0])}, or with --data.speaker-sample FILE. "
        "If they are one person, give --merge-speakers."
    )
    return UserError("\n".join(lines))


def _write_sample(source: LoadedSplits, row: int, path: Path) -> bool:
    if not source.clips["audio_path"][row].is_valid:
        return False
    try:
        audio = decode.load(_audio_of(source.clips, row))
    except decode.AudioError:
        return False
    path.parent.mkdir(exist_ok=True)
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        soundfile.write(file, decode.within_full_scale(audio.mono()), audio.rate, format="WAV")
    return True


def _report(source: LoadedSplits, people: People, chosen: set[str], name: str) -> None:
    seconds, kept = _seconds_spoken(people), source.selection.kept
    is_out = (seconds > 0) & ~np.isin(people.labels, [*chosen])
    is_out[kept] = False
    others, mixed = is_out & (people.labels != SEVERAL), is_out & (people.labels == SEVERAL)
    names = first_few(sorted({label or "no label" for label in people.labels[others]}))
    parts = {f"of others ({names})": others, "in which the voice changes": mixed}
    if left := [f"{_minutes(seconds[rows].sum())} {what}" for what, rows in parts.items() if rows.any()]:
        log_info(f"Kept {_minutes(seconds[kept].sum())} as {name}'s. Left out {' and '.join(left)}.")


def _minutes(seconds: float) -> str:
    return f"{max(seconds / 60, 0.1):,.1f} min"
