"""Converted modules against plain ones, with the operators' double in place of an NPU."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Qwen2Config, Qwen2Model

from tests import npu_double
from tunebook.data.packing import Segments
from tunebook.device import comparison, npu_kernels
from tunebook.device.attention import per_sequence
from tunebook.device.converters import CONVERTERS, PORTABLE, choose_converters, convert
from tunebook.errors import UserError

pytestmark = npu_double.needs_double

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
CALLS_PER_PASS = {
    "npu_rms_norm": {"npu_rms_norm": 3},
    "npu_rope": {"npu_rotary_mul": 2},
    "npu_swiglu": {"npu_swiglu": 1},
    "npu_fusion_attention": {"npu_fusion_attention": 1},
}


def sizes(**changes):
    return Qwen2Config(**SIZES | {"vocab_size": 20, "num_hidden_layers": 1} | changes)


@pytest.fixture
def double(monkeypatch):
    npu_double.install(monkeypatch)
    monkeypatch.setattr(comparison, "LENGTHS", (9, 1, 40, 17))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2), ("fp16", 4e-3)])
@pytest.mark.parametrize("names", [*([name] for name in CONVERTERS), list(CONVERTERS)], ids="+".join)
def test_output_and_gradients_equal_the_plain_path(double, names, precision, tolerance):
    found, expected = comparison.trial(CPU, precision, names), comparison.trial(CPU, precision)
    assert found.keys() == expected.keys() and len(found) == 14
    assert comparison.largest_error(found, expected)[0] < tolerance
    assert {op: count for name in names for op, count in CALLS_PER_PASS[name].items()} == npu_double.CALLS


def test_only_that_model_changes_and_it_keeps_its_parameters(double):
    model, other = Qwen2Model(sizes()), Qwen2Model(sizes())
    before, text = dict(model.named_parameters()), torch.arange(12).view(2, 6)
    expected = model(text, use_cache=False)[0]
    convert(model, list(CONVERTERS))
    assert list(model.state_dict()) == list(other.state_dict())
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    other(text, use_cache=False)
    assert not npu_double.CALLS
    for use_cache in False, True:
        torch.testing.assert_close(model(text, use_cache=use_cache)[0], expected)
    assert npu_double.CALLS["npu_rotary_mul"]


def test_a_copy_uses_its_own_weights(double):
    model = Qwen2Model(sizes())
    convert(model, list(CONVERTERS))
    twin = copy.deepcopy(model)
    twin(torch.arange(6)[None], use_cache=False)[0].sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())


def check_attention(lengths):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    direction, results = torch.randn(sum(lengths), 4, 8), []
    for kernel in npu_kernels.fusion_attention, per_sequence:
        output = kernel(*inputs, Segments(tuple(lengths)), 0.3)
        results.append([output, *torch.autograd.grad(output, inputs, direction)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("lengths", "calls"), [([2] * 1024, 1), ([1, 3] * 512 + [5], 2), ([2100], 1)])
def test_attention_at_and_past_the_operators_limits(double, lengths, calls):
    check_attention(lengths)
    assert npu_double.CALLS["npu_fusion_attention"] == calls


def test_a_row_of_over_a_million_positions_takes_two_calls(double, monkeypatch):
    monkeypatch.setattr(npu_double, "attend", lambda query, *_, **__: query)
    x = torch.arange(2**20 + 1.0).view(-1, 1, 1)
    assert torch.equal(npu_kernels.fusion_attention(x, x, x, Segments((2**19, 2**19, 1)), 1), x)
    assert npu_double.CALLS["npu_fusion_attention"] == 2


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 30))
def test_attention_is_the_same_wherever_the_row_is_cut(lengths, sequences, positions):
    npu_double.declare()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(npu_kernels, "MAX_SEQUENCES", sequences)
        patch.setattr(npu_kernels, "MAX_POSITIONS", positions)
        check_attention(lengths)


def test_auto_is_the_npus_operators_there_and_the_portable_ones_elsewhere(monkeypatch):
    for device in CPU, torch.device("cuda"):
        assert choose_converters(["auto"], device, sizes()) == list(PORTABLE)
    npu_double.install(monkeypatch)
    assert choose_converters(["auto"], CPU, sizes()) == list(CONVERTERS)
    assert choose_converters([], CPU, sizes()) == []
    assert choose_converters(["npu_rope", "npu_rope"], CPU, sizes()) == ["npu_rope"]
    assert set(choose_converters(["auto", "rope"], CPU, sizes())) == {*CONVERTERS, "rope"} - {"npu_rope"}
    with pytest.raises(UserError, match="name only one"):
        choose_converters(["rope", "npu_rope"], CPU, sizes())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("npu_swiglu", {"hidden_act": "gelu"}),
        ("npu_rope", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("npu_rope", {"head_dim": 896}),
        ("npu_fusion_attention", {"head_dim": 770}),
        ("npu_fusion_attention", {"num_attention_heads": 258, "hidden_size": 516}),
    ],
)
def test_a_model_outside_an_operators_limits_is_refused_or_left_plain(double, name, changes):
    assert name not in choose_converters(["auto"], CPU, sizes(**changes))
    with pytest.raises(UserError, match=f"{name} needs a model with"):
        choose_converters([name], CPU, sizes(**changes))


def test_a_converter_that_changes_nothing_is_refused():
    with pytest.raises(UserError, match="which this model lacks"):
        convert(torch.nn.Linear(2, 2), ["npu_rms_norm"])


def attention(positions=4, heads=2, size=8, **changes):
    x, ends = torch.ones(positions, heads, size), changes.pop("ends", [positions])
    mask = torch.ones(2048, 2048).triu(1).bool()
    arguments = {"head_num": heads, "atten_mask": mask, "sparse_mode": 3} | changes
    return torch.ops.npu.npu_fusion_attention(
        x, x, x, input_layout="TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **arguments
    )


def rotary(shape, table, value=1.0):
    return torch.ops.npu.npu_rotary_mul(torch.ones(shape), torch.full(table, value), torch.ones(table))


def grouped(x=None, weight=None, ends=(1, 4), **changes):
    x, weight = torch.ones(4, 3) if x is None else x, torch.ones(len(ends), 3, 5) if weight is None else weight
    arguments = {"group_list": torch.tensor(ends), "group_type": 0, "split_item": 2} | changes
    return torch.ops.npu.npu_grouped_matmul([x], [weight], **arguments)


def unpermute(places, dtype=torch.int32):
    return torch.ops.npu.npu_moe_token_unpermute(torch.ones(2, 3), torch.tensor(places, dtype=dtype), torch.ones(1, 2))


def test_the_double_permutes_as_the_example_in_torch_npus_manual(double):
    tokens, indices = torch.tensor([[1.0], [2], [3], [0]]), torch.tensor([[0, 4], [4, 3], [4, 2], [1, 1]])
    rows, places = npu_kernels.permute(tokens, indices)
    assert rows.flatten().tolist() == [1, 0, 0, 3, 2, 1, 2, 3]
    assert places.tolist() == [0, 5, 6, 4, 7, 3, 1, 2]
    assert torch.equal(npu_kernels.unpermute(rows, places, torch.full((4, 2), 0.5)), tokens)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(any), st.booleans())
def test_a_grouped_product_and_its_gradients_equal_one_product_for_each_row(counts, frozen):
    npu_double.declare()
    torch.manual_seed(0)
    rows = torch.randn(6, sum(counts)).T.requires_grad_()
    weight, direction = torch.randn(len(counts), 3, 6, requires_grad=not frozen), torch.randn(3, sum(counts)).T
    plain = torch.einsum("mk,mnk->mn", rows, weight.repeat_interleave(torch.tensor(counts), 0))
    found, expected = (
        [output, *torch.autograd.grad(output, [rows] if frozen else [rows, weight], direction)]
        for output in (npu_kernels.grouped_mm(rows, weight, torch.tensor(counts)), plain)
    )
    torch.testing.assert_close(found, expected)


BAD_CALLS = {
    "cover the axis": lambda: grouped(ends=(1, 3)),
    "two groups": lambda: grouped(ends=(4,), group_list_type=1),
    "1024 int64": lambda: grouped(ends=(4,) * 1025),
    "one output": lambda: grouped(split_item=0),
    "x is not transposed": lambda: grouped(torch.ones(3, 4).T),
    "only x is transposed": lambda: grouped(torch.ones(3, 4), torch.ones(4, 5), group_type=2),
    "under 65536": lambda: grouped(weight=torch.ones(2, 3, 65536)),
    "512 choices": lambda: torch.ops.npu.npu_moe_token_permute(torch.ones(1, 2), torch.zeros(1, 513).long()),
    "int32 places": lambda: unpermute([0, 1], torch.int64),
    "each row once": lambda: unpermute([1, 1]),
    "mixed dtypes": lambda: torch.ops.npu.npu_rms_norm(torch.ones(2, 4).bfloat16(), torch.ones(4)),
    "2 to 8": lambda: torch.ops.npu.npu_rms_norm(torch.ones(4), torch.ones(4)),
    "unsupported dtype": lambda: torch.ops.npu.npu_swiglu(torch.ones(4).double()),
    "equal halves": lambda: torch.ops.npu.npu_swiglu(torch.ones(3)),
    "4 dimensions": lambda: rotary((1, 5, 2, 8), (5, 1, 8)),
    "table shape": lambda: rotary((1, 5, 2, 8), (1, 1, 1, 8)),
    "under 896": lambda: rotary((1, 5, 2, 896), (1, 5, 1, 896)),
    "under 1000": lambda: rotary((1000, 5, 2, 8), (1, 5, 1, 8)),
    "within 1": lambda: rotary((1, 5, 2, 8), (1, 5, 1, 8), 1.1),
    "no leading 0": lambda: attention(ends=[0, 2, 4]),
    "cumulative": lambda: attention(ends=[2, 2]),
    "1K sequences": lambda: attention(1025, ends=list(range(1, 1026))),
    "1M positions": lambda: attention(2**20 + 1, 1, 1),
    "256 query heads": lambda: attention(heads=257),
    "up to 768": lambda: attention(size=776),
    "2048 x 2048": lambda: attention(atten_mask=torch.ones(4, 4).triu(1).bool()),
    "above the diagonal": lambda: attention(atten_mask=torch.ones(2048, 2048).tril().bool()),
    "padding_mask": lambda: attention(padding_mask=torch.ones(4)),
}


@pytest.mark.parametrize("limit", BAD_CALLS)
def test_the_double_enforces_each_limit(double, limit):
    with pytest.raises(AssertionError, match=limit):
        BAD_CALLS[limit]()


def test_the_double_enforces_the_schema(double):
    attention(pre_tockens=5)
    with pytest.raises(RuntimeError, match="pre_tokens"):
        attention(pre_tokens=5)
