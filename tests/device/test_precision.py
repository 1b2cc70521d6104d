import pytest
import torch

from tunebook.device.runtime import resolve_precision


@pytest.mark.parametrize(
    ("capabilities", "cap", "expected"),
    [
        ({"avx512_f": True, "avx512_bf16": False}, "", "fp32"),
        ({"avx512_bf16": True}, "", "bf16"),
        ({"bf16": True}, "ALL", "bf16"),
        ({"amx_bf16": True}, "avx2", "fp32"),
    ],
)
def test_auto_is_bf16_only_on_a_cpu_that_has_it(monkeypatch, capabilities, cap, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert resolve_precision("auto", torch.device("cpu")) == expected
