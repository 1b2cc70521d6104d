"""Faults that a forked rank arranges for itself before it runs train.py."""

import itertools
import os
import resource
import signal
import subprocess
import time
from pathlib import Path


def rank():
    return int(os.environ.get("RANK", 0))


def spoil_loss(value, calls, on_rank=1):
    """Multiply the loss of these training passes, counted from 1, on one rank."""
    import torch

    from tunebook.models.cosyvoice3.modeling import lm

    real, count = lm.linear_cross_entropy, itertools.count(1)

    def spoiled(*arguments, **options):
        hit = torch.is_grad_enabled() and next(count) in calls and rank() == on_rank
        loss, correct = real(*arguments, **options)
        return loss * (value if hit else 1), correct

    lm.linear_cross_entropy = spoiled


def at_step(step, action, on_rank=0):
    from tunebook.training.callbacks.loop import StepCallback

    real = StepCallback.on_step_begin

    def begin(self, args, state, control, **options):
        if state.global_step + 1 == step and rank() == on_rank:
            action()
        real(self, args, state, control, **options)

    StepCallback.on_step_begin = begin


def send_self(number):
    os.kill(os.getpid(), number)


def hang():
    print("hanging", flush=True)
    time.sleep(600)


def hang_inside_save(step):
    """Once the first file of that step's checkpoint is written."""
    from tunebook.training import checkpoints

    real = checkpoints.save_file

    def save(tensors, path):
        real(tensors, path)
        if f"checkpoint-{step}." in str(path):
            hang()

    checkpoints.save_file = save


def ask_too_much_memory():
    import torch

    torch.empty(1 << 58)


def fill_disk(limit=1 << 20):
    """From now on the kernel refuses to grow any file past the limit; by default, less than the weights."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def signal_every_process(number):
    """As a scheduler or a terminal does."""
    import psutil

    targets = " ".join(str(process.pid) for process in [*psutil.Process().children(), psutil.Process()])
    subprocess.run(f"kill -{int(number)} {targets}; sleep 0.5", shell=True, check=True)


def count_workers_at_the_end():
    """Prints how many threads worked on the ranks' exchanges on the host, and how many outlive the run."""
    import torch.distributed as dist

    from tunebook.training.distributed.topology import Topology

    new_group, close, threads = dist.new_group, Topology.close, {}

    def noting_threads(*args, **options):
        before = set(Path("/proc/self/task").iterdir())
        group = new_group(*args, **options)
        threads[id(group)] = set(Path("/proc/self/task").iterdir()) - before
        return group

    def counting(topology, error):
        tasks = threads[id(topology._host)] | threads[id(topology._long_timeout_group)]
        close(topology, error)
        deadline = time.monotonic() + 5  # a joined thread stays listed for a moment
        while any(map(Path.exists, tasks)) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.write(1, f"{sum(map(Path.exists, tasks))} of {len(tasks)} workers are left\n".encode())

    dist.new_group, Topology.close = noting_threads, counting
