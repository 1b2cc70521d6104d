"""Messages and progress bars, shown by the first rank only."""

import os
import sys
from typing import Any


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main_process():
        from tqdm import tqdm

        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    if is_main_process():
        from tqdm import tqdm

        tqdm.write(f"warning: {message}", file=sys.stderr)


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
