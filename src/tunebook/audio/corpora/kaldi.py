"""Kaldi folders: wav.scp and text, with segments, speakers, instructions and stored features if present."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora.columns import label, parse_seconds, transcript
from tunebook.audio.corpora.locate import AudioFolder, name_shape, plain_name
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data.tables import MAX_TABLE_BYTES
from tunebook.errors import UserError
from tunebook.utils.text_io import read_text

_LISTS = ("wav.scp", "text", "segments", "utt2spk", "instruct")
_TOKENS, _EMBEDDINGS = "utt2speech_token.pt", "utt2embedding.pt"
FILES = (*_LISTS, _TOKENS, _EMBEDDINGS, "spk2utt")

Entries = dict[str, list[tuple[int, str]]]
"""For each id, the lines that have it: their numbers and values."""


def read(path: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    # Notepad adds .txt to a name that has no suffix.
    names = (*_LISTS, _TOKENS, _EMBEDDINGS)
    files = {name: file for name in names for file in (path / f"{name}.txt", path / name) if file.is_file()}
    if (rejected := Path(f"{path}_reject", _TOKENS)).is_file():
        files["rejected"] = rejected
    if "text" not in files:
        raise UserError(f"{path} has a wav.scp, but no file named text with the transcripts")
    lists = {name: _read_entries(file, config.encoding) for name, file in files.items() if name in _LISTS}
    for name, lines in lists["wav.scp"].items():
        for number, value in lines:
            if value.endswith("|") or value.startswith("|") or value == "-":
                raise UserError(
                    f"{files['wav.scp']}, line {number}: {name} is a command, and commands in data files are never "
                    "run, as they could do anything. List the audio file itself: any usual format and rate is read."
                )
            if re.search(r"\.ark:\d+$", value):
                raise UserError(f"{files['wav.scp']}, line {number}: Kaldi archives are not read. List audio files.")
    return Corpus("Kaldi", _clips(path, files, lists, folder), list(files.values()), "utt2spk" in files)


def _read_entries(path: Path, encoding: str | None) -> Entries:
    entries: Entries = {}
    for number, line in enumerate(read_text(path, MAX_TABLE_BYTES, encoding).split("\n"), 1):
        if (parts := line.split(None, 1)) and not line.startswith("#"):
            entries.setdefault(parts[0], []).append((number, parts[1].strip() if len(parts) > 1 else ""))
    return entries


def _read_features(path: Path | None, dtype: type) -> dict[str, Any]:
    if path is None:
        return {}
    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {str(name): np.asarray(stored.pop(name), dtype).reshape(-1) for name in list(stored.keys())}
    except Exception:  # unpickling fails in many ways
        raise UserError(
            f"{path} is damaged, or holds more than lists of numbers. Move it away, and the features are made anew."
        ) from None


def _clips(path: Path, files: dict[str, Path], lists: dict[str, Entries], folder: AudioFolder) -> Iterator[Clip]:
    tokens, rejected = (_read_features(files.get(name), np.int64) for name in (_TOKENS, "rejected"))
    embeddings = _read_features(files.get(_EMBEDDINGS), np.float32)
    source = "segments" if "segments" in lists else "wav.scp"
    utterances, texts = lists[source], lists["text"]
    recordings = {
        name: [folder.locate(value.strip('"'), path) for _, value in lines] for name, lines in lists["wav.scp"].items()
    }

    def value(file: str, name: str) -> str:
        lines = lists[file].get(name) if file in lists else None
        return lines[0][1] if lines else ""

    # A line that starts with a word, and not with an id, is the rest of the text above it.
    shapes = set(map(name_shape, utterances))
    strays = {number for name, lines in texts.items() if name_shape(name) not in shapes for number, _ in lines}
    used = set()
    for name, lines in utterances.items():
        for index, (number, rest) in enumerate(lines):
            if source == "segments":
                used.update(rest.split()[:1])
                audio, problem = _parse_segment(rest, recordings)
            else:
                audio, problem = recordings[name][index]
            if name not in texts:
                problem = problem or "no_transcript"
            elif len({text for _, text in texts[name]}) > 1 or len({other for _, other in lines}) > 1:
                problem = "conflicting_rows"  # there is no telling which text goes with which audio
            elif texts[name][0][0] + 1 in strays:
                problem = problem or "malformed_row"
            yield Clip(
                id=name,
                origin=f"{files[source]}, line {number}",
                audio=audio,
                text=transcript(value("text", name)),
                speaker=plain_name(label(value("utt2spk", name))),
                instruct=label(value("instruct", name)) or None,
                speech_tokens=tokens.get(name),
                embedding=embeddings.get(name),
                rejected_tokens=rejected.get(name),
                problem=problem,
            )
    for name, ((number, text), *_) in texts.items():
        if name not in utterances:
            yield Clip(
                id=name, origin=f"{files['text']}, line {number}", audio=None, text=text, problem="missing_audio"
            )
    for name, ((audio, _), *_) in recordings.items():
        if source == "segments" and name not in used and audio:
            yield Clip(id=name, origin=str(files["wav.scp"]), audio=audio, text="", problem="no_transcript")


def _parse_segment(
    line: str, recordings: dict[str, list[tuple[AudioRef | None, str | None]]]
) -> tuple[AudioRef | None, str | None]:
    try:
        recording, first, last = line.split()[:3]
        start, end = parse_seconds(first), None if re.fullmatch(r"-1(\.0*)?", last) else parse_seconds(last)
    except ValueError:
        return None, "malformed_row"
    found = recordings.get(recording, [(None, "missing_audio")])
    audio, problem = found[0] if len(set(found)) == 1 else (None, "conflicting_rows")
    return audio and AudioRef(audio.path, start=start, end=end), problem
