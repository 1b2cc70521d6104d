"""Runs the real train.py on ranks that are forked after one import, which is many times quicker than a launch."""

import atexit
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = ROOT / "recipes/cosyvoice3/train.py"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def zero(name):
    return ["--deepspeed", ROOT / f"ds_configs/zero{name}.json"]


def free_port():
    from accelerate.utils.other import get_free_port  # here, as many users of this module need no torch

    return get_free_port()


@dataclass
class Result:
    """An output folder, with how its ranks ended and what they printed."""

    folder: Path
    statuses: list
    output: str

    @property
    def run(self):
        return json.loads((self.folder / "run.json").read_text())

    def metric(self, name):
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line[name] for line in lines if name in line}

    def checkpoints(self):
        return sorted(int(path.name.removeprefix("checkpoint-")) for path in self.folder.glob("checkpoint-*"))

    def tensors(self, file="weights", step=None):
        from safetensors.torch import load_file

        return load_file(self.folder / f"checkpoint-{step or self.checkpoints()[-1]}/{file}.safetensors")


class Job:
    def __init__(self, folder, *flags, ranks=1, before=None, env=None, script=TRAIN):
        """`before` is a module-level function, or a partial of one, that each rank calls first."""
        self.folder = Path(folder)
        self._log = self.folder.parent / f"{uuid.uuid4().hex[:8]}.log"
        quiet = ["--evaluation.samples", "0"] * (script == TRAIN)  # speaking takes longer than most of these runs
        argv = [str(script), "--training.output-dir", str(folder), *quiet, *map(str, flags)]
        shared = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
        if ranks > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self.processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            self.processes.append(_CONTEXT.Process(target=_rank, args=(argv, shared | own, self._log, before)))
            self.processes[-1].start()

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_for(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or not any(process.is_alive() for process in self.processes):
                self.kill()
                pytest.fail(f"the run did not get that far:\n{self.output}")
            time.sleep(0.002)

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.finish()

    def finish(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        if any(process.is_alive() for process in self.processes):
            pytest.fail(f"the run hung:\n{self.kill().output}")
        return Result(self.folder, [process.exitcode for process in self.processes], self.output)


def train(folder, *flags, **options):
    """A run that must succeed."""
    result = Job(folder, *flags, **options).finish()
    assert set(result.statuses) == {0}, result.output
    return result


def refusal(folder, *flags, **options):
    """The message of a run that must end as a user's mistake."""
    result = Job(folder, *flags, **options).finish()
    assert set(result.statuses) == {2}, result.output
    assert "Traceback" not in result.output
    return result.output[result.output.index("error: ") :]


def run_script(argv, log, timeout=240):
    """The status of any script, in one forked process that writes to `log`."""
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = _CONTEXT.Process(target=_rank, args=(list(map(str, argv)), env, log, None))
    process.start()
    process.join(timeout)
    process.kill()
    return process.exitcode


def assert_same_tensors(ours, theirs, tolerance=1e-4):
    """Relative to each tensor's norm; a tolerance of 0 asks for equal bits."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def assert_same_run(ours, theirs, tolerance=1e-4):
    """Equal losses, gradient norms and final weights."""
    for name in "loss", "grad_norm":
        assert theirs.metric(name)
        assert ours.metric(name) == pytest.approx(theirs.metric(name), rel=tolerance, abs=0), name
    assert_same_tensors(ours.tensors(), theirs.tensors(), tolerance)


def _rank(argv, env, log, before):
    importlib.import_module("tests.preload")  # the fork server hides an ImportError, and every run would be slow
    # With more threads than cores, gloo's listener would preempt the thread that holds its lock, and then spin on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    multiprocessing.set_start_method(None, force=True)  # as in a fresh interpreter
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or in the background
    sys.argv = argv
    atexit._clear()
    if before:
        before()
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them
