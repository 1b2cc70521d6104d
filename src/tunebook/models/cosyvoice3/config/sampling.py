"""The `--sampling.*` settings of the commands that make speech."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from tunebook.models.cosyvoice3.config.presets import SamplingConfig

MIN_RATIO, MAX_RATIO = 2, 20
"""CosyVoice's limits on the number of speech tokens for each token of text."""


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(SamplingConfig):
    """How speech tokens are sampled. By default, the first four are those of the model's cosyvoice3.yaml."""

    win_size: Annotated[int, Field(ge=0)] | None = None
    """The number of recent tokens that are checked for repetition. 0 turns the check off."""
    min_ratio: Annotated[float, Field(ge=0)] | None = None
    """Speech cannot end before it has this many speech tokens per text token. By default 2."""
    max_ratio: Annotated[float, Field(ge=1)] | None = None
    """Speech is cut off at this many speech tokens per text token. By default 20."""

    def applied_to(self, sampling: Any) -> Any:
        return dataclasses.replace(sampling, **{k: v for k, v in dataclasses.asdict(self).items() if v is not None})

    def problems(self) -> list[str]:
        return ratio_problems(MIN_RATIO if self.min_ratio is None else self.min_ratio, self.max_ratio or MAX_RATIO)


@dataclass(frozen=True, kw_only=True)
class EvalSampling(SamplingConfig):
    """How every model samples speech tokens. By default, as its cosyvoice3.yaml says."""

    win_size: Annotated[int, Field(ge=0)] | None = None
    """The number of recent tokens that are checked for repetition. 0 turns the check off."""
    max_ratio: Annotated[float, Field(ge=2)] | None = None
    """Speech is cut off at this many speech tokens per text token. By default 20."""


def ratio_problems(min_ratio: float, max_ratio: float) -> list[str]:
    return ["--sampling.min-ratio is above --sampling.max-ratio"] if min_ratio > max_ratio else []
