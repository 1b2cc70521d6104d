"""The optimizers (AdamW, AdamW with its state on the host, Muon with AdamW, and SGD) and the learning rate schedule."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from tunebook.config.sections import OptimizerConfig
from tunebook.device.runtime import cpu_has_bf16
from tunebook.training.workarounds import MuonInFp32, zero_groups

_ADAM_STATE = ("exp_avg", "exp_avg_sq")


def build_optimizer(
    config: OptimizerConfig, model: torch.nn.Module, device: torch.device, swap: bool = False
) -> torch.optim.Optimizer:
    """Make the optimizer of the model's trained parameters. With `swap`, Adam's state stays on the host."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    # On an NPU the fused kernel depends on the CANN release; without it torch picks `foreach`.
    fused = True if config.fused and _has_fused_adamw(device) else None
    if config.name == "sgd":
        return torch.optim.SGD(zero_groups(parameters), **shared)
    adam: dict[str, Any] = shared | {"betas": config.betas, "eps": config.eps, "fused": fused}
    if config.name == "adamw":
        optimizer = (SwappedAdamW if swap else torch.optim.AdamW)(zero_groups(parameters), **adam)
        if device.type == "npu":
            # The fp16 scaler must unscale and skip by itself: torch_npu's would pass `step` a keyword that it lacks.
            optimizer._step_supports_amp_scaling = False
        return optimizer
    muon = shared | {"momentum": config.muon_momentum, "adjust_lr_fn": config.muon_adjust_lr_fn}
    if config.muon_lr is not None:
        muon["lr"] = config.muon_lr
    matrices = dict(_layer_matrices(model))
    others: list[torch.Tensor] = [p for p in parameters if p not in matrices]
    return MuonWithAdamW(list(matrices), others, muon, adam, list(matrices.values()))


def lr_factor(config: OptimizerConfig, total_steps: int, step: int) -> float:
    """Compute the share of the peak learning rate for the update that follows `step` finished ones."""
    warmup = config.warmup_length(total_steps)
    if step < warmup:
        risen = math.log(step + 1, max(2, warmup)) if config.warmup_type == "log" else step / warmup
        return config.warmup_min_ratio + (1 - config.warmup_min_ratio) * risen
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "inverse_sqrt":
        return math.sqrt(max(1, warmup) / max(1, step))
    end = total_steps if config.decay_steps is None else config.decay_steps
    length = max(1, end - warmup)
    if config.schedule == "linear":
        left = max(0, end - step) / length
    else:
        left = 0.5 * (1 + math.cos(math.pi * min(1, (step - warmup) / length)))
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


def state_keys(optimizer: torch.optim.Optimizer, parameter: torch.Tensor | None) -> tuple[str, ...]:
    """Name the tensors, each of the parameter's shape, that the optimizer keeps for it."""
    if isinstance(optimizer, MuonWithAdamW) and any(parameter is p for p in optimizer.param_groups[0]["params"]):
        return ("momentum_buffer",)
    return () if isinstance(optimizer, torch.optim.SGD) else _ADAM_STATE


class MuonWithAdamW(torch.optim.Optimizer):
    """torch's two optimizers behind one, as Trainer and the engines take only one. Muon has the first group."""

    def __init__(
        self,
        matrices: list[torch.Tensor],
        others: list[torch.Tensor],
        muon: dict[str, Any],
        adam: dict[str, Any],
        rows: Sequence[int] = (),
    ) -> None:
        """Make both optimizers. A matrix with more rows than its entry in `rows` is a stack of matrices, which are
        updated apart."""
        self._rows = rows or [len(matrix) for matrix in matrices]
        self._optimizers: list[torch.optim.Optimizer] = [torch.optim.Muon([torch.empty(0, 0)], **muon)]
        self._optimizers[0].param_groups[0]["params"] = matrices  # which it would refuse, were any a stack
        if others:
            self._optimizers.append(torch.optim.AdamW(others, **adam))
        super().__init__([inner.param_groups[0] for inner in self._optimizers], {})

    def step(self, closure: Any = None) -> Any:
        for inner, group in zip(self._optimizers, self.param_groups, strict=True):
            # Loading a checkpoint replaces both, and so does an engine that keeps master weights.
            inner.param_groups, inner.state = [group], self.state
            if isinstance(inner, torch.optim.Muon):
                inner.state = collections.defaultdict(dict, self._single_matrices(group["params"]))
                inner.param_groups = [group | {"params": list(inner.state)}]
            with MuonInFp32() if group["params"][0].is_cpu and not cpu_has_bf16() else contextlib.nullcontext():
                inner.step()
            inner.param_groups, inner.state = [group], self.state  # the views would keep the gradients alive

    def _single_matrices(self, stacks: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
        """Yield a view of each matrix that has a gradient, with its state."""
        for stack, rows in zip(stacks, self._rows, strict=True):
            if stack.grad is None:
                continue
            if "momentum_buffer" not in (state := self.state[stack]):
                state["momentum_buffer"] = torch.zeros_like(stack.grad)
            wholes = stack.detach(), stack.grad, state["momentum_buffer"]
            for matrix, gradient, momentum in zip(*(x.flatten(0, -2).split(rows) for x in wholes), strict=True):
                matrix.grad = gradient
                yield matrix, {"momentum_buffer": momentum}


class SwappedAdamW(torch.optim.AdamW):
    """The moments live in host memory and go to the device a few at a time, so the arithmetic is AdamW's own."""

    PARTS = 16

    def __init__(self, parameters: Iterable[Any], **settings: Any) -> None:
        super().__init__(parameters, **settings)
        self._step_supports_amp_scaling = False  # the fp16 scaler must unscale and skip for us

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for part in self._parts([p for p in group["params"] if p.grad is not None]):
                states = [self.state[p] or self._init_state(p, bool(group["fused"])) for p in part]
                pairs = [(state[key], p.device) for key in _ADAM_STATE for state, p in zip(states, part, strict=True)]
                on_device = [moment.to(device, non_blocking=True, copy=True) for moment, device in pairs]
                adamw(
                    part,
                    [p.grad for p in part if p.grad is not None],
                    on_device[: len(part)],
                    on_device[len(part) :],
                    [],
                    [state["step"] for state in states],
                    fused=group["fused"],
                    amsgrad=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    lr=group["lr"],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    maximize=False,
                )
                for (moment, _), updated in zip(pairs, on_device, strict=True):
                    moment.copy_(updated)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the moments into host memory. torch's own method would move them to the device."""
        self.state.clear()
        held = [(p, bool(group["fused"])) for group in self.param_groups for p in group["params"]]
        for number, saved in state_dict["state"].items():
            for key, tensor in self._init_state(*held[number]).items():
                tensor.copy_(saved[key])

    def _init_state(self, parameter: torch.Tensor, fused: bool) -> dict[str, torch.Tensor]:
        pinned = parameter.device.type != "cpu"
        state = {key: torch.zeros(parameter.shape, device="cpu", pin_memory=pinned) for key in _ADAM_STATE}
        self.state[parameter] = state | {"step": torch.zeros((), device=parameter.device if fused else "cpu")}
        return self.state[parameter]

    def _parts(self, parameters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        limit = sum(p.numel() for p in parameters) // self.PARTS
        part: list[torch.Tensor] = []
        for parameter in parameters:
            if part and sum(p.numel() for p in part) + parameter.numel() > limit:
                yield part
                part = []
            part.append(parameter)
        if part:
            yield part


def _layer_matrices(model: Any) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield the matrices inside the repeated layers, with their rows. Going by place, not by name, leaves out every
    embedding and head. A module names its stacks of matrices, such as experts, in `matrix_rows`."""
    layers = (layer for layer in model.modules() if type(layer).__name__ in model._no_split_modules)
    for module in (module for layer in layers for module in layer.modules()):
        stacks = vars(module).get("matrix_rows", {})
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and (parameter.ndim == 2 or name in stacks):
                yield parameter, stacks.get(name, len(parameter))


def _has_fused_adamw(device: torch.device) -> bool:
    probe = torch.zeros(1, device=device, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        torch.optim.AdamW([probe], fused=True).step()
    except (RuntimeError, NotImplementedError):
        return False
    return True
