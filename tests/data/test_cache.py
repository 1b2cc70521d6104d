import collections
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.data.cache import ShardCache
from tunebook.errors import UserError

FORK = multiprocessing.get_context("fork")


@dataclass
class Square:
    """Logs each call, and stalls for ever on the numbers in `stall`."""

    log: Path
    stall: tuple = ()
    pause: float = 0

    def __call__(self, rows):
        return map(self.square, rows)

    def square(self, row):
        with self.log.open("a") as file:
            file.write(f"{row['number']} {os.getpid()}\n")
        time.sleep(1000 if row["number"] in self.stall else self.pause)
        return {"square": row["number"] ** 2}

    def calls(self):
        return (
            [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()] if self.log.exists() else []
        )

    def counts(self):
        return collections.Counter(number for number, _ in self.calls())


def squares(folder, function, numbers, processes=1):
    keys = pa.array([None if number is None else str(number) for number in numbers], pa.string())
    rows = pa.table({"key": keys, "number": pa.array(numbers, pa.int64())})
    cache = ShardCache(folder / "cache", pa.schema({"square": pa.int64()}), shard_rows=4)
    found = cache.map(function, rows, "squaring", processes)["square"].to_pylist()
    assert found == [None if number is None else number**2 for number in numbers]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.lists(st.none() | st.integers(0, 20), max_size=12), min_size=1, max_size=3))
def test_no_row_is_done_twice_whatever_the_edits(versions):
    with tempfile.TemporaryDirectory() as name:
        square = Square(Path(name, "log"))
        for numbers in versions:
            squares(Path(name), square, numbers)
        assert square.counts() == {number: 1 for numbers in versions for number in numbers if number is not None}


def test_results_keep_their_order_across_slices(tmp_path, monkeypatch):
    monkeypatch.setattr("tunebook.data.cache._TAKEN_ROWS", 2)
    squares(tmp_path, Square(tmp_path / "log"), [3, None, 1, 3, 2])


def test_a_late_process_shares_the_work(tmp_path):
    square = Square(tmp_path / "log", pause=0.03)
    first, second = (FORK.Process(target=squares, args=(tmp_path, square, list(range(60)))) for _ in range(2))
    first.start()
    wait_until(lambda: len(square.calls()) > 5)
    second.start()
    first.join(), second.join()
    assert (first.exitcode, second.exitcode) == (0, 0)
    assert square.counts() == dict.fromkeys(range(60), 1)
    assert {pid for _, pid in square.calls()} == {first.pid, second.pid}


def test_a_kill_ends_the_workers_and_costs_each_one_shard(tmp_path):
    square = Square(tmp_path / "log", stall=(10, 21))
    process = FORK.Process(target=squares, args=(tmp_path, square, list(range(40)), 2))
    process.start()
    wait_until(lambda: {10, 21} <= set(square.counts()))
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.join(1)
    wait_until(lambda: all(has_ended(worker) for worker in workers))
    squares(tmp_path, Square(square.log), list(range(40)), 2)
    assert sorted(number for number, count in square.counts().items() if count > 1) == [8, 9, 10, 20, 21]
    assert not list(tmp_path.rglob("*.partial"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_waiting_process_takes_over_from_a_dead_one(tmp_path):
    stalled = Square(tmp_path / "log", stall=(1,))
    first = FORK.Process(target=squares, args=(tmp_path, stalled, list(range(8))))
    second = FORK.Process(target=squares, args=(tmp_path, Square(stalled.log), list(range(8))))
    first.start()
    wait_until(lambda: 1 in stalled.counts())
    second.start()
    wait_until(lambda: 7 in stalled.counts())
    assert 2 not in stalled.counts()
    first.kill()
    first.join(), second.join()
    assert second.exitcode == 0


@pytest.mark.parametrize("size", [0, 100, -30])
def test_a_damaged_shard_alone_is_made_again(tmp_path, size):
    square = Square(tmp_path / "log")
    squares(tmp_path, square, list(range(12)))
    shard = next(tmp_path.rglob("*.arrow"))
    shard.write_bytes(shard.read_bytes()[:size])
    squares(tmp_path, square, list(range(12)))
    assert len(square.calls()) == 16


def die(rows):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_and_an_unusable_folder_are_explained(tmp_path):
    with pytest.raises(UserError, match="was killed"):
        squares(tmp_path, die, list(range(12)), processes=2)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write"):
        squares(tmp_path / "file", Square(tmp_path / "log"), [1])


def test_a_full_disk_is_explained_and_leaves_no_shard(tmp_path):
    cache, rows = ShardCache(tmp_path, pa.schema({"data": pa.binary()})), pa.table({"key": ["a"]})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            cache.map(lambda _: [{"data": bytes(1 << 25)}], rows, "filling")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.map(lambda _: [{"data": b"x"}], rows, "filling")["data"].to_pylist() == [b"x"]


def test_ctrl_c_ends_the_workers_at_once_and_quietly(tmp_path, capfd):
    square = Square(tmp_path / "log", stall=(0, 4))

    def run():
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            squares(tmp_path, square, list(range(40)), 2)

    process = FORK.Process(target=run)
    process.start()
    wait_until(lambda: len(square.calls()) == 2)
    os.killpg(process.pid, signal.SIGINT)
    process.join(60)
    assert (process.exitcode, len(square.calls())) == (0, 2)
    assert "Traceback" not in capfd.readouterr().err
