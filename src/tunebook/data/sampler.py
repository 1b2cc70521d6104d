"""Which samples make up each step. Every rank works out the same steps, so none can run out before the others."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.config.sections import LoaderConfig, RecipeConfig, TrainingConfig
from tunebook.data.samples import Samples, TrainingData
from tunebook.errors import UserError


@dataclass(frozen=True)
class SamplerState:
    """How far a run has read. It counts samples, so it means the same on any layout and with any batch size."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Step:
    epoch: int
    micro_batches: list[np.ndarray]
    """For each micro-batch, its places in the epoch's order. Replica r takes numbers r, r + replicas, and so on.
    At an epoch's end some may be empty."""
    end: SamplerState


class GlobalBatchSampler:
    """Cuts each epoch's order of samples into the micro-batches of all ranks."""

    def __init__(
        self,
        sources: Sequence[Samples],
        training: TrainingConfig,
        loader: LoaderConfig,
        *,
        replicas: int = 1,
        weights: Sequence[float] = (),
        balance: bool = True,
    ) -> None:
        """Index the sources. `replicas` counts the ranks that take different samples. `balance` evens out the tokens of
        a step's micro-batches."""
        self.sources, self.training, self.loader = sources, training, loader
        self.replicas, self.balance = replicas, balance
        self.passes = training.gradient_accumulation_steps
        """The micro-batches of one replica in a step. There are fewer once they are `joined`."""
        self.lengths = np.concatenate([source.lengths for source in sources]).astype(np.int64)
        self.seconds = np.concatenate([source.seconds for source in sources])
        self._sizes = [len(source.lengths) for source in sources]
        self._starts = np.cumsum([0, *self._sizes])
        shares = [weight / sum(weights) for weight in weights]
        self._quotas = [max(1, round(share * len(self.lengths))) for share in shares] or self._sizes
        self.epoch_size = sum(self._quotas)
        self._cached_order = (-1, np.empty(0, np.int64))
        for source in sources:
            check_budget(source, training)

    def joined(self, passes: int) -> "GlobalBatchSampler":
        """Make a sampler with the same steps, in which each replica's micro-batches are joined into this many."""
        sampler = copy.copy(self)
        sampler.passes = passes
        return sampler

    def order(self, epoch: int) -> np.ndarray:
        """Give the epoch's samples, numbered through all sources."""
        if self._cached_order[0] != epoch:
            self._cached_order = (epoch, self._draw_order(epoch))
        return self._cached_order[1]

    def locate(self, sample: int) -> tuple[Samples, int]:
        """Find the source of a sample from `order`, and its index there."""
        source = int(self._starts.searchsorted(sample, side="right")) - 1
        return self.sources[source], int(sample - self._starts[source])

    def steps(self, start: SamplerState) -> Iterator[Step]:
        """Yield the steps from `start` on, without end."""
        for epoch, cuts, end in self._cuts(start):
            micro_batches = [np.arange(first, last) for first, last in itertools.pairwise(cuts)]
            micro_batches += [np.arange(0)] * (self._slots - len(micro_batches))
            if self.balance and self.training.samples_per_batch:
                micro_batches = self._balance_by_length(np.concatenate(micro_batches), epoch)
            if self.passes < self.training.gradient_accumulation_steps:
                # Of every `replicas` micro-batches in a row, each replica has one.
                stride = self.passes * self.replicas
                micro_batches = [np.concatenate(micro_batches[first::stride]) for first in range(stride)]
            yield Step(epoch, micro_batches, end)

    def count_steps(self, start: SamplerState, until_epochs: float) -> int:
        count, position, cuts = 0, start, self._cuts(start)
        while self.epochs_at(position) < until_epochs:
            count, position = count + 1, next(cuts)[2]
        return count

    def total_steps(self, step: int = 0, position: SamplerState = SamplerState()) -> int:
        """Count the steps of a whole run that has reached `position` after `step` steps."""
        return self.training.steps or step + self.count_steps(position, self.training.epochs or 0)

    def epochs_at(self, position: SamplerState) -> float:
        return position.epoch + position.offset / self.epoch_size

    @property
    def _slots(self) -> int:
        return self.replicas * self.training.gradient_accumulation_steps

    def _cuts(self, start: SamplerState) -> Iterator[tuple[int, list[int], SamplerState]]:
        """Yield for each step its epoch, the bounds of its micro-batches, and the position after it."""
        for epoch in itertools.count(start.epoch):
            offset = start.offset if epoch == start.epoch else 0
            ends = self._batch_ends(epoch, offset)
            while cuts := list(itertools.islice(ends, self._slots)):
                end = SamplerState(epoch, cuts[-1]) if cuts[-1] < self.epoch_size else SamplerState(epoch + 1)
                yield epoch, [offset, *cuts], end
                offset = cuts[-1]

    def _batch_ends(self, epoch: int, offset: int) -> Iterator[int]:
        training, size = self.training, self.epoch_size
        if training.samples_per_batch:
            yield from range(offset + training.samples_per_batch, size, training.samples_per_batch)
        elif training.tokens_per_batch:
            before = np.concatenate([[0], self.lengths[self.order(epoch)].cumsum()])
            while (offset := int(before.searchsorted(before[offset] + training.tokens_per_batch, "right")) - 1) < size:
                yield offset
        elif training.seconds_budget:
            longest = 0.0
            for place, seconds in enumerate(self.seconds[self.order(epoch)[offset:]].tolist(), offset):
                longest = max(longest, seconds)
                if longest * (place - offset + 1) > training.seconds_budget:
                    yield place
                    offset, longest = place, seconds
        yield size

    def _balance_by_length(self, places: np.ndarray, epoch: int) -> list[np.ndarray]:
        """Assign the samples, longest first, to the micro-batches in snake order, so that no rank waits long."""
        places = places[np.argsort(-self.lengths[self.order(epoch)[places]], kind="stable")]
        rounds, positions = np.divmod(np.arange(len(places)), self._slots)
        slots = np.where(rounds % 2, self._slots - 1 - positions, positions)
        return np.split(places[slots.argsort(kind="stable")], np.bincount(slots, minlength=self._slots).cumsum()[:-1])

    def _draw_order(self, epoch: int) -> np.ndarray:
        order = self._draw_fresh(epoch)
        if self.loader.replay_ratio:
            self._replay(order, epoch)
        if window := self.loader.sort_window:
            order = order[np.lexsort((self.lengths[order], np.arange(len(order)) // window))]
        return order

    def _draw_fresh(self, epoch: int) -> np.ndarray:
        draws = [self._draw(source, epoch) for source in range(len(self.sources))]
        if self.loader.curriculum or len(draws) == 1:
            return np.concatenate(draws)
        # Each source is spread evenly through the epoch, so any span of steps has the wanted mix.
        spread = np.concatenate([(np.arange(len(draw)) + 0.5) / len(draw) for draw in draws])
        return np.concatenate(draws)[spread.argsort(kind="stable")]

    def _replay(self, order: np.ndarray, epoch: int) -> None:
        """Fill evenly spaced places of `order` with uniform draws from the latest fresh samples, of earlier epochs too.
        That depends on the seed and the place alone, so there is no buffer to save, and no batch size or layout can
        change it."""
        size, rng = self.epoch_size, np.random.default_rng([self.training.seed, 2, epoch])
        # The random start keeps an unshuffled order from losing the same samples in every epoch.
        places = np.flatnonzero(np.diff(np.floor(np.arange(size + 1) * self.loader.replay_ratio + rng.random())))
        seen = epoch * size + places
        epochs, offsets = np.divmod(seen - rng.integers(np.minimum(seen + 1, self.loader.replay_buffer)), size)
        for earlier in np.unique(epochs)[::-1].tolist():  # this epoch first, while `order` is still fresh
            chosen = epochs == earlier
            order[places[chosen]] = (order if earlier == epoch else self._draw_fresh(earlier))[offsets[chosen]]

    def _draw(self, source: int, epoch: int) -> np.ndarray:
        """Take the epoch's share of the source's successive permutations, so no sample repeats before all are seen."""
        size, quota = self._sizes[source], self._quotas[source]
        first, skip = divmod(epoch * quota, size)
        passes = [self._permutation(source, number) for number in range(first, first + (skip + quota - 1) // size + 1)]
        return np.concatenate(passes)[skip : skip + quota] + self._starts[source]

    def _permutation(self, source: int, number: int) -> np.ndarray:
        size = self._sizes[source]
        if not self.loader.shuffle:
            return np.arange(size)
        order = np.random.default_rng([self.training.seed, 0, source, number]).permutation(size)
        window = self.loader.shuffle_window
        return order[(order // window).argsort(kind="stable")] if window else order


def build_sampler(config: RecipeConfig, data: TrainingData, replicas: int) -> GlobalBatchSampler:
    sources, weights, balance = list(data.train.values()), config.data.weights, not config.loss.mean_of_means
    return GlobalBatchSampler(
        sources, config.training, config.loader, replicas=replicas, weights=weights, balance=balance
    )


def check_budget(samples: Samples, training: TrainingConfig) -> None:
    """Refuse a token or seconds budget that one sample alone exceeds."""
    if training.seconds_budget and not samples.seconds.any():
        raise UserError("--training.seconds-budget needs audio; use --training.token-budget")
    budgets = {
        "token": (training.tokens_per_batch, samples.lengths),
        "seconds": (training.seconds_budget, samples.seconds),
    }
    for name, (budget, sizes) in budgets.items():
        if budget and float(sizes.max()) > budget:
            longest = samples.name(int(sizes.argmax()))
            raise UserError(f"--training.{name}-budget is {budget}, but {longest} takes {sizes.max():g}")
