"""A pool of worker processes that end with their parent."""

import collections
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tunebook.errors import UserError

T = TypeVar("T")
R = TypeVar("R")

_JOBS_AHEAD = 3  # for each process
_function: Callable[[Any], Any]


@contextlib.contextmanager
def process_pool(
    function: Callable[[T], R],
    processes: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Callable[[Iterable[T]], Iterator[tuple[T, R]]]]:
    """Yield a function that gives each job with `function`'s result, in order, and reads only a few jobs ahead.

    Each worker gets `function` once, so it may be large. With one process there is no worker, and no `initializer`.
    """
    if processes <= 1:
        yield lambda jobs: ((job, function(job)) for job in jobs)
        return

    def run(jobs: Iterable[T]) -> Iterator[tuple[T, R]]:
        pending: collections.deque[tuple[T, Future[R]]] = collections.deque()
        for job in jobs:
            pending.append((job, pool.submit(_call, job)))
            if len(pending) > _JOBS_AHEAD * processes:
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()

    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _start_worker, (function, initializer, os.getpid()))
    try:
        yield run
    except BrokenProcessPool as error:
        raise UserError(
            "a worker process was killed, perhaps for lack of memory. Finished work is kept: "
            "run the command again, with fewer processes."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any], initializer: Callable[[], None] | None, parent: int) -> None:
    global _function
    _function = function
    gc.freeze()  # a collection would write to, and so copy, all the parent's objects
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback and no next job
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    if initializer:
        initializer()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:  # an orphan would hold its file locks for ever
        time.sleep(0.1)
    os._exit(1)


def _call(job: Any) -> Any:
    return _function(job)
