"""Models side by side on the same examples: their speech, their scores, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunebook.audio.metrics import ClipScore, aggregate
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import BASE, REAL, EvalContext, EvalModel, GeneratedAudio
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.verdict import decide_verdict
from tunebook.report import Verdict

_MOSTLY_WRONG = 0.5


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

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(example.source for example in self.examples))

    def clips(self, model: str, source: str | None = None) -> list[ClipScore]:
        pairs = zip(self.examples, self.scores[model], strict=True)
        return [score for example, score in pairs if score and source in (None, example.source)]

    def verdict(self, model: str) -> Verdict:
        """Decide over all sources, and name any that got worse, as an old language may when a new one is learned."""
        if BASE not in self.scores:
            return Verdict("not measured", "there is no base to compare with; give one with --base")
        if self.seen:
            return Verdict("not measured", f"a model has trained or validated on {self.seen:,} of these clips")
        overall = decide_verdict(self.clips(model), self.clips(BASE))
        outcome, reason = overall.outcome, overall.reason
        if outcome != "worse" and len(sources := self.sources) > 1:
            verdicts = {
                name: decide_verdict(self.clips(model, name), self.clips(BASE, name), len(sources)) for name in sources
            }
            if worse := [name for name, verdict in verdicts.items() if verdict.outcome == "worse"]:
                reason += f"; but it is worse on {', '.join(worse)}"
        if (aggregate(self.clips(model), "error_rate") or 0) > _MOSTLY_WRONG:  # silence, say, beats endless babble
            if REAL in self.scores and (aggregate(self.clips(REAL), "error_rate") or 0) > _MOSTLY_WRONG:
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
