"""The causal HiFT vocoder: a source signal from the pitch, shaped by convolutions into a spectrum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

_PITCH_LOOKAHEAD = 3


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


class _Conv(nn.Conv1d):
    """A convolution padded on one side only: by default the left, by as much as keeps the length."""

    def __init__(self, *sizes: int, left: int | None = None, right: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)  # type: ignore[arg-type]
        self.sides = ((self.kernel_size[0] - 1) * self.dilation[0] - right if left is None else left, right)

    def forward(self, x: torch.Tensor, final: bool = True) -> torch.Tensor:
        """Convolve `x`. Unless it is `final`, its last steps stand in for the padding on the right."""
        return super().forward(functional.pad(x, (self.sides[0], self.sides[1] if final else 0)))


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
        """Predict each frame's pitch in Hz."""
        x = self.condnet[1:](self.condnet[0](mel.to(self.classifier.weight), final))
        return self.classifier(x.T)[:, 0].abs().float()


class Vocoder(nn.Module):
    """HiFT, with the keys of hift.pt. Only `spectrum` runs on the accelerator: NPUs lack float64, FFTs and complex
    numbers, which the rest needs."""

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.noise: torch.Tensor | None = None
        """[samples, harmonics], in place of the fixed table that the source is mixed with."""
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
        """Move to `device`, in place of `to`. The pitch stays on the CPU in float64: its errors add up in the phase."""
        for module in self.children():
            if module is self.f0_predictor:
                module.double()
            elif module is not self.m_source:
                module.to(device)
        return self.eval().requires_grad_(False)

    def forward(self, mel: torch.Tensor, final: bool = True, known: torch.Tensor | None = None) -> torch.Tensor:
        """Turn a log-mel [bins, frames] into a wave. Unless `final`, give only the samples that later frames cannot
        change, so those that are `known` from an earlier call come out the same by themselves."""
        mel = mel.cpu()
        return self.decode(mel, self.source(self.f0_predictor(mel, final)), final)

    def source(self, pitch: torch.Tensor) -> torch.Tensor:
        config, samples = self.config, self.config.frame_samples
        turns = (pitch[:, None] * torch.arange(1, config.nb_harmonics + 2) / config.sampling_rate) % 1
        # The published model was trained with this staircase of a phase, rounded in this order.
        sines = config.nsf_alpha * (turns.cumsum(0) * 2 * math.pi * samples).sin()
        voiced = (pitch > config.nsf_voiced_threshold)[:, None, None]
        shape = len(pitch), samples, config.nb_harmonics + 1
        if self.noise is None:
            noise = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))
        else:
            noise = self.noise[: len(pitch) * samples].view(shape)
        mixed = torch.where(voiced, sines[:, None] + config.nsf_sigma * noise, config.nsf_alpha / 3 * noise)
        return self.m_source["l_linear"](mixed).tanh().flatten()

    def decode(self, mel: torch.Tensor, source: torch.Tensor, final: bool = True) -> torch.Tensor:
        config, device = self.config, next(self.conv_pre.parameters()).device
        transform = config.n_fft, config.hop_len, config.n_fft, torch.hann_window(config.n_fft)
        excitation = torch.stft(source, *transform, return_complex=True)
        excitation = torch.cat([excitation.real, excitation.imag])
        if not final:
            mel = mel[:, :-_PITCH_LOOKAHEAD]
            excitation = excitation[:, : -config.conv_pre_look_right * math.prod(config.upsample_rates)]
        level, angle = self.spectrum(mel.to(device), excitation.to(device), final).float().cpu().chunk(2)
        wave = torch.istft(torch.polar(level.exp().clamp(max=100), angle.sin()), *transform)
        return (wave if final else wave[: -config.frame_samples]).clamp(-config.audio_limit, config.audio_limit)

    def spectrum(self, mel: torch.Tensor, excitation: torch.Tensor, final: bool = True) -> torch.Tensor:
        """Predict log-magnitudes stacked on angles. `excitation` is the source's STFT, real parts first."""
        x, count = self.conv_pre(mel, final), len(self.config.resblock_kernel_sizes)
        for stage, factor in enumerate(self.config.upsample_rates):
            x = self.ups[stage](functional.leaky_relu(x, self.config.lrelu_slope).repeat_interleave(factor, 1))
            if stage == len(self.ups) - 1:
                x = torch.cat([x[:, 1:2], x], 1)
            x = x + self.source_resblocks[stage](self.source_downs[stage](excitation))
            x = sum(self.resblocks[stage * count + index](x) for index in range(count)) / count
        return self.conv_post(functional.leaky_relu(x))
