"""GRPO's samples. To the sampler a sample is a text; to the LM it is that text's group of readings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.data.packing import BREAKS, IGNORE
from tunebook.models.cosyvoice3.config.presets import GrpoConfig
from tunebook.models.cosyvoice3.inference.decoding import Decoded
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.preference.readings import Script


def rollout_sampling(config: GrpoConfig) -> Sampling:
    """Give the sampling that `policy_loss` assumes. Redraws and a least length would depend on more than the LM's
    scores, so they are off."""
    return Sampling(top_k=config.top_k, top_p=config.top_p, win_size=0, min_ratio=0)


def reading_sample(layout: Layout, script: Script, reading: Decoded, advantage: float) -> dict[str, np.ndarray]:
    """Lay a reading out with its advantage at each target, so that the group keeps a shared prefix. It is given as the
    bits of an fp32 number, since engines round a float input to 16 bits."""
    sample = layout.build(script.instruct_ids, script.text_ids, reading.tokens)
    sample["labels"][-1] = IGNORE if reading.stop_id is None else reading.stop_id
    weights = np.where(sample["labels"] == IGNORE, 0, advantage).astype(np.float32)
    return sample | {"advantages": weights.view(np.int32)}


@dataclass(frozen=True)
class GroupSamples:
    """Texts to read. Until `Rollouts` has drawn its readings, a group is as long as it can be, which is what budgets
    and estimates of memory go by."""

    scripts: Sequence[Script]
    languages: Sequence[str]
    layout: Layout
    config: GrpoConfig

    @property
    def lengths(self) -> np.ndarray:
        sizes = (len(s.instruct_ids) + len(s.text_ids) + 2 + self._most_tokens(s) for s in self.scripts)
        return self.config.readings * np.fromiter(sizes, np.int64)

    @property
    def seconds(self) -> np.ndarray:
        return np.zeros(len(self.scripts))

    def name(self, index: int) -> str:
        return self.scripts[index].example.id

    def text_ids(self) -> np.ndarray:
        return np.array(sorted({token for s in self.scripts for token in (*s.instruct_ids, *s.text_ids)}))

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        script = self.scripts[index]
        readings = rng.integers(self.layout.start, size=(self.config.readings, self._most_tokens(script)))
        rows = [reading_sample(self.layout, script, Decoded(tokens), 0) for tokens in readings.tolist()]
        group = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        ends = np.arange(1, len(group["labels"]) + 1) % len(rows[0]["labels"]) == 0
        ends[-1] = False
        return group | {BREAKS: ends}

    def _most_tokens(self, script: Script) -> int:
        return _LIMITS.length_limits(len(script.text_ids))[1]


_LIMITS = Sampling()
