"""Fails on any operation that an NPU lacks: float64, complex numbers, FFTs and CUDA's own kernels.
Also records operations, to count them or to replay them as a captured graph would."""

import re
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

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


class Recorder(TorchDispatchMode):
    """`waits` counts the times that the host reads a tensor, for which it would have to wait for a device."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = [], 0
        self._patch = mock.patch.multiple(torch.Tensor, **{name: self._counted(name) for name in ("tolist", "cpu")})

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.waits += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}) and (
            operator is not torch.ops.aten.index.Tensor or any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        self.calls.append((operator, (args, kwargs or {}), result := operator(*args, **kwargs or {})))
        return result

    def replay(self):
        fresh = {}
        for operator, arguments, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True))

    def _counted(self, name):
        def method(tensor, original=getattr(torch.Tensor, name)):  # noqa: B008
            self.waits += 1
            return original(tensor)

        return method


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
