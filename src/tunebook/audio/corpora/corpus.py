"""What a reader returns, and the names of splits."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunebook.audio.clip import Clip

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Corpus:
    """The clips of one source, and how they were listed."""

    layout: str
    """A name for the report."""
    clips: Iterator[Clip]
    """Every row, usable or not, in the same order each time. No audio is opened."""
    files: list[Path]
    """The metadata files read. Side-car transcripts are not listed."""
    has_speakers: bool = True
    """False if the listing has no place for speakers, so that its folders may name them."""


def name_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def split_of(name: str) -> str | None:
    """Return `train`, `validation` or `test`, if a name such as `dev-clean` or `metadata_train.csv` says so."""
    return next((_SPLITS[word] for word in name_words(name) if word in _SPLITS), None)


def is_split(name: str, wanted: str) -> bool:
    """Tell whether `name` is the split that --data.split asks for."""
    phrase, words = " ".join(name_words(wanted)), " ".join(name_words(name))
    if wanted.lower() in _SPLITS:
        return _SPLITS[wanted.lower()] == split_of(name)
    return name == wanted or (bool(phrase) and f" {phrase} " in f" {words} ")


def usable_splits(splits: list[str | None]) -> list[str | None]:
    """Keep the splits that leave something to train on. Without a validation split, one is still to be drawn."""
    if "train" in splits or None in splits:
        return [None if split == "train" and "validation" not in splits else split for split in splits]
    return [split if split == "test" and "validation" in splits else None for split in splits]


def with_split_and_prefix(corpus: Corpus, split: str | None, prefix: str) -> Iterator[Clip]:
    """Put a part's clips in its split, and start their ids with `prefix`. Those of a test split are left out."""
    if split is None and not prefix:
        return corpus.clips
    if split == "test":
        return (dataclasses.replace(clip, id=prefix + clip.id, problem="other_split") for clip in corpus.clips)
    return (dataclasses.replace(clip, id=prefix + clip.id, split=split or clip.split) for clip in corpus.clips)
