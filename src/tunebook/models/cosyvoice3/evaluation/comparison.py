"""Systems side by side on the same trials: their speech, their scores, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunebook.audio.metrics.scores import ClipScore, total
from tunebook.audio.metrics.verdict import Verdict, judge
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import BASE, REAL, EvalContext, EvalModel, GeneratedAudio
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer

_MOSTLY_WRONG = 0.5


@dataclass
class Comparison:
    """Each list has an entry for each trial. Only the real recordings have gaps."""

    stage: EvalContext
    trials: Sequence[EvalExample]
    identities: dict[str, str]
    renderings: dict[str, Sequence[GeneratedAudio | None]] = field(default_factory=dict)
    languages: Sequence[str] = ()
    scores: dict[str, Sequence[ClipScore | None]] = field(default_factory=dict)
    """Empty if nobody has listened."""
    seen: int = 0
    """How many of the trials a system has trained or validated on."""

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(trial.source for trial in self.trials))

    def clips(self, system: str, source: str | None = None) -> list[ClipScore]:
        pairs = zip(self.trials, self.scores[system], strict=True)
        return [score for trial, score in pairs if score and source in (None, trial.source)]

    def verdict(self, system: str) -> Verdict:
        """Over all sources. It also names one that got worse, as an old language does when a new one is learned."""
        if BASE not in self.scores:
            return Verdict("not measured", "there is no base to compare with; give one with --base")
        if self.seen:
            return Verdict("not measured", f"a model has trained or validated on {self.seen:,} of these clips")
        outcome, reason = judge(self.clips(system), self.clips(BASE))
        if outcome != "worse" and len(sources := self.sources) > 1:
            verdicts = {name: judge(self.clips(system, name), self.clips(BASE, name), len(sources)) for name in sources}
            if harmed := [name for name, verdict in verdicts.items() if verdict.outcome == "worse"]:
                reason += f"; but it is worse on {', '.join(harmed)}"
        if (total(self.clips(system), "error_rate") or 0) > _MOSTLY_WRONG:  # silence, say, beats endless babble
            deaf = REAL in self.scores and (total(self.clips(REAL), "error_rate") or 0) > _MOSTLY_WRONG
            if deaf:
                reason += "; Whisper gets most words wrong in the real recordings too, so the error rate says little"
            elif outcome == "better":
                reason += "; its speech is still mostly not understood"
        return Verdict(outcome, reason)


def compare(
    stage: EvalContext,
    systems: Sequence[EvalModel],
    trials: Sequence[EvalExample],
    listener: SpeechScorer | None,
    real: bool = True,
) -> Comparison:
    """One system is in memory at a time. Without a `listener`, they only speak."""
    result = Comparison(stage, trials, {system.name: system.identity for system in systems})
    if listener:
        result.languages = listener.languages(trials)
    if real and any(trial.real for trial in trials):
        result.renderings[REAL] = list(map(stage.recording, trials))
    for system in systems:
        result.renderings[system.name] = stage.speak(system, trials)
    if listener:
        for name, renderings in result.renderings.items():
            result.scores[name] = listener.score(stage, name, trials, result.languages, renderings)
    return result
