"""torch_npu's fused operators, behind calls that keep to their documented limits."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from tunebook.data.packing import Segments

MAX_SEQUENCES = 1024
MAX_POSITIONS = 1024 * 1024
"""What one call of the attention operator takes."""
_CAUSAL = 3
_MASK_SIZE = 2048


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.ops.npu.npu_rms_norm(*_one_dtype(x, weight), epsilon)[0]


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x` is [rows, positions, heads, head size]; the tables have no heads."""
    return torch.ops.npu.npu_rotary_mul(*_one_dtype(x, cos[:, :, None], sin[:, :, None]), "half")


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.ops.npu.npu_swiglu(torch.cat([gate, up], dim=-1), -1)


def fusion_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float
) -> torch.Tensor:
    """An `attention.Kernel`. A row that is too much for one call takes several."""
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
    """True is hidden. The operator wants this one size whatever the lengths, and without it would not be causal."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device="cpu").triu(1).to(device)


def _one_dtype(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """The operators take no mix of types, which autocast leaves. Plain arithmetic would widen in the same way."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(dtype) for tensor in tensors]
