"""Each clip's target mel, two frames per speech token: from a mel cache, or from the audio that the set refers to."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from tunebook.audio import decode
from tunebook.audio.features import MEL_HOP, MEL_RATE, WHISPER_RATE, log_mel_24k, resample
from tunebook.data.cache import KEY, ShardCache, hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.data.store import (
    LONGEST_SECONDS,
    MELS,
    REFERENCE,
    TOKENS_PER_SECOND,
    audio_ref,
    cache_folder,
    file_key,
    lengths,
    numbers,
    with_columns,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend

BYTES_PER_TOKEN = 2 * 80 * 4
_SCHEMA = pa.schema({"mel": pa.large_binary(), "checksum": pa.uint64()})
_TOKENS_APART = 5  # tokenizers round a clip's end in different ways
_SAME_TOKENS = 0.9


def compute_mel(mono: np.ndarray, rate: int, tokens: int) -> np.ndarray:
    """Compute a mel of [2 x tokens, 80]. As published, pad the end to a whole token, and cut any later frames."""
    wave = resample(torch.from_numpy(mono), rate, MEL_RATE)
    wave = wave / max(1.0, wave.abs().max().item())
    spare = max(-len(wave) % (2 * MEL_HOP), 2 * MEL_HOP * tokens - len(wave))
    return log_mel_24k(torch.nn.functional.pad(wave, (0, spare)))[: 2 * tokens].numpy()


class Mels:
    """The mels of some rows of a source. A pickled copy maps the same files again."""

    def __init__(self, clips: pa.Table, stores: Sequence[ShardCache]) -> None:
        self._clips, self._stores = clips.select([*REFERENCE, KEY, "tokens", "averaged"]), stores

    def __getitem__(self, index: int) -> np.ndarray:
        stored, places = self._stored
        if (place := places[index]) >= 0:
            data = stored["mel"][place].as_buffer()
            if xxhash.xxh3_64_intdigest(data) != stored["checksum"][place].as_py():
                folders = " and ".join(str(store.folder) for store in self._stores if store.folder.exists())
                raise UserError(f"a cached mel is damaged: delete {folders}, and run the command again")
            return np.frombuffer(data, np.float32).reshape(-1, 80)
        row = self._clips.slice(index, 1).to_pylist()[0]
        audio = _load_audio(row)
        return compute_mel(audio.mono(), audio.rate, row["tokens"])

    @property
    def are_cached(self) -> bool:
        return bool((self._stored[1] >= 0).all())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stored"}

    @functools.cached_property
    def _stored(self) -> tuple[pa.Table, np.ndarray]:
        stored = pa.concat_tables(store.stored(self._clips[KEY]) for store in self._stores)
        return stored, pc.index_in(self._clips[KEY], stored[KEY]).fill_null(-1).to_numpy()


def open_mels(source: LoadedSplits, rows: np.ndarray, folder: ModelFolder, keep: bool) -> Mels:
    """Decode now whatever the set's own cache lacks, so that no bad file stops the run later. That is done once for
    each version of a file. Without `keep` only the outcome is remembered, and each epoch decodes again."""
    clips, own = _clips_with_keys(source, rows), ShardCache(source.prepared.mel_folder, _SCHEMA)
    needed, lacking = _uncached_clips(clips, own, source)
    keys = pc.binary_join_element_wise(needed[KEY], needed["file_key"], "")

    store = ShardCache(cache_folder(source.config) / (MELS if keep else f"checked-{MELS}"), _SCHEMA)
    _fill_cache(store, with_columns(needed, {KEY: keys}), source, folder, keep)
    keys = pc.replace_with_mask(clips[KEY].combine_chunks(), lacking, keys.combine_chunks())
    return Mels(with_columns(clips, {KEY: keys}), [own, store] if keep else [own])


def write_mels(source: LoadedSplits, folder: ModelFolder, output: Path) -> None:
    """Give the set in `output` a mel for each kept clip. It then trains the flow with no audio."""
    clips, store = _clips_with_keys(source, source.selection.kept), ShardCache(output / MELS, _SCHEMA)
    _uncached_clips(clips, store, source)  # refuses missing audio
    _fill_cache(store, clips, source, folder, keep=True)


def has_audio(source: LoadedSplits) -> bool:
    """Tell whether the flow can learn from the source's training and validation clips."""
    rows = np.union1d(source.selection.train, source.selection.validation)
    try:
        _uncached_clips(_clips_with_keys(source, rows), ShardCache(source.prepared.mel_folder, _SCHEMA), source)
    except UserError:
        return False
    return True


def _clips_with_keys(source: LoadedSplits, rows: np.ndarray) -> pa.Table:
    """Take the clips, each with its number of tokens and a key for its sound."""
    clips = source.clips.select([*REFERENCE, "origin", "seconds", "sound_hash", "reused", "speech_tokens"]).take(rows)
    tokens = lengths(clips, "speech_tokens")
    faults = {
        "only speech tokens, and no audio": clips["audio_path"].is_null().to_numpy(),
        "speech tokens that do not fit the length of the audio (--data.no-reuse-tokens extracts them)": (
            abs(TOKENS_PER_SECOND * numbers(clips, "seconds") - tokens) > _TOKENS_APART
        ),
    }
    for fault, found in faults.items():
        if found.any():
            first = _first_and_count(clips["origin"][int(found.argmax())], found.sum())
            raise UserError(f"the flow learns from audio, but {source.path} has {fault} for {first}")
    keys = [hash_key(*pair) for pair in zip(clips["sound_hash"].to_pylist(), tokens.tolist(), strict=True)]
    averaged = np.full(len(clips), source.prepared.extraction == 1)
    return with_columns(clips, {"tokens": tokens, "averaged": averaged, KEY: pa.array(keys, pa.string())})


def _uncached_clips(clips: pa.Table, store: ShardCache, source: LoadedSplits) -> tuple[pa.Table, pa.Array]:
    """Take the clips that `store` lacks, each with its `file_key`, and mark their rows. Their audio must exist."""
    lacking = pc.invert(pc.is_in(clips[KEY], store.stored(clips[KEY])[KEY])).combine_chunks()
    clips = clips.filter(lacking)
    rows = clips.select(list(REFERENCE)).to_pylist()
    keys = [file_key(row) for row in rows]
    if None in keys:
        first = _first_and_count(audio_ref(rows[keys.index(None)]).path, keys.count(None))
        raise UserError(
            f"the flow learns from audio, and that of {source.path} is missing: {first}. If it has moved, run "
            f"`tunebook cosyvoice3 prepare --data.path {source.path} --data.audio-dir FOLDER --output NEW`."
        )
    return with_columns(clips, {"file_key": pa.array(keys, pa.string())}), lacking


def _first_and_count(first: object, count: int) -> str:
    return f"{first} and {count - 1:,} more" if count > 1 else str(first)


def _fill_cache(store: ShardCache, clips: pa.Table, source: LoadedSplits, folder: ModelFolder, keep: bool) -> None:
    with extract.one_torch_thread():
        maker = functools.partial(map, functools.partial(_extract_mel, Frontend(folder), source.path, keep))
        store.fill(maker, clips, "computing mels" if keep else "checking audio", extract.cpu_processes(source.config))


def _load_audio(row: dict[str, Any]) -> decode.Audio:
    """Read the sound that the clip's tokens were made from."""
    try:
        audio = decode.load(audio_ref(row))
    except decode.AudioError as error:
        raise UserError(f"the flow learns from audio, and a clip can no longer be read: {error}") from error
    return decode.Audio(audio.samples.mean(0, keepdims=True), audio.rate) if row["averaged"] else audio


def _extract_mel(frontend: Frontend, source: str, keep: bool, row: dict[str, Any]) -> dict[str, Any]:
    audio = _load_audio(row)
    mono = audio.mono()
    if not _is_same_sound(frontend, row, mono, audio.rate):
        raise UserError(
            f"{audio_ref(row).path} ({row['origin']}) has changed since {source} was prepared, and no longer "
            "fits its speech tokens: restore it, or prepare the recordings again"
        )
    if not keep:
        return {}
    data = compute_mel(mono, audio.rate, row["tokens"]).tobytes()
    return {"mel": data, "checksum": xxhash.xxh3_64_intdigest(data)}


def _is_same_sound(frontend: Frontend, row: dict[str, Any], mono: np.ndarray, rate: int) -> bool:
    tokens, sound = np.array(row["speech_tokens"], np.uint16), extract.sound_hash(mono, rate)
    if row["sound_hash"] == (xxhash.xxh3_64_intdigest(tokens.data, seed=sound) if row["reused"] else sound):
        return True
    # On another machine, an MP3 can decode to slightly other samples. It is the clip if it gives the clip's tokens.
    if abs(TOKENS_PER_SECOND * len(mono) / rate - len(tokens)) > _TOKENS_APART:
        return False
    now = frontend.speech_tokens(resample(torch.from_numpy(mono[: LONGEST_SECONDS * rate]), rate, WHISPER_RATE))
    count = min(len(now), len(tokens))
    return bool(np.mean(now[:count] == tokens[:count]) >= _SAME_TOKENS)
