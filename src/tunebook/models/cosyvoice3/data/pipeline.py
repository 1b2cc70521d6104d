"""From a corpus in any layout to a prepared set in the cache. Every rank runs this, and they share the work."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.corpus import Corpus
from tunebook.audio.transcribe import language_code
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, READING_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.data import extract, store, transcript_check
from tunebook.models.cosyvoice3.data.filters import drop_reasons, require_usable
from tunebook.models.cosyvoice3.data.scan import scan
from tunebook.models.cosyvoice3.data.transcripts import text_columns
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.utils import files
from tunebook.utils.files import locked
from tunebook.utils.outputs import CACHE_MARK

UNUSED_SECONDS = 30 * 24 * 3600


def cache_of(config: SpeechDataConfig) -> Path:
    return (Path(config.cache_dir).expanduser() if config.cache_dir else files.cache_root()).absolute() / "cosyvoice3"


def prepare_dataset(
    path: str,
    config: SpeechDataConfig,
    folder: ModelFolder,
    digests: dict[str, str],
    workdir: Path | None = None,
    corpus: Corpus | None = None,
) -> store.PreparedSet:
    """The set for this corpus as it is now. `workdir` takes the clips and transcripts of raw recordings.
    `corpus` is what `path` holds, if the caller has read it."""
    cache = cache_of(config)
    place = hash_key(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (as the readers see it)
    if workdir is None and config.cache_dir:
        workdir = cache.parent / "recordings"
    versions = cache / "sets" / place
    with locked(versions / "reading.lock"):
        (cache / CACHE_MARK).open("a").close()  # it may lie inside the corpus
        corpus = corpus or read_corpus(path, config, workdir)
    if len(config.path) == 1 and corpus.layout != "raw recordings" and not config.needs_whisper:
        reason = f"as {path} has transcripts, unless you give --data.check-transcripts"
        if unused := config.without_effect("data", "whisper_model", "language", reason=reason):
            raise UserError("; ".join(unused))
    clips, content = scan(corpus.clips, folder.speech_token_size, config.reuse_tokens)

    manifest: dict[str, Any] = {
        "layout": corpus.layout,
        "model": digests,
        "extraction": extract.VERSION,
        "reading": {name: getattr(config, name) for name in READING_FIELDS},
        "prompts": {name: getattr(config, name) for name in PROMPT_FIELDS},
        "settings": {},
        "whisper": transcript_check.listener_key(config) if config.needs_whisper else None,
    }
    root = versions / hash_key(store.FORMAT, content, manifest)
    with contextlib.suppress(UserError, OSError):  # one that is absent or damaged is made anew
        os.utime(root)
        return store.open_set(root, folder, digests)

    if config.needs_whisper:
        language_code(config.whisper_model, config.language)  # now, as Whisper's turn comes after the extraction
    tokenizer = load_tokenizer(folder)
    clips = extract.inspect_audio(clips, config, cache)
    clips = store.with_columns(clips, text_columns(clips, config, tokenizer))
    require_usable(path, clips, drop_reasons(_completed(clips), config), config)  # before the costly part
    clips = extract.extract(clips, config, folder, digests, cache)
    if config.needs_whisper:
        rates = transcript_check.word_error_rates(clips, config, cache / f"heard-{manifest['whisper']}")
        clips = store.with_columns(clips, {"word_error_rate": rates})

    with locked(versions / "writing.lock"):
        with contextlib.suppress(UserError):  # another rank may have been quicker
            return store.open_set(root, folder, digests)
        _remove_unused(versions)
        with files.atomic(root) as temporary:
            manifest |= {"text_token_size": len(tokenizer)}
            pairs = clips.select(["rejected_tokens"]) if "rejected_tokens" in clips.column_names else None
            store.write_set(temporary, _completed(_with_hashes(clips)), clips["speaker_vector"], manifest, pairs)
    return store.open_set(root, folder, digests)


def _completed(clips: pa.Table) -> pa.Table:
    return store.filled(clips, store.SCHEMA)


def _with_hashes(clips: pa.Table) -> pa.Table:
    text, text_offsets = store.ragged(clips["text_tokens"])
    speech, speech_offsets = store.ragged(clips["speech_tokens"])
    token_hashes, sound_hashes = [], clips["sound_hash"].to_pylist()
    for row, reused in enumerate(clips["reused"].to_pylist()):
        spoken = speech[speech_offsets[row] : speech_offsets[row + 1]].data
        written = xxhash.xxh3_64_intdigest(text[text_offsets[row] : text_offsets[row + 1]].data)
        token_hashes.append(xxhash.xxh3_64_intdigest(spoken, seed=written))
        if reused:  # then the tokens are what is trained on, and the audio may be absent or a placeholder
            sound_hashes[row] = xxhash.xxh3_64_intdigest(spoken, seed=sound_hashes[row] or 0)
    hashes = {"token_hash": token_hashes, "sound_hash": sound_hashes}
    return store.with_columns(clips, {name: pa.array(values, pa.uint64()) for name, values in hashes.items()})


def _remove_unused(versions: Path) -> None:
    """Each edit of a corpus leaves a set behind. Recent ones stay, as a run may be reading them."""
    files.remove_leftovers(versions)
    for root in versions.iterdir():
        if root.is_dir() and time.time() - root.stat().st_mtime > UNUSED_SECONDS:
            files.discard(root)
