"""Writing the kept clips as CosyVoice's own parquet shards and lists."""

import collections
import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from tunebook.audio import decode
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, speech_lengths
from tunebook.models.cosyvoice3.data.store import audio_ref
from tunebook.models.cosyvoice3.data.transcripts import prompt_for
from tunebook.utils import console, files

SHARD_ROWS = 1000
_GROUP_ROWS = 50
_SCHEMA = pa.schema(
    {
        "utt": pa.string(),
        "wav": pa.string(),
        "audio_data": pa.binary(),
        "text": pa.string(),
        "spk": pa.string(),
        "utt_embedding": pa.list_(pa.float64()),
        "spk_embedding": pa.list_(pa.float64()),
        "speech_token": pa.list_(pa.int64()),
        "instruct": pa.string(),
    }
)


def write_parquet(sources: Sequence[LoadedSplits], target: Path) -> None:
    """Write the shards. `data.list` names them all; `train.data.list` and `dev.data.list` those of each split."""
    lists: dict[str, list[Path]] = {"train.data.list": [], "dev.data.list": []}
    shards: list[Path] = []
    taken: set[str] = set()
    total = sum(len(source.selection.kept) for source in sources)
    with files.atomic(target) as temporary, console.progress("writing parquet", total, "clip") as bar:
        temporary.mkdir()
        for source in sources:
            records = _Records(source, taken)
            # CosyVoice has no test split. Reading the shards back holds the same clips out again.
            splits = np.union1d(source.selection.train, source.selection.test), source.selection.validation
            for paths, split in zip(lists.values(), splits, strict=True):
                for rows in _chunks(split, SHARD_ROWS):
                    name = f"parquet_{len(shards):09d}.tar"
                    with pq.ParquetWriter(temporary / name, _SCHEMA) as writer:
                        for group in _chunks(rows, _GROUP_ROWS):
                            writer.write_table(pa.Table.from_pylist([records.at(row) for row in group], _SCHEMA))
                            bar.update(len(group))
                    shards.append(target.absolute() / name)
                    paths.append(shards[-1])
        for name, paths in {"data.list": shards, **lists}.items():
            if paths:
                files.write_text(temporary / name, "".join(f"{path}\n" for path in paths))


def _chunks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


class _Records:
    def __init__(self, source: LoadedSplits, taken: set[str]) -> None:
        self._source, self._taken = source, taken
        self._vectors = source.prepared.speaker_vectors()
        self._lengths = speech_lengths(source.clips, source.config)
        groups, kept = collections.defaultdict(list), source.selection.kept
        for row, speaker in zip(kept, source.clips["speaker"].take(kept).to_pylist(), strict=True):
            if not (source.clips["audio_path"][row].is_valid and self._vectors[row].is_valid):
                raise UserError(f"CosyVoice's parquet holds the audio, and {source.clips['origin'][row]} has none")
            groups[speaker].append(row)
        self._means = {name: sum(map(self._vector, rows)) / len(rows) for name, rows in groups.items()}

    def at(self, row: int) -> dict[str, Any]:
        clip = self._source.clips.slice(row, 1).to_pylist()[0]
        utt = stem = "_".join(clip["id"].split())  # CosyVoice's ids hold no white space, and are unique
        while utt in self._taken:
            utt = f"{stem}_{len(self._taken)}" if utt == stem else f"{utt}_"
        self._taken.add(utt)
        return {
            "utt": utt,
            "wav": clip["audio_path"].decode("utf-8", "backslashreplace"),
            "audio_data": _portable_audio(clip),
            "text": clip["spoken"] or clip["text"],
            "spk": clip["speaker"] or self._source.name,
            "utt_embedding": self._vector(row),
            "spk_embedding": self._means[clip["speaker"]],
            "speech_token": clip["speech_tokens"][: self._lengths[row]],
            "instruct": prompt_for(self._source.config, clip["instruct"], clip["speaker"]),
        }

    def _vector(self, row: int) -> np.ndarray:
        return self._vectors[row].values.to_numpy().astype(np.float64)


def _portable_audio(clip: dict[str, Any]) -> bytes:
    """Return the file as it is, unless it takes FFmpeg to read it or CosyVoice's mean would cancel its channels."""
    try:
        data, channels = decode.read_bytes(audio_ref(clip)), None
        with contextlib.suppress(soundfile.SoundFileError):
            channels = soundfile.info(io.BytesIO(data)).channels
        if channels == 1:
            return data
        audio = decode.load(audio_ref(clip))
    except decode.AudioError as error:
        raise UserError(
            f"the audio of {clip['id']} is needed for the parquet shards: {error}. "
            "If it has moved, give its folder as --data.audio-dir."
        ) from error
    if channels and not audio.channels_cancel():
        return data
    buffer = io.BytesIO()
    soundfile.write(buffer, decode.within_full_scale(audio.mono()), audio.rate, "PCM_16", format="WAV")
    return buffer.getvalue()
