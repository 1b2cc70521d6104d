"""Evaluating the runs of `voice`. Every model speaks in the stored voice, as the export will."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tunebook import report
from tunebook.audio.metrics import ClipScore, aggregate
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import VOICES
from tunebook.models.cosyvoice3.evaluation.candidates import choose_candidate
from tunebook.models.cosyvoice3.evaluation.comparison import FOLDER, Comparison, compare, write_results
from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalModel
from tunebook.models.cosyvoice3.evaluation.run_models import RunEvaluator
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.verdict import CRITERIA
from tunebook.models.cosyvoice3.export.choice import Choice, describe_networks
from tunebook.models.cosyvoice3.export.sources import ExportSource
from tunebook.models.cosyvoice3.export.voices import collect_voices
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.report import Verdict
from tunebook.training.checkpoints import Checkpoint, list_checkpoints

ZERO_SHOT = "base-zero-shot"
_OUTCOMES = "worse", "not distinguishable", "better", "not measured"


class VoiceEvaluator(RunEvaluator):
    """Chooses among the trained networks on the validation clips, and judges the choice on the test clips."""

    def __init__(self, config: CosyVoice3Config, sources: Sequence[ExportSource], device: torch.device) -> None:
        base, name = sources[0].base, str(sources[0].config.export.voice_name)
        super().__init__(config, base, sources[0].run, device)
        self._sources = {source.module: source for source in sources}
        speaker = self.base.load()
        speaker.voices = read_voices(base.root / VOICES) | collect_voices(sources, base, None)
        self.voice = speaker.voice(name)
        self._bases = [self.base]
        if self.voice.tokens:
            self._bases.append(replace(self.base, name=ZERO_SHOT, voice=speaker.voice(name, reference=True)))

    def choose(self, choice: Choice, scorer: SpeechScorer) -> Choice:
        """Have each combination of base and tuned networks speak the validation clips, and keep the best."""
        limit = self.config.evaluation.validation_clips
        if not (examples := self.draw_examples(lambda source: source.selection.validation, limit)):
            return replace(choice, reason="there are no validation clips")
        context, languages = self.context(self.output / FOLDER / "validation"), scorer.languages(examples)
        sizes = range(len(self._sources) + 1)
        networks = {_name(some): some for size in sizes for some in itertools.combinations(self._sources, size)}
        speech = {name: context.speak(self._candidate(some), examples) for name, some in networks.items()}
        similarity = {name: context.similarities(name, examples, speech[name]) for name in networks}
        scores: dict[str, list[ClipScore]] = {}

        @functools.cache
        def score(name: str) -> list[ClipScore]:
            scores[name] = list(filter(None, scorer.score(context, name, examples, languages, speech[name])))
            return scores[name]

        winner = choose_candidate(similarity, score)
        candidates = {
            name: {metric: aggregate(scores.get(name, []), metric) for metric in CRITERIA}
            | {"similarity": float(np.mean(similarity[name]))}
            for name in networks
        }
        chosen = networks[winner]
        reason = "no tuned network did better than the base"
        if chosen:
            reason = f"{describe_networks(chosen)} did best, by similarity to the speaker and by errors"
        reason = f"on {len(examples):,} validation {'clips' if examples[1:] else 'clip'}, {reason}"
        found = replace(choice, by="speech", reason=reason, clips=len(examples), candidates=candidates)
        return replace(found, chosen=chosen, kept=chosen)

    def judge(self, choice: Choice, scorer: SpeechScorer, every_checkpoint: bool = False) -> tuple[Comparison, Verdict]:
        """Score the chosen networks on the test clips; if none was chosen, all that were trained.

        The base speaks in the stored voice and zero-shot, and the verdict is against the way that leaves the tuned
        model least ahead. So no difference in prompting can pass for a gain."""
        examples, judged = self.judged_examples(), self._judged(choice)
        models = [*self._bases, judged, *(self._checkpoint_models() if every_checkpoint else ())]
        result = compare(self.context(self.output / FOLDER), models, examples, scorer)

        def lead(against: Comparison) -> tuple[int, float]:
            similarity = aggregate(against.clips(against.base), "similarity") or 0
            return _OUTCOMES.index(against.verdict(judged.name).outcome), -similarity

        result = min((replace(result, base=base.name) for base in self._bases), key=lead)
        verdict = self.verdict_on(result, judged.name)
        if verdict.outcome == "better" and not choice.chosen:
            verdict = Verdict("not distinguishable", f"{verdict.reason}, but the validation clips did not agree")
        return result, verdict

    def sample(self, choice: Choice) -> Comparison:
        """Make only the audio examples."""
        models = [*self._bases, self._judged(choice)]
        return compare(self.context(self.output / FOLDER), models, self.sample_examples(), None)

    def write(self, choice: Choice, result: Comparison, verdict: Verdict) -> None:
        """Write the scores and the judgement, with what the export holds and why."""
        tuned = choice.chosen or list(self._sources)
        notes = [f"The networks were chosen by their {choice.by}: {choice.reason}."]
        notes.append(f"{_name(tuned)} is {describe_networks(tuned)}. {BASE} has only the stored voice.")
        if ZERO_SHOT in result.generations:
            notes.append(f"{ZERO_SHOT} also continues the voice's clip, as with --reference.")
        if result.scores and len(self._bases) > 1:
            notes.append(f"The verdict is against {result.base}, which was the harder to beat.")
        notes += self.test_notes(_name(tuned)) if result.scores else self.sample_notes
        verdict = Verdict(verdict.outcome, f"{verdict.reason}; {choice.content}")
        write_results(self.output, result, _name(tuned), verdict, notes, more_tables=_choice_tables(choice))

    def _candidate(self, networks: Sequence[str]) -> EvalModel:
        sources = [self._sources[network] for network in networks]
        trained = [(source.checkpoints[0], source.config) for source in sources]
        return self.tuned_model(_name(networks), trained) if trained else self.base

    def _judged(self, choice: Choice) -> EvalModel:
        return self._candidate(choice.chosen or list(self._sources))

    def _checkpoint_models(self) -> list[EvalModel]:
        return [
            self.tuned_model(f"{network}-{path.name}", [(Checkpoint.open(path), source.config)])
            for network, source in self._sources.items()
            for path in list_checkpoints(source.run).values()
        ]


def check_prompt(config: CosyVoice3Config) -> None:
    """Refuse a way of prompting that nothing would use. mixed is what the verdict on a voice does anyway."""
    settings = config.evaluation
    if settings.prompt == "vector" and settings.at_validation == "none":
        raise UserError(
            "--evaluation.prompt vector has no effect, as a voice is judged in its stored voice. For another prompt, "
            "give its export to `tunebook cosyvoice3 evaluate --model.path`."
        )


def _name(networks: Sequence[str]) -> str:
    return "+".join(networks) or BASE


def _choice_tables(choice: Choice) -> list[report.ScoreTable]:
    columns = {
        "error_rate": report.Column("Error rate", "percent"),
        "failure_rate": report.Column("Runaway or cut off", "percent"),
        "similarity": report.Column("Similarity"),
    }
    rows = [
        report.ScoreRow(
            name + " (chosen)" * (name == _name(choice.chosen)),
            [None if value is None else report.Score(value) for value in map(scores.get, columns)],
        )
        for name, scores in choice.candidates.items()
    ]
    title, note = f"Candidates: {choice.clips:,} validation clips", "One that could not win was not transcribed."
    return [report.ScoreTable(title, list(columns.values()), rows, note)] if rows else []
