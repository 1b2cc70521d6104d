"""Every use of a library's private state, with its reason. The engine tests fail if one stops working."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def start_deepspeed(backend: str) -> None:
    """Attach DeepSpeed to our process group. On CPU it would first compile a shared-memory all-reduce, which takes
    minutes and a compiler, and hangs every later run if it is interrupted."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    if backend == "gloo":
        deepspeed.runtime.utils.all_gather_into_tensor_dp_groups = _share_in_place


def _share_in_place(groups_flat: Any, partitions: list[list[torch.Tensor]], groups: list[Any]) -> None:
    """ZeRO 1 and 2 all-gather the new weights after each step, for which gloo makes a second copy of the whole model
    in fresh pages. A broadcast from each rank needs none."""
    for parts, group in zip(partitions, groups, strict=True):
        for owner, part in enumerate(parts):
            torch.distributed.broadcast(part, group=group, group_src=owner)


def keep_deepspeed_from_float64() -> None:
    """ZeRO sums gradient norms in float64 unless its accelerator says that it has none, which the NPU's omits to."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp64_supported = lambda: False


def forbid_data_parallel(arguments: Any) -> None:
    """With several cards and one process, Trainer would scatter a packed row over them with DataParallel."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def allow_fsdp_on_cpu() -> None:
    """accelerate silently gives CPU ranks DDP in place of FSDP2, although torch's FSDP2 runs there."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


class MuonInFp32(torch.overrides.TorchFunctionMode):
    """torch's Muon always iterates in bf16, and a CPU without it takes many times as long for that as for the step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.bfloat16:
            return args[0].to(torch.float32, copy=True)  # Muon scales the result in place
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def outside_zero3() -> Iterator[None]:
    """Under ZeRO-3, transformers splits each new model among the ranks and keeps `generate` in step with theirs.
    One rank that uses a model of its own would wait for the others for ever."""
    from transformers.integrations import deepspeed

    config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """DDP has no public way to leave parameters that differ between the ranks alone."""
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def declare_experts_to_deepspeed(model: torch.nn.Module, parameters: list[Any], degree: int, stage3: bool) -> None:
    """ZeRO shards and sums an expert among the ranks that hold it, but only knows the experts of its own layers. These
    get the marks that AutoEP gives, and the model an empty layer of that class, which is what the engine looks for."""
    from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
    from deepspeed.utils import groups

    class Marker(AutoEPMoELayer):
        def __init__(self) -> None:
            torch.nn.Module.__init__(self)
            self.num_experts = degree * len(parameters[0])

        def set_deepspeed_parallelism(self, *_: Any, **__: Any) -> None:
            pass

    groups._create_expert_and_data_parallel(degree)
    for parameter in parameters:
        parameter.allreduce, parameter.ds_zero_placement_family = False, "autoep_expert"
        parameter.group_name = parameter.ds_zero_partition_group_name = f"ep_size_{degree}"
    if stage3 or parameters[0].requires_grad:  # the other stages would insist on an optimizer for them
        model.add_module("expert_marker", Marker())


def zero_groups(parameters: list[Any]) -> list[dict[str, Any]]:
    """The optimizer's groups: ZeRO needs the experts that were declared to it in one of their own."""
    experts = [parameter for parameter in parameters if not getattr(parameter, "allreduce", True)]
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if getattr(p, "allreduce", True)]}]
    return [*groups, {"params": experts, "moe": True, "name": experts[0].group_name}] if experts else groups


def zero_partitions(zero_optimizer: Any) -> list[torch.Tensor]:
    """The flat fp32 tensors that stand for the parameters in the optimizer under ZeRO 1 to 3."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        return zero_optimizer.fp32_partitioned_groups_flat
    return [flat for group in zero_optimizer.optimizer.param_groups for flat in group["params"]]


def link_zero_state(zero_optimizer: Any) -> None:
    """ZeRO 1 and 2 connect their public state accessors only after a first step, which a resume precedes; and then
    only those of the optimizer's first group."""
    if hasattr(zero_optimizer, "_relink_hp_params_optimizer_state"):
        zero_optimizer._relink_hp_params_optimizer_state()


def refresh_zero_weights(zero_optimizer: Any) -> None:
    """`safe_set_full_fp32_param` sets the master weights alone; the model's would follow only after a step."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        zero_optimizer._partition_all_parameters()
        for group in range(len(zero_optimizer.fp16_groups)):
            zero_optimizer._reassign_or_swap_out_partitioned_parameters(group)
    else:
        zero_optimizer.update_lp_params()


def stage0_masters(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Stage 0 in 16 bits keeps an fp32 copy of each weight that DeepSpeed's accessors do not reach."""
    if type(optimizer).__name__ == "FP16_UnfusedOptimizer":
        for weights, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from zip(weights, masters, strict=True)


def loss_scale_owner(accelerator: Any, engine: Any) -> tuple[Any, str] | None:
    """The object and attribute that hold fp16's loss scale, which no engine lets a caller set."""
    if (scaler := accelerator.scaler) is not None:
        return scaler, "_init_scale" if scaler._scale is None else "_scale"
    if hasattr(engine, "fp16_enabled") and engine.fp16_enabled():
        return getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config, "cur_scale"
    return None
