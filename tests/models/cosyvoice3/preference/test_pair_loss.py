"""The preference loss, against stock Qwen2 on each reading alone."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.models.cosyvoice3.stock import StockLM
from tunebook.data.packing import IGNORE, blank, pack
from tunebook.models.cosyvoice3.config.presets import DpoConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.pair_dataset import pair_sample
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.lm import preference_loss
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import published_name
from tunebook.training.chunked_forward import split_into_chunks

INSTRUCT = [5, 6, 7]
PAIRS = [
    ([8, 9], [10, 11, 12, 13, 14, 15, 16], [10, 11, 400]),
    ([20, 21, 22, 23], [30], [31, 32, 33, 34, 35]),
    ([8, 9], [40, 41], [40, 41, 42, 43]),
]
PLAIN = DpoConfig(supervised_weight=0)
OFFSETS = np.array([[3.0, -2.0], [-4.0, 1.5], [0.25, 7.0]])


@pytest.fixture
def model():
    return load_model(open_folder(DEMO))


def samples(reference):
    return [
        pair_sample(*(Layout(6561).build(INSTRUCT, text, speech) for speech in readings), values)
        for (text, *readings), values in zip(PAIRS, reference, strict=True)
    ]


def stock_log_probs(stock):
    """Of each reading's speech tokens and its end, and of nothing else."""
    return torch.stack([torch.stack([-stock([(INSTRUCT, text, s)])[0] for s in both]) for text, *both in PAIRS])


@pytest.mark.parametrize("shares_prefixes", [False, True])
@pytest.mark.parametrize(
    "config",
    [PLAIN, replace(PLAIN, beta=2, log_probs="mean"), DpoConfig()],
    ids=["sum", "mean", "supervised"],
)
def test_pairs_of_unequal_lengths_get_the_stock_loss_and_gradient(model, config, shares_prefixes):
    stock = StockLM(open_folder(DEMO).root)
    log_probs = stock_log_probs(stock)
    reference, terms, rewards = log_probs.detach().numpy() + OFFSETS, [], []
    for (_, *readings), now, before in zip(PAIRS, log_probs, reference, strict=True):
        counts = [len(speech) + 1 if config.log_probs == "mean" else 1 for speech in readings]
        rewards.append([config.beta * (now[side] - before[side]) / counts[side] for side in (0, 1)])
        supervised = -now[0] / (len(readings[0]) + 1)
        terms.append(torch.log(1 + torch.exp(rewards[-1][1] - rewards[-1][0])) + config.supervised_weight * supervised)
    (expected := sum(terms) / 3).backward()

    model.dpo, model.shares_prefixes = config, shares_prefixes
    output = model(**pack(samples(reference)))
    output.loss.backward()
    torch.testing.assert_close(output.log_probs, log_probs.detach())
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    chosen, rejected = (sum(pair[side].item() for pair in rewards) for side in (0, 1))
    wanted = {"chosen_reward": chosen, "rejected_reward": rejected, "reward_margin": chosen - rejected}
    assert {name: output.sums[name].item() for name in wanted} == pytest.approx(wanted, abs=1e-4)
    assert output.sums["reward_accuracy"] == 2
    for name, parameter in model.named_parameters():
        theirs = stock.get_parameter(published_name(name)).grad
        assert (parameter.grad - theirs).norm() <= 1e-4 * theirs.norm() + 1e-8, name


def test_only_speech_targets_count(model):
    """With every token equally likely, a log-probability counts its targets."""
    torch.nn.init.zeros_(model.llm_decoder.weight)
    counts = model(**pack(samples(OFFSETS))).log_probs / -math.log(6761)
    assert counts.flatten().tolist() == pytest.approx([len(speech) + 1 for _, *both in PAIRS for speech in both])


def test_the_loss_is_ln_2_at_the_reference_whatever_shares_the_row(model):
    reference = [model(**pack([sample])).log_probs[0].numpy() for sample in samples(OFFSETS)]
    row, model.dpo = samples(reference), PLAIN
    assert model(**pack([*row[::-1], blank(row[0], 5)])).loss.item() == pytest.approx(math.log(2), abs=1e-5)

    empty = model(**pack([blank(row[0], 2)]))
    empty.loss.backward()
    assert empty.loss == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_a_pair_shares_its_start_and_is_never_parted_by_passes(model):
    row = samples(OFFSETS)
    segments = pack(row[:1])["segments"]
    assert (segments.lengths, segments.inner.lengths) == ((14 + 10,), (14, 10))
    assert segments.inner.computed == 14 + 1  # the prompt and two speech tokens are the same

    whole = model(**pack(row), num_items_in_batch=3)
    model.pass_tokens = 4
    parts = [model(**inputs, num_items_in_batch=3) for inputs in split_into_chunks(model, pack(row))]
    assert [len(part.log_probs) for part in parts] == [1, 1, 1]
    torch.testing.assert_close(sum(part.loss for part in parts), whole.loss)


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_with_breaks_packs_as_its_sequences_would(seed):
    rng = np.random.default_rng(seed)
    sequences = [Layout(6561).build(INSTRUCT, *rng.integers(2, size=(2, rng.integers(1, 5)))) for _ in range(8)]
    pairs = [pair_sample(*sequences[start : start + 2], rng.normal(size=2)) for start in range(0, 8, 2)]
    for part, parts in (0, 1), (1, 3):
        ours, theirs = pack(pairs, part, parts), pack(sequences, part, parts)
        assert ours["segments"].inner.lengths == theirs["segments"].lengths
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs if name != "segments")
    assert (pairs[0]["labels"] != IGNORE).sum() == sum((one["labels"] != IGNORE).sum() for one in sequences[:2])


@pytest.mark.golden
def test_the_formula_is_the_reference_implementations(golden):
    stored = load_file(golden / "golden/losses.safetensors")
    log_probs, reference = stored["dpo.logps"].T.split(2, 1)
    loss, sums = preference_loss(log_probs, reference, torch.ones_like(reference), replace(PLAIN, beta=0.01))
    torch.testing.assert_close(loss / len(log_probs), stored["dpo.loss_plain"])
    for name in "chosen_reward", "rejected_reward":
        torch.testing.assert_close(sums[name], stored[f"dpo.{name}"].sum())
