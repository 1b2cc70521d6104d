"""The model against its equations in plain NumPy, and what must never leak between positions or samples."""

import math

import numpy as np
import pytest
import torch

from tunebook.data.packing import pack
from tunebook.models.neuroflow.model import NeuroFlowConfig, NeuroFlowForCausalLM
from tunebook.training.causal_lm import pack_causal_lm

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 4, "gate_window": 5, "active_features": 6}
ORIGINAL = {"residuals": False, "pooling": "mean"}
BARE = dict.fromkeys(["rope", "qk_norm", "swiglu", "bridge"], False) | {"gate_window": 1}
variants = pytest.mark.parametrize("settings", [{}, ORIGINAL, BARE], ids=["default", "original", "bare"])


def tiny(**settings):
    torch.manual_seed(0)
    model = NeuroFlowForCausalLM(NeuroFlowConfig(**SIZES | settings)).eval()
    for parameter in model.parameters():  # or the zero biases and unit gains would hide mistakes
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def next_token_logits(model, ids):
    """The equations for one prefix, in float64, a position and a head at a time."""
    c, w = model.config, {name: value.double().numpy() for name, value in model.model.state_dict().items()}
    width, size = c.hidden_size, c.hidden_size // c.num_attention_heads

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def layer_norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def softmax(x):
        return np.exp(x) / np.exp(x).sum()

    def head(layer, kind, x, t, number):
        u = linear(f"{layer}.{kind}_proj", x).reshape(-1, size)[number]
        if kind != "v" and c.rope:
            turned = (u[: size // 2] + 1j * u[size // 2 :]) * np.exp(1j * t / 1e4 ** (np.arange(0, size, 2) / size))
            u = np.concatenate([turned.real, turned.imag])
        if kind != "v" and c.qk_norm:
            u = u / np.sqrt((u**2).mean() + 1e-5) * w[f"{layer}.{kind}_norm.weight"]
        return u

    def attend(layer, xs, t):
        heads = []
        for h in range(c.num_attention_heads):
            shared = h // (c.num_attention_heads // c.num_key_value_heads)
            k, v = (np.array([head(layer, kind, xs[s], s, shared) for s in range(t + 1)]) for kind in "kv")
            heads.append(softmax(k @ head(layer, "q", xs[t], t, h) / math.sqrt(size)) @ v)
        return layer_norm(f"{layer}.norm", xs[t] + linear(f"{layer}.o_proj", np.concatenate(heads)))

    def rest(xs, t):
        sums = sum(w["gate.kernel"][:, lag] * xs[t - lag] for lag in range(min(c.gate_window, t + 1)))
        x = xs[t] / (1 + np.exp(-linear("gate.mix_proj", sums)))
        if c.swiglu:
            g = linear("mixer.gate_proj", x)
            x = c.residuals * x + linear("mixer.down_proj", g / (1 + np.exp(-g)) * linear("mixer.up_proj", x))
        z = linear("mixer.encode_proj", x)
        x = c.residuals * x + linear("mixer.decode_proj", z * (abs(z) >= sorted(abs(z))[-c.active_features]))
        return layer_norm("norm", x + softmax(linear("mixer.read_proj", x)) @ w["mixer.memory"])

    def position(t):
        return [(math.cos if i % 2 else math.sin)(t / 1e4 ** ((i - i % 2) / width)) for i in range(width)]

    table = w["embed_tokens.weight"]
    xs = [math.sqrt(width) * table[token] + position(t) for t, token in enumerate(ids)]
    for layer in range(c.num_hidden_layers):
        xs = [attend(f"layers.{layer}", xs, t) for t in range(len(ids))]
    xs = [rest(xs, t) for t in range(len(ids))]
    pooled = np.mean(xs, 0) if c.pooling == "mean" else xs[-1]
    return table @ linear("out_proj", linear("bridge_proj", pooled) if c.bridge else pooled)


@variants
def test_every_position_follows_the_equations_of_its_prefix(settings):
    model, ids = tiny(**settings), [2, 17, 4, 33, 33, 9, 48, 21]
    expected = [next_token_logits(model, ids[: end + 1]) for end in range(len(ids))]
    np.testing.assert_allclose(model(torch.tensor([ids])).logits[0].detach(), expected, atol=1e-4)


@variants
def test_a_position_of_a_packed_row_depends_on_its_own_samples_past_alone(settings):
    model, lengths = tiny(**settings), (7, 1, 3, 8)
    alone = [model.model(torch.arange(4, 4 + length)[None])[0] for length in lengths]
    assert pack_causal_lm(model).packed
    row = pack([{"input_ids": np.arange(4, 4 + length), "labels": np.zeros(length, int)} for length in lengths])
    inputs = []
    model.model.embed_tokens.register_forward_hook(lambda _module, _ids, vectors: inputs.append(vectors))
    hidden = model.model(row["input_ids"], position_ids=row["position_ids"], segments=row["segments"])[0]
    torch.testing.assert_close(hidden, torch.cat(alone, 1), atol=1e-4, rtol=1e-4)
    reach = [torch.autograd.grad(x.square().sum(), inputs, retain_graph=True)[0][0].any(-1) for x in hidden[0]]
    assert torch.equal(torch.stack(reach), torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool())


@variants
def test_generation_with_a_cache_and_padding_equals_whole_passes(settings):
    model, prompts = tiny(**settings), torch.tensor([[2, 7, 8, 9], [0, 0, 2, 30]])
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    result = model.generate(prompts, attention_mask=(prompts > 0).long(), **options)
    for ids, logits, padding in zip(result.sequences, torch.stack(result.logits, 1), (0, 2), strict=True):
        torch.testing.assert_close(logits, model(ids[None, padding:-1]).logits[0, -8:], atol=1e-4, rtol=1e-4)


def test_the_scripts_size():
    with torch.device("meta"):
        model = NeuroFlowForCausalLM(NeuroFlowConfig(memory_slots=32))
    assert model.num_parameters() == 363_115_520 - 2 * 2048**2  # less the write and erase matrices, which never act


@pytest.mark.parametrize(("name", "variance"), [("xavier", 2 / (32 + 128)), ("kaiming", 2 / 32)])
def test_initializers(name, variance):
    torch.manual_seed(0)
    mixer = NeuroFlowForCausalLM(NeuroFlowConfig(**SIZES, initializer=name)).model.mixer
    assert mixer.up_proj.weight.var().item() == pytest.approx(variance, rel=0.1)
    assert not mixer.up_proj.bias.any() and not torch.equal(mixer.up_proj.weight, mixer.gate_proj.weight)


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "as-under-zero"])
def test_in_bf16(autocast):
    model, ids = tiny(pooling="mean", active_features=32), np.arange(4, 20)
    pack_causal_lm(model)
    row = pack([{"input_ids": ids[:-1], "labels": ids[1:]}] * 2)
    exact = model(**row).loss.item()
    with torch.autocast("cpu", enabled=autocast):
        loss = (model if autocast else model.bfloat16())(**row).loss
    loss.backward()
    assert exact != loss.item() == pytest.approx(exact, rel=0.02)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_the_gates_gradients_are_those_of_a_sum_over_lags():
    gate, history = tiny(gate_window=64).model.gate, torch.randn(1, 163, 32, requires_grad=True)
    sums = sum(gate.kernel[:, lag] * history[:, 63 - lag : 163 - lag] for lag in range(64))
    outputs = gate(history[:, 63:], history, torch.arange(100)), history[:, 63:] * gate.mix_proj(sums).sigmoid()
    ours, expected = (torch.autograd.grad(x.square().sum(), [gate.kernel, history]) for x in outputs)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
