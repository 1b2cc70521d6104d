"""Which device a command takes, and which library versions it refuses."""

import importlib.metadata
from types import SimpleNamespace

import pytest
import torch

from tunebook.commands import launch
from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device import runtime, versions
from tunebook.errors import UserError


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(runtime, "_WSL_DRIVER", tmp_path / "nvidia-smi")
    monkeypatch.setattr(runtime, "_chosen", None)
    for variable in "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ACCELERATE_USE_CPU":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(runtime, "device_count", lambda kind: int(kind == "cpu"))


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    for module in runtime, launch:
        monkeypatch.setattr(module, "device_count", {"npu": 0, "cuda": 2, "cpu": 1}.get)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


@pytest.mark.parametrize(
    ("file", "variable"),
    [
        ("nvidia0", "CUDA_VISIBLE_DEVICES"),
        ("nvidia-smi", "CUDA_VISIBLE_DEVICES"),
        ("davinci3", "ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_training_takes_the_cpu_beside_a_card_only_when_asked_to(tmp_path, monkeypatch, capsys, file, variable):
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=r"card that torch cannot use .* give --training.device cpu"):
        runtime.set_up_device(TrainingConfig())
    assert runtime.choose_device("auto", "--device").type == "cpu"
    assert "card that torch cannot use" in capsys.readouterr().err

    assert runtime.choose_device("cpu").type == "cpu"
    for name, value in (variable, ""), ("ACCELERATE_USE_CPU", "true"):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert runtime.choose_device().type == "cpu"
    assert not capsys.readouterr().err


def test_a_driver_without_a_card_is_no_card(tmp_path):
    for name in "nvidiactl", "davinci_manager", "dxg", "kfd":
        (tmp_path / name).touch()
    assert runtime.choose_device().type == "cpu"


def test_the_chosen_device_holds_for_later_models(two_gpus, monkeypatch):
    assert runtime.current_device().type == "cuda"
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")  # more ranks than cards
    runtime.choose_device("cpu")
    assert runtime.current_device().type == "cpu"


@pytest.mark.parametrize(("flags", "ranks"), [([], 2), (["--training.device", "cpu"], 5)])
def test_the_launcher_counts_the_device_that_is_asked_for(two_gpus, monkeypatch, flags, ranks):
    launched = []
    monkeypatch.setattr(launch.cores, "machine", lambda: SimpleNamespace(default_ranks=lambda: 5))
    monkeypatch.setattr(launch, "_accelerate_launch", launched.extend)
    monkeypatch.setenv(launch.ACCELERATE_FILE, "")
    launch.train("cosyvoice3", flags)
    assert f"--num_processes={ranks}" in launched


def test_a_gpu_builds_no_attention_plans_and_the_tokenizer_gets_no_tf32(two_gpus):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = allowed()
    try:
        device = runtime.set_up_device(TrainingConfig(allow_tf32=True))
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        with runtime.full_precision(device):
            assert allowed() == (False, False)
        assert allowed() == (True, True)
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before
        torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize("start", [runtime.best_device, lambda: runtime.prepare_environment(RecipeConfig())])
@pytest.mark.parametrize(
    ("name", "refused", "accepted"),
    [("transformers", "5.23.0", "5.24.0.dev0"), ("torch", "2.9.1+cu128", "2.11.0a0+git1")],
)
def test_a_version_that_would_run_wrongly_is_refused(monkeypatch, start, name, refused, accepted):
    installed = dict(versions.LOWEST) | {name: refused}
    monkeypatch.setattr(importlib.metadata, "version", installed.get)
    monkeypatch.setattr(runtime.cores, "bind_rank", lambda: None)
    versions.check_versions.cache_clear()
    with pytest.raises(UserError, match=f"{name} .* is too old"):
        start()
    installed[name] = accepted
    start()
