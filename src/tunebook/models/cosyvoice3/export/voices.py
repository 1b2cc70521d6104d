"""The voices of a run: chosen from its training clips, and saved with it so that an export needs no recordings."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tunebook.audio.features import MEL_RATE, log_mel_24k, resample
from tunebook.data.samples import TrainingData
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, ExportConfig
from tunebook.models.cosyvoice3.constants import VOICES
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.quality import is_clean
from tunebook.models.cosyvoice3.data.splits import Utterances
from tunebook.models.cosyvoice3.data.store import lengths, numbers
from tunebook.models.cosyvoice3.export.sources import ExportSource
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.voices import Voice, read_prompt, read_voices, write_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.training.context import Run
from tunebook.utils.console import log_info, warn

RUN_VOICES = "voices.pt"
"""In the format of spk2info.pt."""
_BEST_SECONDS = 3, 10
_TRIES, _BLOCK = 5, 8192


@dataclass(frozen=True)
class _SpeakerClips:
    """One speaker's training clips in one source."""

    utterances: Utterances
    clips: pa.Table
    all_vectors: tuple[np.ndarray, np.ndarray]
    indices: np.ndarray
    is_clean: np.ndarray
    """For each row of `clips`."""

    @property
    def rows(self) -> np.ndarray:
        return self.utterances.rows[self.indices]

    def vectors(self) -> Iterator[np.ndarray]:
        """Yield the speaker vectors in blocks, as one speaker may have a million clips."""
        (values, offsets), rows = self.all_vectors, self.rows
        places = np.arange(offsets[rows[0] + 1] - offsets[rows[0]])
        for start in range(0, len(rows), _BLOCK):
            yield values[offsets[rows[start : start + _BLOCK], None] + places]


def save_voices(run: Run[CosyVoice3Config], data: TrainingData) -> None:
    """Choose the run's voices. Every rank must call this before creating the trainer, which writes the file.

    Preference training learns no voice, so its export has those of its base."""
    config, path = run.config, run.output_dir / RUN_VOICES
    sources = {} if config.learns_from_readings else data.train
    voices: dict[str, Voice] = {}  # filled on the first rank only

    def choose() -> None:
        voices.update(_choose_voices(sources, config.export, path if run.resume else None))
        if config.data.new_tags:  # a voice must also serve the base's LM, which has no token for them
            known = len(load_tokenizer(open_folder(config.model.path, "inspect")))
            for name, voice in voices.items():
                voices[name] = replace(voice, prompt=tuple(token for token in voice.prompt if token < known))

    run.topology.on_main(choose)
    run.deferred_writes.append(lambda: write_voices(path, voices))
    pa.default_memory_pool().release_unused()


def collect_voices(sources: Sequence[ExportSource], base: ModelFolder, voice_name: str | None) -> dict[str, Voice]:
    """Gather the voices that an export adds to those of its base.

    A voice carries the prompt that the LM was trained with, so a flow run never replaces one."""
    voices: dict[str, Voice] = {}
    for source in sources:
        if not (source.run / RUN_VOICES).exists():
            warn(f"{source.run} has no {RUN_VOICES}, so its voices are not exported. Its training command writes one.")
        own = read_voices(source.run / RUN_VOICES)
        given = voice_name if source is sources[0] or len(own) == 1 else None  # the flow may have many more speakers
        name = given or source.config.export.voice_name
        _check_single_voice(list(own), name, "--voice-name" if given else "--export.voice-name")
        own = {name or key: voice for key, voice in own.items()}
        if source.module == "flow":
            known = {key: v for key, v in (read_voices(base.root / VOICES) | voices).items() if v.trained}
            for key, voice in list(own.items()):
                same = next((v for v in known.values() if np.array_equal(v.speaker, voice.speaker)), None)
                if key in known or (same and not name):
                    del own[key]
                elif same:
                    own[key] = same
        voices |= own
    return voices


def _check_single_voice(names: Sequence[str], name: str | None, flag: str) -> None:
    if name and len(names) != 1:
        found = f"{len(names):,} ({first_few(list(names))})" if names else "none"
        is_repeated = len({name.partition("/")[2] or name for name in names}) == 1
        advice = ". If they are one person, train with --data.shared-speakers" if is_repeated else ""
        raise UserError(f"{flag} names a run's only voice, but this one has {found}{advice}")


def _choose_voices(sources: Mapping[str, Any], config: ExportConfig, resumed: Path | None) -> dict[str, Voice]:
    """Make a voice for each of the speakers with most audio. `resumed` is the file that the run wrote before."""
    speakers = _group_by_speaker(sources)
    names = list(speakers)[: config.max_voices]
    _check_single_voice(names, config.voice_name, "--export.voice-name")
    voices = {name: _make_voice(speakers[name]) for name in names}
    with contextlib.suppress(UserError):  # the recordings may have gone since the run began
        earlier = read_voices(resumed) if resumed else {}
        voices |= {name: earlier[name] for name in names if name in earlier and not voices[name].tokens}
    if len(speakers) > len(names) > 0:
        log_info(
            f"Of {len(speakers):,} speakers, the export names the {len(names):,} with the most audio "
            "(--export.max-voices)."
        )
    if bare := [name for name, voice in voices.items() if not voice.tokens]:
        log_info(f"No recording of {first_few(bare)} can serve as a reference, so only the speaker vector is stored.")
    return voices


def _group_by_speaker(sources: Mapping[str, Any]) -> dict[str, list[_SpeakerClips]]:
    """Group the clips by speaker, those with the most audio first. Clips with none take the name of their source."""
    parts: dict[str, list[_SpeakerClips]] = collections.defaultdict(list)
    for source, samples in sources.items():
        utterances = samples.utterances
        clips = store.with_missing_columns(store.map_table(utterances.file), pa.schema(store.OPTIONAL))
        root = utterances.file.parent
        vectors = store.ragged(store.PreparedSet(root, clips, store.read_manifest(root)).speaker_vectors())
        table = pa.table({"speaker": utterances.speakers, "index": np.arange(len(utterances))})
        clean = is_clean(clips)
        groups = table.group_by("speaker", use_threads=False).aggregate([("index", "list")])
        for speaker, indices in zip(groups["speaker"].to_pylist(), groups["index_list"], strict=True):
            parts[speaker or source].append(_SpeakerClips(utterances, clips, vectors, indices.values.to_numpy(), clean))
    seconds = {name: sum(s.utterances.seconds[s.indices].sum() for s in own) for name, own in parts.items()}
    return {name: parts[name] for name in sorted(parts, key=lambda name: (-seconds[name], name))}


def _make_voice(parts: Sequence[_SpeakerClips]) -> Voice:
    """Make a speaker's voice from the mean speaker vector and the best reference clip that can be read. Only
    the clean clips count, if there are any, so the LM's run and the flow's make the same voice."""
    clean = (replace(part, indices=part.indices[part.is_clean[part.rows]]) for part in parts)
    parts = [part for part in clean if len(part.indices)] or parts
    total = sum(block.sum(0, dtype=np.float64) for part in parts for block in part.vectors())
    mean = np.asarray(total / sum(len(part.indices) for part in parts), np.float32)
    candidates = sorted((one for part in parts for one in _rank_references(part, mean)), key=lambda one: one[0])
    _, part, index = candidates[0]
    voice = Voice(speaker=torch.from_numpy(mean), prompt=tuple(part.utterances[index].instruct.tolist()), trained=True)
    largest = max(parts, key=lambda part: len(part.indices))
    voice = replace(voice, language=store.read_manifest(largest.utterances.file.parent).get("language"))
    for _, part, index in candidates:
        clip, row = part.utterances[index], part.clips.slice(part.utterances.rows[index], 1).to_pylist()[0]
        if row["audio_path"] is None:  # only its tokens were stored
            continue
        with contextlib.suppress(UserError):
            wave, rate = read_prompt(store.audio_ref(row))
            mel = log_mel_24k(resample(wave, rate, MEL_RATE))
            if abs(len(clip.speech) - len(mel) // FRAMES_PER_TOKEN) <= 2:  # or the file is not what was prepared
                prompt = (*clip.instruct.tolist(), *clip.text.tolist())
                return replace(voice, prompt=prompt).with_clip(clip.speech.tolist(), mel)
    return voice


def _rank_references(part: _SpeakerClips, mean: np.ndarray) -> list[tuple[tuple[float, ...], _SpeakerClips, int]]:
    """List the best few reference clips, each after its sort key: with the speaker's usual instruction, free of flaws,
    of a good length, typical of the voice, and then the cleanest. Without scores, the nearest to the mean vector."""
    columns = "instruct", "seconds", "clipping", "silence", "word_error_rate", "unknown_tags", "text_tokens"
    clips = part.clips.select([*columns, "overall"]).take(part.rows)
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
    length_error = np.ceil(np.abs(seconds - np.clip(seconds, *_BEST_SECONDS)))
    similarity = np.concatenate([block @ mean / (np.linalg.norm(block, axis=1) + 1e-9) for block in part.vectors()])
    atypical = similarity < np.quantile(similarity, 0.25)  # the cleanest clip of all may be an announcer's
    keys = np.stack([unusual, flaws, length_error, atypical, -np.nan_to_num(numbers(clips, "overall")), -similarity])
    return [(tuple(keys[:, at]), part, int(part.indices[at])) for at in np.lexsort(keys[::-1])[:_TRIES]]
