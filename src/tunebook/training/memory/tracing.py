"""What one forward and backward pass costs, found by running the model's own code on tensors that hold no data."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


@dataclass
class PassCost:
    peak: int = 0
    """Bytes of activations and temporaries at their most."""
    peak_with_gradients: int = 0
    """The same, with each gradient kept from the moment that it is made."""
    flops: float = 0
    """In matmuls."""
    traffic: float = 0
    """Bytes that all other operations read and write."""
    operations: int = 0


class Tracer:
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, autocast: bool, recompute: bool = False
    ) -> None:
        """Copy `model`, which may be on the meta device, with fake tensors. With `autocast` its weights stay in
        fp32."""
        self.device, self.dtype, self.autocast = device, dtype, autocast
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        loose = [x for module in model.modules() for x in vars(module).values() if isinstance(x, torch.Tensor)]
        self._fakes = {id(x): self._make_fake(x) for x in (*model.parameters(), *model.buffers(), *loose)}
        self.model = copy.deepcopy(model, dict(self._fakes)).train()
        if recompute:
            self.model.activation_checkpointing_enable()

    def trace(self, inputs: dict[str, Any]) -> PassCost:
        """Measure one forward and backward pass. `inputs` stay real, so a model may read their values."""
        inputs = {name: self._to_device(x) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
        meter = _Meter(self._fake, [*self._fakes.values(), *_tensors(inputs)])
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        hooks = [parameter.register_post_accumulate_grad_hook(meter.take_gradient) for parameter in trained]
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"), torch.enable_grad(), meter:
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocast):
                loss = self.model(**inputs, num_items_in_batch=1).loss
            loss.backward()
        for hook in hooks:
            hook.remove()
        return meter.cost

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self._dtype_for(tensor))

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        return self.dtype if tensor.is_floating_point() and not self.autocast else tensor.dtype

    def _make_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._fake:
            fake = torch.empty(tensor.shape, dtype=self._dtype_for(tensor), device=self.device)
            return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake


class _Meter(TorchDispatchMode):
    """Sees each operation, and counts its results for as long as their storage lives."""

    def __init__(self, fake: FakeTensorMode, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.fake, self.cost = fake, PassCost()
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._live = self._gradients = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((*args, *kwargs.values()))
        if not inputs and func in _FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point:
            with self.fake:  # a buffer, which could be large
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        outputs, cost = _tensors(result), self.cost
        if func.is_view or not outputs:
            return result
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._known:
                self._known.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        cost.peak = max(cost.peak, self._live)
        cost.peak_with_gradients = max(cost.peak_with_gradients, self._live + self._gradients)
        cost.operations += 1
        if func.overloadpacket in _MATMULS:
            cost.flops += 2 * outputs[0].numel() * args[_MATMULS[func.overloadpacket]].shape[-1]
        elif count := flop_registry.get(func.overloadpacket):
            cost.flops += count(*args, **kwargs, out_val=result)
        else:  # a lookup reads only as much of its table as it writes
            written = sum(tensor.nbytes for tensor in outputs)
            cost.traffic += written + sum(min(tensor.nbytes, written) for tensor in inputs)
        return result

    def take_gradient(self, parameter: torch.Tensor) -> None:
        self._gradients += parameter.nbytes
        parameter.grad = None

    def _release(self, size: int) -> None:
        self._live -= size


_ATEN = torch.ops.aten
_FACTORIES = _ATEN.empty.memory_format, _ATEN.zeros.default, _ATEN.ones.default, _ATEN.full.default
_MATMULS = {_ATEN.mm: 0, _ATEN.addmm: 1, _ATEN.addmm_: 1}
"""The place of the left factor. torch's own count leaves out their in-place forms."""


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
