"""Real processes that are killed, interrupted, poisoned or short of disk."""

import math
import os
import random
import re
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from tests.ranks import Job, assert_same_run, assert_same_tensors, refusal, train, zero
from tests.training import faults

pytestmark = pytest.mark.launch

RUN = ["--training.steps", 8, "--training.micro-batch-size", 2, "--checkpoint.interval", 2]
RUN += ["--validation.interval", 3, "--optimizer.schedule", "linear"]
ENDLESS = ["--training.steps", 100_000, "--data.validation-fraction", 0]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "out", *RUN, *zero(2), ranks=2)


def assert_ends_like(result, unbroken):
    assert_same_run(result, unbroken, tolerance=0)
    assert result.metric("eval_loss") == unbroken.metric("eval_loss")
    assert (result.folder / "metrics.jsonl").read_text().count('"step"') == 8 + 4
    assert not list(result.folder.glob(".*.partial"))


def test_sigkill_during_saves_and_steps_loses_nothing(tmp_path, unbroken):
    folder, rng = tmp_path / "out", random.Random(0)
    for step in 2, 4:
        job = Job(folder, *RUN, *zero(2), ranks=2, before=partial(faults.hang_inside_save, step))
        job.wait_for(lambda job=job: "hanging" in job.output)
        assert -signal.SIGKILL in job.kill().statuses
        assert any(folder.glob(f".checkpoint-{step}.*.partial/weights.safetensors"))
    job = Job(folder, *RUN, *zero(2), ranks=2)
    job.wait_for(lambda: "step 5/8" in job.output)
    time.sleep(rng.uniform(0, 0.2))
    job.kill()
    result = train(folder, *RUN, *zero(2), ranks=2)
    assert result.run["resumed_from_step"] >= 4
    assert_ends_like(result, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_ends_all(tmp_path, unbroken, number):
    interrupt = partial(faults.at_step, 5, partial(faults.send_self, number), on_rank=1)
    stopped = train(tmp_path / "out", *RUN, *zero(2), ranks=2, before=interrupt)
    assert "Stopped and saved at step 5" in stopped.output
    assert "Traceback" not in stopped.output
    assert not (stopped.folder / "export").exists()
    result = train(tmp_path / "out", *RUN, *zero(2), ranks=2)
    assert result.run["resumed_from_step"] == 5
    assert_ends_like(result, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_reaches_the_loaders_workers_too_still_saves(tmp_path, number):
    interrupt = partial(faults.at_step, 3, partial(faults.signal_every_process, number))
    assert train(tmp_path / "out", *ENDLESS, "--loader.num-workers", 2, before=interrupt).checkpoints() == [3]


def test_a_disk_that_fills_up_under_tensorboard_gives_a_message(tmp_path):
    # TensorBoard's file starts as the largest, so it is the first to be refused.
    fill = partial(faults.at_step, 2, partial(faults.fill_disk, 6000))
    assert "cannot write the run's logs" in refusal(tmp_path / "out", *ENDLESS, before=fill)


def test_a_second_ctrl_c_ends_a_stuck_step(tmp_path):
    job = Job(tmp_path / "out", *ENDLESS, before=partial(faults.at_step, 2, faults.hang))
    job.wait_for(lambda: "hanging" in job.output)
    os.kill(job.processes[0].pid, signal.SIGINT)
    job.wait_for(lambda: "Stopping after this step" in job.output)
    time.sleep(2.2)
    os.kill(job.processes[0].pid, signal.SIGINT)
    assert job.finish(timeout=30).statuses == [130]


def test_running_out_of_memory_names_the_flags(tmp_path):
    message = refusal(tmp_path / "out", *ENDLESS, before=partial(faults.at_step, 1, faults.ask_too_much_memory))
    assert "--training.token-budget" in message


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, unbroken):
    folder = tmp_path / "out"
    message = refusal(folder, *RUN, *zero(2), ranks=2, before=partial(faults.at_step, 4, faults.fill_disk))
    assert f"cannot write {folder / 'checkpoint-4'}" in message
    result = train(folder, *RUN, *zero(2), ranks=2)
    assert result.run["resumed_from_step"] == 3
    assert_ends_like(result, unbroken)


@pytest.mark.parametrize("busy", [False, True], ids=["in-a-collective", "stuck-elsewhere"])
def test_when_one_rank_dies_the_others_exit_with_a_message(tmp_path, busy):
    # A sleeping rank stands for one in an NCCL or HCCL call, which would not notice the death by itself.
    stuck = partial(faults.at_step, 2, faults.hang) if busy else None
    job = Job(tmp_path / "out", *ENDLESS, ranks=3, before=stuck)
    job.wait_for(lambda: "step 1/" in job.output)
    os.kill(job.processes[1].pid, signal.SIGKILL)
    result = job.finish(timeout=60)
    assert result.statuses == [1, -signal.SIGKILL, 1]
    assert "rank 1 has stopped, so rank 2 stops too" in result.output
    assert "Traceback" not in result.output


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="threads are counted in Linux's /proc")
@pytest.mark.parametrize(
    ("flags", "status"),
    [([*zero(3), "--lora.enabled"], 0), (["--optimizer.lr", 1e30, "--optimizer.weight-decay", 1e30], 2)],
    ids=["finished", "refused"],
)
def test_the_last_exchange_leaves_no_worker_to_abort_the_exit(tmp_path, flags, status):
    result = Job(tmp_path / "out", *RUN, *flags, ranks=3, before=faults.count_workers_at_the_end).finish()
    assert result.statuses == [status] * 3, result.output
    assert re.findall(r"(\d+) of [1-9]\d* workers are left", result.output) == ["0"] * 3
    assert "Traceback" not in result.output


def test_a_stuck_rank_is_given_up_after_the_timeout(tmp_path):
    stuck = partial(faults.at_step, 2, faults.hang, on_rank=1)
    assert "has not answered for 15 s" in refusal(
        tmp_path / "out", *ENDLESS, "--training.timeout", 15, ranks=2, before=stuck
    )


SPOILED = ["--training.steps", 3, "--training.micro-batch-size", 1, "--training.gradient-accumulation-steps", 2]
SPOILED += ["--checkpoint.interval", 1, "--checkpoint.keep", 0, "--data.validation-fraction", 0, "--loader.no-shuffle"]
SPOILED += ["--loss.mean-of-means"]  # which keeps the clips in order: step 2 is 04 to 07, and rank 1 starts with 05


@pytest.fixture(scope="module")
def skipping_ddp(tmp_path_factory):
    spoil = partial(faults.spoil_loss, math.inf, [3])
    return train(tmp_path_factory.mktemp("ddp") / "out", *SPOILED, ranks=2, before=spoil)


def assert_skipped_step_2(result):
    assert result.metric("skipped") == {2: ["synthetic-05.ogg"]}
    assert "step 2 is skipped: the loss is not finite on the micro-batches with synthetic-05.ogg" in result.output
    assert list(result.metric("loss")) == [1, 3]
    for file in "weights", "optimizer.exp_avg":
        assert_same_tensors(result.tensors(file, 2), result.tensors(file, 1), tolerance=0)
        assert all(tensor.isfinite().all() for tensor in result.tensors(file, 3).values())


def test_an_infinite_loss_on_one_rank_is_skipped_by_all(skipping_ddp):
    assert_skipped_step_2(skipping_ddp)


@pytest.mark.parametrize(
    "flags",
    [zero(0), zero(1), zero("2_offload"), zero(3), ["--parallelism.data-parallel-shard-degree", -1]],
    ids=["zero0", "zero1", "zero2-offload", "zero3", "fsdp2"],
)
def test_every_engine_skips_a_nan_and_goes_on_alike(tmp_path, skipping_ddp, flags):
    result = train(tmp_path / "out", *SPOILED, *flags, ranks=2, before=partial(faults.spoil_loss, math.nan, [3]))
    assert_skipped_step_2(result)
    assert_same_run(result, skipping_ddp)


def test_a_resume_does_not_count_a_skipped_step_as_an_update(tmp_path, skipping_ddp):
    resumed = train(tmp_path / "out", *SPOILED, "--checkpoint.load", skipping_ddp.folder / "checkpoint-2", ranks=2)
    assert_same_tensors(resumed.tensors(), skipping_ddp.tensors(), tolerance=0)


def test_a_run_that_only_skips_stops(tmp_path):
    spoil = partial(faults.spoil_loss, math.nan, range(1000), on_rank=0)
    assert "30 steps in a row" in refusal(tmp_path / "out", *ENDLESS, "--training.micro-batch-size", 1, before=spoil)


def test_diverged_weights_are_never_saved(tmp_path):
    flags = ["--optimizer.lr", 1e30, "--optimizer.weight-decay", 1e30]
    assert "has diverged" in refusal(tmp_path / "out", *ENDLESS, *flags, "--checkpoint.interval", 1)
    assert not list(tmp_path.glob("out/*checkpoint*"))


def test_a_second_run_on_a_busy_folder_is_refused(tmp_path):
    first = Job(tmp_path / "out", *ENDLESS)
    try:
        first.wait_for(lambda: "step 1/" in first.output)
        assert "another run is using" in refusal(tmp_path / "out", *ENDLESS, ranks=2)
        assert first.processes[0].is_alive()
    finally:
        first.kill()
