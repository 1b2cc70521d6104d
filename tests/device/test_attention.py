"""Packed attention against stock attention under a mask."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tunebook.data.packing import Segments
from tunebook.device.attention import SharedPrefixes, batched, flash_varlen, packed_attention, per_sequence


def masked(q, k, v, segments, scale, causal=True):
    owner = torch.repeat_interleave(torch.tensor(segments.lengths))
    visible = owner[:, None] == owner
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).transpose(0, 1) for x in (q, k, v))
    mask = visible.tril() if causal else visible
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(0, 1)


def compare(kernel, lengths, shared_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, shared_heads, shared_heads)]
    direction = torch.randn(sum(lengths), 4, 8)
    outputs = [attend(*inputs, Segments(tuple(lengths)), 0.3) for attend in (kernel, masked)]
    torch.testing.assert_close(*([output, *torch.autograd.grad(output, inputs, direction)] for output in outputs))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.sampled_from([1, 2, 4]))
def test_the_plain_kernels_equal_masked_attention(lengths, shared_heads):
    compare(per_sequence, lengths, shared_heads)
    compare(batched, lengths, shared_heads)


def test_batched_attention_makes_one_call_for_each_doubling_of_the_length():
    x = torch.ones(sum(lengths := (9, 40, 15, 8, 33, 63, 12)), 2, 8)
    with torch.profiler.profile(record_shapes=True) as profile:
        batched(x, x[:, :1], x[:, :1], Segments(lengths), 1)
    calls = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert calls == [[[4, 2, 15, 8]] * 2, [[3, 2, 63, 8]] * 2]


def flash(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, scale=None, **window):
    """What the CUDA kernel asks of its arguments, and computes from them."""
    assert q_bounds.dtype == torch.int32 and torch.equal(q_bounds, k_bounds)
    assert (q_bounds[0], q_bounds[-1]) == (0, len(q))
    assert max_q == max_k == q_bounds.diff().max() and not dropout
    assert window == {"window_size_left": -1, "window_size_right": 0}
    return masked(q, k, v, Segments(tuple(q_bounds.diff().tolist())), scale, causal)


@pytest.fixture
def flash_on_cpu():
    """Stands in for the two CUDA kernels alone: `varlen_attn`, its operator and its autograd are torch's own."""
    calls = []

    def forward(*arguments, **options):
        calls.append("forward")
        q = arguments[0]
        return flash(*arguments[:9], **options).contiguous(), q.new_zeros(q.shape[1], len(q)), *torch.empty(3, 0)

    def backward(direction, q, k, v, _output, _sums, *arguments, **options):
        calls.append("backward")
        return tuple(torch.func.vjp(lambda *x: flash(*x, *arguments[:6], **options), q, k, v)[1](direction))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


@pytest.mark.parametrize(("lengths", "shared_heads"), [([5, 1, 12], 2), ([7], 4), ([3, 3], 1)])
def test_the_cuda_call_equals_masked_attention(flash_on_cpu, lengths, shared_heads):
    compare(flash_varlen, lengths, shared_heads)
    assert flash_on_cpu == ["forward", "backward"]


def test_the_cuda_call_suits_a_torch_without_grouped_heads(monkeypatch):
    def varlen_attn(q, k, v, q_bounds, k_bounds, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)):
        """The signature in torch 2.11."""
        assert q.shape == k.shape == v.shape
        return masked(q, k, v, Segments(tuple(q_bounds.diff().tolist())), scale, window_size == (-1, 0))

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    compare(flash_varlen, [5, 1, 12], 2)


def test_a_start_that_many_share_gets_its_whole_gradient_in_bf16():
    class AtomicSums(TorchDispatchMode):
        """As on CUDA, where each term is added in the tensor's own type."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket not in (torch.ops.aten.index_add, torch.ops.aten.index_add_):
                return operator(*args, **kwargs or {})
            total, _, places, terms = args
            for place, term in zip(places.tolist(), terms, strict=True):
                total[place] += term
            return total

    count, origins = 600, np.arange(1200)
    origins[::2] = 0
    segments = Segments((2,) * count, origins)
    q, k, v = (torch.zeros(1, 1, count + 1, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    sharing = SharedPrefixes.find(segments, q.device)
    output, _ = packed_attention(torch.nn.Module(), q, k, v, None, scaling=1, segments=segments, sharing=sharing)
    with AtomicSums():
        output.sum().backward()
    assert float(v.grad[0, 0, 0, 0]) == pytest.approx(1 + count / 2, rel=0.01)
