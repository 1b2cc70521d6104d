"""Causal attention inside each sequence of a packed row, with no mask."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from tunebook.data.packing import Segments

PACKED = "tunebook_packed"
"""The `attn_implementation` to ask for. The model's keyword arguments must then include `segments`."""

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, float], torch.Tensor]
"""(query, key, value, segments, scale) to output; tensors are [positions, heads, head size].
An attention module whose `packed_kernel` attribute holds one uses it in place of the default."""


class SharedPrefixes(NamedTuple):
    """Lets a model compute the shared prefixes of a row's sequences once. It runs on the `kept` positions alone, and
    passes this on to attention, which is the only part that needs the sequences whole."""

    kept: torch.Tensor
    spread: torch.Tensor
    """For each position of the row, its place among the kept."""

    @classmethod
    def find(cls, segments: Segments, device: torch.device) -> "SharedPrefixes | None":
        if segments.origins is None:
            return None
        kept, spread = np.unique(segments.origins, return_inverse=True)
        return cls(*(_send(torch.from_numpy(x), device) for x in (kept, spread))) if len(kept) < len(spread) else None


def per_sequence(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float) -> torch.Tensor:
    pieces = zip(*(x[None].split(list(segments.lengths), dim=1) for x in (q, k, v)), strict=True)
    attend = functools.partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
    return torch.cat([attend(*(x.transpose(1, 2) for x in piece)).transpose(1, 2) for piece in pieces], 1).squeeze(0)


def flash_varlen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = _bounds(segments, q.device), max(segments.lengths)
    output = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0), enable_gqa=True)
    assert isinstance(output, torch.Tensor)
    return output


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float,
    segments: Segments,
    context_group: Any = None,
    sharing: SharedPrefixes | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each sequence. With `context_group`, each of its ranks holds one slice of the row (Ulysses)."""
    # Under autocast the rotation leaves query and key in fp32.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    if context_group is not None:
        q, k, v = (_exchange(x, context_group, scatter=2, gather=1) for x in (q, k, v))
    if sharing is not None:
        # A shared key's gradient is a sum over all sequences, which CUDA would round to 16 bits after every term.
        spread = (x.squeeze(0).index_select(0, sharing.spread)[None] for x in (q, k.float(), v.float()))
        q, k, v = (x.to(value.dtype) for x in spread)
    if (size := v.shape[-1]) != q.shape[-1]:  # the fused kernels take one head size, and zeros change no result
        widest = max(size, q.shape[-1])
        q, k, v = (x if x.shape[-1] == widest else pad(x, (0, widest - x.shape[-1])) for x in (q, k, v))
    kernel: Kernel = getattr(module, "packed_kernel", None) or _default_kernel(q)
    output = kernel(q.squeeze(0), k.squeeze(0), v.squeeze(0), segments, scaling)
    output = output if output.shape[-1] == size else output[..., :size]
    output = (output if sharing is None else output.index_select(0, sharing.kept))[None]
    if context_group is not None:
        output = _exchange(output, context_group, scatter=1, gather=2)
    return output, None


def _default_kernel(query: torch.Tensor) -> Kernel:
    fits = query.is_cuda and query.dtype != torch.float32 and query.shape[-1] % 8 == 0
    return flash_varlen if fits and torch.cuda.get_device_capability(query.device) >= (8, 0) else per_sequence


@functools.lru_cache(maxsize=1)  # every layer of a pass asks for the same one
def _bounds(segments: Segments, device: torch.device) -> torch.Tensor:
    return _send(torch.tensor([0, *segments.ends], dtype=torch.int32), device)


def _send(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device through pinned memory, so that the host does not wait."""
    return x if device.type == "cpu" else x.pin_memory().to(device, non_blocking=True)


def _exchange(x: torch.Tensor, group: Any, scatter: int, gather: int) -> torch.Tensor:
    """Exchange a slice of the positions for a slice of the heads, or back. DeepSpeed's own Ulysses attention wraps this
    function too, but knows nothing of packed rows."""
    from deepspeed.sequence.layer import _SeqAllToAll

    return _SeqAllToAll.apply(group, x, scatter, gather, 0)


AttentionInterface.register(PACKED, packed_attention)
