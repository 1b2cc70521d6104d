"""GRPO's part of a step: the model reads the step's texts, and its scored readings become the micro-batches."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tunebook.audio.metrics import ClipScore, aggregate
from tunebook.audio.pitch import pitch_spread
from tunebook.data.loader import INFO
from tunebook.data.packing import IGNORE, blank, pack
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.store import TOKENS_PER_SECOND
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.decoding import Decoded, Decoder, decode
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.preference.groups import reading_sample, rollout_sampling
from tunebook.models.cosyvoice3.preference.readings import Hearing, Listener, Script
from tunebook.models.cosyvoice3.preference.rewards import FAILED, Reading, Reward, advantages
from tunebook.training.checkpoints import WEIGHT
from tunebook.training.context import Run
from tunebook.training.distributed.state import EngineState
from tunebook.training.lora import add_lora, trained_parameters
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.console import warn


@dataclass(frozen=True)
class _Outcome:
    """All that the other ranks need of a reading."""

    decoded: Decoded
    score: ClipScore
    reward: float = FAILED
    pitch_spread: float | None = None
    error: str | None = None
    """Why it could not be voiced or scored."""

    @property
    def is_sound(self) -> bool:
        return not (self.error or self.score.has_failed)


class Rollouts:
    """Draws and scores each step's readings. All ranks share that work evenly, whatever their texts.

    A copy of the LM reads, and takes the trained weights before each step. The engine's own model may be cut among
    the ranks, which would then have to decode in lockstep."""

    def __init__(self, run: Run[CosyVoice3Config], folder: ModelFolder, scorer: SpeechScorer, reward: Reward) -> None:
        self._run, self._folder, self._scorer, self._reward = run, folder, scorer, reward
        self._sampling, self._layout = rollout_sampling(run.config.grpo), Layout(folder.speech_token_size)
        options = run.config.evaluation.synthesis_options(run.device)
        self._listen = Listener(Synthesizer(folder, device=run.device, **options), scorer)
        self._reader: Any = None

    def __call__(self, loop: Any, batches: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, float]]:
        """Replace micro-batches of texts by those of their readings, and measure the readings of all ranks."""
        topology, size = self._run.topology, self._run.config.grpo.readings
        own = [number for batch in batches for number in batch[INFO].samples]
        scripts = {}
        for number in sorted(set().union(*topology.all_gather_object(own))):
            source, index = loop.sampler.locate(number)
            scripts[number] = source.scripts[index], source.languages[index]
        draws = list(itertools.product(scripts, range(size)))
        share = draws[topology.rank :: topology.world_size]
        seeds = [(self._run.config.training.seed, loop.progress.step, *draw) for draw in share]
        with outside_zero3():
            found = self._read([scripts[number] for number, _ in share], seeds, loop.engine_state)
        outcomes = dict(itertools.chain(*topology.all_gather_object(list(zip(share, found, strict=True)))))
        groups = {number: [outcomes[number, draw] for draw in range(size)] for number in scripts}
        _report_errors(loop.progress.step + 1, list(outcomes.values()))

        laid_out = own or list(groups)[:1]  # a rank with no text needs one as the pattern of a blank row
        samples = {number: self._samples(scripts[number][0], groups[number]) for number in laid_out}
        has_speaker = any(script.voice.speaker.any() for script, _ in scripts.values())
        return [self._pack(batch, samples, groups) for batch in batches], _measure(list(groups.values()), has_speaker)

    def _read(
        self, scripts: Sequence[tuple[Script, str]], seeds: Sequence[Sequence[int]], weights: EngineState
    ) -> list[_Outcome]:
        config, outcomes = self._run.config, []
        is_16_bit = self._run.precision == "bf16" and self._run.device.type != "cpu"
        decoder = Decoder(self._updated_reader(weights), "bf16" if is_16_bit else "fp32")
        requests = [s.request(self._layout, self._sampling, seed) for (s, _), seed in zip(scripts, seeds, strict=True)]
        readings = decode(decoder, requests, self._sampling, config.grpo.batch_size)
        del decoder  # with its caches, before the flow runs
        for start in range(0, len(readings), config.grpo.batch_size):
            part = slice(start, start + config.grpo.batch_size)
            outcomes += self._score(scripts[part], readings[part])
        return outcomes

    @torch.no_grad()
    def _updated_reader(self, weights: EngineState) -> Any:
        """Copy the trained weights into the LM that reads. All ranks must call this."""
        if self._reader is None:
            lora = self._run.config.lora
            self._reader = add_lora(load_model(self._folder), lora, lora.also_train).to(self._run.device).eval()
        parameters = trained_parameters(self._reader)
        for name in weights.parameters:
            values, table = weights.get(name, WEIGHT), weights.tables.get(name)
            parameters[name].copy_(table.widen(values, True) if table else values)
        return self._reader

    def _score(self, scripts: Sequence[tuple[Script, str]], readings: Sequence[Decoded]) -> list[_Outcome]:
        """Score readings together. If that fails, score them one by one, so that only the culprit loses."""
        try:
            hearings = self._hear(scripts, readings)
        except Exception as error:
            if len(readings) > 1:
                return [self._score([one], [reading])[0] for one, reading in zip(scripts, readings, strict=True)]
            [(script, language)], [reading] = scripts, readings
            return [_Outcome(reading, script.score(Hearing(), 0, language, self._scorer), error=first_line(error))]
        return [self._judge(*one, reading, h) for one, reading, h in zip(scripts, readings, hearings, strict=True)]

    def _hear(self, scripts: Sequence[tuple[Script, str]], readings: Sequence[Decoded]) -> list[Hearing | None]:
        ended = [number for number, reading in enumerate(readings) if reading.stop_id is not None]
        voices, languages = [scripts[n][0].voice for n in ended], [scripts[n][1] for n in ended]
        heard = dict(zip(ended, self._listen([readings[n].tokens for n in ended], voices, languages), strict=True))
        return [heard.get(number) for number in range(len(readings))]

    def _judge(self, script: Script, language: str, decoded: Decoded, hearing: Hearing | None) -> _Outcome:
        score = script.score(hearing, len(decoded.tokens), language, self._scorer)
        if hearing is None or score.has_failed:
            return _Outcome(decoded, score)
        wave, rate, text = hearing.wave, Synthesizer.rate, script.example.text
        spread = pitch_spread(wave, rate)
        reading = Reading(
            text=text, tokens=tuple(decoded.tokens), wave=wave, rate=rate, score=score, pitch_spread=spread
        )
        try:
            reward = float(self._reward(reading))
        except Exception as error:
            return _Outcome(decoded, score, error=f"the reward function raised {first_line(error)}")
        if reward < 0 or reward > 1:  # as the failed reading's reward, it would turn the ranking upside down
            raise UserError(f"the reward function gave {reward:g} for {text!r}, but rewards must be from 0 to 1")
        if np.isnan(reward):
            return _Outcome(decoded, score, error="the reward function gave NaN")
        return _Outcome(decoded, score, reward, spread)

    def _samples(self, script: Script, group: Sequence[_Outcome]) -> list[dict[str, np.ndarray]]:
        weights = advantages([outcome.reward for outcome in group])
        return [reading_sample(self._layout, script, x.decoded, w) for x, w in zip(group, weights, strict=True)]

    def _pack(
        self, batch: dict[str, Any], samples: dict[int, list[dict[str, np.ndarray]]], groups: dict[int, list[_Outcome]]
    ) -> dict[str, Any]:
        topology, numbers = self._run.topology, batch[INFO].samples
        rows = [row for number in numbers for row in samples[number]]
        info = dataclasses.replace(
            batch[INFO],
            tokens=sum(len(row["labels"]) for row in rows),
            targets=sum(int(np.count_nonzero(row["labels"] != IGNORE)) for row in rows),
            seconds=sum(len(x.decoded.tokens) for number in numbers for x in groups[number]) / TOKENS_PER_SECOND,
        )
        rows = rows or [blank(next(iter(samples.values()))[0], 2)]
        return pack(rows, topology.context_rank, topology.context_degree) | {INFO: info}


def _report_errors(step: int, outcomes: Sequence[_Outcome]) -> None:
    """Warn of the readings that could not be scored. If that is all that were tried, the fault is not in them."""
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        if not any(outcome.is_sound for outcome in outcomes):
            raise UserError(f"no reading of step {step} could be scored: {errors[0]}")
        warn(f"{len(errors)} readings of step {step} could not be scored, and get the lowest reward: {errors[0]}")


def _measure(groups: Sequence[Sequence[_Outcome]], has_speaker: bool) -> dict[str, float]:
    """Average the measures of a step's readings. Those of the sound leave out the readings that failed."""
    every = list(itertools.chain(*groups))
    sound = [outcome for outcome in every if outcome.is_sound]
    values: dict[str, Iterable[float | None]] = {
        "reward": (outcome.reward for outcome in every),
        "error_rate": [aggregate([outcome.score.capped() for outcome in every], "error_rate") or 0],
        "similarity": (outcome.score.similarity for outcome in sound if has_speaker),
        "duration_seconds": (outcome.score.seconds for outcome in sound),
        "pitch_spread_semitones": (outcome.pitch_spread for outcome in sound),
        "failed_readings": [1 - len(sound) / len(every)],
        "tied_groups": (len({outcome.reward for outcome in group}) == 1 for group in groups),
    }
    known = {name: [value for value in found if value is not None] for name, found in values.items()}
    return {name: float(np.mean(found)) for name, found in known.items() if found}
