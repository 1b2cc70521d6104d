"""The text of a recording's clips. Its journal gains a line for each batch, so that no clip is transcribed twice."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.folder import Recording
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.utils.console import log_info, progress

T = TypeVar("T")


def read_journal(folder: Path) -> dict[str, dict[str, Any]]:
    """Read each clip's `text` so far, with any `confidence`, `language` and `problem`, by file name."""
    entries = {}
    for line in (folder / "journal").read_bytes().splitlines() if (folder / "journal").exists() else ():
        with contextlib.suppress(ValueError):  # a line that a kill cut short
            entries.update(json.loads(line))
    return {name: {"text": entry} if isinstance(entry, str) else entry for name, entry in entries.items()}


def add_to_journal(folder: Path, entries: Mapping[str, Mapping[str, Any]]) -> None:
    known = {name: {key: value for key, value in entry.items() if value is not None} for name, entry in entries.items()}
    with (folder / "journal").open("a") as journal:
        journal.write("\n" + json.dumps(known))


class Whisper:
    """Whisper for the recordings of one source. It loads when a clip first needs it."""

    def __init__(self, source: Path, config: CorpusConfig) -> None:
        self._source, self._config = source, config
        self._languages: dict[Path, str | None] = {}

    def transcribe(self, recording: Recording, clips: list[str]) -> None:
        """Add these clips to the journal, unless it has them."""
        folder, known = recording.folder, read_journal(recording.folder)
        clips = [name for name in clips if name not in known]
        for name, heard in self.hear(recording, clips, lambda name: decode.load(AudioRef(str(folder / name)))):
            entry = {"text": heard.text, "confidence": round(heard.confidence, 3)}
            # The user's word on the language holds, as Whisper can be sure that Urdu is Hindi.
            if heard.is_translated and not self._config.language:
                entry = {"text": "", "problem": "other_language"}
            elif not heard.has_speech:
                entry = {"text": ""}
            add_to_journal(folder, {name: entry | {"language": heard.language}})

    def hear(
        self, recording: Recording, clips: Sequence[T], load: Callable[[T], decode.Audio]
    ) -> Iterator[tuple[T, Any]]:
        """Yield each clip with its `Transcript`, all in the recording's one language."""
        if not clips:
            return
        size = self._model.batch_size
        # The first batch settles the language. It is from all over the recording, which may start with a song.
        first = clips[:: max(len(clips) // size, 1)][:size]
        clips = list(dict.fromkeys([*first, *clips]))
        with progress(f"transcribing {recording.path.name}", len(clips), "clips") as bar:
            for at in range(0, len(clips), size):
                batch = clips[at : at + size]
                heard = self._model.judge(list(map(load, batch)), self.language_of(recording))
                self._languages[recording.folder] = heard[0].language
                yield from zip(batch, heard, strict=True)
                bar.update(len(batch))

    def language_of(self, recording: Recording) -> str | None:
        """Give the recording's language, if this run or an earlier one has settled it."""
        if (folder := recording.folder) not in self._languages:
            settled = (entry.get("language") for entry in read_journal(folder).values())
            self._languages[folder] = next(filter(None, settled), None)
        return self._languages[folder]

    @functools.cached_property
    def _model(self) -> Any:
        from tunebook.audio.transcribe import Transcriber

        log_info(f"Listening to {self._source} with {self._config.whisper_model}")
        return Transcriber(self._config.whisper_model, self._config.language)
