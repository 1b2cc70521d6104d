"""A comparison as scores.json, as the judgement that report.html shows, and as a table on screen."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook import report
from tunebook.audio.metrics.error_rate import counts_characters
from tunebook.audio.metrics.scores import METRICS
from tunebook.audio.metrics.verdict import CRITERIA, Verdict, change, estimate
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.constants import VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.evaluation.comparison import Comparison
from tunebook.models.cosyvoice3.evaluation.generate import BASE, REAL, load
from tunebook.utils.console import log_info
from tunebook.utils.files import write_json

FORMAT = 1
FOLDER, SCORES = "evaluation", "scores.json"


def publish(
    output: Path,
    result: Comparison,
    judged: str,
    verdict: Verdict,
    notes: Sequence[str] = (),
    step: int | None = None,
    seed_tts: bool = False,
) -> None:
    """`judged` is the system that the verdict is about. With `seed_tts`, the tables have that way of counting too."""
    summaries = {source: _summary(result, source) for source in (None, *result.sources)} if result.scores else {}
    shown = summaries if len(result.sources) > 1 else list(summaries)[1:]
    tables = [_table(result, source, summaries[source], seed_tts) for source in shown]
    notes = [*notes, *_method(result)]
    write_json(output / FOLDER / SCORES, _document(result, summaries, judged, verdict))
    judgement = report.Judgement(report.Verdict(*verdict), tables, _examples(result, judged), notes=notes, step=step)
    report.write_judgement(output, judgement)
    for table in tables:
        log_info(_as_text(table))
    log_info(f"The speech{' and every score are' if tables else ' is'} in {output / FOLDER}")
    log_info(judgement.verdict.sentence)


def _summary(result: Comparison, source: str | None) -> dict[str, Any]:
    systems: dict[str, Any] = {}
    comparisons = len(result.sources) if source else 1
    for name in result.scores:
        clips = result.clips(name, source)
        systems[name] = {"clips": len(clips)} | {m: (e := estimate(clips, m)) and e._asdict() for m in METRICS}
        if name not in (BASE, REAL) and BASE in result.scores:
            changes = {metric: change(clips, result.clips(BASE, source), metric, comparisons) for metric in CRITERIA}
            systems[name]["change"] = {metric: found and found._asdict() for metric, found in changes.items()}
    return systems


def _document(result: Comparison, summaries: dict[Any, Any], judged: str, verdict: Verdict) -> dict[str, Any]:
    stage = result.stage

    def takes(index: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, renderings in result.renderings.items():
            if rendering := renderings[index]:
                path = rendering.audio and rendering.audio.path
                take = {"audio": path if name == REAL else path and os.path.relpath(path, stage.root)}
                score = result.scores[name][index] if result.scores else None
                yield name, take | {"seconds": rendering.seconds} | (dataclasses.asdict(score) if score else {})

    compared = [name for name in result.identities if name != BASE and BASE in result.scores]
    return {
        "format": FORMAT,
        "settings": {field.name: getattr(stage.config, field.name) for field in dataclasses.fields(ScoringConfig)}
        | {"sampling": dict(stage.sampling)},
        "identities": result.identities,
        "verdict": {"system": judged, **verdict._asdict()},
        "verdicts": {name: result.verdict(name)._asdict() for name in compared},
        "systems": summaries.get(None, {}),
        "sources": {source: summary for source, summary in summaries.items() if source},
        "clips": [
            {"id": trial.id, "source": trial.source, "text": trial.text, "prompt": trial.prompt and trial.prompt.id}
            | {"language": result.languages[index] if result.languages else None, "systems": dict(takes(index))}
            for index, trial in enumerate(result.trials)
        ],
    }


def _table(result: Comparison, source: str | None, summary: dict[str, Any], seed_tts: bool) -> report.ScoreTable:
    pairs = zip(result.trials, result.languages, strict=True)
    languages = sorted({language for trial, language in pairs if source in (None, trial.source)})
    rate = "/".join(sorted({"CER" if counts_characters(language) else "WER" for language in languages}))
    columns = {
        "error_rate": report.Column(rate, "percent"),
        **({"seed_tts_error_rate": report.Column(f"Seed-TTS {rate}, in %")} if seed_tts else {}),
        "failure_rate": report.Column("Runaway or cut off", "percent"),
        "similarity": report.Column("Similarity"),
        "runaway_rate": report.Column("Runaway", "percent"),
        "cut_off_rate": report.Column("Cut off", "percent"),
    }

    def row(label: str, found: dict[str, Any]) -> report.ScoreRow:
        def score(metric: str) -> report.Score | None:
            if not found.get(metric):
                return None
            scale = 100 if metric == "seed_tts_error_rate" else 1
            value, low, high = (part and part * scale for part in found[metric].values())
            # Where all clips are alike the bootstrap has no spread, which would read as certainty.
            return report.Score(value) if low == high else report.Score(value, low, high)

        return report.ScoreRow(label, list(map(score, columns)))

    count = max(found["clips"] for found in summary.values())
    rows = [row(n if f["clips"] == count else f"{n} ({f['clips']:,} clips)", f) for n, f in summary.items()]
    rows += [row(f"{name} minus base", found["change"]) for name, found in summary.items() if "change" in found]
    title = f"{source or 'All sources'}: {count:,} {'clip' if count == 1 else 'clips'} ({', '.join(languages)})"
    return report.ScoreTable(title, list(columns.values()), rows)


def _as_text(table: report.ScoreTable) -> str:
    lines = [["", *(column.name for column in table.columns)]]
    for row in table.rows:
        cells = (column.cell(score) for column, score in zip(table.columns, row.scores, strict=True))
        lines.append([row.label, *(f"{value} ({interval})" if interval else value for value, interval in cells)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join([table.title, *("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])


def _examples(result: Comparison, judged: str) -> list[report.Example]:
    """The first trials, whose order is arbitrary, so the page shows neither the best nor the worst."""

    def take(name: str, index: int) -> report.Take:
        rendering = result.renderings[name][index]
        if not rendering or not rendering.audio:
            return report.Take(name, note="No speech came out." if rendering else "There is no recording.")
        audio, heard, note = load(rendering.audio), "", ""
        if result.scores and (score := result.scores[name][index]):
            faults = ", runaway" * score.runaway + ", cut off" * score.cut_off
            heard, note = (
                score.heard,
                f"Errors {score.errors} of {score.units}, similarity {score.similarity:.2f}{faults}",
            )
        return report.Take.of_audio(name, audio.mono(), audio.rate, heard, note)

    names = [name for name in (BASE, judged, REAL) if name in result.renderings]
    return [
        report.Example(trial.id, trial.text, [take(name, index) for name in names], trial.source)
        for index, trial in enumerate(result.trials[: result.stage.config.samples])
    ]


def _method(result: Comparison) -> Iterator[str]:
    stage, prompts = result.stage, [trial.prompt for trial in result.trials if trial.prompt]
    if not prompts:
        yield "Every model spoke in the same stored voice."
    elif stage.config.prompt == "vector":
        yield "Every model got only the speaker vector of another clip of the speaker."
    else:
        if stage.config.prompt == "mixed":
            yield "The base continued another clip of the speaker (zero-shot); the others got only its speaker vector."
        else:
            yield (
                "Every model continued the same other clip of the speaker (zero-shot). A trained voice speaks without "
                "a clip: --evaluation.prompt mixed compares that with the base's zero-shot."
            )
        if bare := sum(not prompt.audio for prompt in prompts):
            yield f"For {bare:,} clips no prompt's audio could be read, so its stored speaker vector stood in."
    if stage.sampling:
        yield f"Every model sampled with {', '.join(f'{name} {value}' for name, value in stage.sampling.items())}."
    if not (stage.folder.root / VOCODER_WEIGHTS).is_file():
        yield f"The model has no {VOCODER_WEIGHTS}, so Griffin-Lim made the sound."
    if result.scores:
        yield (
            f"Errors are counted in what {stage.config.whisper_model} heard. Similarity is the cosine between the "
            "speaker vectors of the speech and of the voice that was asked for. Ranges are 95% bootstrap intervals."
        )
    if BASE in result.scores:
        yield (
            'The ranges of a "minus base" row are paired, and hold together with 95%. '
            "A score differs clearly where its range leaves out 0."
        )
