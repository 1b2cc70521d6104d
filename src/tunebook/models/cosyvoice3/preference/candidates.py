"""Several readings of each text: decoded in batches, turned into audio, scored, and ranked into a pair.

Decoding and scoring go through shard caches, so the ranks share the work and nothing is done twice.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import tunebook
from tunebook.audio.metrics import ClipScore, aggregate, format_metric
from tunebook.config.values import to_mapping
from tunebook.data.cache import KEY, ShardCache, hash_key
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.pairs import PairsSettings
from tunebook.models.cosyvoice3.config.synthesis import synthesis_precision
from tunebook.models.cosyvoice3.data import extract
from tunebook.models.cosyvoice3.data.filters import advice
from tunebook.models.cosyvoice3.data.store import SCHEMA, cache_folder
from tunebook.models.cosyvoice3.evaluation.generate import folder_identity
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.sampling import Sampling, folder_sampling
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.preference.readings import Hearing, Listener, Script

_DECODED = pa.schema([SCHEMA.field("speech_tokens"), ("unfinished", pa.bool_())])
_SCORED = pa.schema({"heard": pa.string(), "similarity": pa.float64(), "seconds": pa.float64()})
_BATCHES_IN_A_SHARD = 4
FORMAT = 1
REPORT = "pairs_report.json"
NO_GOOD = "no_good_candidate"
_METRICS = "error_rate", "similarity", "failure_rate"
_EXAMPLES = 3


@dataclass(frozen=True)
class Candidate:
    tokens: np.ndarray
    unfinished: bool
    """The LM had to be stopped."""
    score: ClipScore


def make_candidates(
    texts: Sequence[Script], settings: PairsSettings, folder: ModelFolder, scorer: SpeechScorer, device: torch.device
) -> list[list[Candidate]]:
    """Sample and score the readings of each text. Every rank must call this, and each gets all results."""
    languages = scorer.languages([text.example for text in texts])
    sampling = settings.sampling.applied_to(folder_sampling(folder))
    precision, steps = synthesis_precision(settings.precision, device), settings.flow_steps
    cache, model = cache_folder(settings.data), hash_key(tunebook.__version__, folder_identity(folder), precision)
    # Each half gets a synthesizer of its own, so that the LM is freed before the flow loads.
    new_synthesizer = functools.partial(Synthesizer, folder, device=device, precision=precision, flow_steps=steps)
    # Texts of similar length fill their batches, and the longest show at once whether the memory is enough.
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index].text_ids))
    owners, draws = np.repeat(order, settings.candidates), itertools.cycle(range(settings.candidates))

    prompts = [hash_key(text.instruct_ids, text.text_ids, text.speaker) for text in texts]
    keys = [hash_key(prompts[owner], settings.seed, draw) for owner, draw in zip(owners, draws, strict=False)]
    shard_rows = max(ShardCache.shard_rows, _BATCHES_IN_A_SHARD * settings.batch_size)
    shards = ShardCache(cache / f"readings-{hash_key(model, dataclasses.asdict(sampling))}", _DECODED, shard_rows)
    rows = pa.table({KEY: keys, "text": owners})
    decoded = shards.map(_decoding_step(texts, new_synthesizer(), sampling, settings), rows, "sampling")
    tokens = [cell.values.to_numpy() for cell in decoded["speech_tokens"]]
    unfinished = decoded["unfinished"].to_pylist()

    voices = [hash_key(np.asarray(text.voice.speaker).tobytes(), text.voice.tokens) for text in texts]
    sounds = [  # readings that came out the same are scored once
        None if stopped else hash_key(speech.tobytes(), voices[owner], languages[owner])
        for owner, speech, stopped in zip(owners, tokens, unfinished, strict=True)
    ]
    shards = ShardCache(cache / f"hearings-{hash_key(model, steps, scorer.key, extract.VERSION)}", _SCORED)
    rows = pa.table({KEY: pa.array(sounds, pa.string()), "text": owners, "tokens": decoded["speech_tokens"]})
    scoring_step = _scoring_step(texts, languages, Listener(new_synthesizer(), scorer))
    results = shards.map(scoring_step, rows, "scoring").to_pylist()

    found: list[list[Candidate]] = [[] for _ in texts]
    for owner, speech, stopped, result in zip(owners, tokens, unfinished, results, strict=True):
        score = texts[owner].score(None if stopped else Hearing(**result), len(speech), languages[owner], scorer)
        found[owner].append(Candidate(speech, stopped, score))
    return found


_Step = Callable[[list[dict[str, Any]]], Iterator[dict[str, Any]]]


def _decoding_step(
    texts: Sequence[Script], synthesizer: Synthesizer, sampling: Sampling, settings: PairsSettings
) -> _Step:
    layout = Layout(synthesizer.folder.speech_token_size)

    def decode(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        requests = [texts[row["text"]].request(layout, sampling, [int(row[KEY], 16)]) for row in rows]
        for result in decoding.decode(synthesizer.decoder, requests, sampling, settings.batch_size):
            yield {"speech_tokens": result.tokens, "unfinished": result.stop_id is None}

    return decode


def _scoring_step(texts: Sequence[Script], languages: Sequence[str], listen: Listener) -> _Step:
    def score(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        voices, spoken = [texts[row["text"]].voice for row in rows], [languages[row["text"]] for row in rows]
        for hearing in listen([row["tokens"] for row in rows], voices, spoken):
            yield {name: getattr(hearing, name) for name in _SCORED.names}

    return score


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
        good = [n for n, s in scores.items() if not s.has_failed and s.errors <= settings.max_error_rate * s.units]
        if not good:
            return Choice(candidates, problem=NO_GOOD)
        chosen = min(good, key=lambda number: _rank_key(scores[number]))

    def is_worse(score: ClipScore) -> bool:
        if chosen is None:
            return score.has_failed or score.errors >= settings.min_error_gap
        more_errors, similarity_gap = score.errors - scores[chosen].errors, scores[chosen].similarity - score.similarity
        is_less_similar = more_errors >= 0 and similarity_gap >= settings.min_similarity_gap
        return score.has_failed or more_errors >= settings.min_error_gap or is_less_similar

    if not (worse := [number for number, score in scores.items() if is_worse(score)]):
        return Choice(candidates, problem="no_clear_difference", best=chosen)
    return Choice(candidates, chosen, max(worse, key=lambda number: _rank_key(scores[number])), best=chosen)


def describe(
    texts: Sequence[Script], choices: Sequence[Choice], settings: PairsSettings, whisper: str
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


def _rank_key(score: ClipScore) -> tuple[bool, int, float]:
    """Order readings from best to worst. Similarity only breaks ties: a voice that is not understood is of no use."""
    return score.has_failed, score.errors, -score.similarity
