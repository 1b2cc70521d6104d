"""How far each transcript is from what Whisper hears in its clip."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from tunebook.audio import decode
from tunebook.audio.features import WHISPER_SECONDS
from tunebook.audio.metrics import count_errors, language_by_script
from tunebook.audio.transcribe import Transcriber
from tunebook.data.cache import ShardCache, hash_key
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.data.store import audio_ref, cache_folder, with_columns
from tunebook.models.cosyvoice3.data.transcripts import without_tags
from tunebook.utils import files

_SCHEMA = pa.schema({"heard": pa.string()})


def whisper_key(config: SpeechDataConfig) -> str:
    """Hash what Whisper's output depends on, apart from the audio."""
    folder = Path(config.whisper_model).expanduser()
    model = files.digest(*sorted(filter(Path.is_file, folder.iterdir()))) if folder.is_dir() else config.whisper_model
    return hash_key(extract.VERSION, model, config.language)


def transcribe(clips: Dataset, config: SpeechDataConfig) -> Dataset:
    """Add what Whisper hears in each usable clip of up to 30 s. It is kept, so an edited transcript costs nothing."""
    cache = ShardCache(cache_folder(config) / f"heard-{whisper_key(config)}", _SCHEMA, shard_rows=32)
    keys = pc.if_else(pc.less_equal(clips["seconds"], WHISPER_SECONDS), extract.usable_digests(clips), None)
    return extract.map_audio(clips, _Whisper(config), cache, "checking transcripts", keys)


def compare_transcripts(batch: pa.Table, language: str | None) -> pa.Table:
    """Add the word error rate of each clip that was transcribed."""
    pairs = zip(batch["text"].to_pylist(), batch["heard"].to_pylist(), strict=True)
    rates = [None if hypothesis is None else word_error_rate(text, hypothesis, language) for text, hypothesis in pairs]
    return with_columns(batch, {"word_error_rate": pa.array(rates, pa.float32())})


def word_error_rate(text: str, hypothesis: str, language: str | None = None) -> float | None:
    """Count errors as evaluation does. Return None if the transcript has no words."""
    text = without_tags(text)
    # The language picks only how both sides are normalised, so a wrong guess changes no word that is trained on.
    is_ascii = all(letter.isascii() for letter in text if letter.isalpha())
    counts = count_errors(text, hypothesis, language or language_by_script(text) or ("en" if is_ascii else ""))
    return counts.errors / counts.units if counts.units else None


@dataclass
class _Whisper:
    config: SpeechDataConfig

    def __call__(self, rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        size = self._transcriber.batch_size
        for start in range(0, len(rows), size):
            clips = [decode.load(audio_ref(row)) for row in rows[start : start + size]]
            yield from ({"heard": text} for text in self._transcriber(clips))

    @functools.cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self.config.whisper_model, self.config.language)
