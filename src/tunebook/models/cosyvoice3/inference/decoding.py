"""From prefixes to speech tokens: sampling from the LM in batches, with a key-value cache."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from transformers import DynamicCache

from tunebook.config.base import Count, Section
from tunebook.config.values import override
from tunebook.device.cpu.matmul import few_rows
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.sampling import MAX_RATIO, MIN_RATIO, ratio_problems
from tunebook.models.cosyvoice3.constants import SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder

_IN_FOLDER = "top_p", "top_k", "win_size", "tau_r"
_MOST_TOKENS = 6000
"""The limit of one segment: four minutes. With the longest voice prompt, that still fits the flow."""
SILENT_TOKENS = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323})
_LONGEST_SILENCE = 5


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """Repetition-aware sampling of speech tokens, on the host, so that a seed means the same on every device."""

    top_p: Annotated[float, Field(ge=0.001, le=1)] = 0.8
    """Draw among the likeliest tokens that together have this probability."""
    top_k: Count = 25
    """Draw among at most this many."""
    win_size: Annotated[int, Field(ge=0)] = 10
    """Look for repetition among this many recent tokens; 0 turns that off."""
    tau_r: Annotated[float, Field(ge=0.001, le=1)] = 0.1
    """Draw again, from all other tokens, when the token already makes up this share of them."""
    min_ratio: Annotated[float, Field(ge=0)] = MIN_RATIO
    """Speech cannot end before it has this many tokens for each token of text."""
    max_ratio: Annotated[float, Field(ge=1)] = MAX_RATIO
    """Speech is cut off at this many."""
    blocked_ids: tuple[int, ...] | None = None
    """The ids that cannot be drawn before the minimum length. By default, every id that ends the speech."""

    def problems(self) -> list[str]:
        return ratio_problems(self.min_ratio, self.max_ratio)

    def length_limits(self, text_tokens: int, counted: int | None = None) -> tuple[int, int]:
        """Give the fewest and the most speech tokens for a text. The most go by `counted` tokens, if that is given."""
        most = math.ceil(self.max_ratio * (counted or text_tokens))
        return int(self.min_ratio * text_tokens), min(most, _MOST_TOKENS)

    def candidates(self, probabilities: np.ndarray) -> np.ndarray:
        """List the ids that the first draw can give, likeliest first, and the lower id first among equals."""
        count = min(self.top_k, len(probabilities))
        ids = np.flatnonzero(probabilities >= np.partition(probabilities, -count)[-count])
        ids = ids[np.argsort(-probabilities[ids], kind="stable")[:count]]
        return ids[probabilities[ids].cumsum() - probabilities[ids] < self.top_p]

    def repeats(self, token: int, history: Sequence[int]) -> bool:
        return self.win_size > 0 and history[-self.win_size :].count(token) >= self.win_size * self.tau_r

    def draw(self, scores: np.ndarray, history: Sequence[int], rng: np.random.Generator) -> int:
        probabilities = _softmax(scores)
        ids = self.candidates(probabilities)
        token = int(ids[_choose(probabilities[ids], rng)])
        if self.repeats(token, history):
            others = scores.copy()
            others[token] = -np.inf
            return _choose(_softmax(others), rng)
        return token


def folder_sampling(folder: ModelFolder) -> Sampling:
    """Read the sampling settings in the folder's cosyvoice3.yaml."""
    stored, source = folder.section("llm").get("sampling"), str(folder.root / SETTINGS)
    values = {key: stored[key] for key in _IN_FOLDER if key in stored} if isinstance(stored, dict) else {}
    sampling = override(Sampling(), values, source)
    if found := sampling.all_problems("sampling"):
        raise UserError(f"{source}: {found[0].replace('--', 'llm.').replace('-', '_', 1)}")
    return sampling


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def _choose(weights: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an index by the Gumbel-max trick. Unlike a search in the cumulative sum, whose rounding errors add up,
    it depends on the last digits of the weights only when the two best are that close."""
    return int((weights / rng.standard_exponential(len(weights))).argmax())


@dataclass(frozen=True)
class Request:
    """One sequence to continue."""

    input_ids: np.ndarray
    is_speech: np.ndarray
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


def decode(lm: Any, requests: Sequence[Request], sampling: Sampling, batch_size: int = 16) -> list[Decoded]:
    """Decode the requests in batches. `lm` is a CosyVoice3LM, or peft's wrapper of one."""
    results = [Decoded() for _ in requests]
    # Texts of a like length end at about the same step, which keeps the batches full.
    order = sorted(range(len(requests)), key=lambda index: -requests[index].max_tokens)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        for row, token in steps(lm, [requests[index] for index in batch], sampling):
            results[batch[row]].add(token, lm.config.speech_token_size)
    return results


def steps(lm: Any, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, int]]:
    """Decode one batch. Yield a request's index and its next id as soon as that is drawn, stop ids included."""
    first_stop = lm.config.speech_token_size
    blocked = slice(first_stop, None) if sampling.blocked_ids is None else list(sampling.blocked_ids)
    generators = [np.random.default_rng(request.seed) for request in requests]
    histories: list[list[int]] = [[] for _ in requests]
    batch, rows = CachedBatch(lm), list(range(len(requests)))
    logits = batch.start(requests)
    while True:
        if not np.isfinite(logits).all():
            raise UserError("the LM's scores are not finite: its weights are damaged, or its training diverged")
        going = []
        for place, (row, scores) in enumerate(zip(rows, logits, strict=True)):
            request, history = requests[row], histories[row]
            if len(history) < request.min_tokens:
                scores[blocked] = -np.inf
            history.append(sampling.draw(scores, history, generators[row]))
            yield row, history[-1]
            if history[-1] < first_stop and len(history) < request.max_tokens:
                going.append(place)
        if not going:
            return
        if len(going) < len(rows):
            batch.keep(going)
            rows = [rows[place] for place in going]
        logits = batch.extend([histories[row][-1] for row in rows])


class CachedBatch:
    """Sequences, padded on the left, that grow by a token at a time. Each call returns the next logits by row."""

    def __init__(self, lm: Any) -> None:
        self._lm = lm.get_base_model() if hasattr(lm, "peft_config") else lm  # the adapters are inside its layers
        self._device = next(lm.parameters()).device
        self._cache = DynamicCache(config=self._lm.config)

    def start(self, requests: Sequence[Request]) -> np.ndarray:
        width = max(len(request.input_ids) for request in requests)

        def pad_left(rows: Iterable[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.stack([np.pad(row, (width - len(row), 0)) for row in rows])).to(self._device)

        self._mask = pad_left(np.ones_like(request.is_speech) for request in requests)
        return self._logits(pad_left(r.input_ids for r in requests), pad_left(r.is_speech for r in requests))

    def extend(self, tokens: Sequence[int]) -> np.ndarray:
        ids = torch.tensor(tokens, device=self._device)[:, None]
        is_speech = torch.ones_like(ids, dtype=torch.bool)
        # The mask covers the cache too. With one for the new position alone, the model babbles.
        self._mask = torch.cat([self._mask, is_speech], 1)
        return self._logits(ids, is_speech)

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._device)
        self._cache.batch_select_indices(index)
        self._mask = self._mask[index]

    def _logits(self, ids: torch.Tensor, is_speech: torch.Tensor) -> np.ndarray:
        lm, positions = self._lm, (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        with evaluating(lm), _stock_attention(lm.model.config):
            x = lm.embed(ids, is_speech)
            with few_rows(x):
                output = lm.model(
                    inputs_embeds=x,
                    attention_mask=self._mask,
                    position_ids=positions,
                    cache=self._cache,
                    use_cache=True,
                )
                return lm.llm_decoder(output.last_hidden_state[:, -1]).float().cpu().numpy()


@contextlib.contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and afterwards restore each module's mode."""
    training = [module for module in network.modules() if module.training] if network.training else []
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _stock_attention(config: Any) -> Iterator[None]:
    """Use transformers' attention, as that of training takes packed rows and has no cache."""
    before, config._attn_implementation = config._attn_implementation, "sdpa"
    try:
        yield
    finally:
        config._attn_implementation = before


def thin_silence(tokens: Iterable[int]) -> Iterator[int]:
    """Keep only the start of each run of silent tokens."""
    run = 0
    for token in tokens:
        run = run + 1 if token in SILENT_TOKENS else 0
        if run <= _LONGEST_SILENCE:
            yield token
