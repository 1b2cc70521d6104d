"""What happens around the steps: resuming, logging, validating, saving and stopping."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers import TrainerCallback

import tunebook
from tunebook.config.parse import dump_config
from tunebook.console import say, warn
from tunebook.data.plan import Position
from tunebook.errors import UserError
from tunebook.files import write_json, write_text
from tunebook.training import workarounds
from tunebook.training.checkpoints import best_checkpoint
from tunebook.training.engines import EngineState, ZeroState, observed_engine
from tunebook.training.expert_parallel import split_names
from tunebook.training.lora import trained_buffers, trained_parameters
from tunebook.training.metrics import MetricsFile, StepRecord, screen_line, summarise
from tunebook.training.output import RUN_FORMAT
from tunebook.training.run import StopRun
from tunebook.training.transfer import gather_weights, load_state, save_state
from tunebook.training.used_rows import narrowed_tables

if TYPE_CHECKING:
    from tunebook.training.trainer import RecipeTrainer

MAX_SKIPS_IN_A_ROW = 30
"""More than fp16 needs to find its loss scale."""
MAX_VALIDATION_INTERVAL = 500


class Assessment(NamedTuple):
    metrics: dict[str, float]
    cost: float | None = None
    """If given, it picks the best checkpoint in place of the validation loss. Lower is better."""


class Follower(Protocol):
    """A recipe's own part in each step. Every rank calls it."""

    def see(self, output: Any) -> None:
        """The model's output in a training pass."""

    def end_step(self, record: StepRecord) -> None:
        """After the update, or the skip, and before any validation or checkpoint."""

    def measures(self, step: int) -> dict[str, float]:
        """For the line of metrics that covers the steps since the last."""


class Lifecycle(TrainerCallback):
    assess: Callable[[int, dict[str, torch.Tensor]], Assessment] | None = None
    """The recipe's own look at each validation. The first rank calls it, with the step and the trained weights."""

    def __init__(self, trainer: "RecipeTrainer") -> None:
        self.trainer, self.run, self.progress = trainer, trainer.run, trainer.progress
        self.config, self.topology = trainer.run.config, trainer.run.topology
        self._interval = self.config.validation.interval or min(
            trainer.plan.count_steps(Position(), 1), MAX_VALIDATION_INTERVAL
        )
        parameters = trained_parameters(trainer.model)
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        # In 16 bits DeepSpeed makes its master weights from the rounded ones. We give it the exact ones back.
        rounds = self.run.engine.deepspeed is not None and self.run.precision != "fp32" and not self.run.resume
        self._exact = {name: parameter.data for name, parameter in parameters.items()} if rounds else {}
        self.followers: list[Follower] = []
        self._unlogged: list[StepRecord] = []
        self._skips = 0
        self._interrupted = False
        self._metrics: MetricsFile | None = None

    def is_finished(self) -> bool:
        progress = self.progress
        return progress.step >= self.trainer.args.max_steps or progress.out_of_patience(self.config.validation.patience)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, run, progress = self.trainer, self.run, self.progress
        if (engine := observed_engine(trainer.model_wrapped)) != run.engine.name:
            raise UserError(
                f"this launch gave the engine {engine} in place of {run.engine.name}; check the accelerate file"
            )
        kind = ZeroState if engine in ("zero1", "zero2", "zero3") else EngineState
        special = narrowed_tables(trainer.model), trained_buffers(trainer.model), split_names(trainer.model)
        self._state = kind(trained_parameters(trainer.model), self._shapes, trainer.optimizer, *special)
        if run.resume:
            say(f"Resuming from {run.resume.path}")
            load_state(run, self._state, run.resume)
            if progress.loss_scale and (
                owner := workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)
            ):
                setattr(*owner, progress.loss_scale)
        elif self._exact:
            self._state.load(lambda name, _key: self._exact.pop(name), updates=0)
        state.global_step = progress.step
        self.topology.on_main(lambda: self._describe_run(engine))
        parts = dict.fromkeys(self._state.split, self.topology.expert_degree)
        trained = sum(shape.numel() * parts.get(name, 1) for name, shape in self._shapes.items())
        say(f"Training {trained:,} parameters for {args.max_steps} steps; results go to {run.output_dir}")
        if trainer.data.validation and not progress.step:
            self._validate()
        self._clock = time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The rate and dropout are functions of the step, so neither a resume nor a skipped step can shift them.
        factor = self.trainer.lr_scheduler.lr_lambdas[0](state.global_step)
        for group in self._state.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
        self.trainer.record.lr = self.config.optimizer.lr * factor
        stream = self.topology.rank // self.topology.tensor_degree
        torch.manual_seed(int(np.random.SeedSequence([args.seed, stream, state.global_step]).generate_state(1)[0]))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, progress, record, step = self.trainer, self.progress, self.trainer.record, state.global_step
        progress.step, progress.position = step, record.rows[-1].end
        self._interrupted = record.finish(self.topology, stopping=self.run.stop_request.made)
        progress.updates += not record.skipped
        for follower in self.followers:
            follower.end_step(record)
        state.epoch = trainer.plan.epochs_at(progress.position)
        record.wall_seconds = time.perf_counter() - self._clock
        self._unlogged.append(record)
        self._skips = self._skips + 1 if record.skipped else 0
        if record.skipped:
            self._report_skip(record)

        last = step >= args.max_steps
        validating = bool(trainer.data.validation) and (last or step % self._interval == 0)
        saving = last or self._interrupted or step % self.config.checkpoint.interval == 0
        if saving or validating or step % self.config.training.log_interval == 0:
            line = summarise(self._unlogged, self.topology, args.max_steps - step)
            for follower in self.followers:
                line |= follower.measures(step)
            trainer.log(line)
            self._unlogged.clear()
        if validating:
            self._validate()
        control.should_training_stop |= self._interrupted or self.is_finished()
        if saving or control.should_training_stop or progress.ranking()[:1] == [step]:
            owner = workarounds.loss_scale_owner(trainer.accelerator, trainer.model_wrapped)
            progress.loss_scale = float(getattr(*owner)) if owner else None
            save_state(self.run, self._state, progress, trainer.identity)
        self._clock = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._metrics and "train_runtime" not in logs:
            self._metrics.append({"step": state.global_step, **logs})
            say(screen_line(state.global_step, args.max_steps, logs))

    def conclude(self) -> Path:
        """Say how the run ended, and return the checkpoint to export."""
        run, progress = self.run, self.progress
        if self._interrupted and not self.is_finished():
            say(f"Stopped and saved at step {progress.step}. The same command goes on from there.")
            raise StopRun
        if not progress.updates:
            raise UserError("every step was skipped for a non-finite loss or gradient, so nothing was learned")
        if run.resume and self._metrics is None:
            say(f"{run.resume.path} has already finished this run, so only its export is written again.")
            say("To train longer, raise --training.epochs or --training.steps; for a new run, use another folder.")
        if progress.step < self.trainer.args.max_steps:
            patience = self.config.validation.patience
            say(
                f"Stopped early at step {progress.step}: no new best in {patience} validations (--validation.patience)."
            )
        best = self.topology.on_main(lambda: best_checkpoint(run.output_dir, progress))
        path, score = best.path, progress.scores.get(best.progress.step)
        if progress.costs:
            say(f"The best checkpoint by its validation scores is {path.name}")
        elif score is not None and 0 in progress.scores:
            base, last = progress.scores[0], progress.scores[max(progress.scores)]
            say(f"Validation loss: base {base:.4f}, best {score:.4f} ({path.name}), last {last:.4f}")
            if not last <= base:
                which = "every trained checkpoint" if base < score else "the last checkpoint, though not the best one"
                warn(
                    f"the base model scored better on validation than {which}. See report.html; "
                    "a lower --optimizer.lr, fewer steps or more data may help."
                )
        return path

    def _validate(self) -> None:
        step = self.progress.step
        self.progress.scores[step] = self.trainer.evaluate()["eval_loss"]
        if assess := self.assess:
            weights = gather_weights(self.run, self._state)
            metrics, cost = self.topology.on_main(lambda: assess(step, weights))
            if metrics:
                self.trainer.log(metrics)
            if step and cost is not None:
                self.progress.costs[step] = cost

    def _report_skip(self, record: StepRecord) -> None:
        rows = [row for row, loss in zip(record.rows, record.losses, strict=True) if not math.isfinite(loss)]
        culprits = self._names(rows)
        if culprits or self.run.precision != "fp16":  # under fp16 an overflowing gradient is routine
            names = culprits or self._names(record.rows)
            what = "loss" if culprits else "gradient"
            warn(f"step {self.progress.step} is skipped: the {what} is not finite on the rows with {', '.join(names)}")
            if self._metrics:
                self._metrics.append({"step": self.progress.step, "skipped": names})
        if self._skips >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"{self._skips} steps in a row had a non-finite loss or gradient. Lower --optimizer.lr, or try "
                "--training.precision fp32."
            )

    def _names(self, rows: Any) -> list[str]:
        located = [self.trainer.plan.locate(sample) for row in rows for sample in row.samples]
        by_rank = self.topology.collect([source.name(index) for source, index in located])
        return sorted({name for names in by_rank for name in names})

    def _describe_run(self, engine: str) -> None:
        run, folder = self.run, self.run.output_dir
        resumed = run.resume.progress.step if run.resume else None
        packages = filter(find_spec, ("torch", "transformers", "accelerate", "deepspeed", "peft", "datasets"))
        description = {
            "format": RUN_FORMAT,
            "versions": {"tunebook": tunebook.__version__} | {name: version(name) for name in packages},
            "device": run.device.type,
            "precision": run.precision,
            "world_size": self.trainer.accelerator.num_processes,
            "threads": torch.get_num_threads() if run.device.type == "cpu" else None,
            "engine": engine,
            "optimizer": type(self._state.optimizer).__name__,
            "total_steps": self.trainer.args.max_steps,
            "resumed_from_step": resumed,
        }
        write_json(folder / "run.json", description)
        write_text(folder / "config.yaml", dump_config(run.config))
        write_json(folder / "data_report.json", self.trainer.data.report)
        if run.engine.deepspeed is not None:
            write_json(folder / "ds_config.json", run.engine.deepspeed)
        else:
            (folder / "ds_config.json").unlink(missing_ok=True)  # from before a resume on another engine
        self._metrics = MetricsFile(folder / "metrics.jsonl", resumed)
