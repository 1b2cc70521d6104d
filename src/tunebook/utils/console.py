"""Messages and progress bars, shown by the first rank only."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, TypeVar

T = TypeVar("T")


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log_info(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    from tqdm import tqdm

    if is_main_process():
        with contextlib.suppress(OSError):  # a terminal that has gone must not keep a run from saving
            encoding = stream.encoding or "utf-8"  # nor must a transcript that its encoding lacks letters for
            tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
            stream.flush()


def progress(description: str, total: int | None, unit: str, initial: int = 0) -> Any:
    """A tqdm bar. In a log file it is redrawn twice a minute, not ten times a second."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        disable=not is_main_process(),
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
    )


def progress_if_slow(items: Sequence[T], description: str, unit: str, seconds: float = 5) -> Iterator[T]:
    """The items, with a bar once they have taken this long."""
    with contextlib.ExitStack() as stack:
        bar, deadline = None, time.monotonic() + seconds
        for done, item in enumerate(items):
            if bar is None and time.monotonic() >= deadline:
                bar = stack.enter_context(progress(description, len(items), unit, done))
            yield item
            if bar is not None:
                bar.update()
