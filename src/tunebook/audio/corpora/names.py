"""What the names of files and folders say about their clips: the split, and the speaker."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from tunebook.audio.clip import Clip
from tunebook.audio.corpora.locate import AudioFolder, plain_name
from tunebook.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_STYLES = (
    "neutral|angry|anger|happy|happiness|sad|sadness|surprised?|fear(ful)?|disgust(ed)?|calm|excited|bored|sleepy|"
    "sleepiness|amused|contempt|frustrated|normal|whisper(ing|ed)?|shout(ing|ed)?|"
    "中立|中性|平静|生气|愤怒|快乐|开心|高兴|伤心|难过|悲伤|惊喜|惊讶|恐惧|害怕|厌恶|喜び|怒り|悲しみ|通常"
)
_CONTAINERS = r"(wav|flac|mp3)(s|e|es|_?\d+(k|_|khz)\w*|_?\d+)?|audios?([_-]?files)?|clips|data|recordings|segments|raw"
_SUBSETS = r"(train|dev|test)([_-](clean|other|set))?([_-]\d+)?|training|testing|val|valid|validation|eval|evaluation"
_OCCASIONS = (
    r"(day|week|session|sess|take|part|chapter|ch|book|episode|ep|batch|disc|cd|mic|rec|recording|lesson|scene)"
    r"([ _-]*\d+|[ _-]+[a-z])|(19|20)\d\d[-_.]\d\d?([-_.]\d\d?)?|20\d\d[01]\d[0-3]\d|"
    r"(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening|"
    # The subsets of JSUT and JVS.
    "basic5000|utparaphrase512|onomatopee300|countersuffix26|loanword128|voiceactress100|travel1000|precedent130|"
    "repeat500|parallel100|nonpara30|whisper10|falset10"
)
_NOT_A_SPEAKER = re.compile(f"(?i)|{_CONTAINERS}|{_SUBSETS}|{_OCCASIONS}|{_STYLES}")
_LANGUAGES = r"(en|zh|ja|jp|ko|de|fr|es|it|ru|pt|yue)([-_][a-z]{2})?|english|chinese"
_LABEL = re.compile(
    f"(?i){_STYLES}|neu|ang|hap|exc|positive|negative|f|m|female|male|男|女|{_LANGUAGES}|{_SUBSETS}|true|false"
)
_LIBRITTS = re.compile(r"(\d+)_\d+_\d{6}_\d{6}\.")
_NUMBERED = re.compile(r"(?i)(s|spk|speaker|voice)?[ _-]?\d+")


def split_of(name: str) -> str | None:
    """Return `train`, `validation` or `test`, if a name such as `dev-clean` or `metadata_train.csv` says so."""
    return next((_SPLITS[word] for word in _words(name) if word in _SPLITS), None)


def is_split(name: str, wanted: str) -> bool:
    """Tell whether `name` is the split that --data.split asks for."""
    if wanted.lower() in _SPLITS:
        return _SPLITS[wanted.lower()] == split_of(name)
    phrase, words = " ".join(_words(wanted)), " ".join(_words(name))
    return name == wanted or (bool(phrase) and f" {phrase} " in f" {words} ")


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def usable_splits(splits: list[str | None]) -> list[str | None]:
    """Keep the splits that leave something to train on. Without a validation split, one is still to be drawn."""
    if "train" in splits or None in splits:
        return [None if split == "train" and "validation" not in splits else split for split in splits]
    return [split if split == "test" and "validation" in splits else None for split in splits]


def folder_splits(folder: AudioFolder, wanted: str | None) -> dict[str, str | None]:
    """Give each audio file the split that its folders name. With `wanted`, list only that split's files, in none."""
    parents = {path: folder.relative(path).rpartition("/")[0] for path in folder.audio}
    names = sorted(set(parents.values()))
    splits = dict(zip(names, usable_splits(list(map(split_of, names))), strict=True))
    if wanted and not (splits := {name: None for name in names if is_split(name, wanted)}):
        raise UserError(f"--data.split {wanted}: no folder in {folder.root} has that name")
    return {path: splits[name] for path, name in parents.items() if name in splits}


def join_splits(parts: Sequence[Iterable[Clip]], splits: list[str | None], prefixes: list[str]) -> Iterator[Clip]:
    """Put each part's clips in its split, and start their ids with its prefix. Those of a test split are left out."""
    for clips, split, prefix in zip(parts, usable_splits(splits), prefixes, strict=True):
        if split == "test":
            clips = (dataclasses.replace(clip, id=prefix + clip.id, problem="other_split") for clip in clips)
        elif split or prefix:
            clips = (dataclasses.replace(clip, id=prefix + clip.id, split=split or clip.split) for clip in clips)
        yield from clips


def is_container(folder: str) -> bool:
    """Tell whether a folder's name says only that it holds audio."""
    return re.fullmatch(_CONTAINERS, folder, re.IGNORECASE) is not None


def listed_speakers(paths: set[str], root: str) -> dict[str, str]:
    """Find the speaker of each audio file that a listing without speakers names.

    One folder for all clips names a speaker only if the files are named after it.
    """
    parents = {path.rpartition("/")[0] or "/" for path in paths}
    if not all(f"{parent}/".startswith(f"{root}/") for parent in parents):
        root = os.path.commonpath(list(parents))
    names = {path: plain_name(path.removeprefix(root).lstrip("/")) for path in paths}
    speakers = folder_speakers(names.values())
    is_nobody = len(set(speakers.values())) == 1 and not all(
        is_named_after(name.rpartition("/")[2], speaker) for name, speaker in speakers.items()
    )
    return {path: "" if is_nobody else speakers[name] for path, name in names.items()}


def separate_namesakes(listings: Sequence[list[Clip]], folders: Sequence[str]) -> list[list[Clip]]:
    """Put its folder before a speaker such as `1` or `SPEAKER_00` that the listings of several folders have."""
    places = [_speaker_folders(plain_name(folder)) for folder in folders]
    homes = collections.defaultdict(set)
    for clips, place in zip(listings, places, strict=True):
        for speaker in {clip.speaker for clip in clips}:
            if _NUMBERED.fullmatch(speaker) and speaker not in place:
                homes[speaker].add(place)
    shared = {speaker for speaker, found in homes.items() if len(found) > 1}
    return [
        [dataclasses.replace(c, speaker="/".join([*place, c.speaker])) if c.speaker in shared else c for c in clips]
        for clips, place in zip(listings, places, strict=True)
    ]


def folder_speakers(names: Iterable[str]) -> dict[str, str]:
    """Find the speaker of each audio path, which is relative to the corpus; "" where its folders name nobody.

    Folders such as `wavs`, `train`, `day1` and `Angry` are passed over. Of the rest, the speaker is the one that the
    file is named after, or else the deepest. If that would join different folders, their paths keep them apart.
    """
    places = {}
    for name in names:
        home, _, file = plain_name(name).rpartition("/")
        libritts = _LIBRITTS.match(file)
        places[name] = (libritts[1],) if libritts else _up_to_namesake(_speaker_folders(home), file)
    distinct = set(places.values()) - {()}
    clash = len({place[-1] for place in distinct}) < len(distinct)
    shared = len(os.path.commonprefix([place[:-1] for place in distinct]))  # noqa: RUF071 (by folder, as tuples)
    speakers = {place: "/".join(place[shared:]) if clash else place[-1] for place in distinct}
    return {name: speakers.get(place, "") for name, place in places.items()}


def is_named_after(file: str, folder: str) -> bool:
    """Tell whether a file's name starts with a folder's, as `11-500-0.flac` does with `11` but not with `1`."""
    rest = file[len(folder) : len(folder) + 1]
    return file.startswith(folder) and (not rest.isalnum() or (rest.isdigit() and not folder.isdigit()))


@functools.lru_cache(maxsize=256)
def _speaker_folders(path: str) -> tuple[str, ...]:
    return tuple(folder for folder in path.split("/") if not _NOT_A_SPEAKER.fullmatch(folder))


def _up_to_namesake(folders: tuple[str, ...], file: str) -> tuple[str, ...]:
    """Leave out the folders below the one that a file is named after, such as LibriSpeech's chapters."""
    for depth in range(len(folders), 0, -1):
        below = folders[depth:]
        # In `crew/ann/crew_1.wav` the name says nothing of `ann`; in `11/500/11-500-0.flac` it places `500` below `11`.
        if is_named_after(file, folders[depth - 1]) and all(folder in file for folder in below):
            return folders[:depth] if all(map(str.isdigit, below)) else folders
    return folders


def are_labels(cells: Sequence[str]) -> bool:
    """Tell whether an unnamed column holds emotions, genders, languages or splits, and so not speakers."""
    values = set(filter(None, cells))
    return 2 * sum(_LABEL.fullmatch(value) is not None for value in values) > len(values)
