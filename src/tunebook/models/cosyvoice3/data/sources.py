"""Opening each `--data.path`, be it a corpus or a prepared set."""

import collections
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tunebook.audio import decode
from tunebook.config.base import flag
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, READING_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.constants import BUILTIN
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.corrections import Corrections
from tunebook.models.cosyvoice3.data.filters import require_usable
from tunebook.models.cosyvoice3.data.pipeline import edit_prepared_set, prepare_dataset
from tunebook.models.cosyvoice3.data.quality import MILD, given_limits, require_scores
from tunebook.models.cosyvoice3.data.speakers import SpeakerFinder
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, select
from tunebook.models.cosyvoice3.data.transcripts import check_prompt_settings, instruct_tokens
from tunebook.models.cosyvoice3.data.user_steps import Step
from tunebook.models.cosyvoice3.demo import data_location
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.text.languages import AS_TYPED
from tunebook.utils.console import warn
from tunebook.utils.manifest import read_manifest

_SECONDS_APART = 0.5  # a header's length can be an estimate


@dataclass(frozen=True)
class _ReportedSource:
    name: str
    path: str
    cache: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _RunReport:
    sources: list[_ReportedSource] = field(default_factory=list)


def open_sources(
    config: SpeechDataConfig, folder: ModelFolder, workdir: Path | None = None, steps: Sequence[Step] = ()
) -> list[LoadedSplits]:
    """Open each source, preparing it first if need be. Raw recordings are cut and transcribed under `workdir`, or in
    the cache. Corrections to other corpora lie beside `workdir`. With `steps`, every rank must call this."""
    check_prompt_settings(config)
    folder = folder.with_tags(config.new_tags)
    return _open_together(_prepared_sets(config, folder, workdir, steps), config, folder)


def open_run_sources(config: SpeechDataConfig, folder: ModelFolder, run: Path) -> list[LoadedSplits]:
    """Open the sources of a training run as its own steps left them, if it had any. None of its code is run."""
    file = run / "data_report.json"
    reported = read_manifest(file, _RunReport).sources if file.is_file() else []
    if not any(source.cache for source in reported):
        return open_sources(config, folder)
    folder = folder.with_tags(config.new_tags)
    places = [(store.prepared_root(path) or Path(path).expanduser()).resolve() for path in config.path]
    digests, sets = store.model_digests(folder), []
    for source in reported:
        root = store.cache_folder(config) / source.cache.get("set", "")
        is_given = source.path in config.path or any(map(Path(source.cache.get("source", "")).is_relative_to, places))
        if not (is_given and (root / store.MANIFEST).is_file()):
            raise UserError(
                f"the run in {run} has data steps of its own, and the cache does not hold what they make of this "
                "--data.path. Run its train.py again with that path: a finished run trains no further."
            )
        sets.append((source.name, source.path, store.open_set(root, folder, digests)))
    return _open_together(sets, config, folder)


def _open_together(
    sets: Iterable[tuple[str, str, store.PreparedSet]], config: SpeechDataConfig, folder: ModelFolder
) -> list[LoadedSplits]:
    finder = SpeakerFinder(config, folder)
    if not all(map(store.prepared_root, config.path)):  # a set may hold the choice already
        finder.check_sample()
    sources = [open_source(name, path, finder.keep_chosen(prepared), config, folder) for name, path, prepared in sets]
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

    def rename(source: LoadedSplits) -> LoadedSplits:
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

    return list(map(rename, sources))


def open_source(
    name: str, path: str, prepared: store.PreparedSet, config: SpeechDataConfig, folder: ModelFolder
) -> LoadedSplits:
    """Apply this run's instructions, filters and split to a prepared set."""
    settings, clips = settings_for(config, prepared), prepared.clips
    if prepared.manifest.get("prompts") != {key: getattr(settings, key) for key in PROMPT_FIELDS}:
        tokens = instruct_tokens(clips, settings, load_tokenizer(folder))
        clips = store.with_columns(clips, {"instruct_tokens": tokens})
    asked = ["--data.check-quality"] * (config.check_quality and not config.is_default("check_quality"))
    require_scores(prepared, settings.check_quality, given_limits("data", config, MILD) + asked)
    selection = select(clips, settings)
    require_usable(path, clips, selection.dropped, settings)
    return LoadedSplits(name, path, prepared, clips, settings, selection)


def _prepared_sets(
    config: SpeechDataConfig, folder: ModelFolder, workdir: Path | None, steps: Sequence[Step]
) -> Iterator[tuple[str, str, store.PreparedSet]]:
    """Yield each source's name, path and set. A set that was prepared from several sources gives them all."""
    relocate = workdir is not None  # only `prepare` has one, and only it follows a set's references
    digests, names = store.model_digests(folder), set[str]()
    roots = [store.prepared_root(path) for path in config.path]
    if not config.as_prepared and not any(roots):
        raise UserError("--data.no-as-prepared has no effect, as no --data.path is a prepared set")
    corrections = Corrections(workdir.parent, config) if workdir else None
    for path, root in zip(config.path, roots, strict=True):
        if root is None:
            name, place = (
                unique_name(path.removeprefix("builtin:") if path in BUILTIN else path, names),
                data_location(path),
            )
            correct = functools.partial(corrections.apply, name, len(names) == 1) if corrections else iter
            is_known_clean = path in BUILTIN and config.is_default("check_quality")
            own = replace(config, check_quality=False) if is_known_clean else config
            yield name, path, prepare_dataset(place, own, folder, digests, workdir, steps=steps, correct=correct)
            continue
        members = store.member_sets(root)
        _warn_of_later_edits(root)
        if len(members) > 1 and config.weights:
            paths = " ".join(map(str, members))
            raise UserError(f"{path} holds {len(members)} sources. To weigh them, give each as --data.path: {paths}")
        for member in members:
            prepared = store.open_set(member, folder, digests)
            if config.needs_whisper and not prepared.manifest.get("whisper"):
                raise UserError(f"{member} was not checked with Whisper: prepare it with --data.check-transcripts")
            if all(roots) and relocate and config.audio_dir:
                _refuse_reading_flags(config, prepared, "audio_dir")
                prepared = _relocate(prepared, config.audio_dir)
            elif all(roots):
                _refuse_reading_flags(config, prepared)
            if steps or prepared.tags != folder.tags:
                prepared = edit_prepared_set(prepared, settings_for(config, prepared), folder, digests, steps)
            yield unique_name(str(member), names), str(member), prepared
    if corrections:
        corrections.warn_of_unused()


def _warn_of_later_edits(root: Path) -> None:
    """Warn of edited transcripts and corrections. They lie inside the set, but it does not follow them."""
    written = (root / store.MANIFEST).stat().st_mtime
    for table in (*root.glob("metadata.csv"), *root.glob(f"{store.RECORDINGS}/*/metadata.csv")):
        if table.stat().st_mtime > written:
            warn(f"{table} is newer than the set. To use your edits, run the same `tunebook cosyvoice3 prepare` again.")


def unique_name(path: str, taken: set[str]) -> str:
    place = Path(os.path.abspath(path))  # noqa: PTH100 (links keep their names)
    stem = place.stem if os.path.isfile(place) else place.name  # noqa: PTH113 (never raises)
    stem = place.parent.name if stem.lower() in ("metadata", "data", "train", "wav", "validated") else stem
    name = stem = re.sub(r"[^\w.-]+", "_", stem).strip("._")[:40] or "data"
    for number in range(2, len(taken) + 2):
        if name in taken:
            name = f"{stem}-{number}"
    taken.add(name)
    return name


def settings_for(config: SpeechDataConfig, prepared: store.PreparedSet) -> SpeechDataConfig:
    """Give each filter and instruction that nobody chose the value that the set was prepared with."""
    stored = prepared.manifest["settings"] if config.as_prepared else {}
    names = [name for name in config.INHERITED if config.is_default(name)]
    values = {name: stored[name] for name in names if name in stored}
    return override(config, values, str(prepared.root / store.MANIFEST))


def _refuse_reading_flags(config: SpeechDataConfig, prepared: store.PreparedSet, *spared: str) -> None:
    stored = prepared.manifest["reading"]
    language = prepared.manifest.get("language", AS_TYPED)
    if language in (config.language_tag, AS_TYPED):  # the flag agrees with the set, or serves only for scores
        spared += ("language",)
    if language != AS_TYPED and not config.spell_numbers and prepared.clips["spoken"].null_count < len(prepared.clips):
        raise UserError(
            f"{prepared.root} is prepared already: give --data.no-spell-numbers to `tunebook cosyvoice3 prepare`"
        )
    changed = [name for name in READING_FIELDS if name not in spared and not config.is_default(name)]
    if late := [
        flag("data", name) for name in changed if json.dumps(getattr(config, name)) != json.dumps(stored.get(name))
    ]:
        raise UserError(f"{prepared.root} is prepared already: give {', '.join(late)} to `tunebook cosyvoice3 prepare`")


def _relocate(prepared: store.PreparedSet, audio_dir: str) -> store.PreparedSet:
    """Move the set's audio references as one tree into `audio_dir`. Each clip must be there, at its old length."""
    rows = prepared.clips.select([*store.REFERENCE, "problem", "seconds"]).to_pylist()
    usable = [row for row in rows if row["audio_path"] and not row["problem"]]
    if not usable:
        raise UserError(f"--data.audio-dir has no effect, as {prepared.root} refers to no audio")
    new = Path(audio_dir).expanduser().absolute()
    paths = [Path(os.fsdecode(row["audio_path"])) for row in usable]
    common = Path(os.path.commonpath({path.parent for path in paths}))
    old = next((top for top in (common, *common.parents) if (new / paths[0].relative_to(top)).is_file()), None)
    if old is None:
        raise UserError(f"--data.audio-dir {audio_dir} does not hold {paths[0].relative_to(common)} of {prepared.root}")
    for row in rows:
        if row["audio_path"] and (path := Path(os.fsdecode(row["audio_path"]))).is_relative_to(old):
            row["audio_path"] = bytes(new / path.relative_to(old))
    for row in usable:
        ref = store.audio_ref(row)
        try:
            seconds, _ = decode.probe(ref)
        except decode.AudioError as error:
            raise UserError(f"--data.audio-dir {audio_dir} lacks a clip of {prepared.root}: {error}") from error
        if abs(seconds - row["seconds"]) > _SECONDS_APART:
            raise UserError(f"{ref.path} is not the audio that {prepared.root} was prepared from: its length differs")
    column = pa.array([row["audio_path"] for row in rows], store.REFERENCE["audio_path"])
    return replace(prepared, clips=store.with_columns(prepared.clips, {"audio_path": column}), is_edited=True)
