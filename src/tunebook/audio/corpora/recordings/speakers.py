"""Who speaks when. The work folder's speakers/ has the voices heard so far, and each recording's turns."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings import table
from tunebook.audio.corpora.recordings.folder import Recording, clip_start
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import AudioError, probe
from tunebook.errors import UserError
from tunebook.utils import files
from tunebook.utils.console import progress

if TYPE_CHECKING:  # it imports torch
    from tunebook.audio.speakers import Encoder, FindEncoder

SEVERAL = "(several)"
"""The speaker of a clip in which the voice changes."""
_VOICES, _OVERLAP_SECONDS = "voices", 0.25


def numbered(voice: int) -> str:
    return f"speaker-{voice + 1}" if voice >= 0 else SEVERAL


def is_numbered(label: str) -> bool:
    return label == SEVERAL or bool(re.fullmatch(r"speaker-\d+", label))


class Turns:
    """The start, end and voice of each window of a recording's speech. A voice under 0 is unclear."""

    def __init__(self, windows: np.ndarray) -> None:
        self.starts, self.ends, self.voices = np.ascontiguousarray(windows.T)

    def voice_in(self, start: float, end: float) -> int:
        """Give the one voice of a stretch, or -1."""
        if len(self._heard) < 2:
            return max(self._heard, default=-1)
        near = slice(np.searchsorted(self.ends, start), np.searchsorted(self.starts, end))
        starts, ends = self.starts[near], self.ends[near]
        inside = np.minimum(ends, end) - np.maximum(starts, start) > np.minimum((ends - starts) / 2, _OVERLAP_SECONDS)
        voices = set(self.voices[near][inside])
        return int(voices.pop()) if len(voices) == 1 else -1

    @functools.cached_property
    def _heard(self) -> list[int]:
        return np.unique(self.voices).astype(int).tolist()


class Speakers:
    """The voices of one source. Each keeps its number across recordings, and when more are added."""

    def __init__(self, home: Path, find_encoder: "FindEncoder") -> None:
        self._folder, self._find_encoder = home / "speakers", find_encoder

    def hear(self, recordings: list[Recording], longest: float) -> None:
        """Find the turns that are not known yet. Short recordings are clustered together, as one says too little."""
        keys = {_key(recording): recording for recording in recordings}
        new = {key: recording for key, recording in keys.items() if not self._file(key).exists()}
        if not new or not (encoder := self._find_encoder()):
            return
        from tunebook.audio.speakers import BATCH

        held: dict[str, np.ndarray] = {}
        for key, recording in new.items():
            with contextlib.suppress(AudioError):  # cutting reports it
                if len(windows := _encode(recording, encoder, longest)):
                    held[key] = windows
            if sum(map(len, held.values())) > BATCH / 2:
                self._cluster(held)
                held = {}
        if held:
            self._cluster(held)

    def turns(self, recording: Recording) -> Turns | None:
        return None if (windows := self._load(_key(recording))) is None else Turns(windows)

    def label_rows(self, recordings: list[Recording], new: list[Recording], config: CorpusConfig) -> None:
        """Label the rows of the new recordings, and the empty cells of the others, if there are several voices."""
        if not (name_of := self.namer(recordings)):
            return
        by_folder = {recording.folder.name: recording for recording in recordings}
        unset = {recording.folder.name: recording.speaker for recording in new}

        def change(row: dict[str, str]) -> table.Cells:
            path = Path(row["file_name"].replace("\\", "/"))
            own = by_folder.get(path.parent.name)
            is_unset = row.get("speaker") in ("", unset.get(path.parent.name, ""))
            return {"speaker": label} if own and is_unset and (label := name_of(own, path.name)) else {}

        table.edit(self._folder.with_name(table.NAME), change, config)

    def namer(self, recordings: list[Recording]) -> Callable[[Recording, str], str] | None:
        """Give the function that names a clip's speaker, unless there is one clear voice in all. A folder that names a
        speaker names the voice that is heard the longest in it."""
        heard = {recording.folder: turns for recording in recordings if (turns := self.turns(recording))}
        seconds: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for recording in (recording for recording in recordings if recording.folder in heard):
            turns = heard[recording.folder]
            for voice in map(int, np.unique(turns.voices[turns.voices >= 0])):
                seconds[recording.speaker][voice] += (turns.ends - turns.starts)[turns.voices == voice].sum()
        is_alone = len(set().union(*seconds.values())) < 2
        if is_alone and all(turns.voices.min() >= 0 for turns in heard.values()):
            return None
        main = {name: voices.most_common(1)[0][0] for name, voices in seconds.items() if name}
        names = {voice: name for name, voice in main.items()}

        def name_of(recording: Recording, clip: str) -> str:
            with contextlib.suppress(KeyError, ValueError, AudioError):  # never heard, or not a clip of it
                start, length = clip_start(clip), probe(AudioRef(str(recording.folder / clip)))[0]
                voice = heard[recording.folder].voice_in(start, start + length)
                is_main = voice >= 0 if is_alone else voice == main.get(recording.speaker)
                return recording.speaker if is_main else names.get(voice, numbered(voice))
            return ""

        return name_of

    def _cluster(self, held: dict[str, np.ndarray]) -> None:
        from tunebook.audio.speakers import Voices

        known, windows = self._load(_VOICES), np.concatenate(list(held.values()))
        voices, times = Voices(() if known is None else known), windows[:, :2]
        turns = np.column_stack([times, voices.label(windows[:, 2:], times[:, 1] - times[:, 0])])
        own = np.split(turns, np.cumsum(list(map(len, held.values())))[:-1])
        self._folder.mkdir(exist_ok=True)
        for key, array in (_VOICES, np.array(voices.sums)), *zip(held, own, strict=True):
            with files.atomic(self._file(key)) as temporary, temporary.open("wb") as file:
                np.save(file, array)

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.npy"

    def _load(self, key: str) -> np.ndarray | None:
        try:
            return np.load(path) if (path := self._file(key)).exists() else None
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is damaged: delete {self._folder}") from error


def _key(recording: Recording) -> str:
    return recording.folder.name[-12:]


def _encode(recording: Recording, encoder: "Encoder", longest: float) -> np.ndarray:
    """Give a row for each window of speech: its start, its end, and its vector."""
    from tunebook.audio.slicing import slice_speech
    from tunebook.audio.speakers import encode_windows

    rows = []
    with progress(f"finding the speakers of {recording.path.name}", round(recording.seconds), "s") as bar:
        for at, speech in slice_speech(AudioRef(str(recording.path)), longest, recording.channel):
            for start, end, vector in encode_windows(speech, encoder):
                rows.append(np.array([at + start, at + end, *vector], np.float32))
            bar.update(int(at) - bar.n)
        bar.update(bar.total - bar.n)
    return np.array(rows)
