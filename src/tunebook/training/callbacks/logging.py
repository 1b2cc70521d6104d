"""The run's description, and its lines on the screen and in metrics.jsonl."""

from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from transformers import Trainer

import tunebook
from tunebook.config.parse import dump_config
from tunebook.training.callbacks.base import ActionCallback, LoopState
from tunebook.training.callbacks.metrics import (
    METRICS,
    StepRecord,
    append_metrics,
    format_line,
    summarize_steps,
    write_metrics,
)
from tunebook.training.output import RUN_FORMAT
from tunebook.utils.console import log_info
from tunebook.utils.files import write_json, write_text


class LoggingCallback(ActionCallback):
    """Writes run.json and the settings at the start, and a line of metrics whenever one is due."""

    def __init__(self, trainer: Trainer, loop: LoopState, data_report: Mapping[str, Any]) -> None:
        super().__init__(trainer, loop)
        self._data_report = data_report
        self._unlogged: list[StepRecord] = []
        self._steps = self._updates = 0
        self._loss = self._samples = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.topology.on_main(lambda: self._describe_run(state))
        weights = self.loop.engine_state
        parts = dict.fromkeys(weights.split, self.topology.expert_degree)
        trained = sum(shape.numel() * parts.get(name, 1) for name, shape in weights.shapes.items())
        log_info(f"Training {trained:,} parameters for {args.max_steps} steps; results go to {self.run.output_dir}")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        self._unlogged.append(record := self.loop.record)
        self._steps, self._samples = self._steps + 1, self._samples + record.samples
        if not record.skipped:
            self._updates, self._loss = self._updates + 1, self._loss + record.total_loss
        return super().on_step_end(args, state, control)

    def act(self) -> None:
        control = self.trainer.control
        due = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        control.should_log = False
        if due and self._unlogged:
            records, self._unlogged = self._unlogged, []
            self.trainer.log(summarize_steps(records, self.topology, self.trainer.args.max_steps - self.progress.step))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        state.log_history[-1] |= logs  # with what other callbacks have added
        if self.topology.is_main and "train_runtime" not in logs:
            append_metrics(self.run.output_dir / METRICS, {"step": state.global_step, **logs})
            log_info(format_line(state.global_step, args.max_steps, logs))

    def totals(self, seconds: float) -> dict[str, float]:
        """Sum up this process's steps, under the names that Trainer gives its last line."""
        return {
            "train_loss": self._loss / max(self._updates, 1),
            "train_samples_per_second": self._samples / seconds,
            "train_steps_per_second": self._steps / seconds,
        }

    def _describe_run(self, state: Any) -> None:
        run, folder = self.run, self.run.output_dir
        packages = filter(find_spec, ("torch", "transformers", "accelerate", "deepspeed", "peft", "datasets"))
        description = {
            "format": RUN_FORMAT,
            "versions": {"tunebook": tunebook.__version__} | {name: version(name) for name in packages},
            "device": run.device.type,
            "precision": run.precision,
            "world_size": self.trainer.accelerator.num_processes,
            "threads": torch.get_num_threads() if run.device.type == "cpu" else None,
            "engine": run.engine.name,
            "optimizer": type(self.loop.engine_state.optimizer).__name__,
            "total_steps": state.max_steps,
            "resumed_from_step": run.resume.progress.step if run.resume else None,
        }
        write_json(folder / "run.json", description)
        write_text(folder / "config.yaml", dump_config(run.config))
        write_json(folder / "data_report.json", self._data_report)
        if run.engine.deepspeed is not None:
            write_json(folder / "ds_config.json", run.engine.deepspeed)
        else:
            (folder / "ds_config.json").unlink(missing_ok=True)  # from before a resume on another engine
        write_metrics(folder / METRICS, state.log_history)  # the steps after the checkpoint will be logged again
