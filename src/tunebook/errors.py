"""A user's mistake ends in one message and exit status 2, with no traceback."""

import atexit
import contextlib
import difflib
import errno
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A file that is simply absent is not among them: each reader says so itself, with the flag that named it.
_PATH_ERRORS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT),
    *(errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR, errno.EISDIR),
}
_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class UserError(Exception):
    """Something that the user can put right. The message names the file or flag, and the remedy."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Suggest the closest `known` name, in a sentence to append to a message about the unknown `name`."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Give the gist of a library's exception, to quote inside a message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    is_heading = lines[0].endswith(":")  # the cause is then on the next line
    return " ".join(line.strip() for line in lines[: 1 + is_heading])[:200]


def first_few(names: Sequence[str]) -> str:
    """List the first three names, to quote inside a message."""
    return ", ".join(name[:120] for name in names[:3]) + (", ..." if len(names) > 3 else "")


def disk_full_reason(error: BaseException | None) -> str | None:
    """Find the system's words for a full disk behind an error. Libraries wrap that one in errors of their own, or
    fail again as they clean up."""
    while error is not None:
        for reason in map(os.strerror, _DISK_FULL):
            if reason in str(error):
                return reason
        error = error.__context__
    return None


@contextlib.contextmanager
def explaining_paths() -> Iterator[None]:
    """Turn a missing permission, an impossible file name or a full disk into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _PATH_ERRORS and error.filename is not None:
            raise UserError(f"cannot use {error.filename}: {error.strerror}") from error
        if reason := disk_full_reason(error):
            raise UserError(f"cannot write: {reason}. Make room on the disks of the output and the cache.") from error
        raise


def exit_on_user_error(main: Callable[P, T]) -> Callable[P, T]:
    """Decorate a program's entry point, so that a UserError prints one message and exits with status 2."""

    @functools.wraps(main)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        atexit.register(gc.freeze)  # or Python spends a second at exit searching torch's modules for cycles
        try:
            with explaining_paths():
                return main(*args, **kwargs)
        except UserError as error:
            if _first_rank_to_fail():
                print(f"error: {error}", file=sys.stderr, flush=True)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    return guarded


def _first_rank_to_fail() -> bool:
    """Tell whether this rank should print the error. All ranks usually meet the same one, so the first to create a file
    in the launcher's scratch folder prints it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name != "error.json":
        return True
    try:
        (error_file.parents[1] / "tunebook-error").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
