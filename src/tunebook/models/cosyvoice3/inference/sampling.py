"""Drawing the next speech token of each row from the LM's scores."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from tunebook.config.base import Count, Section
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.sampling import MAX_RATIO, MIN_RATIO, ratio_problems
from tunebook.models.cosyvoice3.constants import SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.policy import nucleus

_IN_FOLDER = "top_p", "top_k", "win_size", "tau_r"
MOST_TOKENS = 6000
"""The limit of one segment: four minutes. With the longest voice prompt, that still fits the flow."""


@dataclass(frozen=True, kw_only=True)
class Sampling(Section):
    """Repetition-aware sampling of speech tokens. It runs on the LM's device with no branch, so a graph can hold it.
    Its random numbers come from the host, so a seed means the same on every device."""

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
        return int(self.min_ratio * text_tokens), min(most, MOST_TOKENS)

    def candidates(self, probabilities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """List each row's likeliest ids, and their weights in the first draw."""
        return nucleus(probabilities, self.top_k, self.top_p)

    def repeats(self, token: torch.Tensor, recent: torch.Tensor) -> torch.Tensor:
        """Tell for each row whether its `token` [rows, 1] is too common among its `recent` tokens [rows, win_size]."""
        return (recent == token).sum(1, keepdim=True) >= math.ceil(self.win_size * self.tau_r)

    def noise_sizes(self, vocabulary: int) -> list[int]:
        """Count the random numbers for each of the three choices in `draw`."""
        side = math.ceil(math.sqrt(vocabulary))
        return [min(self.top_k, vocabulary), side, side]

    def draw(self, scores: torch.Tensor, recent: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """Draw a token [rows, 1] from `scores` [rows, vocabulary]. Each row of `noise` is standard exponential."""
        rows, size = scores.shape
        first, for_block, in_block = noise.split(self.noise_sizes(size), 1)
        ids, weights = self.candidates(scores.softmax(1))
        token = ids.gather(1, _choose(weights, first))
        if not self.win_size:
            return token
        # The second draw picks a block of ids and then an id in it, which takes far less noise than all ids at once.
        side, others = in_block.shape[1], scores.scatter(1, token, -math.inf).softmax(1)
        blocks = torch.nn.functional.pad(others, (0, side * side - size)).view(rows, side, side)
        block = _choose(blocks.sum(2), for_block)
        other = block * side + _choose(blocks.gather(1, block[:, None].expand(rows, 1, side))[:, 0], in_block)
        return torch.where(self.repeats(token, recent), other, token)


def folder_sampling(folder: ModelFolder) -> Sampling:
    """Read the sampling settings in the folder's cosyvoice3.yaml."""
    stored, source = folder.section("llm").get("sampling"), str(folder.root / SETTINGS)
    values = {key: stored[key] for key in _IN_FOLDER if key in stored} if isinstance(stored, dict) else {}
    sampling = override(Sampling(), values, source)
    if found := sampling.all_problems("sampling"):
        raise UserError(f"{source}: {found[0].replace('--', 'llm.').replace('-', '_', 1)}")
    return sampling


def _choose(weights: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Draw an index by the Gumbel-max trick. Unlike a search in the cumulative sum, whose rounding errors add up,
    it depends on the last digits of the weights only when the two best are that close."""
    return (weights / noise).argmax(1, keepdim=True)
