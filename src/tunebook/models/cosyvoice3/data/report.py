"""data_report.json and its summary: what was kept, what was dropped and why, and what deserves a look."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tunebook.config.base import flag
from tunebook.errors import first_few
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, SELECTION_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.data.quality import HARD, medians
from tunebook.models.cosyvoice3.data.spelling import spoken_texts
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, has_own_split, speech_lengths
from tunebook.models.cosyvoice3.data.store import cache_folder, lengths, marked, numbers
from tunebook.text.languages import AS_TYPED
from tunebook.text.normalization import has_digits

FORMAT = 1
_CLIPPED, _SILENT, _RATE_FACTOR, _WORD_ERRORS = 0.001, 0.5, 2.5, 0.5
_MUFFLED_HERTZ = 6000
_SHOWN, _SHOWN_CHARACTERS = 3, 100
_SECONDS_EDGES = (0, 1, 2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30)
_TOKEN_EDGES = (0, 5, 10, 20, 30, 50, 75, 100, 150, 200)
_RATE_EDGES = (0, 1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50)


def build_report(sources: Sequence[LoadedSplits]) -> dict[str, Any]:
    described = [_describe_source(source) for source in sources]
    dropped: dict[str, list[str]] = collections.defaultdict(list)
    dropped_hours: dict[str, float] = collections.defaultdict(float)
    for source in described:
        for reason, group in source["dropped"].items():
            dropped[reason] += group["ids"]
            dropped_hours[reason] = round(dropped_hours[reason] + group["hours"], 6)
    seconds = np.concatenate([numbers(s.clips, "seconds")[s.selection.kept] for s in sources])
    tokens = np.concatenate([lengths(s.clips, "text_tokens")[s.selection.kept] for s in sources])
    findings = [finding for source in sources for finding in _findings(source)]
    return {
        "format": FORMAT,
        **{name: sum(source[name] for source in described) for name in ("kept", "train", "validation", "test")},
        "kept_hours": round(float(seconds.sum()) / 3600, 6),
        "dropped_hours": dict(dropped_hours),
        "dropped": dict(dropped),
        "findings": [finding for finding in (*findings, *_leakage(sources)) if finding["ids"]],
        "speakers": _speakers(sources),
        "histograms": {
            "seconds": _histogram(seconds, _SECONDS_EDGES),
            "text_tokens": _histogram(tokens, _TOKEN_EDGES),
            "text_tokens_per_second": _histogram(tokens / seconds, _RATE_EDGES),
        },
        "sources": described,
    }


def summarize(report: dict[str, Any], config: SpeechDataConfig) -> str:
    lines = []
    for source in report["sources"]:
        lines.append(
            f"{source['name']} ({source['layout']}): kept {source['kept']:,} of {source['clips']:,} clips, "
            f"{_format_hours(source['kept_hours'])}; {source['train']:,} to train, {source['validation']:,} to validate"
        )
        if source["test"]:
            lines[-1] += f", {source['test']:,} to test"
        shares = {"validation": config.validation_fraction, "test": config.test_share}
        if any(source[s] <= config.max_validation_clips < round(share * source["kept"]) for s, share in shares.items()):
            lines[-1] += f" (--data.max-validation-clips is {config.max_validation_clips})"
        if stored := [f"{flag('data', k)} {v}" for k, v in source["settings"].items() if v != getattr(config, k)]:
            lines.append(f"  as prepared: {', '.join(stored)} (for the defaults, give --data.no-as-prepared)")
        for step in source.get("steps", ()):
            effects = [f"changed the {column} of {count:,}" for column, count in step["changed"].items()]
            effects += [f"dropped {step['dropped']:,}"] * bool(step["dropped"])
            lines.append(f"  step {step['name']}: {', '.join(effects) or 'changed nothing'}")
        if usual := source["quality"]:
            lines.append(
                f"  median quality: background {usual['background']:.1f} and overall {usual['overall']:.1f} of 5, "
                f"sound up to {usual['bandwidth'] / 1000:.1f} kHz, {usual['loudness']:.0f} LUFS"
            )
        if count := source.get("spelled"):
            lines.append(
                f"  wrote out the numbers of {count:,} (language: {source['language'] or 'that of each text'})"
            )
        lines += [f"  read {_format_example(clip)}" for clip in source["examples"]]
        for reason, group in source["dropped"].items():
            lines.append(
                f"  dropped {len(group['ids']):,} {reason}, {_format_hours(group['hours'])} ({group['advice']}): "
                f"{first_few(group['ids'])}"
            )
        for finding in report["findings"]:
            if finding["source"] == source["name"]:
                lines.append(f"  note: {finding['message']} ({finding['flag']}): {first_few(finding['ids'])}")
    return "\n".join(lines)


def _describe_source(source: LoadedSplits) -> dict[str, Any]:
    selection, clips, kept = source.selection, source.clips, source.selection.kept
    own_steps: dict[str, Any] = {}
    if steps := source.prepared.steps:  # `open_run_sources` finds the set again by this
        root, place = source.prepared.root.relative_to(cache_folder(source.config)), Path(source.path).expanduser()
        own_steps = {"steps": steps, "cache": {"set": str(root), "source": str(place.resolve())}}
    return {
        "name": source.name,
        "path": source.path,
        "layout": source.prepared.manifest["layout"],
        "language": source.language,
        "spelled": len(kept) - clips["spoken"].take(kept).null_count,
        "clips": len(clips),
        "kept": len(kept),
        "train": len(selection.train),
        "validation": len(selection.validation),
        "test": len(selection.test),
        "kept_hours": source.hours(kept),
        "text_tokens": int(lengths(clips, "text_tokens")[kept].sum()),
        "speech_tokens": int(speech_lengths(clips, source.config)[kept].sum()),
        "reused_tokens": int(clips["reused"].to_numpy()[kept].sum()),
        "settings": {name: getattr(source.config, name) for name in (*SELECTION_FIELDS, *PROMPT_FIELDS)},
        "dropped": {
            reason: {
                "hours": source.hours(rows),
                "advice": advice(reason, source.config),
                "ids": source.ids(rows),
                "origins": clips["origin"].take(rows).to_pylist(),
            }
            for reason, rows in selection.dropped.items()
        },
        "quality": medians(clips, kept) if source.config.check_quality else None,
        "examples": _examples(clips, kept),
        "validation_ids": source.ids(selection.validation),
        "test_ids": source.ids(selection.test),
        **own_steps,
    }


def _examples(clips: pa.Table, kept: np.ndarray) -> list[dict[str, Any]]:
    """Pick a few clips from across the source, of different speakers where it has them."""
    firsts = np.unique(clips["speaker"].take(kept).combine_chunks().dictionary_encode().indices, return_index=True)[1]
    spread = [rows[np.linspace(0, len(rows) - 1, min(_SHOWN, len(rows)), dtype=int)] for rows in (kept[firsts], kept)]
    rows = list(dict.fromkeys(np.concatenate(spread).tolist()))[:_SHOWN]
    return clips.select(["id", "speaker", "instruct", "text"]).take(np.array(sorted(rows), int)).to_pylist()


def _format_example(clip: dict[str, Any]) -> str:
    def quoted(text: str) -> str:
        return f'"{text[:_SHOWN_CHARACTERS]}{"..." if len(text) > _SHOWN_CHARACTERS else ""}"'

    speaker = f"speaker {clip['speaker']}" if clip["speaker"] else "no speaker"
    instruction = f", instruction {quoted(clip['instruct'])}" if clip["instruct"] else ""
    return f"{first_few([clip['id']])} ({speaker}{instruction}): {quoted(clip['text'])}"


def _finding(source: LoadedSplits, kind: str, rows: np.ndarray, what: str, flags: str) -> dict[str, Any]:
    message = f"{len(rows):,} {'clip' if len(rows) == 1 else 'clips'} {what}"
    return {"kind": kind, "source": source.name, "message": message, "flag": flags, "ids": source.ids(rows)}


def _findings(source: LoadedSplits) -> Iterator[dict[str, Any]]:
    """Point out the kept clips that deserve a look."""
    clips, config, kept = source.clips, source.config, source.selection.kept
    if not len(kept):  # in preference training, a source that gave no pair
        return

    mismatch = f"where Whisper hears over {_WORD_ERRORS:.0%} other words"
    for kind, column, limit, what in (
        ("clipping", "clipping", _CLIPPED, f"with over {_CLIPPED:.1%} of the samples at full scale"),
        ("silence", "silence", _SILENT, f"over {_SILENT:.0%} silent"),
        ("transcript_mismatch", "word_error_rate", _WORD_ERRORS, mismatch),
    ):
        values = numbers(clips, column)[kept]
        worst = np.flatnonzero(values > limit)
        worst = worst[np.argsort(-values[worst], kind="stable")]
        finding = _finding(source, kind, kept[worst], what, f"{flag('data', 'max_' + column)} {limit:g} drops them")
        yield finding | {"values": values[worst].astype(float).round(4).tolist()}

    if config.check_quality:
        yield from _quality_findings(source)

    # The usual rate depends on the script, so each source is compared with itself.
    rates = (lengths(clips, "text_tokens") / np.maximum(numbers(clips, "seconds"), 1e-6))[kept]
    usual = float(np.median(rates))
    low, high = usual / _RATE_FACTOR, usual * _RATE_FACTOR
    what = f"far from the usual {usual:.1f} text tokens per second, so the transcript may be wrong"
    flags = f"--data.min-tokens-per-second {low:.4g} --data.max-tokens-per-second {high:.4g} drops them"
    yield _finding(source, "speaking_rate", kept[(rates < low) | (rates > high)], what, flags)

    tagged = kept[lengths(clips, "unknown_tags")[kept] > 0]
    tags = collections.Counter(pc.list_flatten(clips["unknown_tags"].take(tagged)).to_pylist())
    what = f"with tags that the model reads as plain text, such as {first_few([tag for tag, _ in tags.most_common(3)])}"
    what += "; --data.new-tags trains them"
    finding = _finding(source, "unknown_tags", tagged, what, "--data.drop-unknown-tags drops them")
    yield finding | {"tags": dict(tags.most_common())}
    yield _digits_finding(source)

    if has_own_split(clips, kept):
        use = "held out, in place of a fraction" if config.validation_fraction else "trained on"
        rows = kept[marked(clips, "split", "validation")[kept]]
        what = f"marked for validation by the corpus, and {use}"
        yield _finding(source, "own_split", rows, what, "--data.validation-fraction 0 or above decides")
    if config.instruct is not None:
        rows = kept[clips["instruct"].is_valid().to_numpy()[kept]]
        yield _finding(
            source, "own_instruction", rows, "with an instruction in the corpus", "it wins over --data.instruct"
        )
    if config.speaker_template:
        rows = kept[marked(clips, "speaker", "")[kept]]
        yield _finding(source, "no_speaker", rows, "with no speaker", "--data.speaker-template skips them")


def _quality_findings(source: LoadedSplits) -> Iterator[dict[str, Any]]:
    """List the kept clips that sound poor, the worst first, and say whether that is so of the whole source."""
    clips, kept = source.clips, source.selection.kept
    for reason, least, what, effect in (
        ("noisy", HARD["noisy"].usual, "with music or noise", "learn that too"),
        ("narrow_band", _MUFFLED_HERTZ, f"with no sound above {_MUFFLED_HERTZ // 1000} kHz", "sound muffled"),
    ):
        limit, values = HARD[reason], numbers(clips, HARD[reason].column)
        if limit.level(clips) < least:
            what, remedy = (
                f"{what}, like most of this source, so the voice may {effect}",
                "better recordings would help",
            )
        else:
            least, remedy = min(least, limit.value(clips)), "by default the flow does not train on them"
        rows = kept[values[kept] < least]
        rows = rows[np.argsort(values[rows], kind="stable")]
        yield _finding(source, reason, rows, what, remedy) | {"values": values[rows].astype(float).round(2).tolist()}


def _digits_finding(source: LoadedSplits) -> dict[str, Any]:
    kept, language = source.selection.kept, source.prepared.manifest.get("language", AS_TYPED)
    texts = spoken_texts(source.clips.select(["spoken", "text"]).take(kept))
    places = np.flatnonzero(pc.match_substring_regex(texts, r"\p{Nd}")).tolist()
    rows = kept[[place for place in places if has_digits(texts[place].as_py())]]
    what, advice = f"with digits that no rule of the language {language} reads", "write them in words"
    if language == AS_TYPED:
        what, advice = "with digits as typed", "--data.spell-numbers on the recordings writes them out"
    elif language is None:
        what, advice = "with digits, in a language that is not clear", "--data.language names it"
    return _finding(source, "digits", rows, what, advice)


def _leakage(sources: Sequence[LoadedSplits]) -> Iterator[dict[str, Any]]:
    for kind, column, what in ("audio_leakage", "sound_hash", "audio"), ("text_leakage", "text_hash", "text"):
        trained = pa.concat_arrays([s.clips[column].take(s.selection.train).combine_chunks() for s in sources])
        for source, split in itertools.product(sources, ("validation", "test")):
            rows = getattr(source.selection, split)
            seen = pc.is_in(source.clips[column].take(rows), trained, skip_nulls=True).to_numpy()
            effect = "so the verdict leaves them out" if split == "test" else "which flatters the validation loss"
            message = f"in {split} whose {what} is also trained on, {effect}"
            yield _finding(source, kind, rows[seen], message, f"remove one copy, or change --data.{split}-fraction")


def _speakers(sources: Sequence[LoadedSplits]) -> dict[str, Any]:
    kept = pa.concat_tables(s.clips.select(["speaker", "seconds"]).take(s.selection.kept) for s in sources)
    totals = kept.group_by("speaker", use_threads=False).aggregate([("seconds", "sum"), ("seconds", "count")])
    return {
        row["speaker"]: {"clips": row["seconds_count"], "hours": round(row["seconds_sum"] / 3600, 6)}
        for row in totals.sort_by([("seconds_sum", "descending")]).to_pylist()
    }


def _histogram(values: np.ndarray, edges: Sequence[float]) -> dict[str, Any]:
    """Count the values by bin: `counts[i]` lie from `edges[i]` up to the next edge; the last bin has no end."""
    return {"edges": list(edges), "counts": np.histogram(values, [*edges, np.inf])[0].tolist()}


def _format_hours(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    return f"{hours * 60:.1f} min" if hours * 60 >= 1 else f"{hours * 3600:.1f} s"
