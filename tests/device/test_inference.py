import gc
from unittest import mock

import pytest
import torch
from torch import nn

from tests.dispatch_guard import Recorder
from tunebook.device.cpu import matmul
from tunebook.device.inference import capture, for_inference

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.ModuleDict({"inner": nn.Linear(512, 512), "head": nn.Linear(512, 8)})


def test_int8_does_not_overflow_at_full_scale_and_no_row_changes_another(network):
    network["inner"].weight.data = network["inner"].weight.sign()
    x = torch.stack([torch.ones(512), torch.zeros(512), 1000 * network["inner"].weight.data[0], torch.randn(512)])
    ours = for_inference(network, "int8", ["inner"])
    torch.testing.assert_close(ours["inner"](x)[:3], network["inner"](x)[:3], atol=1e-3, rtol=1e-4)
    assert torch.equal(ours["inner"](x)[3:], ours["inner"](x[3:]))
    assert torch.equal(ours["head"](x), network["head"](x))


@pytest.mark.parametrize("rows", [1, 8, 256])
def test_fp32_shares_the_weights_and_takes_the_quicker_matmul(network, monkeypatch, rows):
    monkeypatch.setattr(matmul, "mkl_is_slow", lambda: True)
    ours, x = for_inference(network, "fp32", ["inner"]), torch.randn(rows, 512)
    with Recorder() as recorder, matmul.few_rows(x):
        output = ours["inner"](x)
    torch.testing.assert_close(output, network["inner"](x))
    assert any("mkldnn" in operator.name() for operator, *_ in recorder.calls)
    assert ours["inner"].weight.data_ptr() == network["inner"].weight.data_ptr() and network.training


def test_no_garbage_is_collected_during_a_capture():
    collecting = []
    with mock.patch.object(torch, "cuda"):
        capture(lambda: collecting.append(gc.isenabled()), torch.device("cuda"))
    assert not collecting[-1] and gc.isenabled()
