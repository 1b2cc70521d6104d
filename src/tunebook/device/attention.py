"""Causal attention inside each sequence of a packed row, with no mask."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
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
        return cls(*(send(torch.from_numpy(x), device) for x in (kept, spread)))

    def expand(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        """Make the sequences whole. A shared key's gradient is a sum over all of them, which CUDA would round to 16
        bits after every term."""
        return [x.index_select(0, self.spread).to(v.dtype) for x in (q, k.float(), v.float())]


def per_sequence(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float) -> torch.Tensor:
    pieces = zip(*(x[None].split(list(segments.lengths), dim=1) for x in (q, k, v)), strict=True)
    causal = functools.partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
    return torch.cat([causal(*(x.transpose(1, 2) for x in piece)).transpose(1, 2) for piece in pieces], 1).squeeze(0)


class LengthGroups:
    """Attention over a row's sequences, with one call for those within a factor of two in length. Inside that call they
    are padded at the end, with copies of their last position. Unless `batched`, each has a call of its own."""

    def __init__(self, lengths: Sequence[int], device: torch.device, batched: bool = True) -> None:
        self.batched, self.groups = batched, [[number] for number in range(len(lengths))]
        if batched:
            order = sorted(range(len(lengths)), key=lengths.__getitem__)
            self.groups = [list(group) for _, group in itertools.groupby(order, lambda n: lengths[n].bit_length())]
        self.shapes = [(len(group), lengths[group[-1]]) for group in self.groups]
        if batched:
            sizes = np.array(lengths)
            padded = [
                (sizes.cumsum() - sizes)[group, None] + np.minimum(np.arange(longest), sizes[group, None] - 1)
                for group, (_, longest) in zip(self.groups, self.shapes, strict=True)
            ]
            sources = np.concatenate(padded, axis=None)
            places = np.unique(sources, return_index=True)[1]
            self._sources, self._places = (send(torch.from_numpy(x), device) for x in (sources, places))

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, masks: Sequence[Any] = (), **options: Any
    ) -> torch.Tensor:
        """Attend with each group's mask, and torch's `options`. Tensors are [positions, heads, head size]. CUDA's
        kernel for fp32, masks and older cards takes no grouped heads."""
        sizes = [count * longest for count, longest in self.shapes]
        padded = (x.index_select(0, self._sources) if self.batched else x for x in (q, k, v))
        pieces, outputs = [_repeat_heads(x, q.shape[1]).split(sizes) for x in padded], []
        for shape, mask, *group in zip(self.shapes, masks or [None] * len(sizes), *pieces, strict=True):
            query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in group)
            output = scaled_dot_product_attention(query, key, value, mask, **options)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs)
        return joined.index_select(0, self._places) if self.batched else joined


def batched(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float) -> torch.Tensor:
    """Attend in groups. Causal attention never looks at their padding, so it needs no mask."""
    return _length_groups(segments, q.device).attend(q, k, v, is_causal=True, scale=scale)


def flash_varlen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    else:  # torch 2.11
        k, v = (_repeat_heads(x, q.shape[1]) for x in (k, v))
    bounds, longest = _bounds(segments, q.device), max(segments.lengths)
    output = varlen_attn(q, k, v, bounds, bounds, longest, longest, **options)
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
    """Attend within each sequence, as an attention function of transformers."""
    # Under autocast the rotation leaves query and key in fp32.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if sharing is not None:
        q, k, v = sharing.expand(q, k, v)
    output = attend(module, q, k, v, segments, scaling, context_group)
    return (output if sharing is None else output.index_select(0, sharing.kept))[None], None


def attend(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    segments: Segments,
    scale: float,
    context_group: Any = None,
) -> torch.Tensor:
    """Call the module's `Kernel`. With `context_group`, each of its ranks holds one slice of the row (Ulysses)."""
    if context_group is not None:
        q, k, v = (_exchange(x, context_group, scatter=2, gather=1) for x in (q, k, v))
    if (size := v.shape[-1]) != q.shape[-1]:  # the fused kernels take one head size, and zeros change no result
        widest = max(size, q.shape[-1])
        q, k, v = (x if x.shape[-1] == widest else pad(x, (0, widest - x.shape[-1])) for x in (q, k, v))
    kernel: Kernel = getattr(module, "packed_kernel", None) or _default_kernel(q)
    output = kernel(q, k, v, segments, scale)
    output = output if output.shape[-1] == size else output[..., :size]
    return output if context_group is None else _exchange(output, context_group, scatter=1, gather=2)


def send(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device through pinned memory, so that the host does not wait."""
    return x if device.type == "cpu" else x.pin_memory().to(device, non_blocking=True)


def _default_kernel(query: torch.Tensor) -> Kernel:
    if query.is_cpu:
        return per_sequence
    fits = query.is_cuda and query.dtype != torch.float32 and query.shape[-1] % 8 == 0
    return flash_varlen if fits and torch.cuda.get_device_capability(query.device) >= (8, 0) else batched


@functools.cache
def _takes_grouped_heads(function: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def _repeat_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


@functools.lru_cache(maxsize=1)  # every layer of a pass asks for the same one
def _bounds(segments: Segments, device: torch.device) -> torch.Tensor:
    return send(torch.tensor([0, *segments.ends], dtype=torch.int32), device)


@functools.lru_cache(maxsize=1)
def _length_groups(segments: Segments, device: torch.device) -> LengthGroups:
    return LengthGroups(segments.lengths, device)


def _exchange(x: torch.Tensor, group: Any, scatter: int, gather: int) -> torch.Tensor:
    """Exchange a slice of the positions for a slice of the heads, or back. DeepSpeed's own Ulysses attention wraps this
    function too, but knows nothing of packed rows."""
    from deepspeed.sequence.layer import _SeqAllToAll

    return _SeqAllToAll.apply(group, x[None], scatter, gather, 0).squeeze(0)


AttentionInterface.register(PACKED, packed_attention)
