"""SIGTERM, Ctrl-C, a hang-up or the launcher's death, as a request to stop after the current step."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator

from tunebook.utils.console import is_main_process

_ECHO_SECONDS = 2
"""A launcher passes on a signal that its ranks may have had already."""


class StopRequest:
    def __init__(self) -> None:
        self._since, self._parent = math.inf, os.getppid()

    @property
    def made(self) -> bool:
        # torch starts each rank in a session of its own, so it would train on after its launcher was killed.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        return orphaned or self._since < math.inf

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            if not self.made:  # else a launcher's repeat would cut the exit short
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def _receive(self, number: int, _frame: object) -> None:
        if not self.made:
            self._since = time.monotonic()
            if is_main_process():
                with contextlib.suppress(OSError):
                    os.write(2, b"Stopping after this step, to save it. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            os._exit(128 + number)  # like any kill, this harms no checkpoint
