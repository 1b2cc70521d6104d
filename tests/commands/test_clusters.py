"""Several machines: the launcher's options, the two scripts, and two real launchers on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.ranks import ROOT, Result, assert_same_run, free_port, train
from tunebook.commands import launch
from tunebook.errors import UserError

SCRIPT = ROOT / "scripts/run_train_multinodes.sh"
TWO = ["--num-machines", "2", "--machine-rank", "1", "--main-process-ip", "127.0.0.1"]

# One task per node, as srun starts them; its status is the highest of theirs.
SRUN = """
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
    SLURM_NODEID=$node "$@" &
    tasks+=($!)
done
echo "${tasks[@]}" >"$RECORDS/tasks"
worst=0
for task in "${tasks[@]}"; do
    wait "$task"
    status=$?
    ((status > worst)) && worst=$status
done
exit $worst
"""
SCONTROL = """
if [[ $* == "show hostnames node[1-2]" ]]; then printf '127.0.0.1\\nsecond\\n'; else echo "$*" >>"$RECORDS/scontrol"; fi
"""


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def start(tmp_path):
    """Starts a command with its output in tmp_path/log, and ends whatever is left of it."""
    started = []

    def run(*command, **env):
        base = {"TUNEBOOK_PYTHON": sys.executable, "TUNEBOOK_ASCEND": 0, "GLOO_SOCKET_IFNAME": "lo"}
        env = os.environ | {name: str(value) for name, value in (base | env).items()}
        with (tmp_path / "log").open("a") as log:
            started.append(subprocess.Popen(list(map(str, command)), env=env, cwd=tmp_path, stdout=log, stderr=log))
        return started[-1]

    yield run
    for process in (process for process in started if process.poll() is None):
        signal_all([process.pid], signal.SIGKILL)


@pytest.fixture
def sbatch(start, tmp_path):
    """Runs the job script as Slurm would on two nodes, with stand-ins for its commands."""
    program(tmp_path / "bin/srun", SRUN)
    program(tmp_path / "bin/scontrol", SCONTROL)
    slurm = {"SLURM_JOB_ID": 71234, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "node[1-2]"}
    slurm |= {"SLURM_SUBMIT_DIR": ROOT, "RECORDS": tmp_path, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    return lambda *flags, **env: start(ROOT / "scripts/train.sbatch", *flags, **slurm | env)


def signal_all(pids, number):
    for root in map(psutil.Process, pids):
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def warn_of_time_limit(tmp_path, job, ready):
    """Once the run is `ready`, signal every process of the job's step, as Slurm does."""
    deadline = time.monotonic() + 400
    while not ready():
        assert job.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
        time.sleep(0.02)
    signal_all(map(int, (tmp_path / "tasks").read_text().split()), signal.SIGUSR1)


@pytest.fixture
def launched(monkeypatch):
    """The options that `tunebook cosyvoice3 train` gives to accelerate, on machines with 4 accelerators."""
    calls = []
    monkeypatch.setattr(launch, "_accelerate_launch", calls.append)
    monkeypatch.setattr(launch, "_default_ranks", lambda *_: 4)

    def options(*argv):
        launch.train("cosyvoice3", list(argv))
        return dict(word[2:].split("=") for word in calls.pop() if "=" in word)

    return options


def test_each_machine_gets_a_rank_per_accelerator(launched):
    assert launched(*TWO)["num_processes"] == "8"
    assert launched(*TWO, "--config-file", "accelerate_configs/fsdp2.yaml")["num_processes"] == "8"
    assert launched(*TWO, "--num-processes", "2")["num_processes"] == "2"


def test_deepspeed_is_the_default_unless_the_settings_choose_sharding(launched):
    assert launched()["config_file"] == str(ROOT / "recipes/cosyvoice3/accelerate.yaml")
    plain = launched("--parallelism.data-parallel-shard-degree", "-1")
    assert plain["config_file"] == str(ROOT / "accelerate_configs/multi_node.yaml")
    assert (plain["num_machines"], plain["num_processes"]) == ("1", "4")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--num-machines", "2"], "need --machine-rank and --main-process-ip"),
        (["--config-file", "accelerate_configs/multi_node.yaml"], "need --machine-rank and --main-process-ip"),
        (["--num-machines", "0"], "--num-machines must be at least 1"),
        (["--num-processes", "0"], "--num-processes must be at least 1"),
        (["--machine-rank", "1"], "from 0 to 0"),
        ([*TWO, "--machine-rank", "2"], "from 0 to 1"),
        ([*TWO, "--num-processes", "3"], "cannot be 3"),
        ([*TWO, "--main-process-port", "0"], "from 1 to 65535"),
        (["--config-file", "accelerate_configs/cpu.yaml", "--num-processes", "2"], "starts one process, not 2"),
        ([*TWO, "--optimizer.rl", "1"], "no flag --optimizer.rl"),
    ],
)
def test_mistakes_stop_a_machine_before_it_waits(launched, argv, message):
    with pytest.raises(UserError, match=message):
        launched(*argv)


def test_a_missing_value_is_shown_although_notices_are_held_back(launched, capsys):
    with pytest.raises(SystemExit):
        launched("--optimizer.lr")
    assert "--optimizer.lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "message"),
    [({}, "set NNODES"), ({"NNODES": "two", "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}, "NNODES must be a whole")],
)
def test_the_script_names_what_it_lacks(start, tmp_path, env, message):
    assert start(SCRIPT, **env).wait() == 2
    assert message in (tmp_path / "log").read_text()


@pytest.mark.parametrize("status", [0, 2, 143])
def test_a_job_that_ends_by_itself_is_not_requeued(sbatch, tmp_path, status):
    python = program(tmp_path / "python", f'[[ $1 == -c ]] && exit; (IFS="|"; echo "$*"); exit {status}')
    assert sbatch("--data.path", "my $voice", TUNEBOOK_PYTHON=python, NPROC_PER_NODE=8).wait() == status
    assert sorted((tmp_path / "log").read_text().splitlines()) == [
        f"-m|tunebook|cosyvoice3|train|--num-machines|2|--machine-rank|{node}|--main-process-ip|127.0.0.1"
        "|--main-process-port|21234|--num-processes|16|--data.path|my $voice"
        for node in (0, 1)
    ]
    assert not (tmp_path / "scontrol").exists()


def test_requeues_come_to_an_end(sbatch, tmp_path):
    python = program(tmp_path / "python", '[[ $1 == -c ]] && exit; sleep 0.3; touch "up$NODE_RANK"; exec sleep 60')
    job = sbatch(TUNEBOOK_PYTHON=python, SLURM_RESTART_COUNT=20)
    warn_of_time_limit(tmp_path, job, lambda: len(list(tmp_path.glob("up*"))) == 2)
    assert job.wait(20) == 1
    assert "unfinished after 20 requeues" in (tmp_path / "log").read_text()
    assert not (tmp_path / "scontrol").exists()


@pytest.mark.launch
@pytest.mark.timeout(900)
def test_two_nodes_stop_and_resume_as_one_process_would(sbatch, start, tmp_path):
    """Launches are slow, so two carry it all: a Slurm job on a shared folder meets its time limit under ZeRO-2, and
    two nodes that share no folder finish the run under FSDP2."""
    out, log = tmp_path / "out", tmp_path / "log"
    common = [
        "--optimizer.lr",
        2e-4,
        "--validation.patience",
        0,
        "--training.precision",
        "fp32",
        "--training.report-to",
    ]
    flags = [*common, "--training.micro-batch-size", 2, "--loader.num-workers", 1]

    shared = {"MASTER_PORT": free_port(), "TUNEBOOK_CACHE": tmp_path / "cache0", "NPROC_PER_NODE": 1}
    job = sbatch(*flags, "--training.output-dir", out, "--training.steps", 10_000, **shared)
    warn_of_time_limit(tmp_path, job, lambda: "step 2/" in log.read_text())
    assert job.wait(200) == 0, log.read_text()
    assert (tmp_path / "scontrol").read_text() == "requeue 71234\n"
    result = Result(out, [], "")
    stopped = result.checkpoints()[-1]
    assert f"Stopped and saved at step {stopped}." in log.read_text()
    assert (result.run["engine"], result.run["world_size"]) == ("zero2", 2)

    steps = ["--training.steps", stopped + 3]
    flags += [*steps, "--parallelism.data-parallel-shard-degree", -1]
    meeting = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NPROC_PER_NODE": 1}
    nodes = [
        start(SCRIPT, *flags, "--training.output-dir", folder, NODE_RANK=node, TUNEBOOK_CACHE=cache, **meeting)
        for node, folder, cache in ((0, out, tmp_path / "cache0"), (1, tmp_path / "out1", tmp_path / "cache1"))
    ]
    assert [node.wait(400) for node in nodes] == [0, 0], log.read_text()
    assert (result.run["engine"], result.run["world_size"], result.run["resumed_from_step"]) == ("fsdp2", 2, stopped)
    assert (out / "export/llm.pt").is_file()
    assert any((tmp_path / "cache1").iterdir()) and not (tmp_path / "out1").exists()
    assert "Traceback" not in log.read_text() and "death signal" not in log.read_text()

    alone = train(tmp_path / "alone", *common, "--training.micro-batch-size", 4, *steps)
    assert_same_run(result, alone)
    assert result.metric("eval_loss") == pytest.approx(alone.metric("eval_loss"), rel=1e-4)
