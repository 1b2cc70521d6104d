"""Numbers in transcripts: the language of a source, and its texts as they are spoken."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio.clip import Clip
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.text.languages import AS_TYPED, detect_language, parse_language
from tunebook.text.normalization import as_spoken

_SAMPLE_TEXTS, _SAMPLE_CHARACTERS = 100, 200


def count_languages(clips: Iterable[Clip], counts: Counter[str]) -> Iterator[Clip]:
    """Pass the clips on, and count the languages that Whisper has heard in them."""
    for clip in clips:
        if clip.language:
            counts[clip.language] += 1
        yield clip


def source_language(texts: pa.ChunkedArray, config: SpeechDataConfig, expected: str | None = None) -> str | None:
    """Settle a source's language: the given one, or else that of texts from all over it. None if it is not clear."""
    if not config.spell_numbers:
        return AS_TYPED
    spread = texts[:: len(texts) // _SAMPLE_TEXTS + 1].to_pylist()
    sample = " ".join(text[:_SAMPLE_CHARACTERS] for text in spread)
    return config.language_tag or detect_language(sample, expected and parse_language(expected, "the language"))


def spell(text: str, language: str | None, is_given: bool) -> str:
    """Write out a text's numbers in its source's language. If that was only detected, the text may overrule it."""
    return as_spoken(text, language if is_given else None, language)


def spoken_texts(clips: pa.Table) -> pa.ChunkedArray:
    return pc.coalesce(clips["spoken"], clips["text"])
