"""The host's allocator, for training on CPU."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. By default it hands each large tensor's pages back to the kernel, which must then
    fault in and clear new ones for the next. Call this after loading, so that what only loading needed is still
    returned."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(x.startswith("MALLOC_") for x in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Return the kept memory to the system, so that the process's size is that of the tensors that are alive."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
