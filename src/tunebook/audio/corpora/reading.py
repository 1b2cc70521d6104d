"""From a `--data.path` to its clips."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunebook.audio.clip import Clip
from tunebook.audio.corpora import detect, sidecars
from tunebook.audio.corpora.corpus import Corpus, is_split, labelled, split_of, usable_splits
from tunebook.audio.corpora.locate import AudioFolder, has_audio, is_audio_name
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.console import warn
from tunebook.errors import UserError
from tunebook.hub import is_hub_name

_COLUMNS = ("audio_column", "text_column", "speaker_column", "instruct_column")
_FILE_NAME = re.compile(r"(?i).*\.(csv|tsv|jsonl?|list|txt|scp|parquet|arrow|tar)")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_TABLES = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json", ".list")
_MAYBE_TRANSCRIPTS = (".txt", ".lab", ".json", ".srt", ".vtt", ".ass", ".lrc", ".textgrid", ".docx", ".rtf")


class UntranscribedError(UserError):
    def __init__(self, source: Path, recordings: list[str]) -> None:
        super().__init__(f"{source} has no transcripts")
        self.source, self.recordings = source, recordings


def read_corpus(path: str, config: CorpusConfig, workdir: Path | None = None, transcribe: bool = True) -> Corpus:
    """Open a folder, a file or a hub name, in whatever layout it is.

    Recordings with no transcripts are first cut and transcribed, into `workdir` or else into the cache. Without
    `transcribe` they are refused.
    """
    source = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)
    if not path or not os.path.exists(source):  # noqa: PTH110 (never raises)
        if not is_hub_name(path) or _FILE_NAME.fullmatch(path) or is_audio_name(path):
            raise UserError(f"--data.path {path} does not exist")
        from tunebook.audio.corpora import hub

        _refuse(config, path, "a set on the hub", "audio_dir", "encoding", "slice_seconds")
        fetched = hub.fetch(path, config)
        if isinstance(fetched, Corpus):
            return fetched
        source = fetched
    _refuse(config, path, "not on the hub", "subset")
    root = source if source.is_dir() else source.parent
    folder = AudioFolder(_audio_dir(config) or root)
    if source.is_dir():
        return _read_folder(source, config, folder, workdir, transcribe)
    if is_audio_name(source.name):
        return _read_recordings(source, [str(source)], config, workdir, transcribe)
    part = detect.of_file(source)
    corpus = _join([part], root, config, folder)
    if corpus.layout != "Common Voice" and not detect.other_tables(source):
        corpus = dataclasses.replace(corpus, clips=itertools.chain(corpus.clips, folder.unnamed(everywhere=False)))
    return corpus


def check_folder(source: Path, config: CorpusConfig) -> None:
    """Refuse a folder with nothing to read, as `read_corpus` would, but stop at the first folder with audio."""
    folder = AudioFolder(_audio_dir(config) or source)
    if not (has_audio(folder.root) or detect.declared(source, config) or detect.search(source, config, folder)):
        _check_untranscribed(source, folder)


def _read_folder(
    source: Path, config: CorpusConfig, folder: AudioFolder, workdir: Path | None, transcribe: bool
) -> Corpus:
    parts = detect.declared(source, config)
    if not parts:
        pairs = sidecars.pair(folder)
        if 2 * len(pairs) <= len(folder.audio):
            parts = detect.search(source, config, folder)
        if pairs and not parts:
            _refuse(config, source, "audio with side-car transcripts", *_COLUMNS, "slice_seconds")
            return sidecars.read(folder, pairs, config)
    if not parts:
        _check_untranscribed(source, folder)
        return _read_recordings(source, folder.audio, config, workdir, transcribe)
    corpus = _join(parts, source, config, folder)
    if config.split or detect.is_common_voice(parts[0].path.parent):  # the other splits name the rest
        return corpus
    return dataclasses.replace(corpus, clips=itertools.chain(corpus.clips, _unnamed(folder, corpus)))


def _unnamed(folder: AudioFolder, corpus: Corpus) -> Iterator[Clip]:
    """Beside shards that embed their audio, loose files are its originals and not forgotten clips."""
    if folder.named or corpus.layout not in ("parquet", "parquet list", "datasets"):
        yield from folder.unnamed(everywhere=True)


def _check_untranscribed(source: Path, folder: AudioFolder) -> None:
    """Transcribing takes long, so do not start if the transcripts may be there in a form that was not understood."""
    stems = {audio[: audio.rfind(".")] for audio in folder.audio}
    unread = []
    for path in folder.files:
        if path.lower().endswith(_WORKBOOKS):
            raise UserError(f"{path} is a workbook. If it has the transcripts, save it as metadata.csv (CSV UTF-8).")
        # Recorders and downloaders leave a .json beside each file.
        is_companion = re.sub(r"(?i)(\.\w+)?\.json$", "", path) in stems or path[: -len(".json")] in stems
        if path.lower().endswith(_TABLES) and not (is_companion and path.lower().endswith(".json")):
            raise UserError(
                f"{path} names none of the audio in {source}. It needs a header such as file_name,text. "
                "To have the recordings transcribed instead, move it away."
            )
        if path.lower().endswith(_MAYBE_TRANSCRIPTS):
            unread.append(folder.relative(path))
    if not folder.audio:
        raise UserError(f"{source} holds no audio files, and no list of clips such as metadata.csv")
    if unread:
        names = ", ".join(unread[:3]) + (f" and {len(unread) - 3:,} more" if len(unread) > 3 else "")
        warn(f"{source}: not read as transcripts: {names}. To use your own text, list it in a metadata.csv.")


def _read_recordings(
    source: Path, recordings: list[str], config: CorpusConfig, workdir: Path | None, transcribe: bool
) -> Corpus:
    _refuse(config, source, "recordings with no transcripts", *_COLUMNS, "split", "audio_dir")
    if not transcribe:
        raise UntranscribedError(source, recordings)
    from tunebook.audio.corpora import recordings as raw

    return raw.read(source, recordings, config, workdir)


def _join(parts: list[detect.Part], root: Path, config: CorpusConfig, folder: AudioFolder) -> Corpus:
    """One corpus of several files or folders, whose names may be those of splits."""
    labels = [str(part.path.relative_to(root)) for part in parts]
    splits: list[str | None]
    if config.split and (wanted := [n for n, label in enumerate(labels) if is_split(label, config.split)]):
        parts, labels = [parts[n] for n in wanted], [labels[n] for n in wanted]
        config, splits = dataclasses.replace(config, split=None), [None] * len(parts)
    else:
        splits = [split_of(label) if len(parts) > 1 and not config.split else None for label in labels]
    corpora = [part.read(config, folder) for part in parts]
    layouts = list(dict.fromkeys(corpus.layout for corpus in corpora))
    if len(layouts) > 1 and {"Kaldi", "parquet", "parquet list", "datasets"} & set(layouts):
        places = ", ".join(f"{label} ({corpus.layout})" for label, corpus in zip(labels[:6], corpora, strict=False))
        raise UserError(f"{root} holds corpora in several layouts: {places}. Give the ones to use as --data.path.")
    _refuse(config, root, "transcribed already", "slice_seconds")
    if layouts == ["Kaldi"]:
        _refuse(config, root, "a Kaldi folder", *_COLUMNS, "split")
    # Tables in different folders may well use the same file names.
    folders = [os.path.dirname(label) for label in labels]  # noqa: PTH120
    prefixes = [f"{name}/" if name and len(set(folders)) > 1 else "" for name in folders]
    clips = itertools.chain.from_iterable(map(labelled, corpora, usable_splits(splits), prefixes))
    files = [file for corpus in corpora for file in corpus.files]
    return Corpus(", ".join(layouts), _with_split(clips, root, config.split) if config.split else clips, files)


def _with_split(clips: Iterator[Clip], root: Path, split: str) -> Iterator[Clip]:
    """The rows that a `split` column gives to the wanted split."""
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


def _refuse(config: CorpusConfig, path: Path | str, kind: str, *names: str) -> None:
    """Refuse the settings that mean nothing to this source, unless another source may be what they are for."""
    if len(config.path) <= 1 and (found := config.without_effect("data", *names, reason=f"as {path} is {kind}")):
        raise UserError("; ".join(found))
