"""The steps of the pipeline that work on texts and tokens, and the prompt that stands before a text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tunebook.audio.metrics import count_errors
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.spelling import spell
from tunebook.models.cosyvoice3.data.store import IDS, SCHEMA, ragged
from tunebook.models.cosyvoice3.modeling.sequence import DEFAULT_INSTRUCT, prompt_and_text
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT
from tunebook.text.languages import AS_TYPED, detect_language
from tunebook.text.normalization import TAG

_TAG = re.compile(TAG)
_NOT_A_WORD = re.compile(r"[\W_]+")
_BATCH = 4096


def own_instruction(text: str, instruct: str | None) -> tuple[str | None, str]:
    """Give a clip's instruction without the marker, wherever the corpus put it, and its bare transcript."""
    prompt, text = prompt_and_text(text, instruct, default="")
    return prompt.removesuffix(END_OF_PROMPT) or None, text


def prompt_for(config: SpeechDataConfig, instruct: str | None = None, speaker: str = "") -> str:
    """Build the prompt that training puts before a clip with this instruction and speaker."""
    prompt, _ = prompt_and_text("", instruct, default=config.instruct or DEFAULT_INSTRUCT)
    if config.speaker_template and speaker:
        naming = config.speaker_template.replace("{speaker}", speaker)
        prompt, _ = prompt_and_text("", f"{prompt.removesuffix(END_OF_PROMPT)} {naming}")
    return prompt


def check_prompt_settings(config: SpeechDataConfig) -> None:
    try:
        prompt_for(config, speaker="name")
    except UserError as error:
        raise UserError(f"--data.instruct or --data.speaker-template: {error}") from error


def instruct_tokens(clips: pa.Table, config: SpeechDataConfig, tokenizer: Any) -> pa.ChunkedArray:
    prompts: dict[tuple[str | None, str], int] = {}
    pairs = zip(clips["instruct"].to_pylist(), clips["speaker"].to_pylist(), strict=True)
    indices = [prompts.setdefault(pair, len(prompts)) for pair in pairs]
    return encode([prompt_for(config, *pair) for pair in prompts], tokenizer).take(indices)


def tokenize_texts(batch: pa.Table, config: SpeechDataConfig, tokenizer: Any, manifest: dict[str, Any]) -> pa.Table:
    """Fill the columns that follow from the texts: the text as spoken where that differs, its token ids, the unknown
    tags and a hash of the words as typed."""
    texts, known = batch["text"].to_pylist(), set(tokenizer.get_added_vocab())
    tags = [[tag for tag in _TAG.findall(text) if tag not in known] for text in texts]
    language = manifest.get("language", AS_TYPED)  # a set from before numbers were written out keeps its digits
    spoken = [spell(text, language, is_given=bool(manifest["reading"].get("language"))) for text in texts]
    changed = [new if new != old else None for old, new in zip(texts, spoken, strict=True)]
    columns = {
        "spoken": pa.array(changed, SCHEMA.field("spoken").type),
        "instruct_tokens": instruct_tokens(batch, config, tokenizer),
        "text_tokens": encode(spoken, tokenizer),
        "unknown_tags": pa.array(tags, SCHEMA.field("unknown_tags").type),
        "text_hash": pa.array([hash_words(text) for text in texts], pa.uint64()),
    }
    return pa.table(columns)


def hash_tokens(batch: pa.Table) -> pa.Table:
    """Hash each clip's text and speech tokens, for the split and the data fingerprint."""
    (text, text_offsets), (speech, speech_offsets) = ragged(batch["text_tokens"]), ragged(batch["speech_tokens"])
    hashes = []
    for row in range(len(batch)):
        seed = xxhash.xxh3_64_intdigest(text[text_offsets[row] : text_offsets[row + 1]].data)
        hashes.append(xxhash.xxh3_64_intdigest(speech[speech_offsets[row] : speech_offsets[row + 1]].data, seed=seed))
    return pa.table({"token_hash": pa.array(hashes, pa.uint64())})


def hash_reused_tokens(batch: pa.Table) -> pa.Table:
    """Count stored tokens as part of the sound: they are what is trained on, and the audio may be a placeholder."""
    (tokens, offsets), hashes = ragged(batch["speech_tokens"]), batch["sound_hash"].to_pylist()
    for row in np.flatnonzero(batch["reused"]):
        hashes[row] = xxhash.xxh3_64_intdigest(tokens[offsets[row] : offsets[row + 1]].data, seed=hashes[row] or 0)
    return pa.table({"sound_hash": pa.array(hashes, pa.uint64())})


def compare_transcripts(batch: pa.Table, language: str | None) -> pa.Table:
    """Add the word error rate of each clip that was transcribed."""
    pairs = zip(batch["text"].to_pylist(), batch["heard"].to_pylist(), strict=True)
    rates = [None if hypothesis is None else word_error_rate(text, hypothesis, language) for text, hypothesis in pairs]
    return pa.table({"word_error_rate": pa.array(rates, pa.float32())})


def word_error_rate(text: str, hypothesis: str, language: str | None = None) -> float | None:
    """Count errors as evaluation does. Return None if the transcript has no words."""
    text = without_tags(text)
    # The language picks only how both sides are normalised, so a wrong guess changes no word that is trained on.
    counts = count_errors(text, hypothesis, language or detect_language(text) or "")
    return counts.errors / counts.units if counts.units else None


def without_tags(text: str) -> str:
    return _TAG.sub(" ", text)


def hash_words(text: str) -> int:
    """Give the same hash to two writings of a sentence that differ in case, spacing or punctuation."""
    return xxhash.xxh3_64_intdigest(_NOT_A_WORD.sub("", unicodedata.normalize("NFKC", text).casefold()).encode())


def encode(texts: Sequence[str], tokenizer: Any) -> pa.ChunkedArray:
    batch_encode = tokenizer.backend_tokenizer.encode_batch_fast
    batches = (
        batch_encode(texts[start : start + _BATCH], add_special_tokens=False) for start in range(0, len(texts), _BATCH)
    )
    return pa.chunked_array([pa.array([text.ids for text in batch], IDS) for batch in batches], IDS)
