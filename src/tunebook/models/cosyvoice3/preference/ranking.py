"""From a text's scored readings to its pair, and the report on them all."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunebook.audio.metrics.scores import ClipScore, shown, total
from tunebook.config.values import to_mapping
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.commands.pairs import PairsSettings
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.filters import advice, examples
from tunebook.models.cosyvoice3.preference.candidates import Candidate, Text

FORMAT = 1
REPORT = "pairs_report.json"
NO_GOOD = "no_good_candidate"
_TOTALS = "error_rate", "similarity", "failure_rate"
_EXAMPLES = 3


@dataclass(frozen=True)
class Choice:
    candidates: Sequence[Candidate]
    chosen: int | None = None
    """None for the recording, and where there is no pair."""
    rejected: int | None = None
    problem: str | None = None
    best: int | None = None
    """The best of the good readings, with or without a pair."""

    def columns(self) -> dict[str, Any]:
        """Its row of `PAIR_SCHEMA`."""
        if self.rejected is None:
            return {"problem": self.problem}
        rejected = self.candidates[self.rejected]
        chosen = None if self.chosen is None else self.candidates[self.chosen].tokens
        return {"chosen_tokens": chosen, "rejected_tokens": rejected.tokens, "unfinished": rejected.unfinished}


def choose(candidates: Sequence[Candidate], settings: PairsSettings) -> Choice:
    """The best reading, and the worst of those that are clearly worse than it."""
    scores = {number: candidate.score for number, candidate in enumerate(candidates) if len(candidate.tokens)}
    chosen = None
    if settings.chosen == "best":
        good = [n for n, s in scores.items() if not _failed(s) and s.errors <= settings.max_error_rate * s.units]
        if not good:
            return Choice(candidates, problem=NO_GOOD)
        chosen = min(good, key=lambda number: _badness(scores[number]))

    def is_worse(score: ClipScore) -> bool:
        if chosen is None:
            return _failed(score) or score.errors >= settings.min_error_gap
        more_errors, less_like = score.errors - scores[chosen].errors, scores[chosen].similarity - score.similarity
        unlike = more_errors >= 0 and less_like >= settings.min_similarity_gap
        return _failed(score) or more_errors >= settings.min_error_gap or unlike

    if not (worse := [number for number, score in scores.items() if is_worse(score)]):
        return Choice(candidates, problem="no_clear_difference", best=chosen)
    return Choice(candidates, chosen, max(worse, key=lambda number: _badness(scores[number])), best=chosen)


def describe(texts: Sequence[Text], choices: Sequence[Choice], settings: PairsSettings, whisper: str) -> dict[str, Any]:
    """The content of pairs_report.json."""
    groups = {"all": [candidate.score for choice in choices for candidate in choice.candidates]}
    for role in "chosen", "rejected":
        groups[role] = [c.candidates[number].score for c in choices if (number := getattr(c, role)) is not None]
    unpaired = collections.defaultdict(list)
    for text, choice in zip(texts, choices, strict=True):
        if choice.problem:
            unpaired[choice.problem].append(text.trial.id)
    return {
        "format": FORMAT,
        "settings": to_mapping(settings),
        "whisper_model": whisper,
        "pairs": len(groups["rejected"]),
        "unpaired": dict(unpaired),
        "readings": {
            name: {"count": len(scores)} | {metric: total(scores, metric) for metric in _TOTALS}
            for name, scores in groups.items()
            if scores
        },
        "texts": [
            {"id": text.trial.id, "source": text.trial.source, "text": text.trial.text}
            | {"chosen": choice.chosen, "rejected": choice.rejected, "problem": choice.problem}
            | {"candidates": [dataclasses.asdict(candidate.score) for candidate in choice.candidates]}
            for text, choice in zip(texts, choices, strict=True)
        ],
    }


def summarize(report: dict[str, Any]) -> str:
    """Refuses a report with no pair at all."""
    lines = [f"{report['pairs']:,} of {len(report['texts']):,} texts gave a pair"]
    for reason, ids in report["unpaired"].items():
        lines.append(f"  {len(ids):,} {reason} ({advice(reason, SpeechDataConfig())}): {examples(ids)}")
    for name, totals in report["readings"].items():
        errors, similarity, failures = (shown(metric, totals[metric] or 0) for metric in _TOTALS)
        lines.append(
            f"  {name}: {totals['count']:,} readings, error rate {errors}, similarity {similarity}, "
            f"runaway or cut off {failures}"
        )
    if not report["pairs"]:
        # No report is written then, and a wrong language or a deaf Whisper shows only in what was heard.
        for text in report["texts"][:_EXAMPLES]:
            nearest = min(text["candidates"], key=lambda score: score["errors"])
            lines.append(f"  {text['text'][:120]!r} was at best heard as {nearest['heard'][:120]!r}")
        raise UserError("\n".join([*lines, "The readings are kept, so other limits cost no sampling."]))
    return "\n".join(lines)


def _failed(score: ClipScore) -> bool:
    return score.runaway or score.cut_off


def _badness(score: ClipScore) -> tuple[bool, int, float]:
    """Likeness only breaks ties: a voice that cannot be understood is of no use."""
    return _failed(score), score.errors, -score.similarity
