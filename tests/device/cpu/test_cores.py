"""Threads and binding, on made-up /sys trees and in one real launch."""

import itertools
import os
import subprocess
import sys

import pytest

from tests.ranks import free_port
from tunebook.commands import launch
from tunebook.device.cpu import cores
from tunebook.device.cpu.cores import Machine, Share


def detect(root, sockets=2, cores=10, allowed=None, files=()):
    """Numbered as Linux does: every core's first hyperthread, then every core's second."""
    total, files = sockets * cores, dict(files)
    for cpu in range(2 * total):
        folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
        files[f"{folder}/physical_package_id"] = cpu % total // cores
        files[f"{folder}/thread_siblings_list"] = f"{cpu % total},{cpu % total + total}"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return Machine.detect(set(allowed or range(2 * total)), root)


def test_two_sockets_give_two_ranks_with_a_thread_per_core(tmp_path):
    machine = detect(tmp_path)
    assert machine.default_ranks() == 2
    assert machine.share(0, 2) == Share(10, frozenset([*range(10), *range(20, 30)]))
    assert machine.share(1, 2) == Share(10, frozenset([*range(10, 20), *range(30, 40)]))
    assert machine.share(3, 4) == Share(5, machine.share(1, 2).cpus)
    assert (machine.share(0, 1), machine.share(2, 3)) == (Share(20), Share(6))


@pytest.mark.parametrize(("allowed", "threads"), [([0, 1, 20, 21], 2), (range(11), 11), ([5], 1)])
def test_affinity_counts(tmp_path, allowed, threads):
    machine = detect(tmp_path, allowed=allowed)
    assert (machine.default_ranks(), machine.share(0, 1).threads) == (1, threads)


@pytest.mark.parametrize(
    ("group", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 20),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, 3),
        ("1:cpu:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 100}, 20),
    ],
)
def test_quotas_count(tmp_path, group, files, threads):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {"proc/self/cgroup": group}
    machine = detect(tmp_path, files=files)
    assert (machine.share(0, 1).threads, machine.default_ranks()) == (threads, 2 if threads == 20 else 1)


def test_no_rank_has_zero_threads_or_less_than_a_socket(tmp_path):
    for sockets, ranks in itertools.product([1, 2, 4], range(1, 14)):
        machine = detect(tmp_path / str(sockets), sockets, cores=3)
        shares = [machine.share(rank, ranks) for rank in range(ranks)]
        assert min(share.threads for share in shares) >= 1
        assert sum(share.threads for share in shares) <= max(ranks, 3 * sockets)
        assert all(share.cpus is None or len(share.cpus) % 6 == 0 for share in shares)
    assert Machine.detect({0, 1, 2}, tmp_path / "no-sys").share(0, 1) == Share(3)


@pytest.mark.parametrize(
    ("variables", "threads", "bound"),
    [
        ({}, 10, True),
        ({"OMP_NUM_THREADS": "0"}, 10, True),
        ({"OMP_NUM_THREADS": "1"}, 1, True),
        ({"MKL_NUM_THREADS": "3"}, 3, True),
        ({"OMP_NUM_THREADS": "7", "GOMP_CPU_AFFINITY": "0-6"}, 7, False),
    ],
)
def test_the_users_variables_stay(tmp_path, monkeypatch, variables, threads, bound):
    machine, calls = detect(tmp_path), []
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "RANK": "1", **variables})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: machine.cpus)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, chosen: calls.append(chosen))
    monkeypatch.setattr(cores, "_binding", (machine, Share(1)))
    cores.bind_rank()
    assert (cores.threads(), calls) == (threads, [machine.share(1, 2).cpus] * bound)
    assert all(os.environ[name] == value for name, value in variables.items() if value != "0")


def test_a_cpu_run_is_launched_with_a_rank_per_socket(tmp_path, monkeypatch):
    launched = []
    monkeypatch.setattr(cores, "machine", lambda: detect(tmp_path))
    monkeypatch.setattr(launch, "has_driver", lambda: False)
    monkeypatch.setattr(launch, "_accelerate_launch", launched.extend)
    launch.train("cosyvoice3", [])
    assert "--num_processes=2" in launched


RANK = """
import os, sys
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device import runtime
from tunebook.device.cpu import cores

first, second = ((frozenset([cpu]),) * 3 for cpu in sorted(os.sched_getaffinity(0))[:2])
cores.Machine.detect = lambda: cores.Machine((first, second))  # two of our processors pose as sockets of three cores
cores.Machine.within_quota = lambda self, count: 6
config = RecipeConfig(training=TrainingConfig(device="cpu"))
runtime.prepare_environment(config)
assert "torch" not in sys.modules
runtime.set_up_device(config.training)
import torch
torch.ones(1 << 20).sum()
where = {cpu for thread in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(thread))}
os.write(1, f"{os.environ['RANK']} {torch.get_num_threads()} {where}\\n".encode())
"""


@pytest.mark.launch
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_launched_ranks_keep_all_their_threads_on_their_sockets(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = subprocess.run([*command, script], env=env, capture_output=True, text=True)
    expected = [f"{rank} 3 {{{cpu}}}" for rank, cpu in enumerate(sorted(os.sched_getaffinity(0))[:2])]
    assert sorted(done.stdout.splitlines()) == expected, done.stderr
