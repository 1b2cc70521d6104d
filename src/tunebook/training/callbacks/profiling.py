"""Traces and memory snapshots of chosen steps, and each step's peak memory."""

import atexit
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from tunebook.config.profiling import Window, check_profiling, snapshot_window, trace_window
from tunebook.device.memory import release_freed_memory
from tunebook.errors import UserError
from tunebook.training.callbacks.metrics import peak_memory
from tunebook.training.context import Run
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import atomic

_CLEAR_REFS = Path("/proc/self/clear_refs")


def profiling_callbacks(run: Run, total_steps: int) -> list[TrainerCallback]:
    config, rank = run.config.profiling, run.topology.rank
    check_profiling(config, total_steps, run.topology.world_size, run.device.type)
    callbacks: list[TrainerCallback] = [StepPeaks(run)] if config.step_peaks else []
    for wanted, kind, window, folder in (
        (config.snapshot, Snapshot, snapshot_window(config), config.snapshot_dir),
        (config.enabled, NpuTrace if run.device.type == "npu" else Trace, trace_window(config), config.output_dir),
    ):
        # No error: the command that began a run must also resume it.
        if wanted and run.resume and run.resume.progress.step >= window.last:
            log_info(f"The {kind.NAME} ends at step {window.last}, which this run has passed, so none is recorded.")
        elif wanted and window.has_rank(rank):
            callbacks.append(kind(run, window, Path(folder).expanduser() if folder else run.output_dir / "profiling"))
    return callbacks


class Recording(TrainerCallback):
    """Records the steps of a window that this process takes: a resume or an early end may leave out some."""

    NAME: str

    def __init__(self, run: Run, window: Window, folder: Path) -> None:
        self.config, self.device, self.rank = run.config.profiling, run.device, run.topology.rank
        self.window, self.folder = window, folder
        self._steps: list[int] = []
        self._written = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"cannot write the {self.NAME} to {folder}: {error.strerror}") from error

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, stem: str) -> Path:
        """Write what was recorded into the folder, and return the file to open."""
        raise NotImplementedError

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.window.first <= (step := state.global_step + 1) <= self.window.last:
            if not self._steps:
                self.start()
            self._steps.append(step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self.window.last:
            self.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.finish()
        if not self._written:
            warn(f"the run ended before step {self.window.first}, so there is no {self.NAME}")

    def finish(self) -> None:
        if not self._steps:
            return
        steps, self._steps, self._written = self._steps, [], True
        # Printed by whichever rank records. A lost recording must not cost the run its unsaved steps.
        try:
            path = self.stop(f"rank{self.rank}-steps{steps[0]}-{steps[-1]}")
        except UserError as error:
            print(f"warning: {error}", file=sys.stderr, flush=True)
        else:
            print(f"Wrote the {self.NAME} {path}", flush=True)


class Trace(Recording):
    NAME = "trace"
    _marker: Any = None

    def start(self) -> None:
        self._profiler = torch.profiler.profile(**self._options(torch.profiler.ProfilerActivity))
        self._profiler.start()

    def stop(self, stem: str) -> Path:
        self._profiler.stop()
        with atomic(path := self.folder / f"{stem}.pt.trace.json") as temporary:
            self._profiler.export_chrome_trace(str(temporary))
        del self._profiler  # it holds every event
        return path

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_begin(args, state, control)
        if self._steps:  # the viewers split a trace at markers of this name
            self._marker = torch.profiler.record_function(f"ProfilerStep#{state.global_step + 1}")
            self._marker.__enter__()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._steps:
            self._marker.__exit__(None, None, None)
        super().on_step_end(args, state, control)

    def _options(self, activities: Any) -> dict[str, Any]:
        config = self.config
        kinds = {self.device.type, *(["cpu"] if config.with_cpu else [])}
        return {
            "activities": [getattr(activities, kind.upper()) for kind in sorted(kinds)],
            "record_shapes": config.record_shapes,
            "profile_memory": config.with_memory,
            "with_stack": config.with_stack,
        }


class NpuTrace(Trace):
    def start(self) -> None:
        from torch_npu import profiler

        config = self.config
        detail = profiler._ExperimentalConfig(
            profiler_level=getattr(profiler.ProfilerLevel, config.npu_level.title()),
            aic_metrics=getattr(
                profiler.AiCMetrics, "AiCoreNone" if config.npu_level == "level0" else config.npu_metrics
            ),
            data_simplification=config.npu_simplify,
        )
        self._earlier = self._timelines()
        handler = profiler.tensorboard_trace_handler(str(self.folder), worker_name=f"rank{self.rank}")
        self._profiler = profiler.profile(
            **self._options(profiler.ProfilerActivity), on_trace_ready=handler, experimental_config=detail
        )
        self._profiler.start()

    def stop(self, stem: str) -> Path:
        """Stop, and find the trace. torch_npu names its folder itself, and only prints its failures."""
        self._profiler.stop()
        if not (new := self._timelines() - self._earlier):
            raise UserError(f"torch_npu left no trace_view.json under {self.folder}; its messages above say why")
        return new.pop()

    def _timelines(self) -> set[Path]:
        return set(self.folder.glob(f"rank{self.rank}_*/ASCEND_PROFILER_OUTPUT/trace_view.json"))


class Snapshot(Recording):
    NAME = "memory snapshot"

    def start(self) -> None:
        self._memory = torch.get_device_module(self.device.type).memory
        self._memory._record_memory_history(
            "all", stacks=self.config.snapshot_stacks, max_entries=self.config.snapshot_max_entries or sys.maxsize
        )
        atexit.register(self.finish)  # no callback follows running out of memory, when a snapshot is wanted most

    def stop(self, stem: str) -> Path:
        atexit.unregister(self.finish)
        try:
            with atomic(path := self.folder / f"{stem}.snapshot.pickle") as temporary:
                self._memory._dump_snapshot(str(temporary))
        finally:
            self._memory._record_memory_history(None)
        return path


class StepPeaks(TrainerCallback):
    """Adds to each line of metrics the highest peak of any rank, over the steps since the last line."""

    def __init__(self, run: Run) -> None:
        self.device, self.topology = run.device, run.topology
        self._module = torch.get_device_module(run.device.type)
        self._peaks: dict[str, float] = {}
        try:
            self._reset()
        except OSError as error:
            raise UserError(f"--profiling.step-peaks on CPU needs Linux's {_CLEAR_REFS}: {error.strerror}") from error

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._reset()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        peaks = {"peak_memory_gb": peak_memory(self.device)}
        if self.device.type != "cpu":
            peaks["peak_reserved_gb"] = self._module.max_memory_reserved(self.device)
        self._peaks = {name: max(size / 1e9, self._peaks.get(name, 0)) for name, size in peaks.items()}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._peaks and "lr" in logs:  # a line of training steps, which every rank logs
            by_rank = self.topology.all_gather_object(self._peaks)
            logs |= {name: max(peaks[name] for peaks in by_rank) for name in self._peaks}
            self._peaks = {}

    def _reset(self) -> None:
        if self.device.type == "cpu":
            release_freed_memory()
            _CLEAR_REFS.write_text("5")  # Linux's code for resetting the peak resident size
        else:
            self._module.reset_peak_memory_stats(self.device)
