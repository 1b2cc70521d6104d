"""torch_npu's fused operators, behind calls that keep to their documented limits."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tunebook.data.packing import Segments

MAX_SEQUENCES = 1024
MAX_POSITIONS = 1024 * 1024
"""What one call of the attention operator takes."""
_CAUSAL = 3
_MASK_SIZE = 2048
_BY_ROWS, _BY_INNER = {"group_type": 0, "split_item": 2}, {"group_type": 2, "split_item": 3}
"""The axis of a grouped matmul that the groups divide."""


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.ops.npu.npu_rms_norm(*_one_dtype(x, weight), epsilon)[0]


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, gain: float = 1) -> torch.Tensor:
    """Apply RoPE to `x` of shape [rows, positions, heads, head size]. The tables have no heads. YaRN may have
    multiplied them by a `gain`, and the operator takes none beyond 1."""
    if gain > 1:
        return rotate(x, (cos / gain).clamp(-1, 1), (sin / gain).clamp(-1, 1)) * gain
    return torch.ops.npu.npu_rotary_mul(*_one_dtype(x, cos[:, :, None], sin[:, :, None]), "half")


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return joined_swiglu(torch.cat([gate, up], dim=-1))


def joined_swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    return torch.ops.npu.npu_swiglu(gate_up, -1)


def permute(tokens: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Make a row for each choice of each token, sorted by expert. Also give the place of each choice's row."""
    return torch.ops.npu.npu_moe_token_permute(tokens, indices)


def unpermute(rows: torch.Tensor, order: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sum each token's weighted rows. torchtitan-npu found NaN gradients with fp32 weights on bf16 rows."""
    return torch.ops.npu.npu_moe_token_unpermute(rows, order, weights.to(rows.dtype))


def grouped_mm(rows: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Apply the linear layer `weight[e]` to the next `counts[e]` rows. The counts stay on the device."""
    return _GroupedMatmul.apply(rows, weight, counts)


class _GroupedMatmul(torch.autograd.Function):
    """torch_npu's grouped matmul, with the backward pass that it lacks."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        rows = rows.contiguous()
        ctx.save_for_backward(rows, weight, counts)
        return _grouped(rows, weight.mT, counts, _BY_ROWS)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight, counts = ctx.saved_tensors
        grad, grad_rows, grad_weight = grad.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            grad_rows = _grouped(grad, weight, counts, _BY_ROWS)
        if ctx.needs_input_grad[1]:  # what the operator leaves for an expert with no rows is not documented
            grad_weight = _grouped(grad.T, rows, counts, _BY_INNER).masked_fill_(counts[:, None, None] == 0, 0)
        return grad_rows, grad_weight, None


def _grouped(left: torch.Tensor, right: torch.Tensor, counts: torch.Tensor, mode: dict[str, int]) -> torch.Tensor:
    """Call the operator with running totals, as it takes plain counts only for two groups or more."""
    return torch.ops.npu.npu_grouped_matmul([left], [right], group_list=counts.cumsum(0), group_list_type=0, **mode)[0]


def fusion_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float
) -> torch.Tensor:
    """Attend within each sequence, as an `attention.Kernel`. A row that is too long for one call takes several."""
    calls = list(_calls(segments.lengths))
    if len(calls) == 1:
        return _attend(q, k, v, calls[0], scale)
    queries, keys, values = (x.split([sum(lengths) for lengths in calls]) for x in (q, k, v))
    return torch.cat([_attend(*call, scale) for call in zip(queries, keys, values, calls, strict=True)])


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: list[int], scale: float) -> torch.Tensor:
    ends = list(itertools.accumulate(lengths))
    return torch.ops.npu.npu_fusion_attention(
        q,
        k,
        v,
        q.shape[1],
        "TND",
        atten_mask=_causal_mask(q.device),
        scale=scale,
        actual_seq_qlen=ends,
        actual_seq_kvlen=ends,
        sparse_mode=_CAUSAL,
    )[0]


def _calls(lengths: Sequence[int]) -> Iterator[list[int]]:
    call: list[int] = []
    positions = 0
    for length in lengths:
        if call and (len(call) == MAX_SEQUENCES or positions + length > MAX_POSITIONS):
            yield call
            call, positions = [], 0
        call.append(length)
        positions += length
    yield call


@functools.cache
def _causal_mask(device: torch.device) -> torch.Tensor:
    """Make the mask, in which True is hidden. The operator wants this one size whatever the lengths, and without it
    would not be causal."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device="cpu").triu(1).to(device)


def _one_dtype(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Cast the tensors to their widest type, as plain arithmetic would. The operators take no mix, which autocast
    leaves."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(dtype) for tensor in tensors]
