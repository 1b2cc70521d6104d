"""How much memory this rank can really have, and what the host's allocator keeps of it."""

import contextlib
import ctypes
import gc
import mmap
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tunebook.device.cpu.cores import cgroup_folders

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_WORTH_A_FILE = 1 << 26
_CGROUP_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
"""In version 2 and 1: the limit, the usage, and the prefix in memory.stat."""


def held_memory(device: torch.device) -> int:
    """Measure the bytes that this process holds now."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.get_device_module(device).memory_reserved(device)


def free_memory(device: torch.device, local_ranks: int) -> int:
    """Measure the bytes that this rank could still get. CPU ranks share the host's; each has its own accelerator."""
    if device.type == "cpu":
        return max(0, min(psutil.virtual_memory().available, *cgroup_free_bytes(), 2**63)) // local_ranks
    return torch.get_device_module(device).mem_get_info(device)[0]


def release_memory(device: torch.device) -> None:
    """Give back what networks that are no longer in use held, so that it counts as free."""
    gc.collect()
    release_freed_memory()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes left under each limit of a container or batch job. Cached files count as free."""
    for folder in cgroup_folders("memory", root):
        for *files, prefix in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted here, or its limit is "max"
                limit, usage = (int((folder / file).read_text()) for file in files)
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. By default it hands each large tensor's pages back to the kernel, which must then
    fault in and clear new ones for the next. Call this after loading, so that what only loading needed is still
    returned."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(x.startswith("MALLOC_") for x in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def move_to_file(table: torch.Tensor) -> None:
    """Back a large table on the host with an unnamed temporary file, so that only the rows that are looked up take
    memory. Reading all of it is then slow. With no room for the file, it stays as it is."""
    if table.is_cpu and table.nbytes >= _WORTH_A_FILE:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(table.detach().view(torch.uint8).numpy().data)
            file.flush()
            # The kernel would map a row's cached neighbours too, and read ahead.
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # a forked process has its own
            mapping.madvise(mmap.MADV_RANDOM)
            table.data = torch.frombuffer(mapping, dtype=table.dtype).view_as(table)


def release_freed_memory() -> None:
    """Return the kept memory to the system, so that the process's size is that of the tensors that are alive."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
