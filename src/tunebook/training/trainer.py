"""The Trainer that every recipe uses: packed rows from a plan, and a loss that does not depend on the layout."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import PrinterCallback, Trainer

from tunebook.config.sections import LoaderConfig
from tunebook.data.loader import Row, Rows, data_loader
from tunebook.data.plan import BatchPlan, Position
from tunebook.data.samples import Samples, TrainingData
from tunebook.device.runtime import dtype_of
from tunebook.errors import UserError
from tunebook.training import expert_parallel
from tunebook.training.arguments import clips_by_hook, splits_experts_under_ddp, training_arguments
from tunebook.training.checkpoints import Progress, adopt
from tunebook.training.fitting import check_host_memory, plan_of, total_steps, with_fitted_rows
from tunebook.training.lifecycle import Lifecycle
from tunebook.training.metrics import StepRecord
from tunebook.training.optimizers import build_optimizer
from tunebook.training.output import check_identity
from tunebook.training.passes import passes_of
from tunebook.training.profiling import profiling_callbacks
from tunebook.training.run import Run


def checked_identity(run: Run, model_fingerprint: str, data: TrainingData) -> dict[str, str]:
    """What must be the same on every rank, and in the checkpoint that is resumed."""
    identity = {"model weights": model_fingerprint, "data": data.fingerprint}
    if any(other != identity for other in run.topology.collect(identity)):
        raise UserError("the ranks have loaded different data or model weights: give every machine the same files")
    if run.resume:
        check_identity(run.resume, identity)
    return identity


class RecipeTrainer(Trainer):
    """Trains a model whose `forward` takes the arguments of `data.packing.pack` and `num_items_in_batch`, and returns
    `loss`, the summed loss over that number, and optionally `correct`, a count of right guesses, and `sums`, its own
    measures by name, each summed over the samples."""

    loss_is_scaled_for_ga = True
    _in_training_mode = False
    optimizer: Any
    control: Any

    def __init__(
        self, run: Run, model: Any, data: TrainingData, model_fingerprint: str, **trainer_options: Any
    ) -> None:
        topology = run.topology
        self.identity = checked_identity(run, model_fingerprint, data)
        if resume := run.resume:
            topology.on_main(lambda: adopt(resume, run.output_dir))
        self.run = run = with_fitted_rows(run, model, data)
        self.data, self.plan = data, plan_of(run, data)
        self.progress = copy.deepcopy(run.resume.progress) if run.resume else Progress()
        self._validation_plans = {name: self._scoring_plan(samples) for name, samples in data.validation.items()}
        steps = total_steps(self.plan, self.progress)
        check_host_memory(run, model, self.plan, self.progress, steps)
        if topology.expert_degree > 1:
            expert_parallel.tell_engine(model, run.engine.name, topology)
        super().__init__(model=model, args=training_arguments(run, steps), **trainer_options)
        if run.engine.name == "fsdp2" and run.precision != "fp32":
            policy = MixedPrecisionPolicy(dtype_of(run.precision), torch.float32)
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
        self.record = StepRecord()
        self.lifecycle = Lifecycle(self)
        self.remove_callback(PrinterCallback)
        for callback in *profiling_callbacks(run, steps), self.lifecycle:
            self.add_callback(callback)

    def fit(self) -> Path:
        """Train, or go on from the newest checkpoint. Returns the best checkpoint; without validation, the last."""
        with self.run.stop_request.listening():
            if not self.lifecycle.is_finished():
                self.train()
        return self.lifecycle.conclude()

    def get_train_dataloader(self) -> Iterator[dict[str, Any]]:
        rows = self._rows(self.plan, self.progress.position, self.args.max_steps - self.progress.step)
        return data_loader(rows, self.run.device)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            run = self.run
            # ZeRO 1 to 3 swap by their own offloading.
            swap = run.config.training.swap_optimizer and run.engine.name in ("single", "ddp", "zero0")
            self.optimizer = build_optimizer(run.config.optimizer, self.model, run.device, swap)
            if clips_by_hook(run):
                self.optimizer.register_step_pre_hook(self._clip_for_stage0)
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        self.record = StepRecord.start([batch["row"] for batch in batches], self.run.topology)
        return batches, None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        *early, last = passes_of(self.model, inputs)
        accelerator, losses = self.accelerator, self.record.losses
        updating = accelerator.sync_gradients
        for piece in early:
            accelerator.sync_gradients = False  # which is all that DeepSpeed needs
            with contextlib.nullcontext() if self.is_deepspeed_enabled else accelerator.no_sync(model):
                self._take_pass(model, piece)
        accelerator.sync_gradients = updating
        loss = self._take_pass(model, last)
        if early:  # the record has one loss for each row
            losses[-1 - len(early) :] = [torch.stack(losses[-1 - len(early) :]).sum()]
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        row, record, config = inputs["row"], self.record, self.run.config.loss
        if config.mean_of_means:
            divisor = record.filled_rows * max(1, row.targets if config.normalize == "token" else len(row.samples))
        else:
            divisor = record.targets if config.normalize == "token" else record.samples
        output = self._forward(model, inputs, divisor)
        record.add(output)
        for follower in self.lifecycle.followers:
            follower.see(output)
        # Engines average gradients over these ranks, but the divisor already counts them all.
        ranks = self.run.topology.world_size // self.run.topology.tensor_degree
        # Adding 0 x loss turns an infinite loss into a NaN gradient, which makes every rank skip the step.
        return output.loss * (ranks + 0 * output.loss.detach())

    @torch.no_grad()
    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Score each held-out sample once. Trainer's own mean would depend on the batches and the ranks."""
        self.model_wrapped.eval()
        self._in_training_mode = False
        scored = {name: self._score(plan) for name, plan in self._validation_plans.items()}
        sums = {name: [r.total_loss, r.total_correct, r.targets, r.samples] for name, r in scored.items()}
        suffixes = {"": [sum(column) for column in zip(*sums.values(), strict=True)]}
        if len(self.data.train) > 1:
            suffixes |= {f"_{name}": values for name, values in sums.items()}
        metrics = {}
        for suffix, (loss, correct, targets, samples) in suffixes.items():
            metrics[f"eval_loss{suffix}"] = loss / (targets if self.run.config.loss.normalize == "token" else samples)
            if self.run.config.REPORTS_PERPLEXITY:
                metrics[f"eval_perplexity{suffix}"] = math.exp(min(loss / targets, 700))  # past that, it overflows
            if not math.isnan(correct):
                metrics[f"eval_accuracy{suffix}"] = correct / targets
        records = list(scored.values())
        for name in records[0].total_sums:
            metrics[f"eval_{name}"] = sum(r.total_sums[name] for r in records) / sum(r.samples for r in records)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate walks every parameter for every micro-batch, and nothing reads it

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """The one private method that we override: no callback sees the norm before the update."""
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
        """torch's fused AdamW does nothing while its `found_inf` is 1, so the host need not wait to see the norm."""
        if self.run.engine.name not in ("single", "ddp") or self.accelerator.scaler is not None:
            return False
        inner = self.optimizer.optimizer
        return type(inner) is torch.optim.AdamW and inner.defaults["fused"] and self.run.device.type in ("cpu", "cuda")

    def _take_pass(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """Trainer's own step would set every module's mode again, and wait for the device at each input's copy."""
        if not self._in_training_mode:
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
        """The gradient has been summed over the ranks, so all decide alike. fp16's scaler skips by itself."""
        self.record.grad_norm = norm
        if not math.isfinite(norm) and self.accelerator.scaler is None:
            self.model.zero_grad(set_to_none=True)

    def _forward(self, model: Any, inputs: dict[str, Any], divisor: float) -> Any:
        inputs = {name: value for name, value in inputs.items() if name != "row"}
        if (group := self.run.topology.context_group) is not None:
            inputs["context_group"] = group
        return model(**inputs, num_items_in_batch=divisor)

    def _scoring_plan(self, samples: Samples) -> BatchPlan:
        """The same draws at every validation, whatever the run's seed."""
        training = dataclasses.replace(self.run.config.training, seed=0, gradient_accumulation_steps=1)
        return BatchPlan([samples], training, LoaderConfig(shuffle=False), replicas=self.run.topology.replicas)

    def _score(self, plan: BatchPlan) -> StepRecord:
        rows: list[Row] = []
        record = StepRecord()
        for batch in self._rows(plan, Position(), plan.count_steps(Position(), 1)):
            rows.append(batch["row"])
            record.add(self._forward(self.model_wrapped, self._prepare_inputs(batch), 1))
        counts = StepRecord.start(rows, self.run.topology)
        record.finish(self.run.topology)
        return dataclasses.replace(record, targets=counts.targets, samples=counts.samples)

    def _rows(self, plan: BatchPlan, start: Position, steps: int) -> Rows:
        topology = self.run.topology
        return Rows(plan, start, steps, topology.replica, topology.context_rank, topology.context_degree)
