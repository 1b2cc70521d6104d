"""How far each transcript is from what Whisper hears in its clip."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jiwer
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio import decode
from tunebook.audio.features import WHISPER_SECONDS
from tunebook.audio.transcribe import Transcriber
from tunebook.data.cache import KEY, ShardCache, hash_key
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.data.store import audio_ref
from tunebook.models.cosyvoice3.data.transcripts import without_tags
from tunebook.utils import files

# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def listener_key(config: SpeechDataConfig) -> str:
    """Covers what Whisper's output depends on, apart from the audio."""
    folder = Path(config.whisper_model).expanduser()
    model = files.digest(*sorted(filter(Path.is_file, folder.iterdir()))) if folder.is_dir() else config.whisper_model
    return hash_key(extract.VERSION, model, config.language)


def word_error_rates(clips: pa.Table, config: SpeechDataConfig, store: Path) -> pa.Array:
    """Null for unusable clips and those over 30 s. What was heard is kept in `store`, so an edit costs nothing."""
    cache = ShardCache(store, pa.schema({"heard": pa.string()}), shard_rows=32)
    keys = {KEY: pc.if_else(pc.less_equal(clips["seconds"], WHISPER_SECONDS), extract.usable_digests(clips), None)}
    heard = extract.map_audio(cache, _Listener(config), clips, keys, "checking transcripts")["heard"]
    pairs = zip(clips["text"].to_pylist(), heard.to_pylist(), strict=True)
    return pa.array([None if words is None else word_error_rate(text, words) for text, words in pairs], pa.float32())


def word_error_rate(text: str, heard: str) -> float | None:
    """None if the transcript has no words."""
    written = _words(text)
    return jiwer.wer(written, _words(heard)) if written else None


def _words(text: str) -> str:
    text = re.sub("['’]", "", unicodedata.normalize("NFKC", without_tags(text)).casefold())
    text = "".join(" " if unicodedata.category(character)[0] in "PS" else character for character in text)
    return " ".join(_UNSPACED.sub(r" \g<0> ", text).split())


@dataclass
class _Listener:
    config: SpeechDataConfig

    def __call__(self, rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        size = self._transcriber.batch_size
        for start in range(0, len(rows), size):
            clips = [decode.load(audio_ref(row)) for row in rows[start : start + size]]
            yield from ({"heard": text} for text in self._transcriber(clips))

    @functools.cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self.config.whisper_model, self.config.language)
