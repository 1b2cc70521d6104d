"""Audio files, each with its transcript in a file of the same name."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

from tunebook import codepages, encoding
from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora.columns import as_text
from tunebook.audio.corpora.corpus import Corpus, is_split, split_of, usable_splits
from tunebook.audio.corpora.locate import AudioFolder, fold
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError

_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".original.txt")  # the earlier wins
_MAX_BYTES = 1 << 20
_NOT_SPEAKERS = re.compile(r"(?i)|wav(s|\d+)?|audios?|clips|data|train|dev|val|valid|validation|test")
_NOT_TRANSCRIPTS = re.compile(r"(?i)/(readme|licen[cs]e|notes?|speakers?|chapters|books|changelog)[^/]*$")


def pair(folder: AudioFolder) -> dict[str, str]:
    """The transcript file of each audio file that has one."""
    texts = {fold(path): path for path in folder.files if path[-4:].lower() in (".txt", ".lab")}
    pairs = {}
    for audio in folder.audio if texts else ():
        name = fold(audio)
        stems = (name[: name.rfind(".")], name)
        if found := next((stem + end for end in _SUFFIXES for stem in stems if stem + end in texts), None):
            pairs[audio] = texts[found]
    return pairs or (_pair_apart(folder, texts) if texts else {})


def _pair_apart(folder: AudioFolder, texts: dict[str, str]) -> dict[str, str]:
    """Transcripts in a tree of their own, as `txt/ann/1.txt` is to `wav/ann/1.wav`."""

    def below_top(path: str) -> str:
        return fold(folder.relative(path).split("/", 1)[-1].rpartition(".")[0])

    sounds: dict[str, list[str]] = collections.defaultdict(list)
    words: dict[str, list[str]] = collections.defaultdict(list)
    for groups, paths in (sounds, folder.audio), (words, texts.values()):
        for path in paths:
            groups[below_top(path)].append(path)
    return {found[0]: words[key][0] for key, found in sounds.items() if len(found) == len(words[key]) == 1}


def read(folder: AudioFolder, pairs: dict[str, str], config: CorpusConfig) -> Corpus:
    homes = sorted({_home(folder, path) for path in (*folder.audio, *pairs.values())})
    splits: dict[str, str | None]
    if config.split:
        splits = {home: None for home in homes if is_split(home, config.split)}
        if not splits:
            raise UserError(f"--data.split {config.split}: no folder in {folder.root} has that name")
    else:
        splits = dict(zip(homes, usable_splits([split_of(home) for home in homes]), strict=True))
    return Corpus("side-car transcripts", _clips(folder, pairs, splits, config), [])


def _home(folder: AudioFolder, path: str) -> str:
    return folder.relative(path).rpartition("/")[0]


def _clips(
    folder: AudioFolder, pairs: dict[str, str], splits: dict[str, str | None], config: CorpusConfig
) -> Iterator[Clip]:
    """`splits` has the folders to read, each with the split that its name stands for."""
    code_page = config.encoding
    for audio in folder.audio:
        if (home := _home(folder, audio)) not in splits:
            continue
        name, text, problem, split = folder.relative(audio), "", None, splits[home]
        if (path := pairs.get(audio)) is None:
            problem = "no_transcript"
        elif split == "test":
            problem = "other_split"
        else:
            try:
                data = encoding.read_bytes(Path(path), _MAX_BYTES)
            except UserError:
                data = None
            if data and not code_page and b"\0" not in data and not encoding.unicode_encoding(data):
                code_page = _shared_encoding(pairs, Path(path))
            try:
                text = as_text(encoding.decode(data, Path(path), code_page)) if data else ""
            except UserError:
                data = None
            problem = "unreadable_transcript" if data is None else None
        yield Clip(
            id=name,
            origin=path or audio,
            audio=AudioRef(audio),
            text=text,
            speaker=_speaker(name),
            split=None if split == "test" else split,
            problem=problem,
        )
    yield from (clip for clip in _orphans(folder, pairs) if _home(folder, clip.origin) in splits)


def _shared_encoding(pairs: dict[str, str], first: Path) -> str:
    """One sentence is too little to tell a code page by, so all that need one are judged together."""
    sample = bytearray()
    for path in pairs.values():
        try:
            data = encoding.read_bytes(Path(path), _MAX_BYTES)
        except UserError:
            continue
        if b"\0" not in data and not encoding.unicode_encoding(data):
            sample += data + b"\n"
        if len(sample) > 1 << 16:
            break
    return codepages.guess(bytes(sample), first)


def _speaker(name: str) -> str:
    """LibriTTS's speaker, or else the folder that a clip is in."""
    *folders, file = name.split("/")
    if libritts := re.match(r"(\d+)_\d+_\d{6}_\d{6}\.", file):
        return libritts[1]
    return next((folder for folder in reversed(folders) if not _NOT_SPEAKERS.fullmatch(folder)), "")


def _orphans(folder: AudioFolder, pairs: dict[str, str]) -> Iterator[Clip]:
    """Transcripts whose audio is gone."""
    seen = {fold(stem) for audio in folder.audio for stem in (audio, audio[: audio.rfind(".")])}
    seen |= {fold(text[: text.rfind(".")]) for text in pairs.values()}
    homes = {text[: text.rfind("/")] for text in pairs.values()}
    for path in folder.files:
        suffix = max((end for end in _SUFFIXES if path.lower().endswith(end)), key=len, default=None)
        if suffix and (stem := fold(path[: -len(suffix)])) not in seen:
            seen.add(stem)
            if path[: path.rfind("/")] in homes and not _NOT_TRANSCRIPTS.search(path):
                yield Clip(id=folder.relative(path), origin=path, audio=None, text="", problem="missing_audio")
