"""Models side by side on the same examples, and the results: scores.json, the judgement, and a table on screen."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook import report
from tunebook.audio.metrics import METRICS, ClipScore, aggregate, counts_characters
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.constants import VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import (
    BASE,
    REAL,
    EvalContext,
    EvalModel,
    GeneratedAudio,
    load_audio,
)
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.verdict import (
    CRITERIA,
    MOSTLY_WRONG,
    decide_verdict,
    estimate_change,
    estimate_metric,
)
from tunebook.report import Verdict
from tunebook.report.judgement import to_json
from tunebook.utils.console import log_info
from tunebook.utils.files import write_json

FORMAT = 1
FOLDER, SCORES = "evaluation", "scores.json"


@dataclass
class Comparison:
    """The results of all models. Each list has an entry for each example; only the real recordings have gaps."""

    context: EvalContext
    examples: Sequence[EvalExample]
    identities: dict[str, str]
    generations: dict[str, Sequence[GeneratedAudio | None]] = field(default_factory=dict)
    languages: Sequence[str] = ()
    scores: dict[str, Sequence[ClipScore | None]] = field(default_factory=dict)
    """Empty if the speech was not scored."""
    seen: int = 0
    """How many of the examples a model has trained or validated on."""
    base: str = BASE
    """The model that the others are compared with."""

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(example.source for example in self.examples))

    def clips(self, model: str, source: str | None = None) -> list[ClipScore]:
        pairs = zip(self.examples, self.scores[model], strict=True)
        return [score for example, score in pairs if score and source in (None, example.source)]

    def verdict(self, model: str) -> Verdict:
        """Decide over all sources, and name any that got worse, as an old language may when a new one is learned."""
        if self.base not in self.scores:
            return Verdict("not measured", "there is no base to compare with; give one with --base")
        if self.seen:
            return Verdict("not measured", f"a model has trained or validated on {self.seen:,} of these clips")
        overall = decide_verdict(self.clips(model), self.clips(self.base))
        outcome, reason = overall.outcome, overall.reason
        if outcome != "worse" and len(sources := self.sources) > 1:
            verdicts = {
                name: decide_verdict(self.clips(model, name), self.clips(self.base, name), len(sources))
                for name in sources
            }
            if worse := [name for name, verdict in verdicts.items() if verdict.outcome == "worse"]:
                reason += f"; but it is worse on {', '.join(worse)}"
        if (aggregate(self.clips(model), "error_rate") or 0) > MOSTLY_WRONG:  # silence, say, beats endless babble
            if REAL in self.scores and (aggregate(self.clips(REAL), "error_rate") or 0) > MOSTLY_WRONG:
                reason += "; Whisper gets most words wrong in the real recordings too, so the error rate says little"
            elif outcome == "better":
                reason += "; its speech is still mostly not understood"
        return Verdict(outcome, reason)


def compare(
    context: EvalContext,
    models: Sequence[EvalModel],
    examples: Sequence[EvalExample],
    scorer: SpeechScorer | None,
    real: bool = True,
) -> Comparison:
    """Synthesize the examples with each model, one in memory at a time. Score the speech if there is a `scorer`."""
    result = Comparison(context, examples, {model.name: model.identity for model in models})
    if scorer:
        result.languages = scorer.languages(examples)
    if real and any(example.real for example in examples):
        result.generations[REAL] = list(map(context.recording, examples))
    for model in models:
        result.generations[model.name] = context.speak(model, examples)
    if scorer:
        for name, generations in result.generations.items():
            result.scores[name] = scorer.score(context, name, examples, result.languages, generations)
    return result


def write_results(
    output: Path,
    result: Comparison,
    judged: str,
    verdict: Verdict,
    notes: Sequence[str] = (),
    step: int | None = None,
    seed_tts: bool = False,
    more_tables: Sequence[report.ScoreTable] = (),
) -> None:
    """Write scores.json and judgement.json, and print the tables. The verdict is about the model `judged`. With
    `seed_tts`, the tables also have that benchmark's error rate."""
    summaries = {source: _summarize(result, source) for source in (None, *result.sources)} if result.scores else {}
    shown = summaries if len(result.sources) > 1 else list(summaries)[1:]
    tables = [_score_table(result, source, summaries[source], seed_tts) for source in shown] + [*more_tables]
    notes = [*notes, *_describe_method(result)]
    write_json(output / FOLDER / SCORES, to_json(_scores_json(result, summaries, judged, verdict)))
    judgement = report.Judgement(verdict, tables, _examples(result, judged), notes=notes, step=step)
    report.write_judgement(output, judgement)
    for table in tables:
        log_info(_format_table(table))
    log_info(f"The speech{' and every score are' if tables else ' is'} in {output / FOLDER}")
    log_info(judgement.verdict.sentence)


def _summarize(result: Comparison, source: str | None) -> dict[str, Any]:
    """Estimate each model's metrics, and their change from the base, on one source or on all."""
    models: dict[str, Any] = {}
    comparisons = len(result.sources) if source else 1
    for name in result.scores:
        clips = result.clips(name, source)
        models[name] = {"clips": len(clips)} | {metric: estimate_metric(clips, metric) for metric in METRICS}
        if name not in (result.base, REAL) and result.base in result.scores:
            base = result.clips(result.base, source)
            models[name]["change"] = {metric: estimate_change(clips, base, metric, comparisons) for metric in CRITERIA}
    return models


def _scores_json(result: Comparison, summaries: dict[Any, Any], judged: str, verdict: Verdict) -> dict[str, Any]:
    context = result.context

    def entries(index: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, generations in result.generations.items():
            if generation := generations[index]:
                path = generation.audio and generation.audio.path
                entry = {"audio": path if name == REAL else path and os.path.relpath(path, context.root)}
                score = result.scores[name][index] if result.scores else None
                yield name, entry | {"seconds": generation.seconds} | (score.to_json() if score else {})

    compared = [name for name in result.identities if name != result.base and result.base in result.scores]
    return {
        "format": FORMAT,
        "settings": {field.name: getattr(context.config, field.name) for field in dataclasses.fields(ScoringConfig)}
        | {"sampling": context.sampling},
        "identities": result.identities,
        "base": result.base,
        "verdict": {"system": judged, **vars(verdict)},
        "verdicts": {name: result.verdict(name) for name in compared},
        "systems": summaries.get(None, {}),
        "sources": {source: summary for source, summary in summaries.items() if source},
        "clips": [
            {
                "id": example.id,
                "source": example.source,
                "text": example.text,
                "prompt": example.prompt and example.prompt.id,
                "language": result.languages[index] if result.languages else None,
                "systems": dict(entries(index)),
            }
            for index, example in enumerate(result.examples)
        ],
    }


def _score_table(result: Comparison, source: str | None, summary: dict[str, Any], seed_tts: bool) -> report.ScoreTable:
    pairs = zip(result.examples, result.languages, strict=True)
    languages = sorted({language for example, language in pairs if source in (None, example.source)})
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
            if not (estimate := found.get(metric)):
                return None
            scale = 100 if metric == "seed_tts_error_rate" else 1
            value, low, high = (part and part * scale for part in dataclasses.astuple(estimate))
            # Where all clips are alike the bootstrap has no spread, which would read as certainty.
            return report.Score(value) if low == high else report.Score(value, low, high)

        return report.ScoreRow(label, list(map(score, columns)))

    count = max(found["clips"] for found in summary.values())
    rows = [row(n if f["clips"] == count else f"{n} ({f['clips']:,} clips)", f) for n, f in summary.items()]
    rows += [
        row(f"{name} minus {result.base}", found["change"]) for name, found in summary.items() if "change" in found
    ]
    title = f"{source or 'All sources'}: {count:,} {'clip' if count == 1 else 'clips'} ({', '.join(languages)})"
    return report.ScoreTable(title, list(columns.values()), rows)


def _format_table(table: report.ScoreTable) -> str:
    lines = table.as_text()
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join([table.title, *("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])


def _examples(result: Comparison, judged: str) -> list[report.Example]:
    """Make players for the first examples. Their order is arbitrary, so they are neither the best nor the worst."""

    def take(name: str, index: int) -> report.Take:
        generation = result.generations[name][index]
        if not generation or not generation.audio:
            return report.Take(name, note="No speech came out." if generation else "There is no recording.")
        audio, hypothesis, note = load_audio(generation.audio), "", ""
        if result.scores and (score := result.scores[name][index]):
            faults = ", runaway" * score.runaway + ", cut off" * score.cut_off
            hypothesis = score.hypothesis
            note = f"Errors {score.errors} of {score.units}, similarity {score.similarity:.2f}{faults}"
        return report.Take.of_audio(name, audio.mono(), audio.rate, hypothesis, note, synthetic=name != REAL)

    names = [name for name in (result.base, judged, REAL) if name in result.generations]
    return [
        report.Example(example.id, example.text, [take(name, index) for name in names], example.source)
        for index, example in enumerate(result.examples[: result.context.config.samples])
    ]


def _describe_method(result: Comparison) -> Iterator[str]:
    context, prompts = result.context, [example.prompt for example in result.examples if example.prompt]
    if not prompts:
        yield "Every model spoke in the same stored voice."
    elif context.config.prompt == "vector":
        yield "Every model got only the speaker vector of another clip of the speaker."
    else:
        if context.config.prompt == "mixed":
            yield "The base continued another clip of the speaker (zero-shot); the others got only its speaker vector."
        else:
            yield (
                "Every model continued the same other clip of the speaker (zero-shot). A trained voice speaks without "
                "a clip: --evaluation.prompt mixed compares that with the base's zero-shot."
            )
        if bare := sum(not prompt.audio for prompt in prompts):
            yield f"For {bare:,} clips no prompt's audio could be read, so its stored speaker vector stood in."
    if context.sampling:
        yield f"Every model sampled with {', '.join(f'{name} {value}' for name, value in context.sampling.items())}."
    if not (context.folder.root / VOCODER_WEIGHTS).is_file():
        yield f"The model has no {VOCODER_WEIGHTS}, so Griffin-Lim made the sound."
    if result.scores:
        yield (
            f"Errors are counted in the transcripts of {context.config.whisper_model}. Similarity is the cosine "
            "between the speaker vector of the speech and the mean of those of the speaker's other recordings in this "
            "test; without any, that of the voice that was asked for. "
            "Ranges are 95% bootstrap intervals."
        )
    if BASE in result.scores:
        yield (
            'The ranges of a "minus base" row are paired, and hold together with 95%. '
            "A score differs clearly where its range leaves out 0."
        )
