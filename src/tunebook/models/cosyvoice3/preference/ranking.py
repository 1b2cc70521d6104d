"""Choosing a pair from each text's scored readings, and reporting on all of them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunebook.audio.metrics import ClipScore, aggregate, format_metric
from tunebook.config.values import to_mapping
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.pairs import PairsSettings
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.preference.candidates import Candidate, PairText

FORMAT = 1
REPORT = "pairs_report.json"
NO_GOOD = "no_good_candidate"
_METRICS = "error_rate", "similarity", "failure_rate"
_EXAMPLES = 3


@dataclass(frozen=True)
class Choice:
    """A text's readings, and which of them make its pair."""

    candidates: Sequence[Candidate]
    chosen: int | None = None
    """None for the recording, and where there is no pair."""
    rejected: int | None = None
    problem: str | None = None
    best: int | None = None
    """The best of the good readings, with or without a pair."""

    def columns(self) -> dict[str, Any]:
        """Give the pair's row of `PAIR_SCHEMA`."""
        if self.rejected is None:
            return {"problem": self.problem}
        rejected = self.candidates[self.rejected]
        chosen = None if self.chosen is None else self.candidates[self.chosen].tokens
        return {"chosen_tokens": chosen, "rejected_tokens": rejected.tokens, "unfinished": rejected.unfinished}


def choose(candidates: Sequence[Candidate], settings: PairsSettings) -> Choice:
    """Choose the best reading, and the worst of those that are clearly worse than it."""
    scores = {number: candidate.score for number, candidate in enumerate(candidates) if len(candidate.tokens)}
    chosen = None
    if settings.chosen == "best":
        good = [n for n, s in scores.items() if not _has_failed(s) and s.errors <= settings.max_error_rate * s.units]
        if not good:
            return Choice(candidates, problem=NO_GOOD)
        chosen = min(good, key=lambda number: _rank_key(scores[number]))

    def is_worse(score: ClipScore) -> bool:
        if chosen is None:
            return _has_failed(score) or score.errors >= settings.min_error_gap
        more_errors, similarity_gap = score.errors - scores[chosen].errors, scores[chosen].similarity - score.similarity
        is_less_similar = more_errors >= 0 and similarity_gap >= settings.min_similarity_gap
        return _has_failed(score) or more_errors >= settings.min_error_gap or is_less_similar

    if not (worse := [number for number, score in scores.items() if is_worse(score)]):
        return Choice(candidates, problem="no_clear_difference", best=chosen)
    return Choice(candidates, chosen, max(worse, key=lambda number: _rank_key(scores[number])), best=chosen)


def describe(
    texts: Sequence[PairText], choices: Sequence[Choice], settings: PairsSettings, whisper: str
) -> dict[str, Any]:
    """Build the content of pairs_report.json."""
    groups = {"all": [candidate.score for choice in choices for candidate in choice.candidates]}
    for role in "chosen", "rejected":
        groups[role] = [c.candidates[number].score for c in choices if (number := getattr(c, role)) is not None]
    unpaired = collections.defaultdict(list)
    for text, choice in zip(texts, choices, strict=True):
        if choice.problem:
            unpaired[choice.problem].append(text.example.id)
    return {
        "format": FORMAT,
        "settings": to_mapping(settings),
        "whisper_model": whisper,
        "pairs": len(groups["rejected"]),
        "unpaired": dict(unpaired),
        "readings": {
            name: {"count": len(scores)} | {metric: aggregate(scores, metric) for metric in _METRICS}
            for name, scores in groups.items()
            if scores
        },
        "texts": [
            {"id": text.example.id, "source": text.example.source, "text": text.example.text}
            | {"chosen": choice.chosen, "rejected": choice.rejected, "problem": choice.problem}
            | {"candidates": [candidate.score.to_json() for candidate in choice.candidates]}
            for text, choice in zip(texts, choices, strict=True)
        ],
    }


def summarize(report: dict[str, Any]) -> str:
    """Format a report for the screen. One with no pair at all is raised as an error."""
    lines = [f"{report['pairs']:,} of {len(report['texts']):,} texts gave a pair"]
    for reason, ids in report["unpaired"].items():
        lines.append(f"  {len(ids):,} {reason} ({advice(reason, SpeechDataConfig())}): {first_few(ids)}")
    for name, totals in report["readings"].items():
        errors, similarity, failures = (format_metric(metric, totals[metric] or 0) for metric in _METRICS)
        lines.append(
            f"  {name}: {totals['count']:,} readings, error rate {errors}, similarity {similarity}, "
            f"runaway or cut off {failures}"
        )
    if not report["pairs"]:
        # No report is written then, and a wrong language or a weak Whisper shows only in the transcripts.
        for text in report["texts"][:_EXAMPLES]:
            nearest = min(text["candidates"], key=lambda score: score["errors"])
            lines.append(f"  {text['text'][:120]!r} was at best heard as {nearest['heard'][:120]!r}")
        raise UserError("\n".join([*lines, "The readings are kept, so other limits cost no sampling."]))
    return "\n".join(lines)


def _has_failed(score: ClipScore) -> bool:
    return score.runaway or score.cut_off


def _rank_key(score: ClipScore) -> tuple[bool, int, float]:
    """Order readings from best to worst. Similarity only breaks ties: a voice that is not understood is of no use."""
    return _has_failed(score), score.errors, -score.similarity
