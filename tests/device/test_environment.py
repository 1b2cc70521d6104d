import os
from dataclasses import replace

import pytest

from tunebook.config.sections import RecipeConfig, TrainingConfig
from tunebook.device import runtime


@pytest.fixture
def prepare(monkeypatch):
    """The environment after `prepare_environment`, from one that held only `given`."""

    def run(ascend, given=None, dry_run=False, **training):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(given or {}))
            patch.setattr(runtime, "has_torch_npu", lambda: ascend)
            patch.setattr(runtime, "import_torch", lambda: None)
            runtime.prepare_environment(replace(RecipeConfig(dry_run=dry_run), training=TrainingConfig(**training)))
            return os.environ

    return run


def test_defaults_are_for_ascend_only(prepare):
    assert prepare(False) == {}
    assert prepare(True) == {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "TASK_QUEUE_ENABLE": "2",
        "CPU_AFFINITY_CONF": "1",
        "HCCL_CONNECT_TIMEOUT": "1800",
        "HCCL_EXEC_TIMEOUT": "1790",
    }


@pytest.mark.parametrize(("timeout", "connect"), [(5, "120"), (10_000, "7200")])
def test_hccl_timeouts_stay_in_range(prepare, timeout, connect):
    found = prepare(True, timeout=timeout)
    assert found["HCCL_CONNECT_TIMEOUT"] == connect
    assert 0 < int(found["HCCL_EXEC_TIMEOUT"]) < timeout


def test_determinism(prepare):
    assert prepare(True, deterministic=True)["HCCL_DETERMINISTIC"] == "true"
    assert prepare(False, deterministic=True) == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def test_the_flight_recorder_writes_into_the_output_folder(prepare):
    hccl, nccl = (prepare(ascend, flight_recorder=500, output_dir="/run") for ascend in (True, False))
    assert hccl["TORCH_HCCL_TRACE_BUFFER_SIZE"] == nccl["TORCH_FR_BUFFER_SIZE"] == "500"
    assert hccl["TORCH_HCCL_DEBUG_INFO_TEMP_FILE"] == nccl["TORCH_FR_DUMP_TEMP_FILE"] == "/run/flight_recorder_rank_"
    assert hccl["TORCH_HCCL_DUMP_ON_TIMEOUT"] == nccl["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
    assert int(hccl["HCCL_EXEC_TIMEOUT"]) > TrainingConfig().timeout


@pytest.mark.parametrize(("rank", "dry_run", "made"), [("8", False, True), ("8", True, False), ("0", False, False)])
def test_other_machines_get_a_folder_for_their_records(prepare, tmp_path, rank, dry_run, made):
    prepare(True, {"RANK": rank, "LOCAL_RANK": "0"}, dry_run, flight_recorder=5, output_dir=str(tmp_path / "out"))
    assert (tmp_path / "out").is_dir() == made


@pytest.mark.parametrize("ascend", [True, False])
def test_the_users_values_stay_and_an_overruled_flag_is_named(prepare, capsys, ascend):
    theirs = dict.fromkeys(prepare(ascend, deterministic=True, flight_recorder=5), "0")
    assert not capsys.readouterr().err
    assert prepare(ascend, theirs, deterministic=True, flight_recorder=5) == theirs
    assert "BUFFER_SIZE=0 stays as you set it; --training.flight-recorder would make it 5" in capsys.readouterr().err


def test_a_value_under_another_name_stays_too(prepare):
    assert "PYTORCH_NPU_ALLOC_CONF" not in prepare(True, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"})
    assert "TORCH_FR_BUFFER_SIZE" not in prepare(False, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, flight_recorder=5)
