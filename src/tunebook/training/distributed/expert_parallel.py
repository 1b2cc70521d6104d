"""Expert parallelism: neighbouring ranks share out each layer's experts, and send each other the tokens.

The exchange is transformers' own. Its modules and names stay, so converters, adapters and checkpoints meet the model
that they know; DeepSpeed's AutoEP would replace both. An expert's gradient already sums the tokens of its whole group,
so the engine must add up only the ranks that hold the same expert.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import AllToAllEP

from tunebook.training import workarounds
from tunebook.training.distributed.topology import Topology


def held_experts(count: int, topology: Topology) -> range:
    """Give the numbers of this rank's experts, out of a layer's `count`."""
    size = count // topology.expert_degree
    first = topology.rank % topology.expert_degree * size
    return range(first, first + size)


def distribute_experts(experts: Any, run_held: Callable[..., torch.Tensor], topology: Topology) -> None:
    """Give an experts module the `exchange` that routes tokens among the ranks; in a dry run, None.

    `experts` has only this rank's experts on the first axis of each weight. `run_held` takes tokens, choices among
    those experts, and routing weights. `exchange` takes choices among all experts.
    """
    experts.exchange = None
    if topology.expert_group is not None:
        meshes = (DeviceMesh.from_group(g, topology.device.type) for g in (topology.expert_group, topology.own_group))
        experts.exchange = _Exchange(SimpleNamespace(forward=run_held, num_experts=experts.num_experts), *meshes)


class _Exchange(AllToAllEP):
    def __deepcopy__(self, _memo: Any) -> None:
        """Leave the exchange out of a copy. A copy is measured on one rank, whose experts get as many tokens as it
        sends."""
        return None


def split_parameters(model: torch.nn.Module) -> dict[torch.Tensor, None]:
    """Find the parameters of which each rank of a group holds a part, as an ordered set."""
    return dict.fromkeys(p for module in model.modules() if "exchange" in vars(module) for p in module.parameters())


def declare_experts(model: Any, engine: str, topology: Topology) -> None:
    """Tell the engine which parameters are split, before it wraps the model and copies the first rank's to all."""
    split = split_parameters(model)
    if engine == "ddp":
        workarounds.hide_from_ddp(model, [name for name, p in model.named_parameters() if p in split])
    else:
        workarounds.declare_experts_to_deepspeed(model, list(split), topology.expert_degree, engine == "zero3")


@torch.no_grad()
def finish_gradients(model: torch.nn.Module, topology: Topology, limit: float) -> torch.Tensor:
    """Average the experts' gradients as DDP has averaged the others, and clip all. Return the norm before clipping."""
    split, trained = split_parameters(model), [p for p in model.parameters() if p.grad is not None]
    own: list[Any] = [p.grad for p in trained if p in split]
    for gradient in own:
        if topology.expert_degree < topology.world_size:
            dist.all_reduce(gradient, group=topology.expert_replica_group)
        gradient /= topology.world_size
    square = torch.nn.utils.get_total_norm(own).to(topology.device).square()
    dist.all_reduce(square, group=topology.expert_group)
    common: list[Any] = [p.grad for p in trained if p not in split]
    norm = (square + torch.nn.utils.get_total_norm(common).square()).sqrt()
    torch.nn.utils.clip_grads_with_norm_(trained, limit or math.inf, norm)
    return norm


def gather_experts(part: torch.Tensor, topology: Topology) -> torch.Tensor:
    """Gather a split tensor in the first expert group. Every rank calls this; other groups get their part back."""
    if topology.rank >= topology.expert_degree:
        return part
    part = part.to(topology.device).contiguous()
    whole = part.new_empty(topology.expert_degree * len(part), *part.shape[1:])
    dist.all_gather_into_tensor(whole, part, topology.expert_group)
    return whole
