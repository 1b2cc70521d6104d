"""The speed of matmuls at the model's own shapes, with nothing around them."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from train_step_work import SPEECH_VOCABULARY, Sizes

from tunebook.device.runtime import dtype_of

Matmul = Callable[[], object]
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = range(3)
ACCELERATOR_TOKENS = 16384
"""A card finishes a shorter matmul sooner than the host starts the next, which would understate the limit."""


class Limit:
    """Each matmul is timed in every way that torch offers, and then again and again in the quickest."""

    def __init__(self, sizes: Sizes, tokens: int, device: torch.device, precision: str) -> None:
        self.device, self.tokens = device, tokens if device.type == "cpu" else max(tokens, ACCELERATOR_TOKENS)
        self.dtype = dtype_of(precision)
        hidden, inner, layers = sizes.hidden_size, sizes.intermediate_size, sizes.num_hidden_layers
        self.weights = [
            ((hidden + 2 * sizes.key_size, hidden), layers),
            ((hidden, hidden), layers),
            ((inner, hidden), 2 * layers),
            ((hidden, inner), layers),
            ((SPEECH_VOCABULARY, hidden), 1),
        ]
        """Shapes, with how often the model has each."""
        self._quickest: dict[tuple[int, int], int] = {}
        self._probes: list[dict[tuple[int, int], float]] = []

    def probe(self) -> None:
        seconds = {}
        for number, (shape, _) in enumerate(self.weights):
            for kind, ways in enumerate(self._matmuls(*shape)):
                if (key := (number, kind)) not in self._quickest:
                    self._quickest[key] = min(range(len(ways)), key=lambda way: self._time(ways[way]))
                seconds[key] = self._time(ways[self._quickest[key]])
        self._probes.append(seconds)

    def rate(self, lora: bool) -> float:
        """Give the FLOP/s over the model's mix of matmuls: the median of the probes since the last call."""
        kinds = (FORWARD, INPUT_GRADIENT) if lora else (FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT)
        flops = len(kinds) * sum(2 * self.tokens * rows * columns * count for (rows, columns), count in self.weights)
        probes, self._probes = self._probes, []
        return flops / statistics.median(
            sum(probe[number, kind] * count for number, (_, count) in enumerate(self.weights) for kind in kinds)
            for probe in probes
        )

    def _matmuls(self, outputs: int, inputs: int) -> list[list[Matmul]]:
        shapes = (self.tokens, inputs), (outputs, inputs), (self.tokens, outputs)
        x, weight, gradient = (torch.rand(shape, device=self.device, dtype=self.dtype) - 0.5 for shape in shapes)
        return [self._ways(x, weight.T), self._ways(gradient, weight), self._ways(gradient.T, x)]

    def _ways(self, left: torch.Tensor, right: torch.Tensor) -> list[Matmul]:
        """List the ways to run one matmul. On a CPU, `mm` is MKL's, which oneDNN can beat. oneDNN gets its operands in
        either layout, at no cost."""
        ways = [functools.partial(torch.mm, left, right, out=left.new_empty(len(left), right.shape[1]))]
        if self.device.type == "cpu" and torch.backends.mkldnn.is_available():
            linear, left = torch.ops.mkldnn._linear_pointwise, left.contiguous()
            for weight in right.T.contiguous(), right.contiguous().T:
                ways.append(functools.partial(linear, left, weight, None, "none", [], ""))
        return ways

    def _time(self, call: Matmul) -> float:
        """Time the best of a few calls. An accelerator gets many calls at a time, so that waiting for it does not
        count."""
        calls, best = 1 if self.device.type == "cpu" else 20, float("inf")
        wait = torch.get_device_module(self.device).synchronize
        for _ in range(3):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            wait()
            best = min(best, (time.perf_counter() - start) / calls)
        return best
