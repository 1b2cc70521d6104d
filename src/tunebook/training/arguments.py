"""Trainer's arguments: those that are made from the run's settings, and those that RecipeTrainer refuses."""

import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from accelerate import ParallelismConfig
from transformers import TrainingArguments

from tunebook.config.accelerate_file import reshards_after_forward
from tunebook.config.base import refuse
from tunebook.config.values import leaf_fields
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.errors import UserError
from tunebook.training import workarounds
from tunebook.training.context import Run
from tunebook.utils.sharing import shareable

MAX_VALIDATION_INTERVAL = 500

_NO_LOGITS = "a batch's logits never exist at once"
_OPTIMIZER = "a checkpoint must know the optimizer's state. Use --optimizer.name and the other --optimizer flags"
_SEARCH = "each run has its own folder. Launch one run for each trial"
_REFUSED_ARGUMENTS = {
    "args": "the run's settings make them. Use flags, or change `config` before start_run",
    "model_init": "give the model itself",
    "train_dataset": "the samples come from `data.train`",
    "eval_dataset": "the samples come from `data.validation`. To score others, call trainer.evaluate(samples)",
    "data_collator": "samples are packed, not padded. Change a sample in its `Samples.build`",
    "compute_loss_func": f"{_NO_LOGITS}. Compute the loss in the model's `forward`",
    "compute_metrics": f"{_NO_LOGITS}. Return `sums` from the model's `forward`, or use a callback's on_evaluate",
    "preprocess_logits_for_metrics": f"{_NO_LOGITS}. Return `sums` from the model's `forward`",
    "ignore_keys": "no outputs are gathered, so there are none to ignore",
    "optimizers": _OPTIMIZER,
    "optimizer_cls_and_kwargs": _OPTIMIZER,
    "resume_from_checkpoint": "a run resumes from its output folder by itself. For another, use --checkpoint.load",
    "trial": _SEARCH,
}
_REFUSED_METHODS = {
    "predict": f"{_NO_LOGITS}. Use evaluate(samples), or load the export",
    **dict.fromkeys(["prediction_step", "evaluation_loop"], f"{_NO_LOGITS}. Use or override evaluate(samples)"),
    **dict.fromkeys(["get_eval_dataloader", "get_test_dataloader"], "evaluate(samples) packs its own batches"),
    "save_model": "export the checkpoint that fit() returns. In a callback, set control.should_save",
    "push_to_hub": "upload the run's export/ folder with `hf upload`, or a voice with `export --push-to-hub`",
    "hyperparameter_search": _SEARCH,
}
_CHANGEABLE = {
    *("logging_strategy", "logging_steps", "logging_first_step", "eval_strategy", "eval_steps", "eval_delay"),
    *("save_strategy", "save_steps", "metric_for_best_model", "greater_is_better", "run_name", "project"),
}
"""The fields of `trainer.args` that a script may set before training. For the others, the run's settings decide."""


class RunArguments(TrainingArguments):
    """Every tracker records `to_dict()`, so this adds the run's settings to it, and takes out local paths."""

    settings: Mapping[str, Any] = {}

    def to_dict(self) -> dict[str, Any]:
        return shareable({**super().to_dict(), **self.settings})


def training_arguments(run: Run, total_steps: int, sampler: GlobalBatchSampler, validates: bool) -> TrainingArguments:
    training, optimizer = run.config.training, run.config.optimizer
    steps_per_epoch = sampler.count_steps(SamplerState(), 1)
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(run.output_dir / "tensorboard"))
    arguments = RunArguments(
        output_dir=str(run.output_dir),
        max_steps=total_steps,
        seed=training.seed,
        per_device_train_batch_size=training.samples_per_batch or 1,
        gradient_accumulation_steps=sampler.passes,
        max_grad_norm=_engine_clipping(run),
        learning_rate=optimizer.lr,
        # For trackers to record: the optimizer and the length of the run do not read these.
        weight_decay=optimizer.weight_decay,
        adam_beta1=optimizer.betas[0],
        adam_beta2=optimizer.betas[1],
        adam_epsilon=optimizer.eps,
        num_train_epochs=training.epochs or total_steps / steps_per_epoch,
        lr_scheduler_type="constant_with_warmup" if optimizer.schedule == "constant" else optimizer.schedule,
        warmup_steps=optimizer.warmup_length(total_steps),
        bf16=run.precision == "bf16",
        fp16=run.precision == "fp16",
        activation_checkpointing=training.recompute,
        use_cpu=run.device.type == "cpu",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_timeout=training.timeout,
        report_to=list(training.report_to),
        # Two parts, as Trackio merges runs of one name. No slash, as W&B names its uploads after the run.
        run_name=os.environ.get("WANDB_NAME") or re.sub(r"[^\w.]+", "-", "-".join(run.output_dir.parts[1:][-2:])),
        # Trainer says when to log, validate and save, and our callbacks do it.
        logging_steps=training.log_interval,
        logging_nan_inf_filter=False,
        eval_strategy="steps" if validates else "no",
        eval_steps=run.config.validation.interval or min(steps_per_epoch, MAX_VALIDATION_INTERVAL),
        metric_for_best_model="loss",
        save_steps=run.config.checkpoint.interval,
        disable_tqdm=True,
        **_engine_arguments(run, sampler.passes),
    )
    leaves = leaf_fields(run.config).items()  # W&B takes no dots in a key
    arguments.settings = {name.replace(".", "/"): value for name, (value, _) in leaves if "." in name}
    workarounds.forbid_data_parallel(arguments)
    if run.engine.name == "fsdp2" and run.device.type == "cpu":
        workarounds.allow_fsdp_on_cpu()
    return arguments


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse each of these arguments of Trainer that does not have its default."""
    problems = [
        f"RecipeTrainer takes no {name}: {_REFUSED_ARGUMENTS.get(name, 'it is not an argument of Trainer')}"
        for name, value in arguments.items()
        if name not in _REFUSED_ARGUMENTS or not (value is None or (isinstance(value, tuple) and value == (None, None)))
    ]
    refuse(problems, "some arguments cannot be used")


def refuse_changes(arguments: TrainingArguments, original: Mapping[str, Any]) -> None:
    """Refuse the changes to `trainer.args`, from its `original` attributes, that the run would not follow."""
    problems = [
        f"trainer.args.{name} cannot be changed: {_REFUSED_ARGUMENTS['args']}"
        for name, value in original.items()
        if name not in _CHANGEABLE and not name.startswith("_") and getattr(arguments, name) != value
    ]
    refuse(problems, "some arguments cannot be used")


def refused_method(name: str) -> Any:
    """Make a method that refuses to run, and says what to use in its place."""

    def method(*_: Any, **__: Any) -> NoReturn:
        raise UserError(f"RecipeTrainer has no {name}(): {_REFUSED_METHODS[name]}")

    return method


def clips_by_hook(run: Run) -> bool:
    """Tell whether an optimizer hook must clip. In fp32, DeepSpeed's stage 0 neither reports the norm nor skips a
    non-finite gradient."""
    return run.engine.name == "zero0" and run.precision == "fp32"


def splits_experts_under_ddp(run: Run) -> bool:
    """Tell whether DDP sees only a part of the gradient, in which case Trainer cannot clip it."""
    return run.engine.name == "ddp" and run.topology.expert_degree > 1


def _engine_clipping(run: Run) -> float:
    return 0.0 if clips_by_hook(run) or splits_experts_under_ddp(run) else run.config.training.max_grad_norm


def _engine_arguments(run: Run, passes: int) -> dict[str, Any]:
    if (document := run.engine.deepspeed) is not None:
        # Trainer checks this key against a formula of its own, which does not know tensor parallelism.
        document = {key: value for key, value in document.items() if key != "train_batch_size"}
        return {
            "deepspeed": document | {"gradient_clipping": _engine_clipping(run), "gradient_accumulation_steps": passes}
        }
    if run.engine.name == "fsdp2":
        shards = run.engine.shard_degree
        layout = ParallelismConfig(dp_shard_size=shards, dp_replicate_size=run.topology.world_size // shards)
        return {
            "fsdp": True,
            "fsdp_config": {"version": 2, "reshard_after_forward": reshards_after_forward()},
            "parallelism_config": layout,
        }
    return {}
