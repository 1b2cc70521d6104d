"""The convolution as a matmul against torch's own."""

import pytest
import torch

from tests.dispatch_guard import Guard
from tunebook.device.cpu.convolution import GroupedConv1d


@pytest.mark.parametrize(("rows", "width", "length"), [(1, 12, 100), (2, 3, 31), (3, 1, 46)])
def test_output_and_gradients_equal_the_stock_ones(rows, width, length):
    torch.manual_seed(0)
    conv, x = GroupedConv1d(4 * width, 31, groups=4), torch.randn(rows, 4 * width, length, requires_grad=True)
    with Guard() as guard:
        ours = conv(x)
    assert "aten::bmm" in guard.seen
    outputs = ours, torch.nn.functional.conv1d(x, conv.weight, conv.bias, groups=4)
    results = [[y, *torch.autograd.grad(y.sin().sum(), (x, conv.weight, conv.bias))] for y in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
