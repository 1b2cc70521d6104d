"""From prefixes to speech tokens: sampling from the LM in batches, with a key-value cache."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tunebook.device.inference import capture
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference.cached_lm import CachedLM
from tunebook.models.cosyvoice3.inference.sampling import MOST_TOKENS, Sampling

SILENT_TOKENS = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323})
_LONGEST_SILENCE = 5
_NO_TOKEN = -1
_CPU_SPAN = 64
_LEAST_ROWS, _LEAST_SPAN, _BURST = 32, 512, 8
"""On an accelerator: the smallest batch, its shortest cache, and the steps between two waits for the device."""


@dataclass(frozen=True)
class Request:
    """One sequence to continue."""

    input_ids: np.ndarray
    is_speech: np.ndarray
    """The last id is from the speech table, as in every layout."""
    min_tokens: int
    max_tokens: int
    seed: Sequence[int]
    """Each request has its own generator, so that the rest of the batch does not change its draws."""


@dataclass
class Decoded:
    """The speech tokens of one segment of text."""

    tokens: list[int] = field(default_factory=list)
    stop_id: int | None = None
    """The id that ended it; None if it ran into the length limit."""

    def add(self, token: int, first_stop: int) -> bool:
        """Take the next id that was drawn. Return True if it is speech."""
        if token < first_stop:
            self.tokens.append(token)
        else:
            self.stop_id = token
        return self.stop_id is None


class Batch:
    """The state of some sequences, in tensors of a fixed shape that a step changes in place. So a step can be captured
    once, and the host need not wait for it. Rows beyond the sequences compute something that nobody reads."""

    @torch.inference_mode(False)  # its tensors outlive the caller's mode
    def __init__(self, lm: CachedLM, sampling: Sampling, rows: int, span: int) -> None:
        self.lm, self.sampling, self.shape = lm, sampling, (rows, span)
        self.cache = lm.new_cache(rows, span)
        self.state = torch.zeros(rows, 3 + min(sampling.win_size, MOST_TOKENS), dtype=torch.long, device=lm.device)
        """By row: the last token, its position, the position from which speech may end, and the recent tokens."""
        self._noise = torch.ones(rows, sum(sampling.noise_sizes(lm.vocabulary)), device=lm.device)
        blocked = torch.zeros(lm.vocabulary, dtype=torch.bool)
        ids = sampling.blocked_ids
        blocked[slice(lm.config.speech_token_size, None) if ids is None else list(ids)] = True
        self._blocked = blocked.to(lm.device)
        self._replay = capture(self._step, lm.device)

    def start(self, requests: Sequence[Request], first_row: int = 0) -> None:
        """Run each prefix but for its last token, which the first step takes. Equal prefixes are run once."""
        cache = self.cache[:, first_row:]
        state, done = np.full((len(requests), self.state.shape[1]), _NO_TOKEN), dict[bytes, int]()
        for row, request in enumerate(requests):
            last = len(request.input_ids) - 1
            state[row, :3] = request.input_ids[last], last, last + request.min_tokens
            first = done.setdefault(request.input_ids.tobytes() + request.is_speech.tobytes(), row)
            if first == row:
                prefix = self._put(request.input_ids[:last]), self._put(request.is_speech[:last])
                self.lm.prefill(*prefix, cache[:, row : row + 1])
            else:
                cache[:, row] = cache[:, first]
        self.state[first_row : first_row + len(requests)] = self._put(state)

    def take_over(self, other: "Batch", rows: Sequence[int]) -> None:
        """Go on with these rows of a batch, which may be this one, as the first rows."""
        index, span = self._put(np.array(rows)), min(self.shape[1], other.shape[1])
        self.state[: len(rows)] = other.state[index]
        for ours, theirs in zip(self.cache, other.cache, strict=True):
            ours[: len(rows), :, :span] = theirs[index, :, :span]

    def draw(self, generators: Sequence[np.random.Generator], count: int) -> list[list[int]]:
        """Draw the next `count` ids of each sequence. Only this waits for the device, and once."""
        size, drawn = (count, self._noise.shape[1]), []
        for noise in self._put(np.stack([rng.standard_exponential(size) for rng in generators], 1, dtype=np.float32)):
            self._noise[: len(generators)] = noise
            (self._replay or self._step)()
            drawn.append(self.state[: len(generators), 0].clone())
        return torch.stack(drawn, 1).tolist()

    def _step(self) -> None:
        token, position, may_end, recent = self.state.split([1, 1, 1, self.state.shape[1] - 3], 1)
        scores = self.lm.scores(token.clamp(min=0), position.clamp(max=self.shape[1] - 1), self.cache)
        drawn = self.sampling.draw(
            scores.masked_fill(self._blocked & (position < may_end), -math.inf), recent, self._noise
        )
        token.copy_(drawn.masked_fill(~scores.sum(1, keepdim=True).isfinite(), _NO_TOKEN))
        recent.copy_(torch.cat([recent, drawn], 1)[:, 1:])
        position.add_(1)

    def _put(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values).to(self.lm.device, non_blocking=True)


class Decoder:
    """An LM that is ready to decode, with the batches that it has captured.

    A CPU's batch has just the rows that are still going. An accelerator's are `static`: a few shapes, each kept for the
    next use. Spare rows cost little there, and up to `_LEAST_ROWS` sequences meet the same kernels however many they
    are."""

    def __init__(self, lm: Any, precision: str = "fp32", static: bool | None = None) -> None:
        self.lm = CachedLM(lm, precision)
        self.static = self.lm.device.type != "cpu" if static is None else static
        self.burst = _BURST if self.static else 1
        self._idle: dict[tuple[int, int], Batch] = {}

    def shape(self, rows: int, length: int) -> tuple[int, int]:
        """Choose the shape of a batch in which sequences of up to `length` can take a burst of steps."""
        span = length + self.burst - 1
        if self.static:
            return max(_LEAST_ROWS, 1 << (rows - 1).bit_length()), max(_LEAST_SPAN, 1 << (span - 1).bit_length())
        return rows, span + -span % _CPU_SPAN

    def acquire(self, shape: tuple[int, int], sampling: Sampling) -> Batch:
        """Get a batch for one caller alone, as two streams may take turns."""
        batch = self._idle.pop(shape, None)
        return batch if batch and batch.sampling == sampling else Batch(self.lm, sampling, *shape)

    def release(self, batch: Batch) -> None:
        if self.static:
            self._idle[batch.shape] = batch


@dataclass
class _Row:
    key: Any
    request: Request
    generator: np.random.Generator
    drawn: int = 0


class RollingBatch:
    """A batch that sequences join and leave between its steps (continuous batching)."""

    def __init__(self, decoder: Decoder, sampling: Sampling) -> None:
        self._decoder, self._sampling = decoder, sampling
        self._batch: Batch | None = None
        self._rows: list[_Row] = []

    def step(self, requests: Mapping[Any, Request]) -> list[tuple[Any, int, bool]]:
        """Take a burst of steps for these requests: those under a new key start, and those left out are dropped.

        List the ids drawn, each behind its key, and with whether it is the last. The caller then leaves that key out.
        """
        batch, drawn = self._arrange(requests), []
        bursts = batch.draw([row.generator for row in self._rows], self._decoder.burst)
        for row, tokens in zip(self._rows, bursts, strict=True):
            for token in tokens:
                if token == _NO_TOKEN:
                    raise UserError("the LM's scores are not finite: its weights are damaged, or its training diverged")
                row.drawn += 1
                is_last = token >= self._decoder.lm.config.speech_token_size or row.drawn >= row.request.max_tokens
                drawn.append((row.key, token, is_last))
                if is_last:
                    break
        return drawn

    def release(self) -> None:
        if self._batch:
            self._decoder.release(self._batch)
        self._batch, self._rows = None, []

    def _arrange(self, requests: Mapping[Any, Request]) -> Batch:
        """Move the rows that go on to the front of a batch of the right shape, and start the new ones behind them."""
        places = [place for place, row in enumerate(self._rows) if row.key in requests]
        known = {row.key for row in self._rows}
        new = [_Row(key, one, np.random.default_rng(one.seed)) for key, one in requests.items() if key not in known]
        rows, before = [self._rows[place] for place in places] + new, self._batch
        shape = self._decoder.shape(len(rows), max(len(row.request.input_ids) + row.drawn for row in rows))
        batch = before if before and before.shape == shape else self._decoder.acquire(shape, self._sampling)
        if before and places and (batch is not before or len(places) < len(self._rows)):
            batch.take_over(before, places)
        if before and batch is not before:
            self._decoder.release(before)
        self._batch, self._rows = batch, rows
        if new:
            batch.start([row.request for row in new], len(places))
        return batch


def decode(decoder: Decoder, requests: Sequence[Request], sampling: Sampling, batch_size: int = 16) -> list[Decoded]:
    """Decode the requests in batches."""
    results = [Decoded() for _ in requests]
    # Texts of a like length end at about the same step, which keeps the batches full.
    order = sorted(range(len(requests)), key=lambda index: -requests[index].max_tokens)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        for row, token in steps(decoder, [requests[index] for index in batch], sampling):
            results[batch[row]].add(token, decoder.lm.config.speech_token_size)
    return results


def steps(decoder: Decoder, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, int]]:
    """Decode one batch. Yield a request's index and its next id as soon as the host has it, stop ids included."""
    batch, going = RollingBatch(decoder, sampling), dict(enumerate(requests))
    while going:
        for index, token, is_last in batch.step(going):
            yield index, token
            if is_last:
                del going[index]
    batch.release()


def thin_silence(tokens: Iterable[int]) -> Iterator[int]:
    """Keep only the start of each run of silent tokens."""
    run = 0
    for token in tokens:
        run = run + 1 if token in SILENT_TOKENS else 0
        if run <= _LONGEST_SILENCE:
            yield token
