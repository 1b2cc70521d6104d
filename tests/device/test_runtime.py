"""Fresh interpreters with a stand-in torch_npu, which torch finds and loads as it does the real one."""

import os
import subprocess
import sys

import pytest

from tests.npu_double import needs_double
from tests.ranks import TRAIN

pytestmark = [pytest.mark.launch, needs_double]

WITHOUT_CANN = "raise ImportError('libhccl.so: cannot open shared object file: No such file or directory')"
BESIDE_CUDA = "raise RuntimeError('Two accelerators cannot be used at the same time in PyTorch: npu and cuda.')"
WITH_TWO_CARDS = """
import os
from types import ModuleType, SimpleNamespace
import torch

npu = ModuleType("npu")
state = {"queue at import": os.environ.get("TASK_QUEUE_ENABLE")}
vars(npu).update(
    is_available=lambda: True,
    device_count=lambda: 2,
    is_bf16_supported=lambda: True,
    set_device=lambda device: state.update(device=str(device)),
    set_compile_mode=lambda jit_compile: state.update(jit=jit_compile),
    matmul=SimpleNamespace(allow_hf32=False),
    conv=SimpleNamespace(allow_hf32=True),
    get_device_properties=lambda index: SimpleNamespace(name="Ascend910B3", total_memory=2**36),
    utils=SimpleNamespace(get_cann_version=lambda: "1.2.3"),
)
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
_autoload = lambda: None
"""
SET_UP = """
import os, pytest
from tunebook.commands import doctor
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device import runtime

runtime.prepare_environment(RecipeConfig())
from torch_npu import npu, state

for allowed in False, True:
    device = runtime.set_up_device(TrainingConfig(allow_tf32=allowed, flight_recorder=5))
    assert npu.matmul.allow_hf32 is npu.conv.allow_hf32 is allowed
assert state == {"queue at import": "2", "device": "npu:1", "jit": False}, state
assert (runtime.BACKENDS[device.type], runtime.resolve_precision("auto", device)) == ("hccl", "bf16")
assert runtime.best_device("cpu").type == "cpu"
print(doctor._describe("npu"))
os.environ["LOCAL_WORLD_SIZE"] = "3"
pytest.raises(runtime.UserError, runtime.best_device).match("3 processes .* 2 npu")
"""


def python(folder, torch_npu, *arguments, **env):
    (folder / "torch_npu.py").write_text(torch_npu)
    (info := folder / "torch_npu-2.13.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.13.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    env = os.environ | {"PYTHONPATH": str(folder)} | env
    result = subprocess.run([sys.executable, *arguments], env=env, cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_a_rank_takes_its_own_npu_and_sets_it_up(tmp_path):
    status, output = python(tmp_path, WITH_TWO_CARDS, "-c", SET_UP, RANK="3", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert status == 0, output
    assert "2 x Ascend910B3 (64 GiB), CANN 1.2.3" in output


@pytest.mark.parametrize(
    ("torch_npu", "autoload", "remedy"),
    [(WITHOUT_CANN, "1", "set_env.sh"), (WITHOUT_CANN, "0", "set_env.sh"), (BESIDE_CUDA, "1", "CPU build of torch")],
)
def test_training_names_the_remedy_when_torch_npu_does_not_load(tmp_path, torch_npu, autoload, remedy):
    status, output = python(tmp_path, torch_npu, TRAIN, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert status == 2, output
    assert remedy in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("torch_npu", "finding"), [(WITHOUT_CANN, "set_env.sh"), ("import os; os.kill(os.getpid(), 9)", "status -9")]
)
def test_the_doctor_survives_a_broken_import(tmp_path, torch_npu, finding):
    status, output = python(tmp_path, torch_npu, "-m", "tunebook", "doctor")
    assert status == 1, output
    assert "torch_npu==2.13.0" in output and "FAIL  import torch" in output
    assert finding in output and "Traceback" not in output
