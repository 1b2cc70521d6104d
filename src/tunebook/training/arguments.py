"""The one function that turns our settings into Trainer's."""

import os
from typing import Any

from accelerate import ParallelismConfig
from transformers import TrainingArguments

from tunebook.config.accelerate_file import reshards_after_forward
from tunebook.training import workarounds
from tunebook.training.context import Run

MAX_VALIDATION_INTERVAL = 500


def training_arguments(run: Run, total_steps: int, steps_per_epoch: int, validates: bool) -> TrainingArguments:
    training, optimizer = run.config.training, run.config.optimizer
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(run.output_dir / "tensorboard"))
    arguments = TrainingArguments(
        output_dir=str(run.output_dir),
        max_steps=total_steps,
        seed=training.seed,
        per_device_train_batch_size=training.samples_per_batch or 1,
        gradient_accumulation_steps=training.gradient_accumulation_steps,
        max_grad_norm=_engine_clipping(run),
        learning_rate=optimizer.lr,
        lr_scheduler_type="constant_with_warmup" if optimizer.schedule == "constant" else optimizer.schedule,
        warmup_steps=optimizer.warmup_steps or int(total_steps * (optimizer.warmup_ratio or 0)),
        bf16=run.precision == "bf16",
        fp16=run.precision == "fp16",
        activation_checkpointing=training.recompute,
        use_cpu=run.device.type == "cpu",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_timeout=training.timeout,
        report_to=list(training.report_to),
        # Trainer says when to log, validate and save, and our callbacks do it.
        logging_steps=training.log_interval,
        logging_nan_inf_filter=False,
        eval_strategy="steps" if validates else "no",
        eval_steps=run.config.validation.interval or min(steps_per_epoch, MAX_VALIDATION_INTERVAL),
        metric_for_best_model="loss",
        save_steps=run.config.checkpoint.interval,
        disable_tqdm=True,
        **_engine_arguments(run),
    )
    workarounds.forbid_data_parallel(arguments)
    if run.engine.name == "fsdp2" and run.device.type == "cpu":
        workarounds.allow_fsdp_on_cpu()
    return arguments


def clips_by_hook(run: Run) -> bool:
    """In fp32, DeepSpeed's stage 0 neither reports the norm nor skips a non-finite gradient, so we clip for it."""
    return run.engine.name == "zero0" and run.precision == "fp32"


def splits_experts_under_ddp(run: Run) -> bool:
    """DDP then sees only a part of the gradient, so we clip here too."""
    return run.engine.name == "ddp" and run.topology.expert_degree > 1


def _engine_clipping(run: Run) -> float:
    return 0.0 if clips_by_hook(run) or splits_experts_under_ddp(run) else run.config.training.max_grad_norm


def _engine_arguments(run: Run) -> dict[str, Any]:
    if (document := run.engine.deepspeed) is not None:
        # Trainer checks this key against a formula of its own, which does not know tensor parallelism.
        document = {key: value for key, value in document.items() if key != "train_batch_size"}
        return {"deepspeed": document | {"gradient_clipping": _engine_clipping(run)}}
    if run.engine.name == "fsdp2":
        shards = run.engine.shard_degree
        layout = ParallelismConfig(dp_shard_size=shards, dp_replicate_size=run.topology.world_size // shards)
        return {
            "fsdp": True,
            "fsdp_config": {"version": 2, "reshard_after_forward": reshards_after_forward()},
            "parallelism_config": layout,
        }
    return {}
