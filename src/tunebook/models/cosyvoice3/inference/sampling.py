"""Repetition-aware sampling of speech tokens, on the host, so that a seed means the same on every device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from tunebook.config.base import Count, Section
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.sampling import MAX_RATIO, MIN_RATIO, ratio_problems
from tunebook.models.cosyvoice3.constants import SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder

_IN_FOLDER = "top_p", "top_k", "win_size", "tau_r"


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """How the LM draws speech tokens."""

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

    def candidates(self, probabilities: np.ndarray) -> np.ndarray:
        """List the ids that the first draw can give, likeliest first, and the lower id first among equals."""
        count = min(self.top_k, len(probabilities))
        ids = np.flatnonzero(probabilities >= np.partition(probabilities, -count)[-count])
        ids = ids[np.argsort(-probabilities[ids], kind="stable")[:count]]
        return ids[probabilities[ids].cumsum() - probabilities[ids] < self.top_p]

    def repeats(self, token: int, history: Sequence[int]) -> bool:
        return self.win_size > 0 and history[-self.win_size :].count(token) >= self.win_size * self.tau_r

    def draw(self, scores: np.ndarray, history: Sequence[int], rng: np.random.Generator) -> int:
        """Draw one id from a row of logits."""
        probabilities = _softmax(scores)
        ids = self.candidates(probabilities)
        token = int(ids[_choose(probabilities[ids], rng)])
        if self.repeats(token, history):
            others = scores.copy()
            others[token] = -np.inf
            return _choose(_softmax(others), rng)
        return token


GREEDY = Sampling(top_k=1, win_size=0)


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
