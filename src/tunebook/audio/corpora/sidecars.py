"""Audio files, each with its transcript in a file of the same name."""

import collections
import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import annotation, columns, subtitles
from tunebook.audio.corpora.locate import AudioFolder, fold
from tunebook.audio.corpora.names import folder_speakers, is_container, is_split
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.utils.files import read_bytes
from tunebook.utils.text_io import decode_together

_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".original.txt", ".trn", ".json", ".srt", ".vtt")  # the earlier wins
_MAX_BYTES = 1 << 20
_SAMPLE = 20
LONGEST_SECONDS = 30  # a recording whose labels run past this is cut at them
_MICROPHONE = re.compile(r"[_-]mic\d$")
_NOT_TRANSCRIPTS = re.compile(r"(?i)/(readme|licen[cs]e|notes?|speakers?|chapters|books|changelog)[^/]*$")
TEXT_FOLDER = re.compile(r"(?i)txts?|texts?|labs?|labels?|trans|transcript(ion)?s?|jsons?|subtitles|etc")


def pair(folder: AudioFolder, config: CorpusConfig) -> dict[str, str]:
    """Find the transcript file of each audio file that has one."""
    texts = [path for path in folder.files if path.lower().endswith(_SUFFIXES)]
    pairs = _pair(folder, texts)
    # Recorders and downloaders leave a .json with no transcript beside each file.
    records = [path for path in pairs.values() if _is_json(path)]
    sample = _read_all(records[:: len(records) // _SAMPLE + 1], folder, config)
    if records and not any(columns.has_text(list(_parse_record(text) or ()), config) for text in sample.values()):
        return _pair(folder, [path for path in texts if not _is_json(path)])
    return pairs


def are_phone_labels(folder: AudioFolder, pairs: dict[str, str], config: CorpusConfig) -> bool:
    """Tell whether the sidecars are phone alignments, which corpora ship as well as a list of their texts."""
    sample = _read_all(itertools.islice((p for p in pairs.values() if p.endswith(".lab")), _SAMPLE), folder, config)
    return any(text and annotation.read_cues(text) == "phonetic_labels" for text in sample.values())


def have_columns(pairs: dict[str, str]) -> bool:
    return any(map(_is_json, pairs.values()))


def read(folder: AudioFolder, pairs: dict[str, str], splits: dict[str, str | None], config: CorpusConfig) -> Corpus:
    return Corpus("side-car transcripts", _clips(folder, pairs, splits, config), [])


def _pair(folder: AudioFolder, texts: list[str]) -> dict[str, str]:
    """Look beside the audio, and else in a tree of their own, as `txt/ann/1.txt` is to `wav/ann/1.wav`."""

    def below_top(name: str) -> str:
        return name.split("/", 1)[-1]

    def without_kinds(name: str) -> str:
        *folders, file = name.split("/")
        return "/".join([part for part in folders if not (is_container(part) or TEXT_FOLDER.fullmatch(part))] + [file])

    if not texts:
        return {}
    beside = _pair_by(str, folder, texts)
    return beside or max((_pair_by(place, folder, texts) for place in (without_kinds, below_top)), key=len)


def _pair_by(place: Callable[[str], str], folder: AudioFolder, texts: list[str]) -> dict[str, str]:
    """Pair the files that have one `place`, unless files of several folders have it."""
    words: dict[str, list[str]] = collections.defaultdict(list)
    for path in texts:
        words[place(fold(folder.relative(path)))].append(path)
    pairs, parents = {}, collections.defaultdict(set)
    for audio in folder.audio:
        name = place(fold(folder.relative(audio)))
        stem = name[: name.rfind(".")]
        stems = stem, name, _MICROPHONE.sub("", stem)
        found = next((words[start + end] for end in _SUFFIXES for start in stems if start + end in words), [])
        if len(found) == 1:
            pairs[audio] = found[0]
            parents[found[0]].add(_parent(folder, audio))
    return {audio: text for audio, text in pairs.items() if len(parents[text]) == 1}


def _parent(folder: AudioFolder, path: str) -> str:
    return folder.relative(path).rpartition("/")[0]


def _is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def _parse_record(text: str | None) -> dict[str, Any] | None:
    try:
        record = json.loads(text or "", strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _read_all(paths: Iterable[str], folder: AudioFolder, config: CorpusConfig) -> dict[str, str | None]:
    """Decode the files together, as one sentence is too little to tell a code page by. None for an unreadable one."""
    texts: dict[str, str | None] = dict.fromkeys(paths)
    files = {}
    for path in texts:
        with contextlib.suppress(UserError):
            files[path] = read_bytes(Path(path), _MAX_BYTES)
    return texts | dict(zip(files, decode_together(list(files.values()), folder.root, config.encoding), strict=True))


def _clips(
    folder: AudioFolder, pairs: dict[str, str], splits: dict[str, str | None], config: CorpusConfig
) -> Iterator[Clip]:
    """Read the audio files that `splits` lists."""
    speakers = folder_speakers(map(folder.relative, folder.audio))
    wanted = [audio for audio in folder.audio if audio in splits]
    texts = _read_all((pairs[audio] for audio in wanted if audio in pairs), folder, config)
    roles: dict[tuple[str, ...], dict[str, int]] = {}
    used = set()
    for audio in wanted:
        name, path, split = folder.relative(audio), pairs.get(audio), splits[audio]
        clip = Clip(id=name, origin=path or audio, audio=AudioRef(audio), text="", speaker=speakers[name])
        if path is None or split == "test":
            yield dataclasses.replace(clip, problem="other_split" if path else "no_transcript")
        elif path in used and _MICROPHONE.search(fold(audio[: audio.rfind(".")])):
            yield dataclasses.replace(clip, problem="other_microphone")
        elif (text := texts[path]) is None:
            yield dataclasses.replace(clip, problem="unreadable_transcript")
        elif _is_json(path):
            yield _from_record(dataclasses.replace(clip, split=split), _parse_record(text), roles, config)
        else:
            yield from _from_cues(dataclasses.replace(clip, split=split), audio, text)
        used.add(path)
    for clip in _transcripts_without_audio(folder, pairs):
        if not config.split or is_split(_parent(folder, clip.origin), config.split):
            yield clip


def _from_record(
    clip: Clip, record: dict[str, Any] | None, known: dict[tuple[str, ...], dict[str, int]], config: CorpusConfig
) -> Clip:
    """Take the text, speaker and instruction. Times there say where the clip was cut from."""
    if record is None or not columns.has_text(keys := tuple(record), config):
        return dataclasses.replace(clip, problem="unreadable_transcript" if record is None else "empty_text")
    if keys not in known:
        known[keys] = columns.assign_roles(keys, config, Path(clip.origin))
    row = {role: record[keys[index]] for role, index in known[keys].items() if role in columns.SELECTABLE}
    made = columns.make_clip(row, clip.id, clip.origin, clip.audio, None, config)
    return dataclasses.replace(made, speaker=made.speaker or clip.speaker, split=clip.split)


def _from_cues(clip: Clip, audio: str, content: str) -> Iterator[Clip]:
    """Yield the clip with its words, or for a long recording a clip for each cue."""
    if subtitles.are_subtitles(content):
        try:
            cues = _from_subtitles(content)
        except ValueError:
            cues = "unreadable_transcript"
    else:
        labels = annotation.read_cues(content)
        cues = labels if isinstance(labels, str) else [(*label, None) for label in labels]
    if isinstance(cues, str):
        yield dataclasses.replace(clip, problem=cues)
    elif any((end or 0) > LONGEST_SECONDS for _, _, end, _ in cues):
        for text, start, end, problem in cues:
            name, part = f"{clip.id}@{start:g}", AudioRef(audio, start=start, end=end)
            yield dataclasses.replace(clip, id=name, audio=part, text=columns.transcript(text), problem=problem)
    else:
        text = annotation.join_lines(text for text, *_ in cues)
        problem = next((problem for *_, problem in cues if problem), None)
        yield dataclasses.replace(clip, text=columns.transcript(text), problem=problem)


def _from_subtitles(content: str) -> Sequence[tuple[str, float | None, float | None, str | None]] | str:
    """Take the cues as they are: without the audio, neither a language nor a speaker can be chosen."""
    cues, *translation = subtitles.read_tracks(content)
    is_one_clip = all(cue.end <= LONGEST_SECONDS for cue in cues)
    if translation or (is_one_clip and any(cue.new_voice for cue in cues[1:])):
        return subtitles.ANNOTATED
    return [(cue.text, cue.start, cue.end, cue.problem) for cue in cues]


def _transcripts_without_audio(folder: AudioFolder, pairs: dict[str, str]) -> Iterator[Clip]:
    def stem_of(path: str) -> str:
        suffix = max((end for end in _SUFFIXES if path.lower().endswith(end)), key=len, default="")
        return fold(path[: len(path) - len(suffix)])

    def kind_of(path: str) -> tuple[str, str]:
        return path[: path.rfind("/")], path[path.rfind(".") :].lower()

    seen = {fold(stem) for audio in folder.audio for stem in (audio, audio[: audio.rfind(".")])}
    seen |= set(map(stem_of, pairs.values()))
    kinds = set(map(kind_of, pairs.values()))
    for path in folder.files:
        if kind_of(path) in kinds and (stem := stem_of(path)) not in seen:
            seen.add(stem)
            if not _NOT_TRANSCRIPTS.search(path):
                yield Clip(id=folder.relative(path), origin=path, audio=None, text="", problem="missing_audio")
