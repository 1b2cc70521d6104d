"""The steps of the pipeline that open audio. Each keeps its results in a shard cache.

The first takes a digest of each clip's bytes, and is redone when a file's size or dates change. The costly ones are
kept under that digest, so they survive an edited transcript, a touched file and a moved folder.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from datasets import Dataset

from tunebook.audio import decode, quality
from tunebook.audio.features import WHISPER_RATE, WHISPER_SECONDS, resample, whisper_log_mel
from tunebook.audio.transcribe import Transcriber, whisper_identity
from tunebook.config.launcher import Ranks
from tunebook.data.cache import KEY, ShardCache, ShardFunction, as_dataset, hash_key
from tunebook.data.pool import process_pool
from tunebook.device.memory import release_memory
from tunebook.device.runtime import available_cores, best_device, current_device
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.quality import COLUMNS
from tunebook.models.cosyvoice3.data.store import (
    LONGEST_SECONDS,
    REFERENCE,
    SCHEMA,
    SHORTEST_SECONDS,
    VECTOR,
    audio_ref,
    file_key,
    with_columns,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.utils import files

VERSION = 2
"""Raise it when the same audio would give other results."""

_MOST_PROCESSES = 8  # each holds the published tokenizer, 1 GB
_MOST_DECODERS = 32
_BATCH_CLIPS = 32
_HEADER_SCHEMA = pa.schema([*map(SCHEMA.field, ("problem", "seconds", "sample_rate")), ("digest", pa.string())])
_MEASURED = "problem", "seconds", "clipping", "silence", "sound_hash", "speech_tokens"
_TOKEN_SCHEMA = pa.schema([*map(SCHEMA.field, _MEASURED), ("speaker_vector", VECTOR)])
_QUALITY_SCHEMA = pa.schema(map(SCHEMA.field, ("problem", *COLUMNS)))
_HEARD_SCHEMA = pa.schema({"heard": pa.string()})


def map_audio(
    clips: Dataset,
    function: ShardFunction,
    cache: ShardCache,
    description: str,
    keys: pa.ChunkedArray,
    inputs: dict[str, Any] | None = None,
    processes: int = 1,
) -> Dataset:
    """Fill the columns of `cache.schema`, calling `function` only for the clips whose key the cache lacks.

    `function` gets a shard of rows, each with its audio reference and `inputs`. A clip with no key is skipped. A value
    that a result leaves out stays as it was, and so does a `problem` that the clip has already.
    """
    table = store.with_missing_columns(clips[:], cache.schema)
    rows = with_columns(table.select([*REFERENCE, "file_key"]), {KEY: keys, **(inputs or {})})
    results = cache.map(functools.partial(_call_if_unchanged, function), rows, description, processes)
    columns = {name: results[name] for name in results.column_names}
    # Only where there are earlier values, as coalescing copies all tokens and vectors.
    for name in (name for name in results.column_names if table[name].null_count < len(table)):
        columns[name] = pc.coalesce(results[name], table[name])
    if "problem" in columns:
        columns["problem"] = pc.coalesce(table["problem"], results["problem"])
    return as_dataset(with_columns(table, columns))


def read_headers(clips: Dataset, config: SpeechDataConfig) -> Dataset:
    """Add each clip's length and sample rate, and a digest of its bytes."""
    cache = ShardCache(store.cache_folder(config) / f"audio-{VERSION}", _HEADER_SCHEMA, shard_rows=1024)
    function = functools.partial(map, _read_header)
    return map_audio(clips, function, cache, "reading audio", clips["file_key"], processes=cpu_processes(config))


def extract_tokens(clips: Dataset, config: SpeechDataConfig, folder: ModelFolder, digests: dict[str, str]) -> Dataset:
    """Add the speech tokens and speaker vectors that the corpus lacks, and measure the decoded sound."""
    needs = {"need_tokens": clips["speech_tokens"].is_null(), "need_vector": clips["speaker_vector"].is_null()}
    keys = pc.binary_join_element_wise(_usable_digests(clips), *(n.cast(pa.string()) for n in needs.values()), "-")
    models = hash_key(VERSION, digests["speech tokenizer"], digests["speaker encoder"])
    cache = ShardCache(store.cache_folder(config) / f"tokens-{models}", _TOKEN_SCHEMA)
    wanted = config.extract_on
    device = current_device() if wanted == "auto" else best_device(wanted, "--data.extract-on")
    with one_torch_thread(), extractor(config, folder, device) as (function, processes):
        clips = map_audio(clips, function, cache, "extracting tokens", keys, needs, processes)
    if device.type != "cpu":
        del function
        release_memory(device)
    return clips


@contextlib.contextmanager
def extractor(
    config: SpeechDataConfig, folder: ModelFolder, device: torch.device
) -> Iterator[tuple[ShardFunction, int]]:
    """Yield the function that extracts a shard, and how many processes should call it.

    On CPU each process does a whole shard. An accelerator belongs to this process, and workers on the CPU feed it.
    """
    cores = _cores_per_rank()
    frontend = Frontend(folder, device, cores, insist=config.extract_on != "auto")
    processes = (config.processes or min(cores, _MOST_DECODERS)) if frontend.is_accelerated else cpu_processes(config)
    on_cpu = Frontend(folder, threads=max(1, cores // processes))
    extract = functools.partial(_extract_clip, on_cpu, frontend.is_accelerated)
    if not frontend.is_accelerated:
        yield functools.partial(map, extract), processes
        return
    with process_pool(extract, processes) as run:
        yield functools.partial(_tokenize_in_batches, frontend, run), 1


def _tokenize_in_batches(
    frontend: Frontend, run: Callable[[Any], Iterable[tuple[Any, dict[str, Any]]]], rows: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Replace each result's `mel` by its tokens. Meanwhile the workers go on with the next clips."""
    results = (result for _, result in run(rows))
    while batch := list(itertools.islice(results, _BATCH_CLIPS)):
        waiting = [result for result in batch if "mel" in result]
        for result, tokens in zip(waiting, frontend.tokenize([result.pop("mel") for result in waiting]), strict=True):
            result["speech_tokens"] = tokens
        yield from batch


def measure_quality(clips: Dataset, config: SpeechDataConfig) -> Dataset:
    """Add each usable clip's DNSMOS scores, true bandwidth and loudness."""
    cache = ShardCache(store.cache_folder(config) / f"quality-{VERSION}-{quality.VERSION}", _QUALITY_SCHEMA)
    function, processes = (
        functools.partial(map, _measure_clip),
        config.processes or min(_cores_per_rank(), _MOST_DECODERS),
    )
    with one_torch_thread():
        return map_audio(clips, function, cache, "measuring quality", _usable_digests(clips), processes=processes)


def whisper_key(config: SpeechDataConfig) -> str:
    """Hash what Whisper's output depends on, apart from the audio."""
    return hash_key(VERSION, whisper_identity(config.whisper_model), config.language)


def transcribe(clips: Dataset, config: SpeechDataConfig) -> Dataset:
    """Add what Whisper hears in each usable clip of up to 30 s. It is kept, so an edited transcript costs nothing."""
    cache = ShardCache(store.cache_folder(config) / f"heard-{whisper_key(config)}", _HEARD_SCHEMA, shard_rows=32)
    keys = pc.if_else(pc.less_equal(clips["seconds"], WHISPER_SECONDS), _usable_digests(clips), None)
    return map_audio(clips, _Whisper(config), cache, "checking transcripts", keys)


def _usable_digests(clips: Dataset) -> pa.ChunkedArray:
    return pc.if_else(clips["problem"].is_null(), clips["digest"], None)


def _call_if_unchanged(function: ShardFunction, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Call `function`, but refuse results from a file that changed or vanished meanwhile, as its key is stale."""
    results = list(function(rows))
    for row in rows:
        if file_key(row) != row["file_key"]:
            raise UserError(f"{audio_ref(row).path} changed or vanished while it was prepared: run the command again")
    return results


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Turn torch's threads off: the features are too small to gain from them, and they do not survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _cores_per_rank() -> int:
    return max(1, available_cores() // Ranks.from_environment().local_size)


def cpu_processes(config: SpeechDataConfig) -> int:
    return config.processes or min(_cores_per_rank(), _MOST_PROCESSES)


def _read_header(row: dict[str, Any]) -> dict[str, Any]:
    ref = audio_ref(row)
    try:
        seconds, rate = decode.probe(ref)
        if ref.row is None and ref.start is None and ref.end is None:
            digest = files.digest(Path(ref.path))
        else:
            digest = xxhash.xxh3_128_hexdigest(decode.read_bytes(ref))
    except decode.AudioError as error:
        return {"problem": error.reason}
    except OSError:
        return {"problem": "corrupt_audio"}
    return {"seconds": seconds, "sample_rate": rate, "digest": digest}


def _extract_clip(frontend: Frontend, for_batch: bool, row: dict[str, Any]) -> dict[str, Any]:
    """Decode, measure and encode a clip. `for_batch` gives the tokenizer's input, as `mel`, in place of the tokens."""
    try:
        audio = decode.load(audio_ref(row))
    except decode.AudioError as error:
        return {"problem": error.reason}
    mono = audio.mono()
    seconds = len(mono) / audio.rate
    if seconds < SHORTEST_SECONDS:
        return {"problem": "too_short_to_tokenize", "seconds": seconds}
    if seconds > LONGEST_SECONDS and row["need_tokens"]:
        return {"problem": "too_long_to_tokenize", "seconds": seconds}
    found: dict[str, Any] = {
        "seconds": seconds,
        "clipping": audio.clipped_share(),
        "silence": _silent_share(mono, audio.rate),
        "sound_hash": sound_hash(mono, audio.rate),
    }
    if row["need_tokens"] or row["need_vector"]:
        wave = resample(torch.from_numpy(mono[: LONGEST_SECONDS * audio.rate]), audio.rate, WHISPER_RATE)
        if row["need_tokens"] and for_batch:
            found["mel"] = whisper_log_mel(wave).numpy()
        elif row["need_tokens"]:
            found["speech_tokens"] = frontend.speech_tokens(wave)
        if row["need_vector"]:
            found["speaker_vector"] = frontend.speaker_vector(wave)
    return found


def _measure_clip(row: dict[str, Any]) -> dict[str, Any]:
    try:
        return quality.measure(audio_ref(row))
    except decode.AudioError as error:
        return {"problem": error.reason}


def sound_hash(mono: np.ndarray, rate: int) -> int:
    return xxhash.xxh3_64_intdigest(mono.data, seed=rate)


def _silent_share(mono: np.ndarray, rate: int) -> float:
    """Measure the share of 20 ms frames that are 40 dB below the loudest, or below -70 dB of full scale."""
    size = max(1, rate // 50)
    power = mono[: len(mono) // size * size].reshape(-1, size).var(1)
    return float(np.mean(power < max(power.max() * 1e-4, 1e-7)))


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
