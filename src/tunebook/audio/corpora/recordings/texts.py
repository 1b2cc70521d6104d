"""The text of a recording's clips. Its journal gains a line for each batch, so that no clip is transcribed twice."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.folder import Recording
from tunebook.audio.corpora.recordings.table import Cells
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.utils.console import log_info, progress


def read_journal(folder: Path) -> dict[str, Cells]:
    """Read what is known of each clip so far, by file name, as cells of its row."""
    texts = {}
    for line in (folder / "journal").read_bytes().splitlines() if (folder / "journal").exists() else ():
        with contextlib.suppress(ValueError):  # a line that a kill cut short
            texts.update(json.loads(line))
    return {name: {"text": text} for name, text in texts.items()}


class Whisper:
    """Whisper for the recordings of one source. It loads when a clip first needs it."""

    def __init__(self, source: Path, config: CorpusConfig) -> None:
        self._source, self._config = source, config

    def transcribe(self, recording: Recording, clips: list[str]) -> None:
        """Add these clips to the journal, unless it has them."""
        known = read_journal(recording.folder)
        if not (clips := [name for name in clips if name not in known]):
            return
        model = self._model
        with progress(f"transcribing {recording.path.name}", len(clips), "clips") as bar:
            for at in range(0, len(clips), model.batch_size):
                batch = clips[at : at + model.batch_size]
                texts = model([decode.load(AudioRef(str(recording.folder / name))) for name in batch])
                with (recording.folder / "journal").open("a") as journal:
                    journal.write("\n" + json.dumps(dict(zip(batch, texts, strict=True))))
                bar.update(len(batch))

    @functools.cached_property
    def _model(self) -> Any:
        from tunebook.audio.transcribe import Transcriber

        log_info(f"{self._source} has no transcripts: transcribing with {self._config.whisper_model}")
        return Transcriber(self._config.whisper_model, self._config.language, only_speech=True)
