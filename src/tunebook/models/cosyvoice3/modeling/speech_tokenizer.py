"""The published speech tokenizer in torch, with the weights of its ONNX file, so that it runs in batches on any device.

The file's own graph takes one clip. Its sibling for batches lets the padding change the tokens.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import conv1d, gelu, layer_norm, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from tunebook.device.runtime import full_precision
from tunebook.errors import UserError

_FSMN = "/attn/fsmn_block/Conv"
_HEAD_SIZE = 64
_FRAMES_PER_TOKEN = 4
_BATCH_TIE = 5e-5
"""Another batch sums in another order, which can move a value this near to a rounding boundary across it."""
_RUNTIME_TIE = 1e-3
"""The same for another runtime or device."""


class SpeechTokenizer:
    """Two strided convolutions, transformer blocks with rotary positions and a convolution over the values (FSMN), and
    eight numbers that are rounded to the digits of a token in base 3. A clip is a Whisper log-mel [128, frames]."""

    def __init__(self, path: Path, device: torch.device) -> None:
        """Read the weights, by the names of the nodes that use them. Raise ValueError for any other network."""
        import onnx

        graph = onnx.load(path).graph
        self._blocks = [node.name.removesuffix(_FSMN) for node in graph.node if node.name.endswith(_FSMN)]
        if not self._blocks:
            raise ValueError("it is not the published network")
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._device = device
        self._weights = {
            node.name: [torch.tensor(stored[name], device=device) for name in node.input if name in stored]
            for node in graph.node
        }

    def __call__(self, mels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give each clip the tokens that it gets alone. One with a near tie is run again, alone."""
        tokens = []
        for mel, values in zip(mels, self._encode(mels), strict=True):
            if not np.isfinite(values).all():
                raise UserError(f"the speech tokenizer gave values that are not finite on {self._device}")
            again = len(mels) > 1 and _margins(values).min() < _BATCH_TIE
            tokens.append(_quantize(self._encode([mel])[0] if again else values))
        return tokens

    def reproduces(self, mels: Sequence[np.ndarray], tokens: Sequence[np.ndarray]) -> bool:
        """Tell whether one batch of these clips gives all these tokens, apart from near ties."""
        return all(
            len(values) == len(wanted) and np.all((_quantize(values) == wanted) | (_margins(values) < _RUNTIME_TIE))
            for values, wanted in zip(self._encode(mels), tokens, strict=True)
        )

    @torch.inference_mode()
    def _encode(self, mels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute each clip's [tokens, 8] values, between -1 and 1. The matmuls see no padding."""
        frames = torch.tensor([mel.shape[1] for mel in mels])
        x = pad_sequence([torch.from_numpy(mel.T) for mel in mels], batch_first=True).mT.to(self._device)
        halves, real = (torch.arange(0, x.shape[2], stride) < frames[:, None] for stride in (2, _FRAMES_PER_TOKEN))
        with full_precision(self._device):
            x = self._halve(x, "/conv1") * halves[:, None].to(x)
            x = self._halve(x, "/conv2")
            layout = _Layout(real, self._device)
            x = layout.pack(x.mT)
            for block in self._blocks:
                x = x + self._attend(self._norm(x, f"{block}/attn_ln"), f"{block}/attn", layout)
                hidden = gelu(self._linear(self._norm(x, f"{block}/mlp_ln"), f"{block}/mlp/mlp.0"))
                x = x + self._linear(hidden, f"{block}/mlp/mlp.2")
            values = self._linear(x, "/quantizer/project_in").tanh() * 0.999
        return [part.numpy() for part in values.cpu().split(real.sum(1).tolist())]

    def _halve(self, x: torch.Tensor, name: str) -> torch.Tensor:
        kernel, bias = self._weights[f"{name}/Conv"]
        return gelu(conv1d(x, kernel, bias, stride=2, padding=1))

    def _attend(self, x: torch.Tensor, name: str, layout: "_Layout") -> torch.Tensor:
        query, key, value = (layout.pad(self._linear(x, f"{name}/{part}")) for part in ("query", "key", "value"))
        value, [kernel] = value * layout.real, self._weights[f"{name}/fsmn_block/Conv"]
        memory = value + conv1d(value.mT, kernel, padding=kernel.shape[2] // 2, groups=len(kernel)).mT
        query, key, value = (part.unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2) for part in (query, key, value))
        mixed = scaled_dot_product_attention(layout.rotate(query), layout.rotate(key), value, layout.visible)
        return self._linear(layout.pack(mixed.transpose(1, 2).flatten(2)), f"{name}/out") + layout.pack(memory)

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        [weight], bias = self._weights[f"{name}/MatMul"], self._weights.get(f"{name}/Add")
        return torch.addmm(bias[0], x, weight) if bias else x @ weight

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        [scale], [shift] = self._weights[f"{name}/Mul"], self._weights[f"{name}/Add_1"]
        return layer_norm(x, scale.shape, scale, shift)


class _Layout:
    """Moves between packed rows [tokens, channels] and padded ones [clips, positions, channels]."""

    def __init__(self, real: torch.Tensor, device: torch.device) -> None:
        self._rows = real.flatten().nonzero()[:, 0].to(device)
        self._sources = (real.flatten().cumsum(0) - 1).to(device)  # padding repeats its clip's last token
        self.real = real[:, :, None].to(device, torch.float32)
        self.visible = real.to(device)[:, None, None].repeat(1, 1, real.shape[1], 1)
        angles = torch.arange(real.shape[1])[:, None] * (1 / 10_000 ** (torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE))
        self._cos = angles.cos().repeat(1, 2).to(device)
        self._sin = torch.cat([-angles.sin(), angles.sin()], 1).to(device)

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1).index_select(0, self._rows)

    def pad(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._sources).unflatten(0, self.real.shape[:2])

    def rotate(self, heads: torch.Tensor) -> torch.Tensor:
        return heads * self._cos + heads.roll(_HEAD_SIZE // 2, -1) * self._sin


def _quantize(values: np.ndarray) -> np.ndarray:
    return ((values.round() + 1) @ 3 ** np.arange(values.shape[1])).astype(np.int32)


def _margins(values: np.ndarray) -> np.ndarray:
    """Measure how far each token is from becoming another."""
    return np.abs(np.abs(values) - 0.5).min(1)
