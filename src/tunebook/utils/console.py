"""Messages and progress bars, shown by the first rank only."""

import contextlib
import os
import sys
from typing import Any, TextIO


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


def progress(description: str, total: int | None, unit: str, **options: Any) -> Any:
    """Make a tqdm bar, with tqdm's further `options`. In a log file it is redrawn only twice a minute."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not is_main_process(),
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
        **options,
    )
