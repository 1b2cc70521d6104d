"""The voices of a run: chosen from its training clips, and saved with it so that an export needs no recordings."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tunebook.audio.features import MEL_RATE, log_mel_24k, resample
from tunebook.data.samples import TrainingData
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.presets import ExportConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.splits import Utterances
from tunebook.models.cosyvoice3.data.store import lengths, numbers
from tunebook.models.cosyvoice3.inference.voices import Voice, read_prompt, read_voices, write_voices
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN
from tunebook.utils.console import log_info

if TYPE_CHECKING:
    from tunebook.training.context import Run

RUN_VOICES = "voices.pt"
"""In the format of spk2info.pt."""
_BEST_SECONDS = 3, 10
_TRIES, _BLOCK = 5, 8192


@dataclass(frozen=True)
class _Share:
    """One speaker's training clips in one source."""

    utterances: Utterances
    clips: pa.Table
    all_vectors: tuple[np.ndarray, np.ndarray]
    indices: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return self.utterances.rows[self.indices]

    def vectors(self) -> Iterator[np.ndarray]:
        """In blocks, as one speaker may have a million clips."""
        (values, offsets), rows = self.all_vectors, self.rows
        places = np.arange(offsets[rows[0] + 1] - offsets[rows[0]])
        for start in range(0, len(rows), _BLOCK):
            yield values[offsets[rows[start : start + _BLOCK], None] + places]


def save_voices(run: "Run", data: TrainingData) -> None:
    """Every rank calls this, before training. Preference training learns no voice, so its export has its base's."""
    if not run.resume or run.resume.identity.get("data") == data.fingerprint:  # or the resume is about to be refused
        config: Any = run.config
        heard = replace(data, train={}) if config.dpo.enabled else data
        run.topology.on_main(lambda: _save(run.output_dir / RUN_VOICES, heard, config.export, bool(run.resume)))
        pa.default_memory_pool().release_unused()


def named(voices: Mapping[str, Voice], name: str | None, flag: str) -> dict[str, Voice]:
    _check_one(list(voices), name, flag)
    return {name or own: voice for own, voice in voices.items()}


def _check_one(names: Sequence[str], name: str | None, flag: str) -> None:
    if name and len(names) != 1:
        found = f"{len(names):,} ({first_few(list(names))})" if names else "none"
        is_repeated = len({name.partition("/")[2] or name for name in names}) == 1
        advice = ". If they are one person, train with --data.shared-speakers" if is_repeated else ""
        raise UserError(f"{flag} names a run's only voice, but this one has {found}{advice}")


def _save(path: Path, data: TrainingData, config: ExportConfig, resumed: bool) -> None:
    speakers = _speakers(data)
    names = list(speakers)[: config.max_voices]
    _check_one(names, config.voice_name, "--export.voice-name")
    voices = {name: _voice(speakers[name]) for name in names}
    with contextlib.suppress(UserError):  # the recordings may have gone since the run began
        earlier = read_voices(path) if resumed else {}
        voices |= {name: earlier[name] for name in names if name in earlier and not voices[name].tokens}
    write_voices(path, voices)
    if len(speakers) > len(names) > 0:
        log_info(
            f"Of {len(speakers):,} speakers, the export names the {len(names):,} most heard (--export.max-voices)."
        )
    if bare := [name for name, voice in voices.items() if not voice.tokens]:
        log_info(f"No recording of {first_few(bare)} can serve as a reference, so only the speaker vector is stored.")


def _speakers(data: TrainingData) -> dict[str, list[_Share]]:
    """Those with the most audio first. Clips with no speaker go by the name of their source."""
    shares: dict[str, list[_Share]] = collections.defaultdict(list)
    sources: Mapping[str, Any] = data.train
    for source, samples in sources.items():
        utterances = samples.utterances
        clips, root = store.map_table(utterances.file), utterances.file.parent
        vectors = store.ragged(store.PreparedSet(root, clips, store.read_manifest(root)).speaker_vectors())
        table = pa.table({"speaker": utterances.speakers, "index": np.arange(len(utterances))})
        groups = table.group_by("speaker", use_threads=False).aggregate([("index", "list")])
        for speaker, indices in zip(groups["speaker"].to_pylist(), groups["index_list"], strict=True):
            shares[speaker or source].append(_Share(utterances, clips, vectors, indices.values.to_numpy()))
    seconds = {name: sum(s.utterances.seconds[s.indices].sum() for s in parts) for name, parts in shares.items()}
    return {name: shares[name] for name in sorted(shares, key=lambda name: (-seconds[name], name))}


def _voice(shares: Sequence[_Share]) -> Voice:
    total = sum(block.sum(0, dtype=np.float64) for share in shares for block in share.vectors())
    mean = np.asarray(total / sum(len(share.indices) for share in shares), np.float32)
    candidates = sorted((one for share in shares for one in _candidates(share, mean)), key=lambda one: one[0])
    _, share, index = candidates[0]
    voice = Voice(speaker=torch.from_numpy(mean), prompt=tuple(share.utterances[index].instruct.tolist()), trained=True)
    for _, share, index in candidates:
        clip, row = share.utterances[index], share.clips.slice(share.utterances.rows[index], 1).to_pylist()[0]
        if row["audio_path"] is None:  # only its tokens were stored
            continue
        with contextlib.suppress(UserError):
            wave, rate = read_prompt(store.audio_ref(row))
            mel = log_mel_24k(resample(wave, rate, MEL_RATE))
            if abs(len(clip.speech) - len(mel) // FRAMES_PER_TOKEN) <= 2:  # or the file is not what was prepared
                prompt = (*clip.instruct.tolist(), *clip.text.tolist())
                return replace(voice, prompt=prompt).with_clip(clip.speech.tolist(), mel)
    return voice


def _candidates(share: _Share, mean: np.ndarray) -> list[tuple[tuple[float, ...], _Share, int]]:
    """The best few reference clips, each behind its sort key: with the speaker's usual instruction, free of flaws,
    of a good length, and then the nearest to the mean vector."""
    columns = "instruct", "seconds", "clipping", "silence", "word_error_rate", "unknown_tags", "text_tokens"
    clips = share.clips.select(columns).take(share.rows)
    instructions = pc.dictionary_encode(clips["instruct"].fill_null("").combine_chunks()).indices.to_numpy()
    unusual = instructions != np.bincount(instructions).argmax()
    seconds = numbers(clips, "seconds")
    pace = lengths(clips, "text_tokens") / np.maximum(seconds, 1e-6)
    flaws = np.sum(
        [
            numbers(clips, "clipping") > 0.001,
            numbers(clips, "silence") > 0.5,
            numbers(clips, "word_error_rate") > 0.1,
            lengths(clips, "unknown_tags") > 0,
            (pace > 2 * np.median(pace)) | (pace < np.median(pace) / 2),  # the transcript may be wrong
        ],
        axis=0,
    )
    misfit = np.ceil(np.abs(seconds - np.clip(seconds, *_BEST_SECONDS)))
    likeness = np.concatenate([block @ mean / (np.linalg.norm(block, axis=1) + 1e-9) for block in share.vectors()])
    keys = np.stack([unusual, flaws, misfit, -likeness])
    return [(tuple(keys[:, at]), share, int(share.indices[at])) for at in np.lexsort(keys[::-1])[:_TRIES]]
