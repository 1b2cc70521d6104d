"""The processors that this process may really use, and each rank's share of them.

A rank is bound to its socket and never to single cores: the kernel then spreads unrelated runs over the free ones.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunebook.config.launcher import Ranks

Core = frozenset[int]
"""The numbers of one core's hyperthreads."""


@dataclass(frozen=True)
class Share:
    threads: int
    cpus: frozenset[int] | None = None
    """Where to bind the rank, if anywhere."""


@dataclass(frozen=True)
class Machine:
    sockets: tuple[tuple[Core, ...], ...]
    quota: float = math.inf
    """The processors' worth of time that the control groups allow."""

    @classmethod
    def detect(cls, allowed: set[int] | None = None, root: Path = Path("/")) -> "Machine":
        sockets: dict[str, dict[str, set[int]]] = {}
        for cpu in sorted(allowed or os.sched_getaffinity(0)):
            folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
            cores = sockets.setdefault(_read(folder / "physical_package_id"), {})
            cores.setdefault(_read(folder / "thread_siblings_list") or str(cpu), set()).add(cpu)
        layout = tuple(tuple(map(frozenset, cores.values())) for cores in sockets.values())
        return cls(layout, min(_quotas(root), default=math.inf))

    @property
    def cpus(self) -> frozenset[int]:
        return _cpus(self.sockets)

    def within_quota(self, count: int) -> int:
        return max(1, math.ceil(min(count, self.quota)))

    def default_ranks(self) -> int:
        """Choose one rank per socket, unless the quota fills only one socket, or a small one would hold the rest up."""
        sizes = [len(socket) for socket in self.sockets]
        return len(sizes) if self.quota > max(sizes) and len(sizes) * min(sizes) > max(sizes) > 1 else 1

    def share(self, rank: int, ranks: int) -> Share:
        """Give a rank one thread for each of its cores, as matmuls gain nothing from hyperthreads."""
        count = len(self.sockets)
        threads = self.within_quota(sum(map(len, self.sockets))) // ranks
        if count == 1 or ranks == 1 or (ranks % count and count % ranks):
            return Share(max(1, threads))
        own = self.sockets[rank * count // ranks :][: max(1, count // ranks)]
        cores = sum(map(len, own)) // max(1, ranks // count)
        return Share(max(1, min(cores, self.within_quota(len(self.cpus)) // ranks)), _cpus(own))


_binding: tuple[Machine, Share] | None = None


def machine() -> Machine:
    """Describe the machine as it was before this rank, or OpenMP, narrowed the affinity."""
    return _binding[0] if _binding else Machine.detect()


def bind_rank() -> None:
    """Bind this rank to its share. Call this before torch loads, as threads inherit the binding, and memory stays where
    it is first touched."""
    global _binding
    found = machine()
    share = _share(found)
    placed = "GOMP_CPU_AFFINITY" in os.environ or "{" in os.environ.get("OMP_PLACES", "")
    if placed or os.environ.get("OMP_PROC_BIND", "").lower() == "false":
        share = Share(share.threads)
    if share.cpus:
        try:
            os.sched_setaffinity(0, share.cpus)
        except OSError:  # some sandboxes forbid it
            share = Share(share.threads)
    _binding = found, share
    if "OMP_NUM_THREADS" in os.environ and not _user_thread_count("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(threads())


def threads() -> int:
    share = _binding[1] if _binding else _share(machine())
    return _user_thread_count("OMP_NUM_THREADS") or _user_thread_count("MKL_NUM_THREADS") or share.threads


def spread_out() -> None:
    """Let this process use all CPUs again. It is for a worker that was forked from a bound rank."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, machine().cpus)


def describe() -> str:
    found, bound = machine(), _binding and _binding[1].cpus
    cores = f"{sum(map(len, found.sockets))} core(s) in {len(found.sockets)} socket(s)"
    quota = f", with a quota of {found.quota:g}" if found.quota < len(found.cpus) else ""
    return f"{threads()} thread(s) per rank on {cores}{quota}" + ("; each rank is bound to its socket" if bound else "")


def _share(found: Machine) -> Share:
    ranks = Ranks.from_environment()
    with contextlib.suppress(OSError):
        if 1 < ranks.local_size <= len(os.sched_getaffinity(os.getppid())) / len(found.cpus):
            # srun or numactl has divided the processors already. A quota is still for all ranks together.
            return Machine(found.sockets, found.quota / ranks.local_size).share(0, 1)
    return found.share(ranks.local_rank, ranks.local_size)


def _user_thread_count(variable: str) -> int:
    """Read the user's thread count, or 0. Launchers set OMP_NUM_THREADS=1 by themselves, so that value counts only if
    the launcher was started with it."""
    count = int(match[0]) if (match := re.match("[0-9]+", os.environ.get(variable, "").strip())) else 0
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if count == 1 and launched and variable == "OMP_NUM_THREADS":
        return int(f"{variable}=1" in _read(Path(f"/proc/{os.getppid()}/environ")).split("\0"))
    return count


def _cpus(sockets: tuple[tuple[Core, ...], ...]) -> frozenset[int]:
    return frozenset(cpu for socket in sockets for core in socket for cpu in core)


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield where the files of this process's control group, and of each above it, may be in version 1 and 2."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container sees its own group as the top, under whatever path the host gives it.
            for mount in {controllers, controller} if controllers else {"", "unified"}:
                for level in Path(group.lstrip("/")), *Path(group.lstrip("/")).parents:
                    yield root / "sys/fs/cgroup" / mount / level


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroup_folders("cpu", root):
        version1 = " ".join(_read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if match := re.fullmatch(r"(\d+) ([1-9]\d*)", _read(folder / "cpu.max") or version1):
            yield int(match[1]) / int(match[2])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
