"""Fails on any operation that an NPU lacks: float64, complex numbers, FFTs and CUDA's own kernels."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_NAMES = re.compile(r"fft|stft|cudnn|cuda|cusparse|cslt|triton|^torch_attn|_(flash|efficient)_attention(?!_for_cpu)")


class Guard(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not _NAMES.search(operator.name()), f"an NPU lacks {operator}"
        self._check(operator, (args, kwargs))
        result = operator(*args, **kwargs or {})
        self._check(operator, result)
        self.seen.add(operator.name())
        return result

    def _check(self, operator, values):
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor):
                assert value.dtype != torch.float64 and not value.is_complex(), (
                    f"an NPU lacks {value.dtype}: {operator}"
                )
            elif isinstance(value, torch.device):
                assert value.type != "cuda", f"an NPU lacks {value}: {operator}"


def guard_training():
    """In a rank: guard all of the training loop, and print the operators that it met."""
    from tunebook.training.distributed.topology import Topology
    from tunebook.training.trainer import RecipeTrainer

    guard, train, total = Guard(), RecipeTrainer.train, Topology.all_reduce_sum

    def guarded(self):
        with guard:
            train(self)
        print(f"guarded: {' '.join(sorted(guard.seen))}", flush=True)

    def on_the_host(self, values):  # it sums Python's numbers through gloo, whatever the device
        with _disable_current_modes():
            return total(self, values)

    RecipeTrainer.train, Topology.all_reduce_sum = guarded, on_the_host
