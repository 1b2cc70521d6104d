"""Real traces and peaks on the CPU; doubles of what only an accelerator has."""

import dataclasses
import json
import pickle
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.ranks import refusal, train
from tunebook.config.parse import parse_config
from tunebook.config.profiling import ProfilingConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS
from tunebook.training.callbacks import profiling


def events(path):
    return json.loads(path.read_text())["traceEvents"]


def steps_in(path):
    names = {event["name"] for event in events(path)}
    return sorted(int(name.partition("#")[2]) for name in names if name.startswith("ProfilerStep#"))


def callbacks(folder, device="cpu", resumed=0, total=10, **settings):
    run = SimpleNamespace(
        config=SimpleNamespace(profiling=ProfilingConfig(**settings)),
        device=SimpleNamespace(type=device),
        topology=SimpleNamespace(
            rank=0, world_size=2, all_gather_object=lambda value: [value, dict.fromkeys(value, 2.0)]
        ),
        resume=resumed and SimpleNamespace(progress=SimpleNamespace(step=resumed)),
        output_dir=folder,
    )
    return profiling.profiling_callbacks(run, total)


def drive(callback, steps, work=lambda step: torch.ones(step).sum(), end=True):
    for step in steps:
        callback.on_step_begin(None, SimpleNamespace(global_step=step - 1), None)
        work(step)
        callback.on_step_end(None, SimpleNamespace(global_step=step), None)
    if end:
        callback.on_train_end(None, None, None)


def allocate_in_step(step):
    """On rank 1 only, which writes no metrics."""
    import os

    from tunebook.training.trainer import RecipeTrainer

    plain = RecipeTrainer.compute_loss

    def compute_loss(self, *args, **kwargs):
        if os.environ["RANK"] == "1" and self.state.global_step + 1 == step:
            torch.ones(100_000_000)
        return plain(self, *args, **kwargs)

    RecipeTrainer.compute_loss = compute_loss


@pytest.mark.launch
def test_a_window_on_the_second_rank_and_each_steps_peak(tmp_path):
    window = ["--profiling.enabled", "--profiling.first-step", 2, "--profiling.last-step", 3, "--profiling.ranks", 1]
    flags = [*window, "--profiling.step-peaks", "--profiling.with-memory", "--profiling.record-shapes"]
    result = train(tmp_path / "out", *flags, "--training.steps", 6, ranks=2, before=partial(allocate_in_step, 5))
    [trace] = (result.folder / "profiling").iterdir()
    assert trace.name == "rank1-steps2-3.pt.trace.json" and str(trace) in result.output
    assert steps_in(trace) == [2, 3]
    assert sum(event["name"].startswith("Optimizer.step") for event in events(trace)) == 2
    assert any(event["name"] == "[memory]" for event in events(trace))
    assert any("Input Dims" in event.get("args", {}) for event in events(trace))
    peaks = result.metric("peak_memory_gb")
    assert peaks[5] > max(peaks[4], peaks[6]) + 0.25


@pytest.mark.launch
def test_a_resume_inside_the_window_records_the_rest(tmp_path):
    train(out := tmp_path / "out", "--training.steps", 2)
    train(out, "--training.steps", 4, "--profiling.enabled", "--profiling.first-step", 2, "--profiling.last-step", 4)
    assert steps_in(out / "profiling/rank0-steps3-4.pt.trace.json") == [3, 4]


@pytest.mark.launch
def test_a_window_past_the_last_epoch_is_refused(tmp_path):
    message = refusal(tmp_path / "out", "--training.epochs", 1, "--profiling.enabled", "--profiling.first-step", 99)
    assert "--profiling.first-step is 99, but the run ends at step" in message


def test_a_run_that_ends_early_keeps_what_it_has(tmp_path, capsys):
    drive(*callbacks(tmp_path, enabled=True, first_step=2, last_step=9), [1, 2, 3])
    [trace] = (tmp_path / "profiling").iterdir()
    assert (trace.name, steps_in(trace)) == ("rank0-steps2-3.pt.trace.json", [2, 3])
    assert not any(event["name"] == "[memory]" or event.get("cat") == "python_function" for event in events(trace))
    assert "warning" not in capsys.readouterr().err
    drive(*callbacks(tmp_path, enabled=True, first_step=8), [1, 2])
    assert "the run ended before step 8, so there is no trace" in capsys.readouterr().err


def test_stacks_go_to_the_chosen_folder(tmp_path):
    drive(*callbacks(tmp_path, enabled=True, ranks=(-1,), with_stack=True, output_dir=str(tmp_path / "a/b")), [5, 6])
    assert any(e.get("cat") == "python_function" for e in events(tmp_path / "a/b/rank0-steps5-5.pt.trace.json"))


def test_a_resume_past_the_window_goes_on(tmp_path, capsys):
    assert callbacks(tmp_path, resumed=5, enabled=True) == []
    assert "which this run has passed" in capsys.readouterr().out


def test_a_failed_write_does_not_end_the_run(tmp_path, capsys):
    [trace] = callbacks(tmp_path, enabled=True)
    (tmp_path / "profiling/rank0-steps5-5.pt.trace.json").mkdir()
    drive(trace, [5, 6])
    assert "warning: cannot write" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enabled": True, "last_step": 11}, "last-step is 11, but the run ends at step 10"),
        ({"enabled": True, "last_step": 4}, "last-step 4 is before"),
        ({"enabled": True, "ranks": (2,)}, "last rank is 1"),
        ({"enabled": True, "ranks": (-1, 0)}, "-1 alone"),
        ({"enabled": True, "ranks": ()}, "takes ranks from 0"),
        ({"enabled": True, "npu_level": "level2"}, "no effect on cpu"),
        ({"enabled": True, "with_cpu": False}, "nothing to trace"),
        ({"enabled": True, "output_dir": __file__}, "cannot write the trace"),
        ({"enabled": True, "device": "npu", "npu_level": "level0", "npu_metrics": "Memory"}, "no effect with"),
        ({"snapshot": True}, "needs an NPU or GPU"),
        ({"snapshot": True, "device": "cuda", "snapshot_first_step": 11}, "snapshot-first-step is 11"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        callbacks(tmp_path, **settings)


def test_every_setting_needs_its_switch(tmp_path):
    names = {field.name for field in dataclasses.fields(ProfilingConfig)} - {"enabled", "snapshot", "step_peaks"}
    for name in names:
        with pytest.raises(UserError, match="has no effect without"):
            callbacks(tmp_path, **{name: 77})


def test_a_late_window_is_refused_with_the_flags():
    with pytest.raises(UserError, match="the run ends at step 30"):
        parse_config(PRESETS, ["--profiling.enabled", "--profiling.first-step", "31"])


@pytest.fixture
def npu_profiler(monkeypatch):
    """The part of torch_npu 2.13's profiler that we call, with its names and the rules that it warns about."""
    seen = SimpleNamespace(parses=True)

    def names(text):
        return SimpleNamespace(**{name: name for name in text.split()})

    def experimental(*, profiler_level="Level0", aic_metrics="PipeUtilization", data_simplification=True):
        assert profiler_level in ("Level1", "Level2") or aic_metrics == "AiCoreNone", "metrics need level 1 or 2"
        assert isinstance(data_simplification, bool)
        return profiler_level, aic_metrics, data_simplification

    def handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
        assert isinstance(dir_name, str)

        def ready():
            (folder := Path(dir_name, f"{worker_name}_77_20260101_ascend_pt/ASCEND_PROFILER_OUTPUT")).mkdir(
                parents=True
            )
            if seen.parses:
                (folder / "trace_view.json").write_text("[]")

        return ready

    def profile(*, activities, on_trace_ready, record_shapes, profile_memory, with_stack, experimental_config):
        seen.options = activities, record_shapes, profile_memory, with_stack, *experimental_config
        return SimpleNamespace(start=lambda: None, stop=on_trace_ready)

    metrics = (
        "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache MemoryAccess"
    )
    module = SimpleNamespace(
        ProfilerActivity=names("CPU NPU"),
        ProfilerLevel=names("Level0 Level1 Level2 Level_none"),
        AiCMetrics=names(f"{metrics} AiCoreNone"),
        _ExperimentalConfig=experimental,
        tensorboard_trace_handler=handler,
        profile=profile,
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=module))
    return seen


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, (["CPU", "NPU"], False, False, False, "Level1", "PipeUtilization", False)),
        ({"npu_level": "level0", "with_cpu": False}, (["NPU"], False, False, False, "Level0", "AiCoreNone", False)),
        (
            {"npu_level": "level2", "npu_metrics": "MemoryUB", "npu_simplify": True, "with_memory": True},
            (["CPU", "NPU"], False, True, False, "Level2", "MemoryUB", True),
        ),
    ],
)
def test_an_npu_gets_its_own_profiler(tmp_path, npu_profiler, capsys, settings, options):
    drive(*callbacks(tmp_path, "npu", enabled=True, **settings), range(1, 8))
    assert npu_profiler.options == options
    [timeline] = tmp_path.rglob("trace_view.json")
    assert f"Wrote the trace {timeline}" in capsys.readouterr().out


def test_a_failure_that_torch_npu_swallows_is_reported(tmp_path, npu_profiler, capsys):
    npu_profiler.parses = False
    drive(*callbacks(tmp_path, "npu", enabled=True), [5])
    assert "left no trace_view.json" in capsys.readouterr().err


class Allocator:
    """A device module in which each step allocates once. CUDA and torch_npu spell these calls alike."""

    def __init__(self):
        self.memory, self.history, self.peak = self, None, 0

    def allocate(self, size):
        self.peak = max(self.peak, size)
        if self.history is not None:
            self.history.append(size)

    def _record_memory_history(self, enabled="all", context="all", stacks="all", max_entries=sys.maxsize):
        assert enabled in (None, "state", "all") and isinstance(max_entries, int)
        self.history, self.options = enabled and [], (stacks, max_entries)

    def _dump_snapshot(self, filename):
        Path(filename).write_bytes(pickle.dumps((self.history, self.options)))

    def reset_peak_memory_stats(self, device):
        self.peak = 0

    def max_memory_allocated(self, device):
        return self.peak

    def max_memory_reserved(self, device):
        return 2 * self.peak


@pytest.fixture
def allocator(monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda _device, module=Allocator(): module)  # noqa: B008
    return torch.get_device_module(None)


@pytest.mark.parametrize("device", ["npu", "cuda"])
def test_a_snapshot_holds_its_steps(tmp_path, allocator, device):
    settings = {"snapshot_first_step": 2, "snapshot_last_step": 3, "snapshot_dir": str(tmp_path / "here")}
    settings |= {"snapshot_stacks": "python", "snapshot_max_entries": 50}
    drive(*callbacks(tmp_path, device, snapshot=True, **settings), range(1, 6), allocator.allocate)
    assert pickle.loads((tmp_path / "here/rank0-steps2-3.snapshot.pickle").read_bytes()) == ([2, 3], ("python", 50))
    assert allocator.history is None
    assert callbacks(tmp_path, device, snapshot=True, snapshot_ranks=(1,)) == []


def test_a_crash_inside_the_window_leaves_the_snapshot(tmp_path, allocator, monkeypatch):
    at_exit = []
    monkeypatch.setattr(profiling, "atexit", SimpleNamespace(register=at_exit.append, unregister=at_exit.remove))
    drive(*callbacks(tmp_path, "cuda", snapshot=True, snapshot_last_step=9), [1, 2], allocator.allocate, end=False)
    at_exit[0]()
    assert pickle.loads((tmp_path / "profiling/rank0-steps1-2.snapshot.pickle").read_bytes())[0] == [1, 2]


def test_a_line_has_the_highest_peak_of_its_steps_and_ranks(tmp_path, allocator):
    [peaks] = callbacks(tmp_path, "npu", step_peaks=True)
    for sizes, expected in ([5e9, 3e9], (5, 10)), ([1.5e9], (2, 3)):  # the other rank reports 2
        drive(peaks, sizes, allocator.allocate, end=False)
        peaks.on_log(None, None, None, logs := {"lr": 1})
        assert (logs["peak_memory_gb"], logs["peak_reserved_gb"]) == expected
    peaks.on_log(None, None, None, logs := {"eval_loss": 1})
    assert logs == {"eval_loss": 1}
