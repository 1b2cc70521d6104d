"""The card's proof keeps its rows when a check fails, and its comparisons can fail. No time is judged here."""

import sys

import psutil
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import accelerator, accelerator_checks, accelerator_outputs
from tunebook.device import attention

CPU = torch.device("cpu")
CHECK = """
import json, os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
with open(sys.argv[1], "w") as file:
    print(json.dumps(["first", str(child.pid), "", "ok"]), file=file)
"""


@pytest.fixture(autouse=True)
def private_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("raise RuntimeError('no | kernel')", "status 1 RuntimeError: no / kernel"),
        ("os.kill(os.getpid(), 9)", "status -9"),
        pytest.param("time.sleep(600)", "not finished after 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_failed_check_keeps_its_rows_and_leaves_no_process(tmp_path, ending, reason):
    seconds = 2 if "sleep" in ending else 60
    rows = list(accelerator.run_check("broken", [sys.executable, "-c", CHECK + ending], seconds, tmp_path))
    assert [(row[0], row[-1]) for row in rows] == [("first", "ok"), ("broken", "FAIL")]
    assert reason in accelerator.table(rows)
    try:
        child = psutil.Process(int(rows[0][1]))
        while child.status() != psutil.STATUS_ZOMBIE:  # the kill takes a moment
            pass
    except psutil.NoSuchProcess:
        pass


@pytest.mark.slow
@pytest.mark.golden
def test_the_cpu_passes_the_golden_comparisons(golden, monkeypatch):
    monkeypatch.setattr(accelerator_outputs, "GOLDEN", golden)
    rows = list(accelerator_checks.outputs(CPU, tiny=True))
    assert sum("against the reference" in row.name for row in rows) == 7
    assert [row for row in rows if row.status != "ok"] == []


@pytest.mark.slow
def test_a_wrong_kernel_fails_its_rows_without_the_golden_folder(tmp_path, monkeypatch):
    def attend(query, *arguments, **options):
        return scaled_dot_product_attention(query * (3 if query.dtype == torch.bfloat16 else 1), *arguments, **options)

    monkeypatch.setattr(accelerator_outputs, "GOLDEN", tmp_path / "absent")
    monkeypatch.setattr(attention, "scaled_dot_product_attention", attend)
    rows = list(accelerator_checks.outputs(CPU, tiny=True))
    assert [row.status for row in rows if "against the CPU" in row.name] == ["ok"] * 8
    failed = {row.name.partition(":")[0] for row in rows if row.status == "FAIL"}
    assert failed >= {"LM gradient norms", "Flow gradient norms", "Mel"}
