"""Cut a recording at its subtitles, once they are known to match it. If they do not, it is left to Whisper."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora.recordings import aligning
from tunebook.audio.corpora.recordings.cutting import write_clip
from tunebook.audio.corpora.recordings.folder import Recording, clip_name
from tunebook.audio.corpora.recordings.texts import Whisper, add_to_journal
from tunebook.audio.corpora.subtitles import Cue, read_tracks
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError, first_few, first_line
from tunebook.utils import files
from tunebook.utils.console import log_info, warn
from tunebook.utils.manifest import read_manifest
from tunebook.utils.text_io import read_text

MISMATCHED = "mismatched_subtitle"
_MAX_BYTES = 32 << 20
_FEWEST_CHECKED, _CHECK_EVERY, _MOST_ERRORS = 8, 10, 0.5


@dataclasses.dataclass
class _Outcome:
    """What came of a recording's subtitles: the content of its subtitles.json."""

    key: str = ""
    clips: list[str] = dataclasses.field(default_factory=list)
    dropped: list[tuple[str, float, str]] = dataclasses.field(default_factory=list)
    """The file, time and reason of each stretch that is not used."""
    faults: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """If no file matches, each with what is wrong with it."""


class _MismatchError(Exception):
    """Subtitles cannot serve as the recording's text."""


def cut(
    recording: Recording, paths: Sequence[str], whisper: Whisper, config: CorpusConfig
) -> tuple[Recording, list[Clip]]:
    """Give the recording as its subtitles cut it, or as it is if none match, and a row for each part left out.

    These clips have a folder of their own, so that Whisper's rows serve again if the subtitles go.
    """
    if not paths:
        return recording, []
    texts = {path: read_text(path, _MAX_BYTES, config.encoding) for path in map(Path, paths)}
    folder = recording.folder.with_name(f"{recording.folder.name[:-13]}_subtitled_{recording.folder.name[-12:]}")
    folder = next(folder.parent.glob(f"*_subtitled_{folder.name[-12:]}"), folder)
    own, file = dataclasses.replace(recording, folder=folder), folder / "subtitles.json"
    outcome = read_manifest(file, _Outcome, advice="Delete it.") if file.exists() else _Outcome()
    if outcome.key != (key := _hash(list(texts.values()), config.check_subtitles, config.slice_seconds)):
        earlier, (plan, outcome) = outcome.clips, _plan(own, texts, whisper, config)
        outcome.key, outcome.clips = key, _write_clips(own, plan, whisper.language_of(own))
        own.list_again(earlier)
        files.write_json(file, vars(outcome))
    rows = [(name, f"{name}: {fault}", MISMATCHED) for name, fault in outcome.faults]
    for _, message, _ in rows:
        warn(f"{message}. Whisper transcribes {recording.name} instead.")
    rows += [(f"{recording.name}@{time:.1f}", f"{name}, at {_clock(time)}", why) for name, time, why in outcome.dropped]
    dropped = [Clip(id=name, origin=origin, audio=None, text="", problem=why) for name, origin, why in rows]
    return dataclasses.replace(own, planned=tuple(outcome.clips)) if outcome.clips else recording, dropped


def _write_clips(recording: Recording, plan: list[Cue], language: str | None) -> list[str]:
    """Name each clip after its times and text, so that it keeps its row when other cues are corrected."""
    clips = {clip_name(cue.start).replace(".", f"-{_hash(round(cue.end, 3), cue.text)[:6]}."): cue for cue in plan}
    recording.folder.mkdir(parents=True, exist_ok=True)
    files.remove_leftovers(recording.folder)
    for name, cue in clips.items():
        if not (recording.folder / name).exists():
            write_clip(recording.folder / name, _load(recording, cue))
    add_to_journal(recording.folder, {name: {"text": cue.text, "language": language} for name, cue in clips.items()})
    (recording.folder / "cut").touch()
    return list(clips)


def _plan(
    recording: Recording, texts: dict[Path, str], whisper: Whisper, config: CorpusConfig
) -> tuple[list[Cue], _Outcome]:
    """Plan the clips of the first subtitles that match."""
    from tunebook.audio.slicing import speech_of

    tracks = []
    for path, text in texts.items():
        try:
            tracks += [(path, number, cues) for number, cues in enumerate(read_tracks(text, by_word=True))]
        except ValueError as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Correct it, or move it away.") from error
    if not config.check_subtitles and len({(path.stem, number) for path, number, _ in tracks}) > 1:
        raise UserError(
            f"{recording.path} has subtitles in several languages ({first_few([path.name for path in texts])}). "
            "With --data.no-check-subtitles, keep only those in the language that is spoken."
        )
    speech, faults = speech_of(AudioRef(str(recording.path)), config.slice_seconds[1], recording.channel), []
    for path, _, cues in tracks:
        try:
            plan = _fitted(cues, speech, recording, whisper, config)
        except _MismatchError as error:
            faults.append((path.name, str(error)))
            continue
        usable = [cue for cue in plan if not cue.problem]
        share = sum(cue.end - cue.start for cue in usable) / recording.seconds
        log_info(f"{path.name} gives the text of {len(usable):,} clips, {share:.0%} of {recording.name}")
        return usable, _Outcome(dropped=[(path.name, cue.start, cue.problem) for cue in plan if cue.problem])
    return [], _Outcome(faults=faults)


def _fitted(
    cues: list[Cue], speech: list[aligning.Span], recording: Recording, whisper: Whisper, config: CorpusConfig
) -> list[Cue]:
    if not any(cue.text for cue in cues):
        raise _MismatchError("it has no cue with speech")
    if shift := aligning.find_shift(cues, speech):
        time, late = shift
        raise _MismatchError(f"from {_clock(time)} its cues are {abs(late):.1f} s {'late' if late > 0 else 'early'}")
    plan = aligning.plan_clips(cues, speech, recording.seconds, *config.slice_seconds)
    if 2 * sum(len(cue.text) for cue in plan if not cue.problem) < sum(len(cue.text) for cue in plan):
        raise _MismatchError("most of its cues miss the pauses of the speech, overlap or have several voices")
    if not config.check_subtitles:
        return plan
    wrong = _wrong_clips([cue for cue in plan if not cue.problem], recording, whisper)
    return [cue._replace(problem=MISMATCHED) if cue in wrong else cue for cue in plan]


def _wrong_clips(clips: list[Cue], recording: Recording, whisper: Whisper) -> set[Cue]:
    """Have Whisper hear a sample of the clips, and then those around each one in which it hears other words."""
    is_wrong: dict[int, bool] = {}
    examples = []

    def check(indices: Sequence[int]) -> None:
        new = [at for at in indices if at not in is_wrong]
        for at, heard in whisper.hear(recording, new, lambda at: _load(recording, clips[at])):
            is_wrong[at] = _error_rate(clips[at].text, heard.text, heard.language) > _MOST_ERRORS
            if is_wrong[at]:
                examples.append(f"{_clock(clips[at].start)}: {heard.text[:60]!r} for {clips[at].text[:60]!r}")

    count = min(len(clips), max(_FEWEST_CHECKED, len(clips) // _CHECK_EVERY))
    sample = np.linspace(0, len(clips) - 1, count).round().astype(int).tolist()
    # A few clips are enough to tell a translation, of which a download can have dozens.
    for indices, share in (sample[:: max(count // _FEWEST_CHECKED, 1)], 2 / 3), (sample, 1 / 3):
        check(indices)
        if len(examples) > share * len(is_wrong):
            raise _MismatchError(
                f"Whisper hears other words in {len(examples)} of {len(is_wrong)} clips, as at {examples[0]} "
                "(if Whisper is wrong, give --data.no-check-subtitles)"
            )
    gaps = (range(a, b) for a, b in itertools.pairwise(sample) if is_wrong[a] or is_wrong[b])
    check([at for gap in gaps for at in gap])
    return {clips[at] for at, wrong in is_wrong.items() if wrong}


def _error_rate(text: str, heard: str, language: str) -> float:
    """Count errors in words and in letters, and give the lower: Whisper misspells the languages that it knows less."""
    import jiwer

    from tunebook.audio.metrics import count_errors

    words = count_errors(text, heard, language)
    letters, letters_heard = (re.sub(r"\W", "", said).casefold() for said in (text, heard))
    return min(words.errors / max(words.units, 1), jiwer.cer(letters, letters_heard))


def _load(recording: Recording, cue: Cue) -> decode.Audio:
    from tunebook.audio.slicing import as_clip

    audio = decode.load(AudioRef(str(recording.path), start=cue.start, end=cue.end))
    return as_clip(audio.samples, audio.rate, recording.channel)


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
