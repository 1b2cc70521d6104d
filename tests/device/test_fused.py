"""The portable converters against the stock modules, as they are and compiled."""

import pytest
import torch
from transformers import Qwen2Config, Qwen2Model

from tests.ranks import assert_same_tensors
from tunebook.device import comparison, fused
from tunebook.device.converters import PORTABLE, choose_kernels, convert
from tunebook.errors import UserError

CPU, CUDA, ALL = torch.device("cpu"), torch.device("cuda"), list(PORTABLE)


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    monkeypatch.setattr(comparison, "LENGTHS", (9, 1, 40, 17))


def decoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen2Model(Qwen2Config(vocab_size=20, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2), ("fp16", 4e-3)])
@pytest.mark.parametrize("names", [*([name] for name in ALL), ALL], ids="+".join)
def test_output_and_gradients_equal_the_plain_path(names, precision, tolerance):
    found, expected = comparison.trial(CPU, precision, names), comparison.trial(CPU, precision)
    assert found.keys() == expected.keys() and len(found) == 14
    assert comparison.largest_error(found, expected)[0] < tolerance


def test_a_converted_decoder_takes_batches_and_a_cache():
    plain, model, ids = decoder(), decoder(), torch.arange(12).view(2, 6)
    convert(model, ALL)
    expected = plain(ids)[0]
    torch.testing.assert_close(model(ids, use_cache=False)[0], expected)
    with torch.inference_mode():
        cache = model(ids[:, :5], use_cache=True).cache
        torch.testing.assert_close(model(ids[:, 5:], cache=cache)[0], expected[:, 5:])


def test_the_feed_forward_keeps_two_wide_tensors_in_place_of_four():
    def wide(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            model(torch.arange(7)[None], use_cache=False)
        return len({x.data_ptr() for x in kept if x.numel() == 7 * 200})

    convert(model := decoder(), ALL)
    assert (wide(decoder()), wide(model)) == (4, 2)


@pytest.mark.slow
def test_compiled_kernels_are_right_and_serve_every_length(monkeypatch):
    """Through all of torch.compile but its code generator, which needs a compiler and a minute."""
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for lengths in (9, 40), (64,), (3, 2), (256, 256), (1,):
        monkeypatch.setattr(comparison, "LENGTHS", lengths)
        found = comparison.trial(CPU, "bf16", ALL, kernels=fused.compiled(backend))
        # By the norm, as a single value may round the other way. bf16 itself is 1e-2 or more from fp32.
        assert_same_tensors(found, comparison.trial(CPU, "bf16", ALL), 2e-3)
        counts.append(len(graphs))
    assert counts == [8] * 5  # the rotation has four: of queries and of keys, there and back
    torch.compiler.reset()


def test_auto_compiles_on_cuda_alone_and_survives_a_missing_compiler(monkeypatch, capsys):
    monkeypatch.setattr(fused, "compile_error", lambda _device: None)
    assert choose_kernels("auto", CUDA, ALL) is choose_kernels("on", CPU, ALL) is fused.compiled()
    for wanted, device, names in ("auto", CPU, ALL), ("off", CUDA, ALL), ("auto", CUDA, []):
        assert choose_kernels(wanted, device, names) is fused.EAGER
    with pytest.raises(UserError, match="needs one of these"):
        choose_kernels("on", CPU, [])

    monkeypatch.setattr(fused, "compile_error", lambda _device: "no C compiler")
    assert choose_kernels("auto", CUDA, ALL) is fused.EAGER
    assert "no C compiler" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="no C compiler"):
        choose_kernels("on", CPU, ALL)
