"""A grouped convolution that trains quickly on the CPU. oneDNN's backward pass is slow when the groups are narrow."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_NARROW = 24
"""The most channels in a group at which the matmul was quicker. At 64 it was slower."""
_BLOCK = 8


class GroupedConv1d(nn.Conv1d):
    """Has no padding, stride or dilation. On the CPU, narrow groups train as a matmul: each block of outputs is the
    inputs that it spans, times a banded matrix of the weights."""

    def __init__(self, channels: int, kernel: int, groups: int) -> None:
        super().__init__(channels, channels, kernel, groups=groups)

    def forward(self, input: Tensor) -> Tensor:
        groups, (_, width, kernel) = self.groups, self.weight.shape
        if not (input.is_cpu and width <= _NARROW and torch.is_grad_enabled()):
            return super().forward(input)
        assert self.bias is not None
        length = input.shape[2] - kernel + 1
        frames = pad(input.unflatten(1, (groups, width)).permute(1, 0, 3, 2), (0, 0, 0, -length % _BLOCK))
        spans = frames.flatten(2).unfold(2, (_BLOCK + kernel - 1) * width, _BLOCK * width).flatten(1, 2)
        taps = self.weight.unflatten(0, (groups, width)).mT.contiguous()
        band = torch.stack([pad(taps, (0, 0, shift, _BLOCK - 1 - shift)) for shift in range(_BLOCK)], 1)
        output = (spans @ band.flatten(3).flatten(1, 2).mT).view(groups, len(input), -1, width)[:, :, :length]
        return (output.permute(1, 2, 0, 3).flatten(2) + self.bias.to(output.dtype)).mT
