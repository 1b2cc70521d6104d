"""Resampling and spectral features of one mono signal, on the CPU: some accelerators have no Fourier transform."""

import functools
import math
from typing import Any

import numpy as np
import torch

from tunebook.audio.torchaudio_compat import import_torchaudio

WHISPER_RATE = 16_000
WHISPER_SECONDS = 30
"""The most that Whisper hears at once."""
MEL_RATE = 24_000
MEL_HOP = 480
MEL_WINDOW = 1920
_LARGEST_KERNEL = 2_000_000


def resample(wave: torch.Tensor, rate: int, new_rate: int) -> torch.Tensor:
    """torchaudio's windowed sinc. Speech tokenizers were trained behind it, and another filter changes their tokens."""
    if rate == new_rate:
        return wave
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > _LARGEST_KERNEL:
        return _resample_without_table(wave, rate, new_rate)
    return _resampler(rate, new_rate)(wave)


def whisper_log_mel(wave: torch.Tensor, bins: int = 128) -> torch.Tensor:
    """[bins, samples // 160] of a 16 kHz signal, which is not padded to 30 s."""
    power = _power(_frames(wave, size=400, hop=160, padding=200)[:-1])
    level = (_slaney(bins, WHISPER_RATE, 400) @ power.T).clamp_(min=1e-10).log10_()
    return level.clamp_(min=level.max().item() - 8).add_(4).div_(4)


def kaldi_fbank(wave: torch.Tensor) -> torch.Tensor:
    """[frames, 80] of a 16 kHz signal of at least 400 samples, with no dither.

    It equals torchaudio's `fbank`, which is several times slower as it builds its filters anew for every call.
    """
    window, filters = _kaldi_tables()
    # Pre-emphasis commutes with framing: only a frame's first sample differs, and there the window is 0.
    emphasized = torch.cat([wave[:1], torch.add(wave[1:], wave[:-1], alpha=-0.97)])
    offsets = wave.unfold(0, 400, 160).mean(1, keepdim=True)
    frames = wave.new_zeros(len(offsets), 512)
    torch.sub(emphasized.unfold(0, 400, 160), offsets, alpha=0.03, out=frames[:, :400]).mul_(window)
    return (_power(frames)[:, :-1] @ filters).clamp_(min=torch.finfo(torch.float32).eps).log_()


def log_mel_24k(wave: torch.Tensor) -> torch.Tensor:
    """[samples // 480, 80] of a 24 kHz signal, as vocoders of the HiFi-GAN family take it."""
    power = _power(_frames(wave, MEL_WINDOW, MEL_HOP, padding=(MEL_WINDOW - MEL_HOP) // 2))
    return (power.add_(1e-9).sqrt_() @ mel_filters_24k().T).clamp_(min=1e-5).log_()


def mel_filters_24k() -> torch.Tensor:
    """[80, frequencies]"""
    return _slaney(80, MEL_RATE, MEL_WINDOW)


def _frames(wave: torch.Tensor, size: int, hop: int, padding: int) -> torch.Tensor:
    padded = torch.from_numpy(np.pad(wave.numpy(), padding, mode="reflect"))
    return padded.unfold(0, size, hop) * _hann(size)


def _power(frames: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.abs(torch.fft.rfft(frames).numpy())).square_()  # numpy's abs is vectorised


_hann = functools.cache(torch.hann_window)


@functools.cache
def _kaldi_tables() -> tuple[torch.Tensor, torch.Tensor]:
    filters, _ = import_torchaudio().compliance.kaldi.get_mel_banks(80, 512, WHISPER_RATE, 20, 0, 100, -500, 1)
    return torch.hann_window(400, periodic=False).pow(0.85), filters.T.contiguous()


@functools.cache
def _slaney(bins: int, rate: int, size: int) -> torch.Tensor:
    make = import_torchaudio().functional.melscale_fbanks
    return make(size // 2 + 1, 0, rate / 2, bins, rate, norm="slaney", mel_scale="slaney").T.contiguous()


@functools.lru_cache(maxsize=16)
def _resampler(rate: int, new_rate: int) -> Any:
    return import_torchaudio().transforms.Resample(rate, new_rate)


def _resample_without_table(wave: torch.Tensor, rate: int, new_rate: int) -> torch.Tensor:
    """The same filter for rates with no large common divisor, such as 44,101 Hz, where its table takes gigabytes."""
    scale = 0.99 * min(rate, new_rate) / rate
    reach = math.ceil(6 / scale)
    padded = torch.nn.functional.pad(wave, (reach, reach + 1))
    taps = torch.arange(-reach, reach + 1)
    parts = []
    for outputs in torch.arange(-(-len(wave) * new_rate // rate)).split(8192):
        whole, fraction = outputs * rate // new_rate, outputs * rate % new_rate / new_rate
        distance = ((taps - fraction[:, None]) * scale).clamp_(-6, 6)
        weights = distance.sinc() * (distance * (math.pi / 12)).cos().square() * scale
        parts.append((padded[whole[:, None] + taps + reach] * weights).sum(1))
    return torch.cat(parts)
