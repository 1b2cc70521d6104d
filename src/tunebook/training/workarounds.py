"""Every use of a library's private state, with its reason. The engine tests fail if one stops working."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def start_deepspeed(backend: str) -> None:
    """Attach DeepSpeed to our process group. On CPU it would first compile a shared-memory all-reduce, which takes
    minutes and a compiler, and hangs every later run if it is interrupted."""
    import deepspeed

    if backend == "gloo":  # reading this table probes the compiler of every operator, which other devices can skip
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.runtime.utils.all_gather_into_tensor_dp_groups = _share_in_place
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def _share_in_place(groups_flat: Any, partitions: list[list[torch.Tensor]], groups: list[Any]) -> None:
    """Broadcast each rank's new weights in place. ZeRO 1 and 2 would all-gather them after each step, for which gloo
    makes a second copy of the whole model."""
    for parts, group in zip(partitions, groups, strict=True):
        for owner, part in enumerate(parts):
            torch.distributed.broadcast(part, group=group, group_src=owner)


def keep_deepspeed_from_float64() -> None:
    """Tell DeepSpeed that the NPU has no float64, in which ZeRO would sum the gradient norms."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp64_supported = lambda: False


def forbid_data_parallel(arguments: Any) -> None:
    """Keep Trainer from using DataParallel, which would scatter a packed row over one process's cards."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def allow_fsdp_on_cpu() -> None:
    """Let FSDP2 run on CPU ranks. torch supports that, but accelerate would silently give them DDP."""
    from accelerate import DistributedType, PartialState

    PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


def upload_checkpoint_as_final_model(callback: Any) -> None:
    """Make a tracker upload the best checkpoint as its final model. W&B and DVCLive would save the live model through
    a second Trainer on one rank, which may hold only a shard of it, some experts, or some rows of the embedding."""
    from transformers.integrations import DVCLiveCallback, WandbCallback

    def on_train_end(args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (callback._initialized and state.is_world_process_zero):
            return
        folder = state.best_model_checkpoint or f"{args.output_dir}/checkpoint-{state.global_step}"
        if isinstance(callback, DVCLiveCallback):
            if callback._log_model is True:
                callback.live.log_artifact(folder, name="best", type="model", copy=True)
            callback.live.end()
        elif callback._log_model.is_enabled:
            run = callback._wandb.run
            name = f"model-{run.id if args.run_name in (None, args.output_dir) else run.name}"  # as in its on_save
            artifact = callback._wandb.Artifact(name=name, type="model", metadata={"final_model": True})
            artifact.add_dir(folder)
            run.log_artifact(artifact, aliases=["final_model"])

    if isinstance(callback, WandbCallback | DVCLiveCallback):
        vars(callback)["on_train_end"] = on_train_end


class MuonInFp32(torch.overrides.TorchFunctionMode):
    """torch's Muon always iterates in bf16, and a CPU without it takes many times as long for that as for the step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Newer versions of torch make the cast with `to`.
        if func is torch.Tensor.bfloat16 or (func is torch.Tensor.to and (kwargs or {}).get("dtype") is torch.bfloat16):
            return args[0].to(torch.float32, copy=True)  # Muon scales the result in place
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def outside_zero3() -> Iterator[None]:
    """Let one rank use a model of its own. Under ZeRO-3, transformers would split each new model among the ranks and
    keep `generate` in step with theirs, so that rank would wait for ever."""
    from transformers.integrations import deepspeed

    config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Make DDP ignore the parameters that differ between the ranks. It has no public way to do so."""
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def declare_experts_to_deepspeed(model: torch.nn.Module, parameters: list[Any], degree: int, stage3: bool) -> None:
    """Mark our experts as DeepSpeed's AutoEP marks its own, so that ZeRO shards and sums each among the ranks that hold
    it. The model also gets an empty AutoEP layer, which is what the engine looks for."""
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
    """Make the optimizer's parameter groups. ZeRO needs the declared experts in a group of their own."""
    experts = [parameter for parameter in parameters if not getattr(parameter, "allreduce", True)]
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if getattr(p, "allreduce", True)]}]
    return [*groups, {"params": experts, "moe": True, "name": experts[0].group_name}] if experts else groups


def zero_partitions(zero_optimizer: Any) -> list[torch.Tensor]:
    """List the flat fp32 tensors that stand for the parameters in the optimizer under ZeRO 1 to 3."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        return zero_optimizer.fp32_partitioned_groups_flat
    return [flat for group in zero_optimizer.optimizer.param_groups for flat in group["params"]]


def link_zero_state(zero_optimizer: Any) -> None:
    """Connect the public state accessors of ZeRO 1 and 2. DeepSpeed does so only after a first step, which is too late
    for a resume, and only for the optimizer's first group."""
    if hasattr(zero_optimizer, "_relink_hp_params_optimizer_state"):
        zero_optimizer._relink_hp_params_optimizer_state()


def refresh_zero_weights(zero_optimizer: Any) -> None:
    """Copy the master weights into the model. After `safe_set_full_fp32_param` that would wait for the next step."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        zero_optimizer._partition_all_parameters()
        for group in range(len(zero_optimizer.fp16_groups)):
            zero_optimizer._reassign_or_swap_out_partitioned_parameters(group)
    else:
        zero_optimizer.update_lp_params()


def stage0_masters(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each weight with its fp32 copy under 16-bit stage 0, which DeepSpeed's accessors do not reach."""
    if type(optimizer).__name__ == "FP16_UnfusedOptimizer":
        for weights, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from zip(weights, masters, strict=True)


def loss_scale_owner(accelerator: Any, engine: Any) -> tuple[Any, str] | None:
    """Find the object and attribute that hold fp16's loss scale, which no engine lets a caller set."""
    if (scaler := accelerator.scaler) is not None:
        return scaler, "_init_scale" if scaler._scale is None else "_scale"
    if hasattr(engine, "fp16_enabled") and engine.fp16_enabled():
        return getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config, "cur_scale"
    return None
