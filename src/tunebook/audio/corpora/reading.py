"""From a `--data.path` to its clips."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.audio.clip import AudioRef, Clip, Corpus
from tunebook.audio.corpora import detect, embedded, names, recordings, sidecars, subtitles
from tunebook.audio.corpora.locate import AudioFolder, is_audio_name, listing, walk
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import AudioError, probe
from tunebook.errors import UserError, first_few
from tunebook.utils.console import warn
from tunebook.utils.hub import is_hub_name

if TYPE_CHECKING:  # it imports torch
    from tunebook.audio.speakers import FindEncoder

_COLUMNS = ("audio_column", "text_column", "speaker_column", "instruct_column")
_CUTTING = ("slice_seconds", "check_subtitles", "channel")
_FILE_NAME = re.compile(r"(?i).*\.(csv|tsv|jsonl?|list|txt|scp|parquet|arrow|tar)")
_SHARDED = {"parquet", "parquet list", "datasets"}


class UntranscribedError(UserError):
    """Recordings have no transcripts, and the caller did not allow Whisper to write them."""

    def __init__(self, source: Path, paths: list[str]) -> None:
        super().__init__(f"{source} has no transcripts")
        self.source, self.recordings = source, paths


def read_corpus(
    path: str,
    config: CorpusConfig,
    workdir: Path | None = None,
    transcribe: bool = True,
    find_encoder: "FindEncoder" = lambda: None,
) -> Corpus:
    """Open a folder, a file or a hub name, in whatever layout it is.

    Recordings with no transcripts are first cut and transcribed, into `workdir` or else into the cache. Without
    `transcribe` they are refused. With a speaker encoder, their speakers are told apart.
    """
    source = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)
    if not path or not os.path.exists(source):  # noqa: PTH110 (never raises)
        if not is_hub_name(path) or _FILE_NAME.fullmatch(path) or is_audio_name(path):
            raise UserError(f"--data.path {path} does not exist")
        _refuse_settings(config, path, "a set on the hub", "audio_dir", "encoding", *_CUTTING)
        fetched = embedded.fetch(path, config)
        if isinstance(fetched, Corpus):
            return fetched
        source = fetched
    _refuse_settings(config, path, "not on the hub", "subset")
    folder = AudioFolder(_audio_dir(config) or (source if source.is_dir() else source.parent))
    if source.is_dir():
        parts = detect.find_by_name(source, config)
        pairs = {} if parts else sidecars.pair(folder, config)
        subtitled = {} if parts else subtitles.find(folder)
        if not parts and (
            2 * len(pairs | subtitled) <= len(folder.audio) or sidecars.are_phone_labels(folder, pairs, config)
        ):
            parts = detect.find_by_content(source, config, folder)
    elif is_audio_name(source.name):  # as a folder with only this recording, and the files named after it
        folder = AudioFolder(source.parent)
        folder.audio = [str(source)]
        folder.files = [entry.path for entry in listing(folder.root) if entry.name.startswith(f"{source.stem}.")]
        parts, pairs, subtitled = [], sidecars.pair(folder, config), subtitles.find(folder)
    else:
        parts, pairs, subtitled = [detect.for_file(source)], {}, {}

    if parts:
        corpus = _join(parts, source if source.is_dir() else source.parent, config, folder)
        return dataclasses.replace(corpus, clips=_with_unlisted_audio(corpus, source, parts[0].path, config, folder))
    if any(audio not in pairs or _is_long(audio) for audio in subtitled):
        return _read_subtitled(source, folder, pairs, subtitled, config, workdir, transcribe, find_encoder)
    if pairs:
        unused = ("audio_column",) if sidecars.have_columns(pairs) else _COLUMNS
        _refuse_settings(config, source, "audio with sidecar transcripts", *unused, *_CUTTING)
        return sidecars.read(folder, pairs, names.folder_splits(folder, config.split), config)
    detect.check_untranscribed(source, folder)
    _refuse_settings(config, source, "recordings with no transcripts", *_COLUMNS, "audio_dir")
    _refuse_settings(config, source, "recordings with no subtitles", "check_subtitles")
    splits = names.folder_splits(folder, config.split)
    if not transcribe:
        raise UntranscribedError(source, folder.audio)
    return recordings.read(source, folder.audio, splits, config, workdir, {}, find_encoder)


def _is_long(audio: str) -> bool:
    with contextlib.suppress(AudioError):  # it is reported as a clip
        return probe(AudioRef(audio))[0] > sidecars.LONGEST_SECONDS
    return False


def _read_subtitled(
    source: Path,
    folder: AudioFolder,
    pairs: dict[str, str],
    subtitled: dict[str, list[str]],
    config: CorpusConfig,
    workdir: Path | None,
    transcribe: bool,
    find_encoder: "FindEncoder",
) -> Corpus:
    """Cut the recordings, with subtitles or without. Clips among them that have other transcripts keep those."""
    _refuse_settings(config, source, "recordings with subtitles", *_COLUMNS, "audio_dir")
    named = set(itertools.chain(*subtitled.values()))
    if stray := [path for path in folder.files if path.lower().endswith(subtitles.SUFFIXES) and path not in named]:
        warn(f"{source}: not read, as no recording has their name: {first_few(list(map(folder.relative, stray)))}")
    pairs = {audio: text for audio, text in pairs.items() if audio not in subtitled}
    raw, splits = [audio for audio in folder.audio if audio not in pairs], names.folder_splits(folder, config.split)
    if not transcribe:
        raise UntranscribedError(source, raw)
    corpus = recordings.read(source, raw, splits, config, workdir, subtitled, find_encoder)
    folder.audio, folder.files = list(pairs), []
    ready = sidecars.read(folder, pairs, splits, config)
    return dataclasses.replace(corpus, clips=itertools.chain(corpus.clips, ready.clips))


def check_folder(source: Path, config: CorpusConfig) -> None:
    """Refuse a folder with nothing to read, as `read_corpus` would, but stop at the first audio file."""
    folder = AudioFolder(_audio_dir(config) or source)
    has_audio = any(map(is_audio_name, walk(folder.root)))
    if not (has_audio or detect.find_by_name(source, config) or detect.find_by_content(source, config, folder)):
        detect.check_untranscribed(source, folder)


def _with_unlisted_audio(
    corpus: Corpus, source: Path, table: Path, config: CorpusConfig, folder: AudioFolder
) -> Iterator[Clip]:
    """Yield the rows, and then the audio that none of them names, unless tables that were not read may name it."""
    yield from corpus.clips
    if source.is_dir():
        is_partial = bool(config.split) or detect.is_common_voice(table.parent)
    else:
        is_partial = corpus.layout == "Common Voice" or detect.has_other_tables(source)
    # Audio beside shards that embed their own is the originals of their clips.
    if not is_partial and (folder.named or corpus.layout not in _SHARDED):
        yield from folder.unlisted(everywhere=source.is_dir())


def _join(parts: list[detect.Part], root: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Make one corpus of several files or folders, whose names may be those of splits."""
    labelled = {str(part.path.relative_to(root)): part for part in parts}
    splits = [names.split_of(label) if len(parts) > 1 and not config.split else None for label in labelled]
    if wanted := {label: p for label, p in labelled.items() if config.split and names.is_split(label, config.split)}:
        labelled, splits, config = wanted, [None] * len(wanted), dataclasses.replace(config, split=None)
    corpora = [part.read(part.path, config, folder) for part in labelled.values()]
    layouts = list(dict.fromkeys(corpus.layout for corpus in corpora))
    if len(layouts) > 1 and {"Kaldi", *_SHARDED} & set(layouts):
        places = ", ".join(f"{label} ({corpus.layout})" for label, corpus in zip(labelled, corpora[:6], strict=False))
        raise UserError(f"{root} holds corpora in several layouts: {places}. Give the ones to use as --data.path.")
    _refuse_settings(config, root, "transcribed already", *_CUTTING)
    if layouts == ["Kaldi"]:
        _refuse_settings(config, root, "a Kaldi folder", *_COLUMNS, "split")
    parents = [label.rpartition("/")[0] for label in labelled]
    listings: Sequence[Iterable[Clip]] = [corpus.clips for corpus in corpora]
    if _SHARDED.isdisjoint(layouts) and (len(corpora) > 1 or not corpora[0].has_speakers):
        listings = _reconcile(corpora, parents, folder)
    # Tables in different folders may well use the same file names.
    prefixes = [f"{name}/" if name and len(set(parents)) > 1 else "" for name in parents]
    clips = names.join_splits(listings, splits, prefixes)
    files = [file for corpus in corpora for file in corpus.files]
    return Corpus(", ".join(layouts), _with_split(clips, root, config.split) if config.split else clips, files)


def _reconcile(corpora: list[Corpus], parents: list[str], folder: AudioFolder) -> list[list[Clip]]:
    """Settle what takes all rows of all listings: who speaks, and whether two lists are versions of one."""
    listings = names.separate_namesakes([list(corpus.clips) for corpus in corpora], parents)
    first: dict[tuple[str, AudioRef], Path] = {}
    for corpus, parent, clips in zip(corpora, parents, listings, strict=True):
        file = corpus.files[0]
        for clip in clips if len(corpora) > 1 and names.split_of(file.name) is None else ():
            if clip.audio and (other := first.setdefault((parent, clip.audio), file)) is not file:
                raise detect.several_lists_error([other, file])
    nameless = [clips for corpus, clips in zip(corpora, listings, strict=True) if not corpus.has_speakers]
    speakers = names.listed_speakers({c.audio.path for clips in nameless for c in clips if c.audio}, folder.root)
    for clips in nameless:
        clips[:] = [dataclasses.replace(c, speaker=speakers[c.audio.path]) if c.audio else c for c in clips]
    return listings


def _with_split(clips: Iterator[Clip], root: Path, split: str) -> Iterator[Clip]:
    """Yield the rows that a `split` column gives to the wanted split."""
    found = False
    for clip in clips:
        if clip.split == split:
            found = True
            yield dataclasses.replace(clip, split=None)
    if not found:
        raise UserError(f"--data.split {split}: no file, folder or `split` column in {root} has that name")


def _audio_dir(config: CorpusConfig) -> Path | None:
    if config.audio_dir is None:
        return None
    path = Path(config.audio_dir).expanduser().resolve()
    if not path.is_dir():
        raise UserError(f"--data.audio-dir {config.audio_dir} is not a folder")
    return path


def _refuse_settings(config: CorpusConfig, path: Path | str, kind: str, *fields: str) -> None:
    """Refuse the settings that mean nothing to this source, unless another source may be what they are for."""
    if len(config.path) <= 1 and (found := config.without_effect("data", *fields, reason=f"as {path} is {kind}")):
        raise UserError("; ".join(found))
