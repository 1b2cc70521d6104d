"""What training reads: each `--data.path` as token sequences, with the report on what was left out."""

import collections
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tunebook.config.base import flag
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, READING_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.filters import require_usable
from tunebook.models.cosyvoice3.data.relocation import relocated
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, select
from tunebook.models.cosyvoice3.data.transcripts import check_prompt_settings, instruct_tokens
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.utils.console import warn


def open_sources(config: SpeechDataConfig, folder: ModelFolder, workdir: Path | None = None) -> list[LoadedSplits]:
    """The sources with all their columns. Raw recordings are cut and transcribed under `workdir`, or in the cache."""
    check_prompt_settings(config)
    sources = [open_source(name, path, found, config, folder) for name, path, found in _sets(config, folder, workdir)]
    if config.speaker_template and not any(pc.any(pc.not_equal(s.clips["speaker"], "")).as_py() for s in sources):
        raise UserError("--data.speaker-template has no effect, as no clip has a speaker; see --data.speaker-column")
    if len(sources) > 1:
        return _with_distinct_speakers(sources, folder)
    if config.shared_speakers:
        raise UserError("--data.shared-speakers has no effect with one source")
    return sources


def _with_distinct_speakers(sources: list[LoadedSplits], folder: ModelFolder) -> list[LoadedSplits]:
    """Rename a speaker to SOURCE/NAME if another source has that name too: many corpora count theirs from 1."""
    # The voice of clips with no speaker is named after their source.
    names = [
        {name or s.name for name in s.clips["speaker"].take(s.selection.kept).unique().to_pylist()} for s in sources
    ]
    counts = collections.Counter(name for own in names for name in own)
    repeated = pa.array([name for name, count in counts.items() if count > 1], pa.large_string())

    def renamed(source: LoadedSplits) -> LoadedSplits:
        speakers = source.clips["speaker"]
        is_repeated = pc.is_in(speakers, repeated)
        if source.config.shared_speakers or not pc.any(is_repeated).as_py():
            return source
        qualified = pc.utf8_replace_slice(speakers, 0, 0, f"{source.name}/")
        clips = store.with_columns(source.clips, {"speaker": pc.if_else(is_repeated, qualified, speakers)})
        if source.config.speaker_template:
            tokens = instruct_tokens(clips, source.config, load_tokenizer(folder))
            clips = store.with_columns(clips, {"instruct_tokens": tokens})
        return replace(source, clips=clips)

    return list(map(renamed, sources))


def open_source(
    name: str, path: str, found: store.PreparedSet, config: SpeechDataConfig, folder: ModelFolder
) -> LoadedSplits:
    settings, clips = settings_for(config, found), found.clips
    if found.manifest.get("prompts") != {field: getattr(settings, field) for field in PROMPT_FIELDS}:
        tokens = instruct_tokens(clips, settings, load_tokenizer(folder))
        clips = store.with_columns(clips, {"instruct_tokens": tokens})
    selection = select(clips, settings)
    require_usable(path, clips, selection.dropped, settings)
    return LoadedSplits(name, path, found, clips, settings, selection)


def _sets(
    config: SpeechDataConfig, folder: ModelFolder, workdir: Path | None
) -> Iterator[tuple[str, str, store.PreparedSet]]:
    relocate = workdir is not None  # only `prepare` has one, and only it follows a set's references
    digests, names = store.model_digests(folder), set[str]()
    roots = [store.prepared_root(path) for path in config.path]
    if not config.as_prepared and not any(roots):
        raise UserError("--data.no-as-prepared has no effect, as no --data.path is a prepared set")
    for path, root in zip(config.path, roots, strict=True):
        if root is None:
            from tunebook.models.cosyvoice3.data.pipeline import prepare_dataset

            name = _unique_name("demo" if path == DEMO else path, names)
            yield name, path, prepare_dataset(_located(path), config, folder, digests, workdir)
            continue
        members = store.member_sets(root)
        _warn_of_later_edits(root)
        if len(members) > 1 and config.weights:
            paths = " ".join(map(str, members))
            raise UserError(f"{path} holds {len(members)} sources. To weigh them, give each as --data.path: {paths}")
        for member in members:
            found = store.open_set(member, folder, digests)
            if config.needs_whisper and not found.manifest.get("whisper"):
                raise UserError(f"{member} was not checked with Whisper: prepare it with --data.check-transcripts")
            if all(roots) and relocate and config.audio_dir:
                _refuse_reading_flags(config, found, "audio_dir")
                found = relocated(found, config.audio_dir)
            elif all(roots):
                _refuse_reading_flags(config, found)
            yield _unique_name(str(member), names), str(member), found


def _warn_of_later_edits(root: Path) -> None:
    """The transcripts of raw recordings lie inside the set, so it is natural to think that it follows them."""
    written = (root / store.MANIFEST).stat().st_mtime
    for table in root.glob(f"{store.RECORDINGS}/*/metadata.csv"):
        if table.stat().st_mtime > written:
            warn(f"{table} is newer than the set. To use your edits, run the same `tunebook cosyvoice3 prepare` again.")


def _located(path: str) -> str:
    if path != DEMO:
        return path
    from tunebook.models.cosyvoice3.demo import demo_clips

    return str(demo_clips())


def _unique_name(path: str, taken: set[str]) -> str:
    place = Path(os.path.abspath(path))  # noqa: PTH100 (links keep their names)
    stem = place.stem if os.path.isfile(place) else place.name  # noqa: PTH113 (never raises)
    stem = place.parent.name if stem.lower() in ("metadata", "data", "train", "wav", "validated") else stem
    name = stem = re.sub(r"[^\w.-]+", "_", stem).strip("._")[:40] or "data"
    for number in range(2, len(taken) + 2):
        if name in taken:
            name = f"{stem}-{number}"
    taken.add(name)
    return name


def settings_for(config: SpeechDataConfig, found: store.PreparedSet) -> SpeechDataConfig:
    """Give each filter and instruction that nobody chose the value that the set was prepared with."""
    stored = found.manifest["settings"] if config.as_prepared else {}
    names = [name for name in config.INHERITED if config.is_default(name)]
    values = {name: stored[name] for name in names if name in stored}
    return override(config, values, str(found.root / store.MANIFEST))


def _refuse_reading_flags(config: SpeechDataConfig, found: store.PreparedSet, *spared: str) -> None:
    stored = found.manifest["reading"]
    changed = [name for name in READING_FIELDS if name not in spared and not config.is_default(name)]
    if late := [
        flag("data", name) for name in changed if json.dumps(getattr(config, name)) != json.dumps(stored.get(name))
    ]:
        raise UserError(f"{found.root} is prepared already: give {', '.join(late)} to `tunebook cosyvoice3 prepare`")
