"""The commands as a user types them."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.ranks import ROOT, TRAIN, Result, assert_same_run, free_port, train

pytestmark = pytest.mark.launch

BIN = Path(sys.executable).parent
SHORT = ["--training.steps", 2]


def run(*command, cwd=ROOT, status=0, **env):
    env = {**os.environ, "TUNEBOOK_PYTHON": sys.executable, **env}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=env, **options)
    assert status is None or done.returncode == status, done.stdout
    return done.stdout


def launch(*words, **options):
    return run(BIN / "accelerate", "launch", "--main_process_port", free_port(), *words, **options)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "out", *SHORT)


def test_a_bare_launch_trains_the_demo(tmp_path):
    output = run(BIN / "accelerate", "launch", TRAIN, cwd=tmp_path, HF_HUB_OFFLINE="1")
    result = Result(tmp_path / "out/demo", [0], output)
    assert result.metric("eval_loss")[30] < 0.7 * result.metric("eval_loss")[0]
    assert (result.folder / "export/llm.pt").is_file()


@pytest.mark.parametrize(
    ("file", "engine", "ranks"),
    [
        ("accelerate_configs/cpu.yaml", "single", 1),
        ("accelerate_configs/single_device.yaml", "single", 1),
        ("accelerate_configs/multi_cpu.yaml", "ddp", 2),
        ("accelerate_configs/fsdp2.yaml", "fsdp2", 2),
    ],
)
def test_each_accelerate_file_gives_its_engine(tmp_path, one_process, file, engine, ranks):
    flags = [*SHORT, "--training.micro-batch-size", 4 // ranks, "--training.output-dir", tmp_path]
    result = Result(tmp_path, [0], launch("--config_file", file, TRAIN, *flags))
    assert (result.run["engine"], result.run["world_size"]) == (engine, ranks)
    assert_same_run(result, one_process)
    assert "Warning" not in result.output


@pytest.mark.parametrize("file", ["multi_gpu", "multi_npu"])
def test_the_files_for_accelerators_ask_for_several_ranks(file):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(ROOT / f"accelerate_configs/{file}.yaml"))
    assert (config.distributed_type.value, config.num_processes) == (file.upper(), 8)


@pytest.mark.golden
def test_recorded_speech_with_zero3_and_lora(tmp_path, golden, prompts_en):
    launcher = ["--config_file", "recipes/cosyvoice3/accelerate.yaml", "--num_processes", 2]
    inputs = ["--model.path", golden / "tiny-model", "--data.path", prompts_en, "--training.output-dir", tmp_path]
    flags = ["--deepspeed", "ds_configs/zero3.json", "--lora.enabled", "--training.epochs", 1]
    flags += ["--data.no-check-quality"]  # a minute for these clips
    result = Result(tmp_path, [0], launch(*launcher, "recipes/cosyvoice3/train.py", *inputs, *flags))
    assert (result.run["engine"], result.run["world_size"]) == ("zero3", 2)
    report = json.loads((tmp_path / "data_report.json").read_text())
    assert report["kept"] + sum(map(len, report["dropped"].values())) == len(list(prompts_en.glob("audio/*")))
    first, *_, last = result.metric("eval_loss").values()
    assert last < first
    assert (tmp_path / "adapter/adapter_config.json").is_file()


def test_the_script_starts_ranks_under_the_recipes_json(tmp_path, one_process):
    launcher = ["--num-processes", 2, "--main-process-port", free_port()]
    flags = [*SHORT, "--training.micro-batch-size", 2, "--training.output-dir", "here"]
    result = Result(tmp_path / "here", [0], run(ROOT / "scripts/run_train.sh", *launcher, *flags, cwd=tmp_path))
    assert (result.run["engine"], result.run["world_size"]) == ("zero2", 2)
    assert result.output.startswith("Running as zero2")
    assert "Warning" not in result.output
    assert_same_run(result, one_process)


def test_the_ranks_save_and_end_when_their_launcher_is_killed(tmp_path):
    flags = ["--num-processes", 2, "--main-process-port", free_port(), "--training.output-dir", tmp_path]
    flags += ["--parallelism.data-parallel-shard-degree", 1, "--training.steps", 3000, "--data.validation-fraction", 0]
    command = [BIN / "tunebook", "cosyvoice3", "train", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        assert any("step 2/" in line for line in launcher.stdout)
        launcher.kill()
        rest = launcher.stdout.read()  # until the last rank has closed it
    (step,) = Result(tmp_path, [], "").checkpoints()
    assert f"Stopped and saved at step {step}" in rest


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mistake_under_the_script_is_one_message_and_status_2(ranks):
    launcher = ["--num-processes", ranks, "--main-process-port", free_port()]
    output = run(ROOT / "scripts/run_train.sh", "cosyvoice3", *launcher, "--data.path", "/no/such", status=2)
    assert output.count("error: --data.path /no/such does not exist") == 1
    assert "Traceback" not in output


def test_a_launch_that_would_silently_give_one_process_stops():
    assert "was asked for 2 processes but started one" in launch("--num_processes", 2, TRAIN, status=1)


def test_a_wheel_trains_and_hands_out_its_recipe_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    # A new environment that borrows our libraries, but not our link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import tunebook; print(tunebook.__file__)", cwd=tmp_path).startswith(str(site))

    command = [tmp_path / "env/bin/tunebook", "cosyvoice3"]
    flags = [*SHORT, "--deepspeed", "ds_configs/zero1.json"]
    run(*command, "train", *flags, cwd=tmp_path, TUNEBOOK_CACHE=str(tmp_path / "cache"))
    assert Result(tmp_path / "out/demo", [0], "").run["engine"] == "zero1"
    run(*command, "copy", "mine", cwd=tmp_path)
    assert (tmp_path / "mine/recipes/cosyvoice3/train.py").read_text() == TRAIN.read_text()
    shipped = (sorted(path.name for path in root.glob("tunebook/**/small_files/**/*")) for root in (site, ROOT / "src"))
    assert next(shipped) == next(shipped) != []
    assert len(list(site.glob("tunebook/text/demo_files/text/*.txt"))) == 4
    run(command[0], "neuroflow", "copy", "text", cwd=tmp_path)
    assert (tmp_path / "text/recipes/neuroflow/accelerate.yaml").is_file()
    assert "is not an empty folder" in run(*command, "copy", "mine", cwd=tmp_path, status=2)
