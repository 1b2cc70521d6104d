"""The `--profiling.*` settings. Whether they can work depends on the run's length, ranks and device as well."""

from dataclasses import dataclass
from typing import Literal

from tunebook.config.base import Count, Section, flag, refuse

_NPU_FIELDS = "npu_level", "npu_metrics", "npu_simplify"
_TRACE_FIELDS = "first_step", "last_step", "ranks", "output_dir", "with_cpu", "with_stack", "with_memory"
_SNAPSHOT_FIELDS = "first_step", "last_step", "ranks", "dir", "stacks", "max_entries"


@dataclass(frozen=True, kw_only=True)
class ProfilingConfig(Section):
    """A profiler trace and a memory snapshot, each over a range of steps. Steps count from 1."""

    enabled: bool = False
    """Record a trace."""
    first_step: Count = 5
    """The first step in the trace."""
    last_step: Count | None = None
    """The last step in the trace. By default, the first."""
    ranks: tuple[int, ...] = (0,)
    """The ranks that record a trace; -1 is all."""
    output_dir: str | None = None
    """Where traces go. By default, profiling/ in the run's output folder."""
    with_cpu: bool = True
    """Trace the CPU as well as the accelerator."""
    with_stack: bool = False
    """Record Python call stacks."""
    with_memory: bool = False
    """Record each memory allocation."""
    record_shapes: bool = False
    """Record the shapes of each operator's inputs."""
    npu_level: Literal["level0", "level1", "level2"] = "level1"
    """The level of detail that torch_npu collects."""
    npu_metrics: Literal[
        "PipeUtilization", "ArithmeticUtilization", "Memory", "MemoryL0", "MemoryUB", "MemoryAccess",
        "ResourceConflictRatio", "L2Cache",
    ] = "PipeUtilization"  # fmt: skip
    """The AI Core counters that level1 and level2 read."""
    npu_simplify: bool = False
    """Have torch_npu delete its raw data once that is parsed."""
    snapshot: bool = False
    """Record the accelerator's allocations, for PyTorch's memory viewer."""
    snapshot_first_step: Count = 1
    """The first step in the snapshot."""
    snapshot_last_step: Count | None = None
    """The last step in the snapshot. By default, the first."""
    snapshot_ranks: tuple[int, ...] = (0,)
    """The ranks that record a snapshot; -1 is all."""
    snapshot_dir: str | None = None
    """Where snapshots go. By default, profiling/ in the run's output folder."""
    snapshot_stacks: Literal["all", "python"] = "all"
    """The stack frames kept for each allocation. all keeps C++ frames as well as Python's."""
    snapshot_max_entries: Count | None = None
    """Keep only this many of the newest events."""
    step_peaks: bool = False
    """Measure the peak memory of each step separately, and add the highest of all ranks to metrics.jsonl."""


@dataclass(frozen=True)
class Window:
    """The steps and ranks that are recorded."""

    first: int
    last: int
    ranks: tuple[int, ...]

    def has_rank(self, rank: int) -> bool:
        return rank in self.ranks or self.ranks == (-1,)


def trace_window(config: ProfilingConfig) -> Window:
    return Window(config.first_step, config.last_step or config.first_step, config.ranks)


def snapshot_window(config: ProfilingConfig) -> Window:
    first = config.snapshot_first_step
    return Window(first, config.snapshot_last_step or first, config.snapshot_ranks)


def fields_without_effect(config: ProfilingConfig) -> dict[str, str]:
    """Map each field that has no effect with the other values to the reason."""
    unused = {}
    if config.npu_level == "level0":
        unused["npu_metrics"] = "with --profiling.npu-level level0"
    if not config.enabled:
        unused |= dict.fromkeys((*_TRACE_FIELDS, "record_shapes", *_NPU_FIELDS), "without --profiling.enabled")
    if not config.snapshot:
        unused |= {f"snapshot_{name}": "without --profiling.snapshot" for name in _SNAPSHOT_FIELDS}
    return unused


def check_profiling(
    config: ProfilingConfig, steps: int | None, world_size: int | None = None, device_type: str | None = None
) -> None:
    """Refuse profiling settings that cannot work. Pass None for what is not known yet, and call again once it is."""
    unused = fields_without_effect(config)
    if device_type not in (None, "npu"):
        unused = dict.fromkeys(_NPU_FIELDS, f"on {device_type}") | unused
    found = []
    for name, reason in unused.items():
        found += config.without_effect("profiling", name, reason=reason)
    if config.enabled:
        found += _window_problems(trace_window(config), "", steps, world_size)
        if device_type == "cpu" and not config.with_cpu:
            found.append("--profiling.no-with-cpu leaves nothing to trace on CPU")
    if config.snapshot:
        found += _window_problems(snapshot_window(config), "snapshot_", steps, world_size)
        if device_type == "cpu":
            found.append(
                "--profiling.snapshot needs an NPU or GPU, whose allocator keeps a history. On CPU, "
                "--profiling.enabled --profiling.with-memory traces each allocation."
            )
    refuse(found, "profiling cannot work as set")


def _window_problems(window: Window, prefix: str, steps: int | None, world_size: int | None) -> list[str]:
    first, last, ranks = (flag("profiling", prefix + name) for name in ("first_step", "last_step", "ranks"))
    found = []
    if window.last < window.first:
        found.append(f"{last} {window.last} is before {first} {window.first}")
    elif steps is not None and window.last > steps:
        name, step = (first, window.first) if window.first > steps else (last, window.last)
        found.append(f"{name} is {step}, but the run ends at step {steps}")
    if not window.ranks or (min(window.ranks) < 0 and window.ranks != (-1,)):
        found.append(f"{ranks} takes ranks from 0, or -1 alone for all")
    elif world_size is not None and max(window.ranks) >= world_size:
        found.append(f"{ranks} names rank {max(window.ranks)}, but the run's last rank is {world_size - 1}")
    return found
