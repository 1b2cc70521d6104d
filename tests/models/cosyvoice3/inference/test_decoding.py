"""The cache, batches and the sampler."""

import contextlib
import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.dispatch_guard import Guard, Recorder
from tests.models.cosyvoice3.stock import StockLM
from tunebook.config.sections import LoraConfig
from tunebook.device.cpu.matmul import few_rows
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.decoding import Decoded, Decoder, Request, RollingBatch, decode, steps
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.training.lora import add_lora

LAYOUT = Layout(6561)
GREEDY = Sampling(top_k=1, win_size=0)
BOTH_WAYS = pytest.mark.parametrize("static", [False, True], ids=["cpu", "accelerator"])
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


@contextlib.contextmanager
def scores_of(lm):
    found = []
    with lm.llm_decoder.register_forward_hook(lambda module, inputs, output: found.append(output)):
        yield found


@pytest.fixture
def short_spans(monkeypatch):
    """Short sequences then outgrow their cache, and a few rows their batch."""
    for name, value in ("_CPU_SPAN", 8), ("_LEAST_SPAN", 16), ("_LEAST_ROWS", 2), ("_BURST", 4):
        monkeypatch.setattr(decoding, name, value)


@BOTH_WAYS
def test_cached_scores_equal_running_the_whole_prefix_again(demo, short_spans, static):
    stock, lengths = StockLM(demo.folder.root), [20, 8, 20]
    requests = [request(clip, length, length) for clip, length in zip(CLIPS, lengths, strict=True)]
    with scores_of(demo.lm) as found:
        drawn = list(steps(Decoder(demo.lm, static=static), requests, GREEDY))
    for row, (instruction, text, prompt) in enumerate(CLIPS):
        tokens = [token for owner, token in drawn if owner == row]
        with torch.no_grad():
            again = stock([(instruction, text, prompt + tokens[:-1])])[1][-lengths[row] :]
        ours = [scores[row - (row == 2 and step >= 8)] for step, scores in enumerate(found[: lengths[row]])]
        torch.testing.assert_close(torch.stack(ours), again, atol=1e-5, rtol=0)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("sampling", "precision"),
    [(GREEDY, "fp32"), (Sampling(), "fp32"), (Sampling(top_k=2), "int8")],
    ids=["greedy", "sampled", "int8"],
)
def test_a_batch_equals_one_at_a_time(lm, short_spans, sampling, precision, static):
    requests = [request(clip, most=10 + 5 * index, seed=index) for index, clip in enumerate(CLIPS * 2)]
    alone = [decode(Decoder(lm, precision), [one], sampling)[0] for one in requests]
    assert decode(Decoder(lm, precision, static), requests, sampling, batch_size=4) == alone
    assert len({len(result.tokens) for result in alone}) > 1
    assert (alone[0].tokens[:8] == alone[3].tokens[:8]) == (sampling is GREEDY)


@BOTH_WAYS
@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_join_and_leave_do_not_change_the_others(lm, short_spans, static, seed):
    rng, sampling = np.random.default_rng(seed), Sampling()
    requests = [request(CLIPS[index % 3], most=int(rng.integers(5, 30)), seed=index) for index in range(8)]
    batch, waiting = RollingBatch(Decoder(lm, static=static), sampling), list(enumerate(requests))
    going, results, dropped = {}, [Decoded() for _ in requests], {2, 5}
    while waiting or going:
        while waiting and (not going or rng.random() < 0.4):
            going.update([waiting.pop(0)])
        for index, token, is_last in batch.step(going):
            results[index].add(token, LAYOUT.start)
            if is_last or (index in dropped and len(results[index].tokens) > 2):
                going.pop(index, None)
    for index, (one, result) in enumerate(zip(requests, results, strict=True)):
        [alone] = decode(Decoder(lm), [one], sampling)
        assert result.tokens == alone.tokens[: max(3, len(result.tokens)) if index in dropped else None]


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_lower_precision_stays_close_and_leaves_the_model_as_it_was(lm, precision):
    before = copy.deepcopy(lm.state_dict())
    with scores_of(lm) as found:
        for each in "fp32", precision:
            decode(Decoder(lm, each), [request(clip, most=1) for clip in CLIPS], GREEDY)
    assert 1e-4 < (found[1] - found[0]).norm() / found[0].norm() < 0.08
    torch.testing.assert_close(lm.state_dict(), before, atol=0, rtol=0)


@pytest.fixture
def captures(monkeypatch):
    """Stands in for CUDA's graphs. It too replays only the recorded operations, on the tensors that they had."""

    def capture(step, device):
        with Recorder() as recorder:
            step()
        assert not recorder.waits
        made.append(recorder)
        return recorder.replay

    made = []
    monkeypatch.setattr(decoding, "capture", capture)
    return made


def test_a_captured_step_gives_the_same_tokens_and_is_captured_once(lm, captures):
    requests = [request(clip, most=4 + 3 * index, seed=index) for index, clip in enumerate([*CLIPS, CLIPS[0]])]
    decoder = Decoder(lm, static=True)
    ours = [*decode(decoder, requests[:3], Sampling()), *decode(decoder, requests[3:], Sampling())]
    assert len(captures) == 1
    assert ours == decode(Decoder(lm), requests, Sampling(), batch_size=1)


def test_a_callers_modes_change_nothing(lm):
    decoder, requests = Decoder(lm, static=True), [request(CLIPS[0], 8, 8)]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        first = decode(decoder, requests, GREEDY)
    assert decode(decoder, requests, GREEDY) == first


def test_a_step_in_bf16_reads_no_value_and_no_tensor_of_the_host(lm, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it refuses the meta device
    decoder = Decoder(copy.deepcopy(lm).to("meta"), "bf16")
    batch = decoder.acquire(decoder.shape(3, 20), Sampling())
    batch.start([request(clip) for clip in CLIPS])
    with Recorder() as recorder:
        batch._step()
    assert {value.device.type for value in tree_leaves(recorder.calls) if torch.is_tensor(value)} == {"meta"}
    assert {decoder.shape(rows, length) for rows in range(1, 33) for length in range(2000)} == {
        (32, span) for span in (512, 1024, 2048)
    }


def test_two_streams_can_take_turns(lm, short_spans):
    decoder, requests = Decoder(lm, static=True), [request(CLIPS[0], 12, 12, seed) for seed in range(2)]
    alone = [list(steps(decoder, [one], Sampling())) for one in requests]
    turns = zip(*(steps(decoder, [one], Sampling()) for one in requests), strict=True)
    assert list(turns) == list(zip(*alone, strict=True))


def test_the_host_waits_once_for_eight_tokens(lm):
    decoder = Decoder(lm, static=True)
    with Recorder() as recorder:
        decode(decoder, [request(CLIPS[0], 16, 16)], Sampling())
    assert recorder.waits == 2


@pytest.mark.parametrize("stop", [LAYOUT.start, LAYOUT.end, LAYOUT.fill, LAYOUT.start + 199])
def test_no_stop_id_ends_the_speech_before_its_minimum(lm, stop):
    ids = torch.arange(lm.llm_decoder.out_features)
    wanted = 200 * (ids == stop) - 100 * (ids >= LAYOUT.start)
    with lm.llm_decoder.register_forward_hook(lambda module, inputs, output: output + wanted):
        [result] = decode(Decoder(lm), [request(CLIPS[0], least=9)], Sampling())
        [quirky] = decode(Decoder(lm), [request(CLIPS[0], least=9)], Sampling(blocked_ids=(LAYOUT.start,)))
    assert (len(result.tokens), result.stop_id) == (9, stop)
    assert len(quirky.tokens) == (9 if stop == LAYOUT.start else 0)


def test_a_model_in_training_decodes_with_its_adapters_and_is_left_as_it_was(lm):
    torch.manual_seed(0)
    wrapped = add_lora(copy.deepcopy(lm), LoraConfig(enabled=True, dropout=0.5), ["llm_decoder"]).train()
    for parameter in wrapped.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    attention, random_state, requests = wrapped.config._attn_implementation, torch.get_rng_state(), [request(CLIPS[0])]
    result = decode(Decoder(wrapped), requests, GREEDY)
    assert all(module.training for module in wrapped.modules())
    assert wrapped.config._attn_implementation == attention and torch.equal(torch.get_rng_state(), random_state)
    assert (
        result == decode(Decoder(wrapped.merge_and_unload()), requests, GREEDY) != decode(Decoder(lm), requests, GREEDY)
    )


def test_a_diverged_model_is_named(lm):
    hook = lm.llm_decoder.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with hook, pytest.raises(UserError, match="not finite"):
        decode(Decoder(lm), [request(CLIPS[0])], Sampling())


def test_decoding_uses_nothing_that_an_npu_lacks(lm):
    with Guard() as guard:
        decode(Decoder(lm), [request(clip, most=2 + index) for index, clip in enumerate(CLIPS)], Sampling())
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
    sampling, count = Sampling(win_size=3, tau_r=0.3), 3000
    scores, recent = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log(), torch.tensor([[-1, -1, -1, *history][-3:]])
    noise = np.random.default_rng(0).standard_exponential((count, sum(sampling.noise_sizes(4))), np.float32)
    counts = sampling.draw(scores.expand(count, -1), recent, torch.from_numpy(noise))[:, 0].bincount(minlength=4)
    assert (counts / count).tolist() == pytest.approx(expected, abs=0.025)
    assert (counts == 0).tolist() == [share == 0 for share in expected]
    assert dataclasses.replace(sampling, top_k=2).candidates(torch.full((1, 4), 0.25))[0].tolist() == [[0, 1]]


def test_a_token_comes_back_only_once_it_has_left_the_window(lm):
    wanted = 50 * (torch.arange(lm.llm_decoder.out_features) == 37)  # also the last token of the prompt
    with lm.llm_decoder.register_forward_hook(lambda module, inputs, output: output + wanted):
        [result] = decode(Decoder(lm), [request(CLIPS[1], 9, 9)], Sampling(win_size=3))
    assert [place for place, token in enumerate(result.tokens) if token == 37] == [0, 4, 8]


@pytest.mark.parametrize("bias", [True, False])
def test_the_product_for_few_rows_is_a_linear_layer(bias):
    layer, x = torch.nn.Linear(512, 24, bias), torch.randn(3, 2, 512)
    with torch.no_grad(), few_rows(x):
        ours = layer(x)
    torch.testing.assert_close(ours, layer(x))
