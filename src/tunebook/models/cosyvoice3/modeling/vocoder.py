"""The causal HiFT vocoder: a source signal from the pitch, shaped by convolutions into a spectrum."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

_PITCH_LOOKAHEAD, _PITCH_HISTORY = 3, 8
_FRAME_MULTIPLE = 32
"""An accelerator plans each convolution anew for each length, so its inputs are padded to a multiple of this."""


@dataclass(frozen=True, kw_only=True)
class VocoderConfig:
    """The vocoder's sizes. The names are those of cosyvoice3.yaml, and the defaults the published ones."""

    in_channels: int = 80
    base_channels: int = 512
    cond_channels: int = 512
    nb_harmonics: int = 8
    sampling_rate: int = 24000
    nsf_alpha: float = 0.1
    nsf_sigma: float = 0.003
    nsf_voiced_threshold: float = 10
    upsample_rates: tuple[int, ...] = (8, 5, 3)
    upsample_kernel_sizes: tuple[int, ...] = (16, 11, 7)
    n_fft: int = 16
    hop_len: int = 4
    resblock_kernel_sizes: tuple[int, ...] = (3, 7, 11)
    resblock_dilation_sizes: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    source_resblock_kernel_sizes: tuple[int, ...] = (7, 7, 11)
    source_resblock_dilation_sizes: tuple[tuple[int, ...], ...] = ((1, 3, 5),) * 3
    lrelu_slope: float = 0.1
    audio_limit: float = 0.99
    conv_pre_look_right: int = 4

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsample_rates) * self.hop_len

    @property
    def history(self) -> int:
        """Bound the number of earlier frames that a sample depends on, given the source."""

        def reach(kernel: int, dilations: Sequence[int]) -> int:
            return (kernel - 1) * (sum(dilations) + len(dilations))

        blocks = max(map(reach, self.resblock_kernel_sizes, self.resblock_dilation_sizes))
        sources = map(reach, self.source_resblock_kernel_sizes, self.source_resblock_dilation_sizes)
        stages = zip(self.upsample_kernel_sizes, sources, itertools.accumulate(self.upsample_rates, mul), strict=False)
        # One more frame covers the transforms and the last convolution.
        return 1 + math.ceil(sum((max(kernel, source + 1) + blocks) / rate for kernel, source, rate in stages))


class _Conv(nn.Conv1d):
    """A convolution padded on one side only: by default the left, by as much as keeps the length."""

    def __init__(self, *sizes: int, left: int | None = None, right: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)  # type: ignore[arg-type]
        self.sides = ((self.kernel_size[0] - 1) * self.dilation[0] - right if left is None else left, right)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(functional.pad(x, self.sides))


class _Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        alpha = self.alpha[:, None]
        return torch.addcdiv(x, (alpha * x).sin_().square_(), alpha + 1e-9)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, kernel: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.convs1 = nn.ModuleList(weight_norm(_Conv(channels, channels, kernel, dilation=d)) for d in dilations)
        self.convs2 = nn.ModuleList(weight_norm(_Conv(channels, channels, kernel)) for _ in dilations)
        self.activations1 = nn.ModuleList(_Snake(channels) for _ in dilations)
        self.activations2 = nn.ModuleList(_Snake(channels) for _ in dilations)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layers in zip(self.activations1, self.convs1, self.activations2, self.convs2, strict=True):
            snake1, conv1, snake2, conv2 = layers
            x = x + conv2(snake2(conv1(snake1(x))))
        return x


class _Pitch(nn.Module):
    def __init__(self, bins: int, width: int) -> None:
        super().__init__()
        convs = [_Conv(bins, width, _PITCH_LOOKAHEAD + 1, right=_PITCH_LOOKAHEAD)]
        convs += [_Conv(width, width, 3) for _ in range(4)]
        self.condnet = nn.Sequential(*(layer for conv in convs for layer in (weight_norm(conv), nn.ELU())))
        self.classifier = nn.Linear(width, 1)

    def forward(self, mel: torch.Tensor, final: bool = True) -> torch.Tensor:
        """Predict each frame's pitch in Hz. Unless `final`, the last few frames are only looked at."""
        count, mel = mel.shape[1] - (0 if final else _PITCH_LOOKAHEAD), mel.to(self.classifier.weight)
        x = self.condnet(functional.pad(mel, (0, _padding(mel))))
        return self.classifier(x.T)[:count, 0].abs().float()


class Vocoder(nn.Module):
    """HiFT, with the keys of hift.pt. An NPU runs only `spectrum`: it lacks float64, FFTs and complex numbers, which
    the rest needs."""

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.noise: torch.Tensor | None = None
        """[samples, harmonics], in place of the fixed table that the source is mixed with."""
        self._table = torch.zeros(0, device="cpu")
        width, bins, ahead = config.base_channels, config.n_fft + 2, config.conv_pre_look_right
        self.f0_predictor = _Pitch(config.in_channels, config.cond_channels)
        self.m_source = nn.ModuleDict({"l_linear": nn.Linear(config.nb_harmonics + 1, 1)})
        self.conv_pre = weight_norm(_Conv(config.in_channels, width, ahead + 1, right=ahead))
        self.ups, self.source_downs = nn.ModuleList(), nn.ModuleList()
        self.source_resblocks, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for stage, kernel in enumerate(config.upsample_kernel_sizes):
            self.ups.append(weight_norm(_Conv(width, width // 2, kernel)))
            width, stride = width // 2, math.prod(config.upsample_rates[stage + 1 :])
            self.source_downs.append(
                _Conv(bins, width, 2 * stride if stride > 1 else 1, left=stride - 1, stride=stride)
            )
            source = config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage]
            self.source_resblocks.append(_ResidualBlock(width, *source))
            for sizes in zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True):
                self.resblocks.append(_ResidualBlock(width, *sizes))
        self.conv_post = weight_norm(_Conv(width, bins, 7))

    def place(self, device: torch.device) -> "Vocoder":
        """Move to `device`, in place of `to`. The pitch is in float64, as its errors add up in the phase."""
        for module in self.children():
            if device.type == "cuda" or module not in (self.f0_predictor, self.m_source):
                module.to(device)
        self.f0_predictor.double()
        return self.eval().requires_grad_(False)

    def forward(
        self,
        mel: torch.Tensor,
        final: bool = True,
        known: torch.Tensor | None = None,
        pitches: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Turn a log-mel [bins, frames] into a wave on the host. Unless `final`, give only the samples that later
        frames cannot change. A stream passes the mel so far, its last result as `known`, and one list for the `pitches`
        of its pieces. Only the new frames and their short history are then computed."""
        known, pitches = torch.zeros(0) if known is None else known, [] if pitches is None else pitches
        samples, done = self.config.frame_samples, sum(map(len, pitches))
        if not final and mel.shape[1] <= _PITCH_LOOKAHEAD + self.config.conv_pre_look_right + 1:
            return known
        start = max(0, done - _PITCH_HISTORY)
        pitches.append(self.f0_predictor(mel[:, start:], final)[done - start :].cpu())
        start = max(0, len(known) // samples - self.config.history)
        wave = self.decode(mel[:, start:], self.source(torch.cat(pitches), start), final).cpu()
        return torch.cat([known, wave[len(known) - start * samples :]])

    def source(self, pitch: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Make the source signal from frame `start` on. The phases are summed on the host: there are only a few for
        each frame, and another device's rounding would shift them."""
        config, samples, pitch = self.config, self.config.frame_samples, pitch.cpu()
        mix, device = self.m_source["l_linear"], next(self.m_source.parameters()).device
        turns = (pitch[:, None] * torch.arange(1, config.nb_harmonics + 2) / config.sampling_rate) % 1
        # The published model was trained with this staircase of a phase, rounded in this order.
        sines = (config.nsf_alpha * (turns.cumsum(0) * 2 * math.pi * samples).sin())[start:, None].to(device)
        voiced = (pitch > config.nsf_voiced_threshold)[start:, None, None].to(device)
        if self.noise is None and len(self._table) < len(pitch) * samples:  # a longer table starts as the shorter did
            shape = 2 * len(pitch) * samples, config.nb_harmonics + 1
            self._table = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32)).to(device)
        table = self._table if self.noise is None else self.noise
        noise = table[start * samples : len(pitch) * samples].to(device).unflatten(0, (-1, samples))
        return mix(torch.where(voiced, sines + config.nsf_sigma * noise, config.nsf_alpha / 3 * noise)).tanh().flatten()

    def decode(self, mel: torch.Tensor, source: torch.Tensor, final: bool = True) -> torch.Tensor:
        config, device = self.config, next(self.conv_pre.parameters()).device
        source, rate = source.to(next(self.m_source.parameters()).device), math.prod(config.upsample_rates)
        transform = config.n_fft, config.hop_len, config.n_fft, torch.hann_window(config.n_fft, device=source.device)
        excitation = torch.stft(source, *transform, return_complex=True)
        excitation, mel = torch.cat([excitation.real, excitation.imag]).to(device), mel.to(device)
        count = mel.shape[1] - (0 if final else _PITCH_LOOKAHEAD + config.conv_pre_look_right)
        # Zeros on the right are what the first convolution pads with, and the later ones are causal.
        mel = functional.pad(mel, (0, _padding(mel)))
        excitation = functional.pad(excitation, (0, rate * mel.shape[1] + 1 - excitation.shape[1]))
        level, angle = self.spectrum(mel, excitation)[:, : rate * count + 1].float().to(source.device).chunk(2)
        wave = torch.istft(torch.polar(level.exp().clamp(max=100), angle.sin()), *transform)
        return (wave if final else wave[: -config.frame_samples]).clamp(-config.audio_limit, config.audio_limit)

    def spectrum(self, mel: torch.Tensor, excitation: torch.Tensor) -> torch.Tensor:
        """Predict log-magnitudes stacked on angles. `excitation` is the source's STFT, real parts first."""
        x, count = self.conv_pre(mel), len(self.config.resblock_kernel_sizes)
        for stage, factor in enumerate(self.config.upsample_rates):
            x = self.ups[stage](functional.leaky_relu(x, self.config.lrelu_slope).repeat_interleave(factor, 1))
            if stage == len(self.ups) - 1:
                x = torch.cat([x[:, 1:2], x], 1)
            x = x + self.source_resblocks[stage](self.source_downs[stage](excitation))
            x = sum(self.resblocks[stage * count + index](x) for index in range(count)) / count
        return self.conv_post(functional.leaky_relu(x))


def _padding(mel: torch.Tensor) -> int:
    return 0 if mel.is_cpu else -mel.shape[1] % _FRAME_MULTIPLE
