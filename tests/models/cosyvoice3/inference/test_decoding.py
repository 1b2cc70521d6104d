"""The cache, batches and the sampler."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch

from tests.dispatch_guard import Guard
from tests.models.cosyvoice3.stock import StockLM
from tunebook.config.sections import LoraConfig
from tunebook.device.cpu.matmul import few_rows
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference.decoding import CachedBatch, Request, Sampling, decode
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.training.lora import add_lora

LAYOUT = Layout(6561)
GREEDY = Sampling(top_k=1, win_size=0)
CLIPS = [([5, 6], [7, 8, 9], []), ([5], [20], [30, 31, 32, 33, 34, 35, 36, 37]), ([], [40, 41], [50])]


def request(clip, least=4, most=30, seed=0):
    row = LAYOUT.build(*clip)
    return Request(row["input_ids"], row["is_speech"], least, most, [seed])


@pytest.fixture(scope="module")
def lm(demo):
    """With large weights, so that what it draws depends on what came before."""
    lm = copy.deepcopy(demo.lm)
    for name, parameter in lm.named_parameters():
        parameter.data *= 1 if "norm" in name else 6
    return lm


def test_cached_logits_equal_running_the_whole_prefix_again(demo):
    stock, batch, clips = StockLM(demo.folder.root), CachedBatch(demo.lm), copy.deepcopy(CLIPS)
    logits = batch.start([request(clip) for clip in clips])
    for step in range(20):
        with torch.no_grad():
            again = torch.stack([stock([clip])[1][-1] for clip in clips])
        torch.testing.assert_close(torch.from_numpy(logits), again, atol=1e-5, rtol=0)
        for clip, scores in zip(clips, logits, strict=True):
            clip[2].append(int(scores[: LAYOUT.start].argmax()))
        if step == 10:
            batch.keep([0, 2])
            del clips[1]
        logits = batch.extend([clip[2][-1] for clip in clips])


@pytest.mark.parametrize("sampling", [GREEDY, Sampling()], ids=["greedy", "sampled"])
def test_a_batch_equals_one_at_a_time(lm, sampling):
    requests = [request(clip, most=20 + 7 * index, seed=index) for index, clip in enumerate(CLIPS * 2)]
    alone = [decode(lm, [one], sampling)[0] for one in requests]
    assert decode(lm, requests, sampling, batch_size=4) == alone
    assert len({len(result.tokens) for result in alone}) > 1
    assert (alone[0].tokens[:4] == alone[3].tokens[:4]) == (sampling is GREEDY)


@pytest.mark.parametrize("stop", [LAYOUT.start, LAYOUT.end, LAYOUT.fill, LAYOUT.start + 199])
def test_no_stop_id_ends_the_speech_before_its_minimum(lm, stop):
    wanted = 100 * (torch.arange(lm.llm_decoder.out_features) == stop)
    with lm.llm_decoder.register_forward_hook(lambda module, inputs, output: output + wanted):
        [result] = decode(lm, [request(CLIPS[0], least=9)], Sampling())
        [quirky] = decode(lm, [request(CLIPS[0], least=9)], Sampling(blocked_ids=(LAYOUT.start,)))
    assert (len(result.tokens), result.stop_id) == (9, stop)
    assert len(quirky.tokens) == (9 if stop == LAYOUT.start else 0)


def test_a_model_in_training_decodes_with_its_adapters_and_is_left_as_it_was(lm):
    torch.manual_seed(0)
    wrapped = add_lora(copy.deepcopy(lm), LoraConfig(enabled=True, dropout=0.5), ["llm_decoder"]).train()
    for parameter in wrapped.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    attention, random_state, requests = wrapped.config._attn_implementation, torch.get_rng_state(), [request(CLIPS[0])]
    result = decode(wrapped, requests, GREEDY)
    assert all(module.training for module in wrapped.modules())
    assert wrapped.config._attn_implementation == attention and torch.equal(torch.get_rng_state(), random_state)
    assert result == decode(wrapped.merge_and_unload(), requests, GREEDY) != decode(lm, requests, GREEDY)


def test_a_diverged_model_is_named(lm):
    hook = lm.llm_decoder.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with hook, pytest.raises(UserError, match="not finite"):
        decode(lm, [request(CLIPS[0])], Sampling())


def test_decoding_uses_nothing_that_an_npu_lacks(lm):
    with Guard() as guard:
        decode(lm, [request(clip, most=2 + index) for index, clip in enumerate(CLIPS)], Sampling())
    assert any("attention" in name for name in guard.seen)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([], [4 / 9, 3 / 9, 2 / 9, 0]),
        ([0, 9, 9, 9], [4 / 9, 3 / 9, 2 / 9, 0]),
        # The first draw is 0 four times in nine, and then the other three share that in proportion.
        ([9, 0, 9, 9], [0, 3 / 9 + 4 / 9 * 3 / 6, 2 / 9 + 4 / 9 * 2 / 6, 4 / 9 * 1 / 6]),
    ],
)
def test_draws_have_the_specified_distribution(history, expected):
    sampling, rng, scores = Sampling(win_size=3, tau_r=0.3), np.random.default_rng(0), np.log([0.4, 0.3, 0.2, 0.1])
    counts = collections.Counter(sampling.draw(scores, history, rng) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert [counts[token] == 0 for token in range(4)] == [share == 0 for share in expected]
    assert dataclasses.replace(sampling, top_k=2).candidates(np.full(4, 0.25)).tolist() == [0, 1]


@pytest.mark.parametrize("bias", [True, False])
def test_the_product_for_few_rows_is_a_linear_layer(bias):
    layer, x = torch.nn.Linear(512, 24, bias), torch.randn(3, 2, 512)
    with torch.no_grad(), few_rows(x):
        ours = layer(x)
    torch.testing.assert_close(ours, layer(x))
