"""The run's description, and its lines on the screen and in metrics.jsonl."""

from collections.abc import Mapping
from datetime import timedelta
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from transformers import Trainer

import tunebook
from tunebook.config.parse import dump_config
from tunebook.training.callbacks.loop import ActionCallback
from tunebook.training.callbacks.metrics import METRICS, StepRecord, append_metrics, summarize_steps, write_metrics
from tunebook.training.output import RUN_FORMAT
from tunebook.utils.console import log_info
from tunebook.utils.files import write_json, write_text


class LoggingCallback(ActionCallback):
    """Writes run.json and the settings at the start, and a line of metrics whenever one is due."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._unlogged: list[StepRecord] = []
        self._steps = self._updates = 0
        self._loss = self._samples = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.topology.on_main(lambda: self._describe_run(state))
        weights = self.loop.engine_state
        parts = dict.fromkeys(weights.split, self.topology.expert_degree)
        trained = sum(shape.numel() * parts.get(name, 1) for name, shape in weights.shapes.items())
        log_info(f"Training {trained:,} parameters for {args.max_steps} steps; results go to {self.run.output_dir}")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._unlogged.append(record := self.loop.record)
        self._steps, self._samples = self._steps + 1, self._samples + record.samples
        if not record.skipped:
            self._updates, self._loss = self._updates + 1, self._loss + record.total_loss
        super().on_step_end(args, state, control)

    def act(self, control: Any) -> None:
        due = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        control.should_log = False
        if due and self._unlogged:
            records, self._unlogged = self._unlogged, []
            self.trainer.log(summarize_steps(records, self.topology, self.loop.max_steps - self.progress.step))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        state.log_history[-1] |= logs  # with what other callbacks have added
        if self.topology.is_main and "train_runtime" not in logs:
            append_metrics(self.run.output_dir / METRICS, {"step": state.global_step, **logs})
            own_formats = getattr(self.trainer.model, "metric_formats", {})
            log_info(" | ".join([f"step {state.global_step}/{args.max_steps}", *_format_metrics(logs, own_formats)]))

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
        write_json(folder / "data_report.json", self.trainer.data.report)
        if run.engine.deepspeed is not None:
            write_json(folder / "ds_config.json", run.engine.deepspeed)
        else:
            (folder / "ds_config.json").unlink(missing_ok=True)  # from before a resume on another engine
        write_metrics(folder / METRICS, state.log_history)  # the steps after the checkpoint will be logged again


def _format_metrics(values: Mapping[str, Any], own_formats: Mapping[str, str]) -> list[str]:
    """Format a line for the screen. Of a training step's metrics, only those with a format are shown."""
    formats = {
        "loss": "loss {:.4f}",
        "accuracy": "accuracy {:.3f}",
        **own_formats,
        "grad_norm": "norm {:.3f}",
        "lr": "lr {:.2e}",
        "step_seconds": "{:.2f} s/step",
        "samples_per_second": "{:.1f} samples/s",
        "tokens_per_second": "{:,.0f} tokens/s",
        "audio_hours_per_hour": "{:,.1f} audio h/h",
        "memory_gb": "{:.1f} GB",
    }
    parts = [text.format(values[key]) for key, text in formats.items() if key in values]
    others = {key: value for key, value in values.items() if key != "epoch" and (not parts or key.startswith("eval_"))}
    parts += [f"{key} {value:.4f}" if isinstance(value, float) else f"{key} {value}" for key, value in others.items()]
    if "seconds_left" in values:
        parts.append(f"{timedelta(seconds=round(values['seconds_left']))} left")
    return parts
