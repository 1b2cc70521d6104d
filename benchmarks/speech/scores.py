"""Scores of a model's speech, kept on disk so that a stopped proof resumes, and the tables made of them."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.speech import judges
from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE
from tunebook.audio.metrics import ClipScore, cosine_similarity, ratio_terms, score_clip
from tunebook.models.cosyvoice3.inference.synthesizer import Speech, Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.report import Score
from tunebook.report.stats import bootstrap_interval
from tunebook.utils.files import write_json

Runs = Sequence[Sequence[ClipScore]]
"""The scores of the same sentences, for each seed."""
_TITLES = {
    "error_rate": "Error rate",
    "similarity": "Similarity",
    "cut_off_rate": "Cut off",
    "runaway_rate": "Runaway",
}


@dataclass(frozen=True)
class Exam:
    """Sentences that no model has seen, and who judges them."""

    folder: Path
    texts: Sequence[str]
    whisper: str
    language: str = "en"
    target: np.ndarray | None = None
    """The voiceprint of the real speaker."""

    def score(self, name: str, speak: Callable[[], Sequence[Speech]]) -> list[ClipScore]:
        if not (path := self.folder / f"{name}.json").exists():
            speeches = speak()
            waves = [judges.at_16k(Audio(np.pad(s.wave, (0, 1))[None], s.rate)) for s in speeches]
            transcripts = judges.transcribe(self.whisper, waves, self.texts, self.language)
            scores = [
                score_clip(
                    *(text, heard, self.language),
                    seconds=len(wave) / WHISPER_RATE,
                    similarity=0
                    if self.target is None
                    else cosine_similarity(judges.speaker_encoder()(wave), self.target),
                    hit_limit=speech.hit_limit,
                    spellings=judges.spellings(self.whisper),
                )
                for text, heard, wave, speech in zip(self.texts, transcripts, waves, speeches, strict=True)
            ]
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(path, list(map(dataclasses.asdict, scores)))
        return [ClipScore(**fields) for fields in json.loads(path.read_bytes())]

    def sit(
        self,
        name: str,
        load: Callable[[], Synthesizer],
        voice: Callable[[Synthesizer], Voice] = Synthesizer.voice,
        seed: int = 0,
    ) -> list[ClipScore]:
        """Have a model say the sentences, by default in its only voice."""

        def speak() -> list[Speech]:
            synthesizer = load()
            return synthesizer.speak(self.texts, voice(synthesizer), seed=seed, batch_size=50)

        return self.score(f"{name}-{seed}", speak)


def as_speech(audio: Audio) -> Speech:
    return Speech(audio.mono(), audio.rate, [])


def estimate(runs: Runs, metric: str, base: Runs | None = None) -> Score:
    """Average each sentence over the seeds, and resample the sentences. With `base`, estimate the paired change."""

    def terms(own: Runs) -> np.ndarray:
        return np.mean([ratio_terms([clip.capped() for clip in clips], metric) for clips in own], axis=0)

    numerators, denominators = terms(runs)
    return bootstrap_interval(numerators - (terms(base)[0] if base else 0), denominators)


def print_table(rows: Mapping[str, Runs], metrics: Sequence[str], base: str | None = None) -> None:
    """Print each metric with its 95% interval. Beside a `base` row, print the change and each seed's value too."""
    extra = ("Change", "By seed") * bool(base)
    titles = [title for metric in metrics for title in (_TITLES[metric], *extra)]
    print(f"\n| | {' | '.join(titles)} |\n|{'---|' * (len(titles) + 1)}")
    for name, runs in rows.items():
        cells = []
        for metric in metrics:
            cells.append(_format(estimate(runs, metric), metric))
            if base:
                seeds = (_number(estimate([clips], metric).value, metric) for clips in runs)
                change = "" if name == base else _format(estimate(runs, metric, rows[base]), metric, "+")
                cells += change, ", ".join(seeds) * (len(runs) > 1)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _format(score: Score, metric: str, sign: str = "") -> str:
    value, unit = _number(score.value, metric, sign), "%" * (metric != "similarity" and not sign)
    if score.low is None or score.high is None or not score.low < score.high:
        return value + unit
    return f"{value}{unit} ({_number(score.low, metric)} to {_number(score.high, metric)})"


def _number(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if metric == "similarity" else f"{100 * value:{sign}.1f}"
