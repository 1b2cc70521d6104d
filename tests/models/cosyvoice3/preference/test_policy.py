"""GRPO's loss, against stock Qwen2 on each reading alone, and against the readings that the sampler really draws."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.cosyvoice3.stock import StockLM
from tunebook.data.packing import pack
from tunebook.models.cosyvoice3.config.presets import GrpoConfig
from tunebook.models.cosyvoice3.constants import SMALL
from tunebook.models.cosyvoice3.inference.decoding import Decoded, Decoder, Request, decode
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import published_name
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.preference.groups import reading_sample, rollout_sampling
from tunebook.models.cosyvoice3.preference.readings import Script
from tunebook.models.cosyvoice3.preference.rewards import advantages
from tunebook.training.chunked_forward import split_into_chunks

CONFIG = GrpoConfig(enabled=True, top_k=3, top_p=0.97)
LAYOUT = Layout(48)


@pytest.fixture
def model():
    model = load_model(open_folder(SMALL))
    model.grpo = CONFIG
    return model


@pytest.fixture(scope="module")
def script():
    encode = load_tokenizer(open_folder(SMALL)).encode
    return Script(None, encode("You are a helpful assistant.<|endofprompt|>"), encode("Ozymandias."), "", None)


def draw(model, script, count, most=200):
    sampling = rollout_sampling(CONFIG)
    first = script.request(LAYOUT, sampling, [0])
    requests = [Request(first.input_ids, first.is_speech, first.min_tokens, most, [seed]) for seed in range(count)]
    return decode(Decoder(model), requests, sampling, count)


def log_probability(stock, script, reading):
    """Of a reading under top-k and top-p, one token after another."""
    _, logits = stock([(script.instruct_ids, script.text_ids, reading.tokens)])
    total = 0
    for row, token in zip(logits, reading.tokens + [reading.stop_id] * (reading.stop_id is not None), strict=False):
        probabilities, kept = row.double().softmax(0), []
        for candidate in probabilities.argsort(descending=True)[: CONFIG.top_k].tolist():
            if probabilities[kept].sum() < CONFIG.top_p:
                kept.append(candidate)
        assert token in kept
        total = total + (probabilities[token] / probabilities[kept].sum()).log()
    return total


@pytest.mark.parametrize(("shares_prefixes", "pass_tokens"), [(False, 0), (True, 0), (True, 40)])
def test_a_group_of_unequal_lengths_gets_the_policy_gradient(model, script, shares_prefixes, pass_tokens):
    readings, rewards = draw(model, script, 4), [0.9, 0.2, 0.5, 0.0]
    readings[3] = Decoded(readings[3].tokens[:9])  # it ran into the limit, so no end was drawn
    assert len({len(reading.tokens) for reading in readings}) > 2

    stock, weights = StockLM(open_folder(SMALL).root), (np.array(rewards) - 0.4) / math.sqrt(0.46 / 4)
    drawn = sum(len(reading.tokens) for reading in readings) + 3
    expected = -sum(w * log_probability(stock, script, x) for w, x in zip(weights, readings, strict=True)) / drawn
    expected.backward()

    model.shares_prefixes, model.pass_tokens = shares_prefixes, pass_tokens
    row = pack([reading_sample(LAYOUT, script, x, w) for x, w in zip(readings, advantages(rewards), strict=True)])
    chunks = split_into_chunks(model, row)
    assert (len(chunks) > 1) == bool(pass_tokens)
    (loss := sum(model(**chunk, num_items_in_batch=drawn).loss for chunk in chunks)).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    for name, parameter in model.named_parameters():
        theirs = stock.get_parameter(published_name(name)).grad
        assert (parameter.grad - theirs).norm() <= 1e-3 * theirs.norm() + 1e-7, name


def test_readings_come_as_often_as_the_loss_says(model, script):
    """Their first tokens repeat, so a redraw would show, as would a least length or another cut."""
    counts = collections.Counter(tuple(reading.tokens) for reading in draw(model, script, 1000, most=7))
    assert len(counts) > 5
    total = 0
    for tokens, count in counts.items():
        row = pack([reading_sample(LAYOUT, script, Decoded(list(tokens)), 1)])
        total += (share := math.exp(-model(**row, num_items_in_batch=1).loss.item()))
        assert abs(count - 1000 * share) < 4 * math.sqrt(1000 * share) + 1, tokens
    assert 0.95 < total < 1.0001


def test_equal_rewards_give_no_gradient(model, script):
    pairs = zip(draw(model, script, 3), advantages([0.1] * 3), strict=True)
    model(**pack([reading_sample(LAYOUT, script, *pair) for pair in pairs])).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=2, max_size=16))
def test_advantages_keep_the_order_and_sum_to_nothing(thousandths):
    found = advantages([value / 1000 for value in thousandths])
    assert np.argsort(found, kind="stable").tolist() == np.argsort(thousandths, kind="stable").tolist()
    assert abs(found.sum()) < 1e-9
    assert found.std() == pytest.approx(min(1, np.std(thousandths) / 10))
