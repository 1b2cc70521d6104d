"""How much memory this rank can really have."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tunebook.device.cpu.allocator import release_freed_memory

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By controller, which version 2 leaves empty: the limit, the usage, and the prefix in memory.stat."""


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


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the bytes left under each limit of a container or batch job. Cached files count as free."""
    try:
        groups = [line.split(":", 2)[1:] for line in membership.read_text().splitlines()]
    except OSError:
        return
    for controller, name in groups:
        if controller not in _CGROUP_FILES:
            continue
        *files, prefix = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (mount / controller / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted here, or its limit is "max"
                limit, usage = (int((folder / file).read_text()) for file in files)
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
