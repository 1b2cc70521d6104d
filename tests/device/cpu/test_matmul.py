"""oneDNN's products against torch's own, on any CPU."""

import copy

import pytest
import torch
from transformers import Qwen2Config, Qwen2Model

from tests.ranks import assert_same_run, train, zero
from tunebook.device import converters
from tunebook.device.cpu import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def at_any_size(set_value=setattr):
    """Returns a list that grows with each of oneDNN's products."""
    real, calls = matmul.onednn_mm, []

    def counted(*operands):
        if not calls:
            print("through oneDNN", flush=True)
        calls.append(None)
        return real(*operands)

    for name, value in {"LEAST_ROWS": 1, "LEAST_WIDTH": 1, "mkl_is_slow": lambda: True, "onednn_mm": counted}.items():
        set_value(matmul, name, value)
    return calls


@pytest.mark.parametrize(("trained", "count"), [(True, 21), (False, 14)])
def test_a_layers_output_and_gradients_equal_the_stock_ones(monkeypatch, trained, count):
    torch.manual_seed(0)
    sizes = {"hidden_size": 72, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
    stock = Qwen2Model(Qwen2Config(vocab_size=9, num_hidden_layers=1, **sizes)).requires_grad_(trained)
    torch.nn.init.normal_(stock.layers[0].self_attn.q_proj.bias)
    calls, results = at_any_size(monkeypatch.setattr), []
    converters.convert(ours := copy.deepcopy(stock), list(converters.PORTABLE))
    x, direction = torch.randn(2, 2, 70, 72)
    for model in ours, stock:
        output = model(inputs_embeds=(given := x.clone().requires_grad_()), use_cache=False)[0]
        output.backward(direction)
        results.append([output, given.grad, *(p.grad for p in model.parameters() if p.grad is not None)])
    assert len(calls) == count  # seven layers
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm() + 1e-7


def test_only_large_plain_fp32_products_are_taken(monkeypatch):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: True)
    x, weight = torch.empty(1, 256, 512), torch.empty(512, 512)
    assert matmul.suits(x, weight)
    others = (x[:, 1:], weight), (x, weight[1:]), (x.bfloat16(), weight.bfloat16()), (x, weight.to("meta"))
    assert not any(matmul.suits(*operands) for operands in others)
    with torch.autocast("cpu"):
        assert not matmul.suits(x, weight)


@pytest.mark.launch
@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        (["--training.recompute"], zero(3)),
        (["--lora.enabled"], zero(2)),
        ([], ["--parallelism.data-parallel-shard-degree", -1]),
    ],
    ids=["zero3", "zero2-lora", "fsdp2"],
)
def test_two_ranks_with_it_match_one_process_without(tmp_path, flags, engine):
    flags = [*flags, "--training.steps", 2, "--optimizer.name", "sgd", "--optimizer.lr", 0.1, "--training.report-to"]
    result = train(tmp_path / "two", *flags, "--training.micro-batch-size", 2, *engine, ranks=2, before=at_any_size)
    assert "through oneDNN" in result.output
    assert_same_run(result, train(tmp_path / "one", *flags))
