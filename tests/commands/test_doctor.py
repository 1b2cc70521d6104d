import re

import pytest

from tests import npu_double
from tunebook import cli
from tunebook.commands import doctor
from tunebook.device import comparison
from tunebook.device.converters import CONVERTERS
from tunebook.errors import UserError

pytestmark = npu_double.needs_double


@pytest.fixture
def examine(monkeypatch, capsys, tmp_path):
    """The doctor's status and words, without the checks that start another interpreter."""
    monkeypatch.setattr(doctor, "_try_import", lambda: "")
    monkeypatch.setattr(doctor, "RECIPES", {})
    monkeypatch.setattr(doctor.runtime, "DEVICE_FILES", tmp_path)

    def run(device="cpu"):
        try:
            cli.main(["doctor", "--device", device])
        except SystemExit as ending:
            return ending.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


@pytest.mark.launch
def test_a_sound_machine_passes_and_nothing_is_left_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli.main(["doctor", "--device", "cpu"])
    output = capsys.readouterr().out
    assert re.search(r"ok +cosyvoice3 demo: one step as single in \w+, loss 8\.", output)
    assert re.search(r"ok +neuroflow demo: one step as single in \w+, loss [56]\.", output)
    assert re.search(r"ok +deepseek_v3 demo: one step as single in \w+, loss 5\.", output)
    assert "torch==2." in output and output.endswith("All checks passed.\n")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_sound_kernels_pass(examine, monkeypatch):
    npu_double.install(monkeypatch)
    status, output = examine()
    assert status == 0, output
    assert re.findall(r"ok +(npu_\w+): largest relative error", output) == list(CONVERTERS)
    assert re.findall(r"ok +experts' (npu_\w+): largest relative error", output) == ["npu_permute", "npu_gmm"]


def missing(right, **arguments):
    raise RuntimeError("aclnnSwiGlu not in libopapi.so")


def only_forward_is_right(right, **arguments):
    output = right(**arguments)
    return output.detach() + 0.9 * (output - output.detach())


FAULTS = {
    "not causal": ("npu_fusion_attention", lambda right, **a: right(**a | {"atten_mask": None}), "is off by"),
    "unscaled": ("npu_fusion_attention", lambda right, **a: right(**a | {"scale": 1}), "is off by"),
    "turns backwards": ("npu_rotary_mul", lambda right, **a: right(**a | {"r2": -a["r2"]}), "is off by"),
    "not a number": ("npu_rms_norm", lambda right, **a: right(**a | {"epsilon": float("nan")}), "off by inf"),
    "wrong gradient": ("npu_swiglu", only_forward_is_right, "the gradient of"),
    "missing": ("npu_swiglu", missing, "RuntimeError: aclnnSwiGlu"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_named_with_the_flag_that_avoids_it(examine, monkeypatch, fault):
    operator, wrong, reason = FAULTS[fault]
    right, name = getattr(npu_double, operator), operator.replace("rotary_mul", "rope")
    npu_double.install(monkeypatch)
    monkeypatch.setattr(npu_double, operator, lambda **arguments: wrong(right, **arguments))
    monkeypatch.setattr(comparison, "LENGTHS", (9, 1, 40))
    status, output = examine()
    assert status == 1
    assert re.findall(r"FAIL +(\w+)", output) == [name] and reason in output
    assert f"--model.converters {' '.join(other for other in CONVERTERS if other != name)}\n" in output


def without_weight_gradients(right, **arguments):
    return [product * (arguments["group_type"] == 0) for product in right(**arguments)]


@pytest.mark.parametrize(
    ("operator", "wrong", "name", "reason"),
    [
        ("npu_grouped_matmul", without_weight_gradients, "npu_gmm", "gradient of experts"),
        ("npu_moe_token_unpermute", only_forward_is_right, "npu_permute", "the gradient of"),
    ],
)
def test_a_wrong_kernel_for_experts_is_named(examine, monkeypatch, operator, wrong, name, reason):
    right = getattr(npu_double, operator)
    npu_double.install(monkeypatch)
    monkeypatch.setattr(npu_double, operator, lambda **arguments: wrong(right, **arguments))
    monkeypatch.setattr(comparison, "LENGTHS", (9,))
    status, output = examine()
    assert status == 1
    assert re.findall(r"FAIL +(.*?):", output) == [f"experts' {name}"] and reason in output


@pytest.mark.parametrize("device", ["auto", "npu"])
def test_a_card_that_torch_does_not_see_is_a_failure(examine, tmp_path, device):
    (tmp_path / "davinci0").touch()
    status, output = examine(device)
    assert status == 1
    assert "torch sees no npu device" in output and "requirements-npu.txt" in output


def test_a_failed_demo_is_shown_in_its_own_words(examine, monkeypatch):
    monkeypatch.setattr(doctor, "RECIPES", ["absent"])
    status, output = examine()
    assert status == 1
    assert "FAIL  absent demo: ended with status 2" in output and "there is no recipe or command absent" in output


def test_a_step_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(doctor, "_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UserError, match="did not end in"):
        doctor._python("-c", "import time; time.sleep(600)")
