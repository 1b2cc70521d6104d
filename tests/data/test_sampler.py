import collections
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.config.sections import LoaderConfig, TrainingConfig
from tunebook.config.values import override
from tunebook.data.loader import PackedDataset
from tunebook.data.packing import IGNORE, pack
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.errors import UserError

quick = settings(derandomize=True, deadline=None, max_examples=60)
lengths = st.lists(st.integers(2, 50), min_size=1, max_size=40)
batching = st.sampled_from(
    [{"micro_batch_size": 1}, {"micro_batch_size": 4}, {"token_budget": 70}, {"seconds_budget": 7}]
)


@dataclass
class Source:
    lengths: np.ndarray

    @property
    def seconds(self):
        return self.lengths / 10

    def name(self, index):
        return f"clip-{index}"

    def build(self, index, rng):
        return dict.fromkeys(["input_ids", "labels"], rng.integers(1000, size=self.lengths[index]))


def build_sampler(*sizes, loader=None, options=None, **training):
    config = override(TrainingConfig(), training, "test")
    return GlobalBatchSampler([Source(np.array(s)) for s in sizes], config, loader or LoaderConfig(), **options or {})


def steps_of(plan, epochs, start=None):
    """Each step as its rows of sample numbers."""
    start = start or SamplerState()
    steps = itertools.islice(plan.steps(start), plan.count_steps(start, epochs))
    return [[plan.order(step.epoch)[row].tolist() for row in step.micro_batches] for step in steps]


@quick
@given(lengths, batching, st.integers(1, 3), st.integers(1, 5), st.integers(1, 5))
def test_joining_leaves_each_rank_its_samples_of_each_step(sizes, batch, replicas, accumulation, passes):
    plan = build_sampler(sizes, **batch, gradient_accumulation_steps=accumulation, options={"replicas": replicas})
    passes = min(passes, accumulation)
    for apart, joined in zip(steps_of(plan, 2), steps_of(plan.joined(passes), 2), strict=True):
        assert len(joined) == passes * replicas
        for rank in range(replicas):
            assert sorted(itertools.chain(*joined[rank::replicas])) == sorted(itertools.chain(*apart[rank::replicas]))


@quick
@given(lengths, batching, st.integers(1, 4), st.integers(1, 3))
def test_every_rank_has_the_same_steps_and_every_sample_comes_once(sizes, batch, replicas, accumulation):
    plan = build_sampler(sizes, **batch, gradient_accumulation_steps=accumulation, options={"replicas": replicas})
    steps = steps_of(plan, 1)
    assert {len(step) for step in steps} == {replicas * accumulation}
    rows = [row for step in steps for row in step if row]
    assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
    for row, following in itertools.zip_longest(rows, rows[1:]):
        cost = {
            "micro_batch_size": len,
            "token_budget": lambda row: sum(sizes[i] for i in row),
            "seconds_budget": lambda row: len(row) * (max(sizes[i] for i in row) / 10),
        }
        ((kind, limit),) = batch.items()
        assert cost[kind](row) <= limit
        if following and kind != "micro_batch_size":
            assert cost[kind](row + following[:1]) > limit


@quick
@given(lengths, batching, st.data())
def test_a_plan_goes_on_from_any_step(sizes, batch, data):
    plan = build_sampler(sizes, **batch, options={"replicas": 2})
    whole = steps_of(plan, 3)
    done = data.draw(st.integers(1, len(whole)))
    position = next(itertools.islice(plan.steps(SamplerState()), done - 1, None)).end
    assert steps_of(build_sampler(sizes, **batch, options={"replicas": 2}), 3, position) == whole[done:]


@quick
@given(lengths)
def test_a_global_batch_does_not_depend_on_its_split(sizes):
    def batches(size, accumulation, replicas):
        options = {"replicas": replicas}
        plan = build_sampler(sizes, micro_batch_size=size, gradient_accumulation_steps=accumulation, options=options)
        return [sorted(itertools.chain(*step)) for step in steps_of(plan, 2)]

    assert batches(12, 1, 1) == batches(2, 3, 2) == batches(3, 1, 4)


def test_rows_are_balanced_by_tokens():
    plan = build_sampler(range(1, 9), micro_batch_size=4, options={"replicas": 2})
    assert [sum(sample + 1 for sample in row) for row in steps_of(plan, 1)[0]] == [18, 18]


def test_the_order_follows_the_seed_the_epoch_and_the_windows():
    sizes = np.random.default_rng(0).integers(2, 50, 40)
    order = build_sampler(sizes).order(0).tolist()
    assert order == build_sampler(sizes).order(0).tolist()
    assert order != build_sampler(sizes).order(1).tolist()
    assert order != build_sampler(sizes, seed=1).order(0).tolist()
    assert build_sampler(sizes, loader=LoaderConfig(shuffle=False)).order(1).tolist() == list(range(40))
    windowed = build_sampler(sizes, loader=LoaderConfig(shuffle_window=10)).order(0)
    assert (windowed // 10 == np.arange(40) // 10).all()
    assert (windowed != np.arange(40)).any()
    by_length = build_sampler(sizes, loader=LoaderConfig(sort_window=20)).order(0).tolist()
    assert by_length == [i for half in (order[:20], order[20:]) for i in sorted(half, key=sizes.__getitem__)]


def test_the_order_of_a_seed_never_changes():
    """A checkpoint stores only a position in it."""
    assert build_sampler([5] * 6, [5] * 3).order(1).tolist() == [3, 8, 1, 2, 6, 0, 4, 7, 5]


def test_weights_are_honoured_throughout_and_replay_goes_round():
    plan = build_sampler([5] * 100, [5] * 900, options={"weights": (9, 1)})
    order = np.concatenate([plan.order(epoch) for epoch in range(9)])
    assert ((order < 100).reshape(-1, 50).sum(1) == 45).all()
    counts = collections.Counter(order.tolist())
    assert {counts[sample] for sample in range(100)} == {81}
    assert {counts[sample] for sample in range(100, 1000)} == {1}
    assert plan.locate(100) == (plan.sources[1], 0)


def test_a_row_takes_its_token_budget_exactly_and_not_one_more():
    plan = build_sampler([5, 5, 5, 6, 4], token_budget=10, loader=LoaderConfig(shuffle=False))
    assert steps_of(plan, 1) == [[[0, 1]], [[2]], [[3, 4]]]


def test_a_sample_is_built_from_new_draws_in_each_epoch_and_the_same_after_a_resume():
    def draws(start, steps):
        return [row["input_ids"].tolist() for row in PackedDataset(plan, start, steps)]

    plan = build_sampler([4, 4], micro_batch_size=1, loader=LoaderConfig(shuffle=False))
    whole = draws(SamplerState(), 4)
    assert len(set(map(str, whole))) == 4
    assert draws(SamplerState(1, 1), 1) == whole[3:]


def test_a_sample_over_the_budget_is_named():
    with pytest.raises(UserError, match="token-budget is 20, but clip-1 takes 21"):
        build_sampler([5, 21], token_budget=20)


@quick
@given(lengths, st.integers(1, 4))
def test_the_slices_of_a_row_add_up_to_it(sizes, parts):
    samples = [{"labels": np.where(np.arange(size) % 3, size, IGNORE)} for size in sizes]
    slices = [pack(samples, part, parts) for part in range(parts)]
    assert len({piece["labels"].shape for piece in slices}) == 1
    targets = [label for piece in slices for label in piece["labels"][0, piece["target_index"]].tolist()]
    assert targets == [label for sample in samples for label in sample["labels"] if label != IGNORE]
    positions = [position for piece in slices for position in piece["position_ids"][0].tolist()]
    assert positions == [position for length in slices[0]["segments"].lengths for position in range(length)]
    assert list(slices[0]["segments"].lengths[: len(sizes)]) == sizes


def test_a_curriculum_takes_the_sources_in_turn_and_shuffles_each():
    order = build_sampler([5] * 30, [5] * 20, loader=LoaderConfig(curriculum=True)).order(0).tolist()
    assert sorted(order[:30]) == list(range(30)) != order[:30]
    assert sorted(order[30:]) == list(range(30, 50))


@pytest.mark.parametrize("buffer", [7, 1000])
def test_replay_draws_uniformly_from_the_latest_samples_across_epochs(buffer):
    size, loader = 4000, LoaderConfig(shuffle=False, replay_ratio=0.25, replay_buffer=buffer)
    plan = build_sampler([5] * size, loader=loader)
    ages = np.concatenate([(np.arange(size) - plan.order(epoch)) % size for epoch in range(4)])
    assert (ages[:size] <= np.arange(size)).all()  # nothing comes from before the start
    assert ages.max() < buffer
    assert (ages[size:] > np.arange(3 * size) % size).any()  # from the epoch before
    assert np.count_nonzero(ages.reshape(-1, 32), axis=1).max() == 8
    # A draw of the newest sample, at age 0, changes nothing.
    assert np.count_nonzero(ages[size:]) == pytest.approx(0.75 * size * (1 - 1 / buffer), rel=0.03)
    assert ages[size:][ages[size:] > 0].mean() == pytest.approx(buffer / 2, rel=0.05)


@quick
@given(lengths, st.floats(0.05, 1), st.integers(2, 200))
def test_replay_is_the_same_on_any_layout_and_after_a_resume(sizes, ratio, buffer):
    loader = LoaderConfig(replay_ratio=ratio, replay_buffer=buffer)
    whole = steps_of(build_sampler(sizes, loader=loader, micro_batch_size=6), 3)
    split = build_sampler(sizes, loader=loader, micro_batch_size=2, options={"replicas": 3})
    resumed = steps_of(split, 3, SamplerState(2))
    assert [sorted(itertools.chain(*step)) for step in resumed] == [sorted(s[0]) for s in whole[-len(resumed) :]]
