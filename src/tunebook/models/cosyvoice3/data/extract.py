"""The passes over the audio, each kept in a shard cache.

The first takes a digest of each clip's bytes, and is redone when a file's size or dates change. The costly ones are
kept under that digest, so they survive an edited transcript, a touched file and a moved folder.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from tunebook.audio import decode
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.config.launcher import Ranks
from tunebook.data.cache import KEY, ShardCache, ShardFunction, hash_key
from tunebook.device.runtime import available_cores
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.scan import file_key
from tunebook.models.cosyvoice3.data.store import (
    LONGEST_SECONDS,
    REFERENCE,
    SCHEMA,
    SHORTEST_SECONDS,
    VECTOR,
    audio_ref,
    numbers,
    with_columns,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.frontend import CPU, Frontend, choose_provider
from tunebook.utils import files

VERSION = 2
"""Raise it when the same audio would give other results."""

_MOST_PROCESSES = 8  # each holds the published tokenizer, 1 GB
_INSPECTED = pa.schema([*map(SCHEMA.field, ("problem", "seconds", "sample_rate")), ("digest", pa.string())])
_MEASURED = "problem", "seconds", "clipping", "silence", "sound_hash", "speech_tokens"
_EXTRACTED = pa.schema([*map(SCHEMA.field, _MEASURED), ("speaker_vector", VECTOR)])


def inspect_audio(clips: pa.Table, config: SpeechDataConfig, cache: Path) -> pa.Table:
    """Adds each clip's digest, length and rate, and the problems that these show."""
    store = ShardCache(cache / f"audio-{VERSION}", _INSPECTED, shard_rows=1024)
    inspector = functools.partial(map, _inspect)
    found = map_audio(store, inspector, clips, {KEY: clips["file_key"]}, "reading audio", cpu_processes(config))

    stored = pc.list_value_length(clips["speech_tokens"]).to_numpy()  # NaN where there are none
    seconds = np.where(clips["audio_path"].is_null().to_numpy(), stored / 25, numbers(found, "seconds"))
    limits = {
        "too_long_to_tokenize": (seconds > LONGEST_SECONDS) & ~(stored > 0),
        "no_speech_tokens": stored == 0,
        "too_short_to_tokenize": seconds < SHORTEST_SECONDS,
    }
    beyond = (pc.if_else(rows, pa.scalar(reason, pa.large_string()), None) for reason, rows in limits.items())
    return with_columns(
        clips,
        {
            "problem": pc.coalesce(clips["problem"], found["problem"], *beyond),
            "seconds": pa.array(seconds, from_pandas=True),
            "sample_rate": found["sample_rate"],
            "digest": found["digest"],
            "reused": stored > 0,
        },
    )


def extract(
    clips: pa.Table, config: SpeechDataConfig, folder: ModelFolder, digests: dict[str, str], cache: Path
) -> pa.Table:
    """Adds the tokens and speaker vectors that the corpus lacks, and the measures of the sound."""
    provider = choose_provider(config.extract_on)
    processes = cpu_processes(config) if provider == CPU else config.processes or 1
    extractor = _Extractor(Frontend(folder, provider, threads=max(1, _cores() // processes)))

    needs = {"need_tokens": clips["speech_tokens"].is_null(), "need_vector": clips["speaker_vector"].is_null()}
    keys = pc.binary_join_element_wise(usable_digests(clips), *(need.cast(pa.string()) for need in needs.values()), "-")
    models = hash_key(VERSION, digests["speech tokenizer"], digests["speaker encoder"])
    store = ShardCache(cache / f"tokens-{models}", _EXTRACTED)
    # A forked process cannot use an accelerator that its parent has opened.
    start_method = "fork" if provider == CPU else "spawn"
    with one_torch_thread():
        found = map_audio(store, extractor, clips, {KEY: keys, **needs}, "extracting tokens", processes, start_method)

    merged = {name: pc.coalesce(clips[name], found[name]) for name in ("problem", "speech_tokens", "speaker_vector")}
    measured = {name: found[name] for name in ("clipping", "silence", "sound_hash")}
    # A header's length can be an estimate.
    return with_columns(clips, {**merged, **measured, "seconds": pc.coalesce(found["seconds"], clips["seconds"])})


def usable_digests(clips: pa.Table) -> pa.ChunkedArray:
    return pc.if_else(clips["problem"].is_null(), clips["digest"], None)


def map_audio(
    store: ShardCache, function: ShardFunction, clips: pa.Table, columns: dict[str, Any], *options: Any
) -> pa.Table:
    """`store.map` over the clips' audio references and `columns`."""
    rows = with_columns(clips.select([*REFERENCE, "file_key"]), columns)
    return store.map(functools.partial(_if_unchanged, function), rows, *options)


def _if_unchanged(function: ShardFunction, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What came of a file that changed, or of a disk that went away, must not be stored under the old key."""
    results = list(function(rows))
    for row in rows:
        if file_key(row) != row["file_key"]:
            raise UserError(f"{audio_ref(row).path} changed or vanished while it was prepared: run the command again")
    return results


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """The features are too small to gain from torch's threads, and its thread pool does not survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _cores() -> int:
    return max(1, available_cores() // Ranks.from_environment().local_size)


def cpu_processes(config: SpeechDataConfig) -> int:
    return config.processes or min(_cores(), _MOST_PROCESSES)


def _inspect(row: dict[str, Any]) -> dict[str, Any]:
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


@dataclass(frozen=True)
class _Extractor:
    frontend: Frontend

    def __call__(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """One clip at a time: padding to a batch changes the tokens."""
        return [self._extract(row) for row in rows]

    def _extract(self, row: dict[str, Any]) -> dict[str, Any]:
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
            "silence": _silence(mono, audio.rate),
            "sound_hash": sound_hash(mono, audio.rate),
        }
        if row["need_tokens"] or row["need_vector"]:
            wave = resample(torch.from_numpy(mono[: LONGEST_SECONDS * audio.rate]), audio.rate, WHISPER_RATE)
            if row["need_tokens"]:
                found["speech_tokens"] = self.frontend.speech_tokens(wave)
            if row["need_vector"]:
                found["speaker_vector"] = self.frontend.speaker_vector(wave)
        return found


def sound_hash(mono: np.ndarray, rate: int) -> int:
    return xxhash.xxh3_64_intdigest(mono.data, seed=rate)


def _silence(mono: np.ndarray, rate: int) -> float:
    """The share of 20 ms frames that are 40 dB below the loudest, or below -70 dB of full scale."""
    size = max(1, rate // 50)
    power = mono[: len(mono) // size * size].reshape(-1, size).var(1)
    return float(np.mean(power < max(power.max() * 1e-4, 1e-7)))
