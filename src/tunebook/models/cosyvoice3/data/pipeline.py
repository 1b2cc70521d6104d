"""The steps from a corpus in any layout to a prepared set in the cache. Every rank runs them, and they share the work.

The clips are one `datasets.Dataset`, with a row for each row of the corpus. A step fills columns, or drops a clip by
setting its `problem`: the row stays, for the data report. A step that opens audio goes through `extract.map_audio`,
which keeps each clip's result. The others go through `map_columns`: they are quick, and are redone after any change.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from tunebook.audio import quality
from tunebook.audio.clip import Clip
from tunebook.audio.corpora import Corpus, read_corpus
from tunebook.audio.transcribe import language_code
from tunebook.data.cache import BATCHED, as_dataset, datasets_progress, hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, READING_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.data import extract, store
from tunebook.models.cosyvoice3.data.extract import (
    extract_tokens,
    measure_quality,
    read_headers,
    transcribe,
    whisper_key,
)
from tunebook.models.cosyvoice3.data.filters import drop_reasons, mark_untokenizable, require_usable
from tunebook.models.cosyvoice3.data.scan import scan
from tunebook.models.cosyvoice3.data.speakers import SpeakerFinder
from tunebook.models.cosyvoice3.data.spelling import count_languages, source_language
from tunebook.models.cosyvoice3.data.transcripts import (
    compare_transcripts,
    hash_reused_tokens,
    hash_tokens,
    tokenize_texts,
)
from tunebook.models.cosyvoice3.data.user_steps import Step, apply_user_steps
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.utils import files
from tunebook.utils.outputs import CACHE_MARK

VERSION = 2
"""Raise it when a quick step gives other results, so that the sets in the cache are made again."""
UNUSED_SECONDS = 30 * 24 * 3600


@datasets_progress(False)
def prepare_dataset(
    path: str,
    config: SpeechDataConfig,
    folder: ModelFolder,
    digests: dict[str, str],
    workdir: Path | None = None,
    corpus: Corpus | None = None,
    steps: Sequence[Step] = (),
    correct: Callable[[Iterable[Clip]], Iterable[Clip]] = iter,
) -> store.PreparedSet:
    """Give the prepared set of the corpus as it is now. `workdir` takes the clips and transcripts of raw recordings.
    `corpus` is what `path` holds, if the caller has read it. `correct` applies a review's corrections."""
    cache = _SetCache(path, config, folder, digests)
    corpus = corpus or _read_corpus(path, config, folder, cache.root, workdir)
    heard = Counter[str]()
    clips, corpus_key = scan(
        count_languages(correct(corpus.clips), heard), folder.speech_token_size, config.reuse_tokens
    )
    clips = read_headers(clips, config)
    clips = map_columns(clips, mark_untokenizable)
    clips, applied = apply_user_steps(clips, steps)

    manifest = _describe_set(corpus, config, digests) | applied | {"tags": folder.tags}
    key = hash_key(VERSION, store.FORMAT, corpus_key, manifest)
    if prepared := cache.find(key):
        return prepared

    language = language_code(config.whisper_model, config.language) if config.needs_whisper else None
    tokenizer = load_tokenizer(folder)
    manifest["language"] = source_language(clips[:]["text"], config, max(heard, key=heard.__getitem__, default=None))
    clips = map_columns(clips, tokenize_texts, config=config, tokenizer=tokenizer, manifest=manifest)
    require_usable(path, clips[:], drop_reasons(clips[:], config), config)  # stop before the costly steps
    clips = extract_tokens(clips, config, folder, digests)
    if config.check_quality:
        clips = measure_quality(clips, config)
    clips = map_columns(clips, hash_reused_tokens)
    clips = map_columns(clips, hash_tokens)
    if config.needs_whisper:
        clips = transcribe(clips, config)
        clips = map_columns(clips, compare_transcripts, language=language)
    return cache.add(key, clips, manifest | {"text_token_size": len(tokenizer)})


@datasets_progress(False)
def edit_prepared_set(
    original: store.PreparedSet,
    config: SpeechDataConfig,
    folder: ModelFolder,
    digests: dict[str, str],
    steps: Sequence[Step],
) -> store.PreparedSet:
    """Give a copy of a prepared set, in the cache, as a user's steps and the folder's tags leave it. No audio is
    needed."""
    cache = _SetCache(str(original.root), config, folder, digests)
    clips, applied = apply_user_steps(as_dataset(original.clips), steps)
    changed = {column for step in applied.get("steps", ()) for column in step["changed"]}
    if config.needs_whisper and "text" in changed:
        raise UserError(
            f"a step changes texts, but {original.root} holds Whisper's check of the old ones. "
            "Give its corpus as --data.path, or turn the check off with --data.max-word-error-rate None."
        )

    manifest = original.manifest | applied | {"original": str(original.root), "tags": folder.tags}
    key = hash_key(VERSION, manifest, _prompt_settings(config))
    if prepared := cache.find(key):
        return prepared

    if changed or original.tags != folder.tags:
        tokenizer = load_tokenizer(folder)
        clips = map_columns(clips, tokenize_texts, config=config, tokenizer=tokenizer, manifest=manifest)
        clips = map_columns(clips, hash_tokens)
        manifest |= {"prompts": _prompt_settings(config), "text_token_size": len(tokenizer)}
    clips = as_dataset(store.with_columns(clips[:], {"speaker_vector": original.speaker_vectors()}))
    return cache.add(key, clips, manifest, original.pairs())


def map_columns(clips: Dataset, step: Callable[..., pa.Table], **options: Any) -> Dataset:
    """Map a step that returns only the columns that it fills, as `Dataset.map` copies all that it is given back."""
    filled = clips.map(step, fn_kwargs=options, **BATCHED)[:]
    return as_dataset(store.with_columns(clips[:], {name: filled[name] for name in filled.column_names}))


def _read_corpus(
    path: str, config: SpeechDataConfig, folder: ModelFolder, lock_folder: Path, workdir: Path | None
) -> Corpus:
    if workdir is None and config.cache_dir:
        workdir = store.cache_folder(config).parent / store.RECORDINGS
    with files.locked(lock_folder / "reading.lock"):  # one rank transcribes or downloads, and the others find it done
        corpus = read_corpus(path, config, workdir, find_encoder=SpeakerFinder(config, folder).find_encoder)
    if len(config.path) == 1 and corpus.layout != "raw recordings" and not config.needs_whisper:
        reason = f"as {path} has transcripts, unless you give --data.check-transcripts"
        if unused := config.without_effect("data", "whisper_model", reason=reason):
            raise UserError("; ".join(unused))
    return corpus


def _describe_set(corpus: Corpus, config: SpeechDataConfig, digests: dict[str, str]) -> dict[str, Any]:
    """List all that a set depends on, apart from its clips."""
    return {
        "layout": corpus.layout,
        "model": digests,
        "extraction": extract.VERSION,
        "reading": {name: getattr(config, name) for name in READING_FIELDS},
        "prompts": _prompt_settings(config),
        "settings": {},
        "spell_numbers": config.spell_numbers,
        "quality": quality.VERSION if config.check_quality else None,
        "whisper": whisper_key(config) if config.needs_whisper else None,
    }


def _prompt_settings(config: SpeechDataConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in PROMPT_FIELDS}


class _SetCache:
    """The prepared sets that were made from one `--data.path`. Each edit of the corpus adds one."""

    def __init__(self, path: str, config: SpeechDataConfig, folder: ModelFolder, digests: dict[str, str]) -> None:
        cache = store.cache_folder(config)
        place = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (as the readers see it)
        self.root, self._folder, self._digests = cache / "sets" / hash_key(place), folder, digests
        with files.locked(self.root / "reading.lock"):  # which makes the folders, or says why it cannot
            (cache / CACHE_MARK).open("a").close()  # the cache may lie inside the corpus

    def find(self, key: str) -> store.PreparedSet | None:
        """Open a set and mark it as used. Return None if it is absent or damaged."""
        with contextlib.suppress(UserError, OSError):
            os.utime(self.root / key)
            return store.open_set(self.root / key, self._folder, self._digests)
        return None

    def add(
        self, key: str, clips: Dataset, manifest: dict[str, Any], pairs: pa.Table | None = None
    ) -> store.PreparedSet:
        """Write a set and open it. The pairs are by default those among the columns of `clips`."""
        with files.locked(self.root / "writing.lock"):
            if prepared := self.find(key):  # another rank was quicker
                return prepared
            self._remove_unused()
            table = clips[:]
            if "rejected_tokens" in table.column_names:
                pairs = table.select(["rejected_tokens"])
            with files.atomic(self.root / key) as temporary:
                store.write_set(temporary, table, table["speaker_vector"], manifest, pairs)
        return store.open_set(self.root / key, self._folder, self._digests)

    def _remove_unused(self) -> None:
        """Delete old sets. Recent ones stay, as a run may be reading them."""
        files.remove_leftovers(self.root)
        for root in self.root.iterdir():
            if root.is_dir() and time.time() - root.stat().st_mtime > UNUSED_SECONDS:
                files.discard(root)
