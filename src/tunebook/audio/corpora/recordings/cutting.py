"""Cut a recording into the clips of its folder."""

from pathlib import Path

import soundfile

from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.folder import Recording, clip_name
from tunebook.audio.corpora.recordings.speakers import Turns
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import Audio
from tunebook.utils import files
from tunebook.utils.console import progress


def cut(recording: Recording, config: CorpusConfig, turns: Turns | None) -> None:
    """Write the clips that are missing, with a cut wherever the voice changes. The mark `cut` says that none is."""
    from tunebook.audio.slicing import slice_recording

    if (mark := recording.folder / "cut").exists():
        return
    recording.folder.mkdir(parents=True, exist_ok=True)
    files.remove_leftovers(recording.folder)
    if (recording.folder / "journal").exists():  # an earlier release has begun on it, and its clips have texts
        turns = None
    for name in recording.clips() if turns else ():  # a stopped run may have cut without knowing the voices
        (recording.folder / name).unlink()
    voice_in = turns.voice_in if turns else lambda start, end: 0
    clips = slice_recording(AudioRef(str(recording.path)), *config.slice_seconds, recording.channel, voice_in)
    with progress(f"cutting {recording.path.name}", round(recording.seconds), "s") as bar:
        for start, audio in clips:
            if not (path := recording.folder / clip_name(start)).exists():
                write_clip(path, audio)
            bar.update(int(start) - bar.n)
        bar.update(bar.total - bar.n)
    mark.touch()


def write_clip(path: Path, audio: Audio) -> None:
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        soundfile.write(file, audio.samples.T, audio.rate, "PCM_24", format="FLAC")
