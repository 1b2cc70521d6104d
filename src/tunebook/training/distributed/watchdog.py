"""Ends this rank when another has died. On an accelerator it would otherwise wait in a collective for half an hour."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from tunebook.errors import UserError

_GRACE_SECONDS = 10


class Watchdog:
    """Each rank waits in a thread for the exit status of the rank before it. A closed socket means that the rank died.
    The thread then ends its own process, so the failure goes round the ring of ranks."""

    def __init__(self, group: Any) -> None:
        self._group = group
        rank, size = dist.get_rank(), dist.get_world_size()
        self._before, self._after = (rank - 1) % size, (rank + 1) % size
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def close(self, error: BaseException | None) -> None:
        if error is None:
            dist.barrier(self._group)  # no rank needs the other groups after it, and it leaves no tensor to free
        elif isinstance(error, RuntimeError):
            self._thread.join(2)  # if another rank's death caused this error, the listener ends the process
        self._closing.set()
        status = 0 if error is None else 2 if isinstance(error, UserError) else 1
        with contextlib.suppress(RuntimeError):
            dist.send(torch.tensor([status]), self._after, self._group)
        self._thread.join(_GRACE_SECONDS if error is None else 1)
        if self._thread.is_alive():
            atexit.register(_exit, status)  # an interpreter cannot shut down around a thread that is inside gloo

    def _listen(self) -> None:
        status = torch.tensor([1])
        try:
            dist.recv(status, self._before, self._group)
        except RuntimeError:
            grace = 0
        else:
            # A rank that fails with a message is usually not alone, so this one gets time to reach its own.
            grace = _GRACE_SECONDS
        if status.item() and not self._closing.wait(grace):
            print(
                f"error: rank {self._before} has stopped, so rank {dist.get_rank()} stops too. "
                "The same command resumes from the last checkpoint.",
                file=sys.stderr,
            )
            _exit(int(status.item()))


def _exit(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
