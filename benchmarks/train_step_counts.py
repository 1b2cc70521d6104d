"""What the host does for an accelerator in the forward and backward passes of a step, counted on a CPU.

    python -m benchmarks.train_step_counts

The models have the published depth, and are narrow, which changes no count. The flash kernel is not run. Graphs go
through all of torch.compile but its code generator, so the kernels that it would fuse inside them are not counted.
"""

import argparse
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tunebook.config.sections import LoraConfig
from tunebook.data.packing import pack
from tunebook.device import attention, converters, fused
from tunebook.device.compiled_layer import compile_layers
from tunebook.models.cosyvoice3.modeling import flow_network
from tunebook.models.cosyvoice3.modeling.flow import Flow, flow_sample
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM, CosyVoice3LMConfig
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.training.lora import add_lora

COLUMNS = "Operations outside graphs", "Graph calls", "Matmuls in graphs", "Host waits", "Graphs", "Compiled later"
OUTSIDE, CALLS, MATMULS, WAITS, GRAPHS, LATER = COLUMNS
Sample = dict[str, np.ndarray]


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self._in_graph = collections.Counter[str](), False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._in_graph:
            self.counts[MATMULS] += operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        else:
            self.counts[OUTSIDE] += not operator.is_view and operator is not torch.ops.aten._unsafe_view.default
            self.counts[WAITS] += torch.Tag.data_dependent_output in operator.tags
        if operator.namespace != "torch_attn":
            return operator(*args, **kwargs or {})
        shapes = operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), shapes)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count from zero. On a CPU, these two ways of reading a tensor reach no operator."""
        self.counts.clear()

        def waiting(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments: self.counts.update([WAITS]) or method(*arguments)

        reads: dict[str, Any] = {name: waiting(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        with self, mock.patch.multiple(torch.Tensor, **reads):
            yield

    def backend(self, graph: Any, inputs: Any) -> Any:
        self.counts[GRAPHS] += 1
        return aot_autograd(fw_compiler=self._wrap, partition_fn=min_cut_rematerialization_partition)(graph, inputs)

    def _wrap(self, graph: Any, _inputs: Any) -> Any:
        def call(*arguments: Any) -> Any:
            self.counts[CALLS] += 1
            self._in_graph = True
            results, self._in_graph = graph(*arguments), False
            return results

        return make_boxed_func(call)


def speech_tokens(count: int, seed: int) -> np.ndarray:
    """Draw the lengths of clips of 1 to 20 s, with a mean of 6."""
    return (25 * (1 + 19 * np.random.default_rng(seed).beta(1.5, 4.2, count))).astype(int)


def lm_samples(count: int, seed: int) -> list[Sample]:
    rng = np.random.default_rng(seed)
    sizes = speech_tokens(count, seed)
    return [Layout(9).build(np.arange(7), rng.integers(99, size=n // 7), rng.integers(9, size=n)) for n in sizes]


def flow_samples(count: int, seed: int) -> list[Sample]:
    draws: dict[str, Any] = {"time": 0.5, "known_frames": 0, "conditioned": True}
    return [
        flow_sample(np.zeros(n), mel := np.zeros((2 * n, 80)), np.ones(192), noise=mel, chunked=n % 2 == 0, **draws)
        for n in speech_tokens(count, seed)
    ]


def lm(counter: Counter, compiled: str, kernel: attention.Kernel = attention.flash_varlen, lora: bool = False) -> Any:
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    model: Any = CosyVoice3LM(CosyVoice3LMConfig(vocab_size=99, speech_token_size=9, num_hidden_layers=24, **sizes))
    model.shares_prefixes = True
    for layer in model.model.layers:
        layer.self_attn.packed_kernel = kernel
    if compiled == "layers":
        compile_layers(model, counter.backend)
    else:
        converters.convert(
            model, list(converters.PORTABLE), fused.compiled(counter.backend) if compiled else fused.EAGER
        )
    return add_lora(model, LoraConfig(enabled=lora, rank=2))


def measure(
    counter: Counter, model: Any, samples: Callable[[int, int], list[Sample]], passes: Sequence[int], bf16: bool = True
) -> list[int]:
    """Count a step whose `passes` have these numbers of clips, after a short one that compiles."""

    def step(clips: list[Sample], sizes: Sequence[int]) -> collections.Counter[str]:
        model.zero_grad()
        rows = [pack(clips[end - size : end]) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
        with counter.counting():
            for row in rows:
                with torch.autocast("cpu", enabled=bf16):
                    loss = model(**row, num_items_in_batch=1000).loss
                loss.backward()
        return counter.counts.copy()

    first = step(samples(2, 1), [2])
    counts, other = step(samples(sum(passes), 0), passes), step(samples(1, 2), [1])
    counts[LATER], counts[GRAPHS] = counts[GRAPHS] + other[GRAPHS], first[GRAPHS]
    torch.compiler.reset()
    return [counts[name] for name in COLUMNS]


def rows() -> Iterator[tuple[str, list[int]]]:
    counter = Counter()
    count = functools.partial(measure, counter)
    yield "`full`, uncompiled, two passes", count(lm(counter, ""), lm_samples, [16, 16])
    yield "`full`, compiled converters, two passes", count(lm(counter, "converters"), lm_samples, [16, 16])
    yield "`full`, compiled layers, one pass", count(lm(counter, "layers"), lm_samples, [32])
    for compiled in "converters", "layers":
        yield f"`lora`, compiled {compiled}", count(lm(counter, compiled, lora=True), lm_samples, [8])
    for name, kernel, passes in (
        ("per clip, two passes", attention.per_sequence, [16, 16]),
        ("batched, one pass", attention.batched, [32]),
    ):
        yield f"`full` in fp32, uncompiled, attention {name}", count(lm(counter, "", kernel), lm_samples, passes, False)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "lookahead_width": 8, "num_attention_heads": 1, "head_dim": 8}
    flow = Flow(flow_network.FlowConfig(**sizes, dropout=0.1)).train()
    with mock.patch.object(flow_network, "ClipAttention", functools.partial(flow_network.ClipAttention, batched=True)):
        for name, passes in ("two passes", [16, 16]), ("one pass", [32]):
            yield f"The flow in fp32, {name}", count(flow, flow_samples, passes, False)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(f"| | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for name, counts in rows():
        print(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |", flush=True)


if __name__ == "__main__":
    main()
