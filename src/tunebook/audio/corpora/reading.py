"""From a `--data.path` to its clips."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora import detect, embedded, recordings, sidecars, speakers, untranscribed
from tunebook.audio.corpora.corpus import Corpus, is_split, split_of, usable_splits, with_split_and_prefix
from tunebook.audio.corpora.locate import AudioFolder, has_audio, is_audio_name, listing
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.utils.hub import is_hub_name

_COLUMNS = ("audio_column", "text_column", "speaker_column", "instruct_column")
_FILE_NAME = re.compile(r"(?i).*\.(csv|tsv|jsonl?|list|txt|scp|parquet|arrow|tar)")
_SHARDED = {"parquet", "parquet list", "datasets"}


class UntranscribedError(UserError):
    """Recordings have no transcripts, and the caller did not allow Whisper to write them."""

    def __init__(self, source: Path, paths: list[str]) -> None:
        super().__init__(f"{source} has no transcripts")
        self.source, self.recordings = source, paths


def read_corpus(path: str, config: CorpusConfig, workdir: Path | None = None, transcribe: bool = True) -> Corpus:
    """Open a folder, a file or a hub name, in whatever layout it is.

    Recordings with no transcripts are first cut and transcribed, into `workdir` or else into the cache. Without
    `transcribe` they are refused.
    """
    source = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)
    if not path or not os.path.exists(source):  # noqa: PTH110 (never raises)
        if not is_hub_name(path) or _FILE_NAME.fullmatch(path) or is_audio_name(path):
            raise UserError(f"--data.path {path} does not exist")
        _refuse_settings(config, path, "a set on the hub", "audio_dir", "encoding", "slice_seconds")
        fetched = embedded.fetch(path, config)
        if isinstance(fetched, Corpus):
            return fetched
        source = fetched
    _refuse_settings(config, path, "not on the hub", "subset")
    root = source if source.is_dir() else source.parent
    folder = AudioFolder(_audio_dir(config) or root)
    if source.is_dir():
        return _read_folder(source, config, folder, workdir, transcribe)
    if is_audio_name(source.name):
        return _read_recording(source, config, workdir, transcribe)
    part = detect.for_file(source)
    corpus = _join([part], root, config, folder)
    if corpus.layout != "Common Voice" and not detect.has_other_tables(source):
        corpus = dataclasses.replace(corpus, clips=itertools.chain(corpus.clips, folder.unlisted(everywhere=False)))
    return corpus


def check_folder(source: Path, config: CorpusConfig) -> None:
    """Refuse a folder with nothing to read, as `read_corpus` would, but stop at the first folder with audio."""
    folder = AudioFolder(_audio_dir(config) or source)
    if not (
        has_audio(folder.root) or detect.find_by_name(source, config) or detect.find_by_content(source, config, folder)
    ):
        untranscribed.check(source, folder)


def _read_folder(
    source: Path, config: CorpusConfig, folder: AudioFolder, workdir: Path | None, transcribe: bool
) -> Corpus:
    parts = detect.find_by_name(source, config)
    if not parts:
        pairs = sidecars.pair(folder, config)
        if 2 * len(pairs) <= len(folder.audio) or sidecars.are_phone_labels(folder, pairs, config):
            parts = detect.find_by_content(source, config, folder)
        if pairs and not parts:
            return _read_sidecars(source, folder, pairs, config)
    if not parts:
        untranscribed.check(source, folder)
        return _read_recordings(source, folder.audio, config, workdir, transcribe)
    corpus = _join(parts, source, config, folder)
    if config.split or detect.is_common_voice(parts[0].path.parent):  # the other splits name the rest
        return corpus
    return dataclasses.replace(corpus, clips=itertools.chain(corpus.clips, _unlisted_audio(folder, corpus)))


def _unlisted_audio(folder: AudioFolder, corpus: Corpus) -> Iterator[Clip]:
    """Yield the audio that no row names, unless it lies beside shards: there it is the originals of their clips."""
    if folder.named or corpus.layout not in _SHARDED:
        yield from folder.unlisted(everywhere=True)


def _read_sidecars(source: Path, folder: AudioFolder, pairs: dict[str, str], config: CorpusConfig) -> Corpus:
    unused = ("audio_column",) if sidecars.have_columns(pairs) else _COLUMNS
    _refuse_settings(config, source, "audio with side-car transcripts", *unused, "slice_seconds")
    return sidecars.read(folder, pairs, config)


def _read_recording(source: Path, config: CorpusConfig, workdir: Path | None, transcribe: bool) -> Corpus:
    """Read one audio file, with its side-car if it has one."""
    folder = AudioFolder(source.parent)
    folder.audio = [str(source)]
    folder.files = [entry.path for entry in listing(folder.root) if entry.name.startswith(f"{source.stem}.")]
    if pairs := sidecars.pair(folder, config):
        return _read_sidecars(source, folder, pairs, config)
    untranscribed.check(source, folder)
    return _read_recordings(source, folder.audio, config, workdir, transcribe)


def _read_recordings(
    source: Path, paths: list[str], config: CorpusConfig, workdir: Path | None, transcribe: bool
) -> Corpus:
    _refuse_settings(config, source, "recordings with no transcripts", *_COLUMNS, "split", "audio_dir")
    if not transcribe:
        raise UntranscribedError(source, paths)
    return recordings.read(source, paths, config, workdir)


def _join(parts: list[detect.CorpusPart], root: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """Make one corpus of several files or folders, whose names may be those of splits."""
    labels = [str(part.path.relative_to(root)) for part in parts]
    splits: list[str | None]
    if config.split and (wanted := [n for n, label in enumerate(labels) if is_split(label, config.split)]):
        parts, labels = [parts[n] for n in wanted], [labels[n] for n in wanted]
        config, splits = dataclasses.replace(config, split=None), [None] * len(parts)
    else:
        splits = [split_of(label) if len(parts) > 1 and not config.split else None for label in labels]
    corpora = [part.read(config, folder) for part in parts]
    layouts = list(dict.fromkeys(corpus.layout for corpus in corpora))
    if len(layouts) > 1 and {"Kaldi", *_SHARDED} & set(layouts):
        places = ", ".join(f"{label} ({corpus.layout})" for label, corpus in zip(labels[:6], corpora, strict=False))
        raise UserError(f"{root} holds corpora in several layouts: {places}. Give the ones to use as --data.path.")
    _refuse_settings(config, root, "transcribed already", "slice_seconds")
    if layouts == ["Kaldi"]:
        _refuse_settings(config, root, "a Kaldi folder", *_COLUMNS, "split")
    # Tables in different folders may well use the same file names.
    folders = [os.path.dirname(label) for label in labels]  # noqa: PTH120
    prefixes = [f"{name}/" if name and len(set(folders)) > 1 else "" for name in folders]
    if _SHARDED.isdisjoint(layouts) and (len(corpora) > 1 or not corpora[0].has_speakers):
        corpora = _reconcile(corpora, folders, folder)
    clips = itertools.chain.from_iterable(map(with_split_and_prefix, corpora, usable_splits(splits), prefixes))
    files = [file for corpus in corpora for file in corpus.files]
    return Corpus(", ".join(layouts), _with_split(clips, root, config.split) if config.split else clips, files)


def _reconcile(corpora: list[Corpus], parents: list[str], folder: AudioFolder) -> list[Corpus]:
    """Settle what takes all rows of all listings: who speaks, and whether two lists are versions of one."""
    listings = speakers.separate_namesakes([list(corpus.clips) for corpus in corpora], parents)
    first: dict[tuple[str, AudioRef], Path] = {}
    for corpus, parent, clips in zip(corpora, parents, listings, strict=True):
        file = corpus.files[0]
        for clip in clips if len(corpora) > 1 and split_of(file.name) is None else ():
            if clip.audio and (other := first.setdefault((parent, clip.audio), file)) is not file:
                raise detect.several_lists_error([other, file])
    nameless = [
        clip for corpus, clips in zip(corpora, listings, strict=True) if not corpus.has_speakers for clip in clips
    ]
    named = iter(speakers.with_folder_speakers(nameless, folder.root))
    return [
        dataclasses.replace(corpus, clips=iter(clips if corpus.has_speakers else [next(named) for _ in clips]))
        for corpus, clips in zip(corpora, listings, strict=True)
    ]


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


def _refuse_settings(config: CorpusConfig, path: Path | str, kind: str, *names: str) -> None:
    """Refuse the settings that mean nothing to this source, unless another source may be what they are for."""
    if len(config.path) <= 1 and (found := config.without_effect("data", *names, reason=f"as {path} is {kind}")):
        raise UserError("; ".join(found))
