"""scripts/run_train.sh in a copy of the checkout, with stand-ins for Python, pip, npu-smi and CANN."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = """#!/bin/sh
case $2 in
    venv) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" ;;
    pip) echo "install $6" >>"$HOME/log" ;;
    tunebook) shift 2; echo "$* with CANN=$ASCEND_OPP_PATH" >>"$HOME/log" ;;
esac
"""
# Like the real one, it reads a variable that may be unset.
SET_ENV = "export LD_LIBRARY_PATH=/cann:$LD_LIBRARY_PATH ASCEND_HOME_PATH=/cann ASCEND_OPP_PATH=sourced$1\nfalse\n"
TRAINED = "cosyvoice3 train --dry-run with CANN="

pytestmark = pytest.mark.skipif(
    Path("/usr/local/Ascend").exists() or Path("/dev/davinci_manager").exists(), reason="a real Ascend host"
)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    checkout = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in "requirements.txt", "requirements-npu.txt", "pyproject.toml":
        shutil.copy(ROOT / name, checkout)
    write(tmp_path / "bin/python3", PYTHON)

    def start(status=0, **env):
        write(tmp_path / "log", "")
        env |= {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        result = subprocess.run(
            [checkout / "scripts/run_train.sh", "--dry-run"], env=env, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else (tmp_path / "log").read_text().splitlines()

    return start


@pytest.fixture
def ascend(tmp_path):
    write(tmp_path / "bin/npu-smi", "#!/bin/sh\n")


def test_other_hosts_never_get_torch_npu(run):
    assert run() == ["install requirements.txt", TRAINED]


def test_an_ascend_host_gets_cann_and_torch_npu_first_and_once(run, ascend, tmp_path):
    write(tmp_path / "Ascend/ascend-toolkit/set_env.sh", SET_ENV)
    assert run() == ["install requirements-npu.txt", "install requirements.txt", TRAINED + "sourced"]
    assert run() == [TRAINED + "sourced"]


def test_the_users_own_cann_stays(run, ascend, tmp_path):
    write(tmp_path / "Ascend/cann/set_env.sh", SET_ENV)
    assert run(ASCEND_HOME_PATH="/theirs", ASCEND_OPP_PATH="theirs")[-1] == TRAINED + "theirs"


def test_an_environment_of_their_own_gets_cann_and_no_installs(run, tmp_path):
    write(tmp_path / "elsewhere/set_env.sh", SET_ENV)
    found = run(TUNEBOOK_ASCEND="1", TUNEBOOK_PYTHON="python3", ASCEND_HOME_PATH=f"{tmp_path}/elsewhere/latest")
    assert found == [TRAINED + "sourced"]


def test_without_cann_nothing_is_installed_and_the_way_out_works(run, ascend, tmp_path):
    assert "TUNEBOOK_ASCEND=0" in run(status=2)
    assert not (tmp_path / "my checkout/.venv").exists()
    assert "must be 1 or 0" in run(status=2, TUNEBOOK_ASCEND="no")
    assert run(TUNEBOOK_ASCEND="0") == ["install requirements.txt", TRAINED]


def test_both_requirement_files_pin_one_torch():
    plain, npu = ((ROOT / name).read_text().split() for name in ("requirements.txt", "requirements-npu.txt"))
    version = next(word for word in plain if word.startswith("torch==")).removeprefix("torch==")
    assert {f"torch=={version}+cpu", f"torch-npu=={version}"} <= set(npu)
