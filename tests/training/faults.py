"""Faults that a forked rank arranges for itself before it runs train.py."""

import itertools
import os
import resource
import signal


def rank():
    return int(os.environ.get("RANK", 0))


def spoil_loss(value, calls, on_rank=1):
    """Multiply the loss of these training passes, counted from 1, on one rank."""
    import torch

    from tunebook.models.cosyvoice3 import model

    real, count = model.summed_loss, itertools.count(1)

    def spoiled(*arguments):
        hit = torch.is_grad_enabled() and next(count) in calls and rank() == on_rank
        return real(*arguments) * (value if hit else 1)

    model.summed_loss = spoiled


def at_step(step, action, on_rank=0):
    from tunebook.training.lifecycle import Lifecycle

    real = Lifecycle.on_step_begin

    def begin(self, args, state, control, **options):
        if state.global_step + 1 == step and rank() == on_rank:
            action()
        real(self, args, state, control, **options)

    Lifecycle.on_step_begin = begin


def send_self(number):
    os.kill(os.getpid(), number)


def fill_disk():
    """From now on the kernel refuses to grow any file past 1 MB, which is less than the weights."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
