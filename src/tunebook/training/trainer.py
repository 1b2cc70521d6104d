"""The Trainer that every recipe uses: packed micro-batches, and a loss that does not depend on the layout of ranks."""

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer, TrainerCallback

from tunebook.config.sections import LoaderConfig
from tunebook.data.loader import INFO, MicroBatchInfo, PackedDataset, data_loader
from tunebook.data.sampler import GlobalBatchSampler, SamplerState, build_sampler
from tunebook.data.samples import Samples, TrainingData
from tunebook.device.runtime import dtype_of
from tunebook.errors import UserError
from tunebook.training import workarounds
from tunebook.training.arguments import (
    clips_by_hook,
    refuse_arguments,
    refuse_changes,
    refused_method,
    splits_experts_under_ddp,
    training_arguments,
)
from tunebook.training.callbacks.checkpoint import CheckpointCallback, ResumeCallback
from tunebook.training.callbacks.logging import LoggingCallback
from tunebook.training.callbacks.loop import ActionCallback, LoopState, StepCallback
from tunebook.training.callbacks.metrics import StepRecord, validation_metrics
from tunebook.training.callbacks.profiling import profiling_callbacks
from tunebook.training.callbacks.validation import ValidationCallback
from tunebook.training.checkpoints import WEIGHT, Progress, best_checkpoint, copy_checkpoint
from tunebook.training.chunked_forward import split_into_chunks
from tunebook.training.context import Run, StopRun
from tunebook.training.distributed import expert_parallel
from tunebook.training.distributed.state import gather_state
from tunebook.training.jobs import check_job, checked_identity
from tunebook.training.memory.auto_batch import (
    check_host_memory,
    explaining_joined_passes,
    join_micro_batches,
    resolve_auto_batch_size,
)
from tunebook.training.optimizers import build_optimizer, lr_factor
from tunebook.utils.console import log_info, warn


class RecipeTrainer(Trainer):
    """Trains a model whose `forward` takes the arguments of `data.packing.pack` and `num_items_in_batch`, and returns
    `loss`, the summed loss over that number, and optionally `correct`, a count of correct predictions, and `sums`, its
    own metrics by name, each summed over the samples. Its `metric_formats` may name some to show on the screen."""

    loss_is_scaled_for_ga = True
    _in_training_mode = False
    optimizer: Any
    control: Any

    predict = refused_method("predict")
    prediction_step = refused_method("prediction_step")
    evaluation_loop = refused_method("evaluation_loop")
    get_eval_dataloader = refused_method("get_eval_dataloader")
    get_test_dataloader = refused_method("get_test_dataloader")
    save_model = refused_method("save_model")
    push_to_hub = refused_method("push_to_hub")
    hyperparameter_search = refused_method("hyperparameter_search")

    def __init__(
        self,
        run: Run,
        model: Any,
        data: TrainingData,
        model_fingerprint: str,
        *,
        callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
        processing_class: Any = None,
        **unsupported: Any,
    ) -> None:
        refuse_arguments(unsupported)
        topology = run.topology
        identity = checked_identity(run, model_fingerprint, data)
        self.run = run = resolve_auto_batch_size(run, model, data)
        progress = copy.deepcopy(run.resume.progress) if run.resume else Progress()
        sampler = join_micro_batches(run, model, build_sampler(run.config, data, topology.replicas), progress)
        steps = sampler.total_steps(progress.step, progress.position)
        self.data, self.loop = data, LoopState(run, sampler, progress, steps, identity)
        self._validation_samplers = {name: self._scoring_sampler(samples) for name, samples in data.validation.items()}
        topology.on_main(lambda: check_job(run, identity, steps))
        if resume := run.resume:
            topology.on_main(lambda: copy_checkpoint(resume, run.output_dir))
        check_host_memory(run, model, sampler, progress, steps)
        if topology.expert_degree > 1:
            expert_parallel.declare_experts(model, run.engine.name, topology)
        arguments = training_arguments(run, steps, sampler, bool(data.validation))
        own = [callback() if isinstance(callback, type) else callback for callback in callbacks or ()]
        super().__init__(
            model, arguments, eval_dataset=data.validation or None, processing_class=processing_class, callbacks=own
        )
        if run.engine.name == "fsdp2" and run.precision != "fp32":
            policy = MixedPrecisionPolicy(dtype_of(run.precision), torch.float32)
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
        self._order_callbacks(own)
        self._original_arguments = dict(vars(self.args))
        while run.deferred_writes:
            topology.on_main(run.deferred_writes.pop(0))

    @property
    def record(self) -> StepRecord:
        """Give the measurements of the current step. They are complete from `on_step_end` on."""
        return self.loop.record

    def add_callback(self, callback: Any, *, first: bool = False) -> None:
        """Add a callback ahead of those that log, validate and save, so that they obey its `control` flags.
        `first` puts it ahead of the user's others too, for a callback that adds metrics which they may read."""
        super().add_callback(callback)
        if hasattr(self, "_logging"):  # Trainer calls this in its constructor too
            callbacks = self.callback_handler.callbacks
            end = next(n for n, x in enumerate(callbacks) if x in self._trackers or isinstance(x, ActionCallback))
            callbacks.insert(callbacks.index(self._step) + 1 if first else end, callbacks.pop())

    def fit(self) -> Path:
        """Train, or go on from the newest checkpoint. Return the best checkpoint; without validation, the last."""
        if not self.loop.is_finished:
            self.train()
        elif not self.state.global_step:
            self.loop.restore_state(self.args, self.state)
        return _report_end(self.loop)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        path = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
        if resume_from_checkpoint is False and self.run.resume:
            raise UserError(f"{self.run.resume.path} would be resumed: to start over, use another output folder")
        refuse_arguments({"resume_from_checkpoint": path, "trial": trial, "ignore_keys": ignore_keys_for_eval})
        refuse_changes(self.args, self._original_arguments)
        if hasattr(self.loop, "engine_state") or self.loop.is_finished:
            raise UserError("this run has trained already. Call fit(), which returns its best checkpoint.")
        for callback in self.callback_handler.callbacks:
            workarounds.upload_checkpoint_as_final_model(callback)
        with self.run.stop_request.handling_signals(), explaining_joined_passes(self.loop.sampler):
            output = super().train()
        return output._replace(training_loss=output.metrics["train_loss"])

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "train_runtime" in logs:  # Trainer's totals assume batches of one size, and a run that began at step 0
            logs |= self._logging.totals(logs["train_runtime"])
            logs.pop("total_flos", None)
        logs |= {key: value.tolist() for key, value in logs.items() if hasattr(value, "tolist")}  # a callback's tensor
        with self.nested_event("should_log"):
            super().log(logs, start_time)

    @contextlib.contextmanager
    def nested_event(self, flag: str) -> Iterator[None]:
        """Fire an event inside another, whose later callbacks still hold the present `control`. So the flags of a new
        one are copied into it. `flag` stays set, as a callback's own log or validation does not replace the step's."""
        control, due = self.control, getattr(self.control, flag)
        yield
        vars(control).update(vars(self.control), **{flag: due or getattr(self.control, flag)})
        self.control = control

    def trained_weights(self) -> dict[str, torch.Tensor]:
        """Gather on the first rank what a checkpoint would hold now. All ranks must call this. Do not change them."""
        return dict(gather_state(self.loop.engine_state, self.run.topology, with_optimizer=False))[WEIGHT]

    def remaining_batches(self) -> PackedDataset:
        """Give this rank's micro-batches from the current step on. Reading them does not advance the run."""
        progress = self.loop.progress
        return self._batches(self.loop.sampler, progress.position, self.args.max_steps - progress.step)

    def get_train_dataloader(self) -> Iterator[dict[str, Any]]:
        return data_loader(self.remaining_batches(), self.run.device)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            run = self.run
            # ZeRO 1 to 3 swap by their own offloading.
            swap = run.config.training.swap_optimizer and run.engine.name in ("single", "ddp", "zero0")
            self.optimizer = build_optimizer(run.config.optimizer, self.model, run.device, swap)
            if clips_by_hook(run):
                self.optimizer.register_step_pre_hook(self._clip_for_stage0)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        factor = functools.partial(lr_factor, self.run.config.optimizer, num_training_steps)
        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, factor)
        return self.lr_scheduler

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        started = time.perf_counter()
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        batches, means = self.data.rollouts(self.loop, batches) if self.data.rollouts else (batches, {})
        self.loop.record = StepRecord.start([batch[INFO] for batch in batches], self.run.topology)
        self.loop.record.started, self.loop.record.means = started, means
        return batches, None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        *early, last = split_into_chunks(self.model, inputs)
        accelerator, losses = self.accelerator, self.record.losses
        updating = accelerator.sync_gradients
        for chunk in early:
            accelerator.sync_gradients = False  # which is all that DeepSpeed needs
            with contextlib.nullcontext() if self.is_deepspeed_enabled else accelerator.no_sync(model):
                self._forward_backward(model, chunk)
        accelerator.sync_gradients = updating
        loss = self._forward_backward(model, last)
        if early:  # the record has one loss for each micro-batch
            losses[-1 - len(early) :] = [torch.stack(losses[-1 - len(early) :]).sum()]
        return loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        info, record, config = inputs[INFO], self.record, self.run.config.loss
        if config.mean_of_means:
            divisor = record.filled_batches * max(1, info.targets if config.normalize == "token" else len(info.samples))
        else:
            divisor = record.targets if config.normalize == "token" else record.samples
        output = self._forward(model, inputs, divisor)
        record.add(output)
        # Engines average gradients over these ranks, but the divisor already counts them all.
        ranks = self.run.topology.world_size // self.run.topology.tensor_degree
        # Adding 0 x loss turns an infinite loss into a NaN gradient, which makes every rank skip the step.
        loss = output.loss * (ranks + 0 * output.loss.detach())
        return (loss, output) if return_outputs else loss

    @torch.no_grad()
    def evaluate(
        self,
        eval_dataset: Samples | Mapping[str, Samples] | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Score each sample once; by default, the held-out ones. Trainer's own mean would depend on the batches."""
        refuse_arguments({"ignore_keys": ignore_keys})
        if eval_dataset is None:
            samplers, by_source = self._validation_samplers, len(self.data.train) > 1
        else:
            sources = eval_dataset if isinstance(eval_dataset, Mapping) else {"": eval_dataset}
            samplers, by_source = {name: self._scoring_sampler(x) for name, x in sources.items()}, "" not in sources
        if not samplers:
            raise UserError("nothing is held out to validate on: raise --data.validation-fraction")
        if not hasattr(self.loop, "engine_state"):
            raise UserError("evaluate() needs the engine, which starts with training: call it in a callback, or later")
        self.model_wrapped.eval()
        self._in_training_mode = False
        metrics: dict[str, float] = {}
        if eval_dataset is not None or not self.data.rollouts:
            records = {name: self._score(sampler) for name, sampler in samplers.items()}
            means = validation_metrics(records, self.run.config, by_source)
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
            self.log(dict(metrics))
        with self.nested_event("should_evaluate"):
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, metrics, eval_dataset=eval_dataset
            )
        return metrics

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate walks every parameter for every micro-batch, and nothing reads it

    def _order_callbacks(self, own: list[TrainerCallback]) -> None:
        """Order them: those that update the state, the user's, the trackers, and those that act on the flags."""
        self.remove_callback(PrinterCallback)
        flow, *others = self.callback_handler.callbacks
        self._trackers = [callback for callback in others if callback not in own]
        self._step, self._logging = StepCallback(self), LoggingCallback(self)
        self.callback_handler.callbacks = [
            *(flow, ResumeCallback(self), *profiling_callbacks(self.run, self.args.max_steps), self._step),
            *own,
            *self._trackers,
            *(self._logging, ValidationCallback(self), CheckpointCallback(self)),
        ]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Record the norm, and skip a non-finite update. This is the one private method that we override, as no
        callback sees the norm before the update."""
        if splits_experts_under_ddp(run := self.run):
            grad_norm = expert_parallel.finish_gradients(self.model, run.topology, run.config.training.max_grad_norm)
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if self._skips_on_device():
            self.optimizer.optimizer.found_inf = (~grad_norm.isfinite()).float()
            self.record.fetch(grad_norm)
        elif not self.is_deepspeed_enabled:
            self.record.fetch()
            self._accept_norm(float(grad_norm))
        elif self.record.grad_norm is None:  # DeepSpeed has already updated, or skipped
            self.record.grad_norm = math.inf if self.optimizer.step_was_skipped else float(grad_norm)
        return grad_norm

    def _skips_on_device(self) -> bool:
        """Tell whether the optimizer can skip an update by itself. torch's fused AdamW does nothing while its
        `found_inf` is 1, so the host need not wait to see the norm."""
        if self.run.engine.name not in ("single", "ddp") or self.accelerator.scaler is not None:
            return False
        inner = self.optimizer.optimizer
        return type(inner) is torch.optim.AdamW and inner.defaults["fused"] and self.run.device.type in ("cpu", "cuda")

    def _forward_backward(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """Run one forward and backward pass. Trainer's own step would set every module's mode again, and wait for the
        device at each input's copy."""
        if not (self._in_training_mode and self.model.training):  # a callback may have left it in eval mode
            model.train()
            self._in_training_mode = True
        tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        inputs = inputs | {name: x.to(self.args.device, non_blocking=True) for name, x in tensors.items()}
        with self.compute_loss_context_manager():
            loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()

    def _clip_for_stage0(self, *_: Any) -> None:
        limit = self.run.config.training.max_grad_norm or math.inf
        self._accept_norm(float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)))

    def _accept_norm(self, norm: float) -> None:
        """Record the norm, and drop a non-finite gradient. It has been summed over the ranks, so all decide alike.
        fp16's scaler skips by itself."""
        self.record.grad_norm = norm
        if not math.isfinite(norm) and self.accelerator.scaler is None:
            self.model.zero_grad(set_to_none=True)

    def _forward(self, model: Any, inputs: dict[str, Any], divisor: float) -> Any:
        inputs = {name: value for name, value in inputs.items() if name != INFO}
        if (group := self.run.topology.context_group) is not None:
            inputs["context_group"] = group
        return model(**inputs, num_items_in_batch=divisor)

    def _scoring_sampler(self, samples: Samples) -> GlobalBatchSampler:
        """Make a sampler that gives the same batches at every validation, whatever the run's seed."""
        if not hasattr(samples, "build"):
            raise UserError(f"evaluate() takes tunebook.data.samples.Samples, not a {type(samples).__name__}")
        training = dataclasses.replace(self.run.config.training, seed=0, gradient_accumulation_steps=1)
        return GlobalBatchSampler([samples], training, LoaderConfig(shuffle=False), replicas=self.run.topology.replicas)

    def _score(self, sampler: GlobalBatchSampler) -> StepRecord:
        infos: list[MicroBatchInfo] = []
        record = StepRecord()
        for batch in self._batches(sampler, SamplerState(), sampler.count_steps(SamplerState(), 1)):
            infos.append(batch[INFO])
            record.add(self._forward(self.model_wrapped, self._prepare_inputs(batch), 1))
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        counts = StepRecord.start(infos, self.run.topology)
        record.finish(self.run.topology)
        return dataclasses.replace(record, targets=counts.targets, samples=counts.samples)

    def _batches(self, sampler: GlobalBatchSampler, start: SamplerState, steps: int) -> PackedDataset:
        topology = self.run.topology
        return PackedDataset(sampler, start, steps, topology.replica, topology.context_rank, topology.context_degree)


def _report_end(loop: LoopState) -> Path:
    """Say how the run ended, and return its best checkpoint."""
    run, progress, patience = loop.run, loop.progress, loop.run.config.validation.patience
    if loop.interrupted and not loop.is_finished:
        log_info(f"Stopped and saved at step {progress.step}. The same command goes on from there.")
        raise StopRun
    if not progress.step:
        raise UserError("a callback stopped the run before its first step, so nothing was learned")
    if not progress.updates:
        raise UserError("every step was skipped for a non-finite loss or gradient, so nothing was learned")
    if run.resume and run.resume.progress.step == progress.step:
        log_info(f"{run.resume.path} has already finished this run, so only its export is written again.")
        log_info("To train longer, raise --training.epochs or --training.steps; for a new run, use another folder.")
    if progress.step < loop.max_steps:
        reason = f"no new best in {patience} validations (--validation.patience)"
        log_info(f"Stopped early at step {progress.step}: {reason if loop.is_finished else 'a callback asked'}.")
    best = run.topology.on_main(lambda: best_checkpoint(run.output_dir, progress))
    path, score = best.path, progress.scores.get(best.progress.step)
    if progress.costs:
        log_info(f"The best checkpoint by its validation scores is {path.name}")
    elif score is not None and (base := progress.scores.get(0)) is not None:
        last = progress.scores[max(progress.scores)] or 0.0
        log_info(f"Validation loss: base {base:.4f}, best {score:.4f} ({path.name}), last {last:.4f}")
        if not last <= base:
            which = "every trained checkpoint" if base < score else "the last checkpoint, though not the best one"
            warn(
                f"the base model scored better on validation than {which}. See report.html; "
                "a lower --optimizer.lr, fewer steps or more data may help."
            )
    return path
