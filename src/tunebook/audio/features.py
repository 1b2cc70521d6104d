"""Resampling and spectral features of one mono signal, on the CPU: some accelerators have no Fourier transform."""

import functools
import importlib
import math
import sys
import types
from typing import Any

import numpy as np
import torch

WHISPER_RATE = 16_000
WHISPER_SECONDS = 30
"""The most that Whisper hears at once."""
MEL_RATE = 24_000
MEL_HOP = 480
MEL_WINDOW = 1920
_LARGEST_KERNEL = 2_000_000


def import_torchaudio() -> Any:
    """Import torchaudio, without its compiled extension if that cannot load. Do not use it to read files.

    Its wheel links to CUDA, so it fails to import beside a CPU-only torch, which Ascend hosts have too. The resampler
    and the filterbanks are pure torch, and need none of the compiled code.
    """
    try:
        return importlib.import_module("torchaudio")
    except (OSError, RuntimeError):  # a missing library, or another CUDA version than torch's
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchaudio"]:
            del sys.modules[name]
    extension = types.ModuleType("torchaudio._extension")
    vars(extension).update(_IS_TORCHAUDIO_EXT_AVAILABLE=False, fail_if_no_align=lambda function: function)
    sys.modules[extension.__name__] = extension
    return importlib.import_module("torchaudio")


def resample(wave: torch.Tensor, rate: int, new_rate: int) -> torch.Tensor:
    """Resample with torchaudio's windowed sinc. Speech tokenizers were trained on it; another changes their tokens."""
    if rate == new_rate:
        return wave
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > _LARGEST_KERNEL:
        return _resample_without_table(wave, rate, new_rate)
    return _resampler(rate, new_rate)(wave)


def whisper_log_mel(wave: torch.Tensor) -> torch.Tensor:
    """Compute Whisper's log-mel [128, samples // 160] of a 16 kHz signal, which is not padded to 30 s."""
    power = _power_spectrum(_windowed_frames(wave, size=400, hop=160, padding=200)[:-1])
    level = (_slaney_filters(128, WHISPER_RATE, 400) @ power.T).clamp_(min=1e-10).log10_()
    return level.clamp_(min=level.max().item() - 8).add_(4).div_(4)


def kaldi_fbank(wave: torch.Tensor) -> torch.Tensor:
    """Compute Kaldi's filterbank [frames, 80] of a 16 kHz signal of at least 400 samples, with no dither.

    It equals torchaudio's `fbank`, which is several times slower as it builds its filters anew for every call.
    """
    window, filters = _kaldi_tables()
    # Pre-emphasis commutes with framing: only a frame's first sample differs, and there the window is 0.
    emphasized = torch.cat([wave[:1], torch.add(wave[1:], wave[:-1], alpha=-0.97)])
    offsets = wave.unfold(0, 400, 160).mean(1, keepdim=True)
    frames = wave.new_zeros(len(offsets), 512)
    torch.sub(emphasized.unfold(0, 400, 160), offsets, alpha=0.03, out=frames[:, :400]).mul_(window)
    return (_power_spectrum(frames)[:, :-1] @ filters).clamp_(min=torch.finfo(torch.float32).eps).log_()


def log_mel_24k(wave: torch.Tensor) -> torch.Tensor:
    """Compute the log-mel [samples // 480, 80] of a 24 kHz signal, as vocoders of the HiFi-GAN family take it."""
    power = _power_spectrum(_windowed_frames(wave, MEL_WINDOW, MEL_HOP, padding=(MEL_WINDOW - MEL_HOP) // 2))
    return (power.add_(1e-9).sqrt_() @ mel_filters_24k().T).clamp_(min=1e-5).log_()


def mel_filters_24k() -> torch.Tensor:
    """Return the filters of `log_mel_24k`, as [80, frequencies]."""
    return _slaney_filters(80, MEL_RATE, MEL_WINDOW)


def _windowed_frames(wave: torch.Tensor, size: int, hop: int, padding: int) -> torch.Tensor:
    padded = torch.from_numpy(np.pad(wave.numpy(), padding, mode="reflect"))
    return padded.unfold(0, size, hop) * _hann(size)


def _power_spectrum(frames: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.abs(torch.fft.rfft(frames).numpy())).square_()  # numpy's abs is vectorised


_hann = functools.cache(torch.hann_window)


@functools.cache
def _kaldi_tables() -> tuple[torch.Tensor, torch.Tensor]:
    filters, _ = import_torchaudio().compliance.kaldi.get_mel_banks(80, 512, WHISPER_RATE, 20, 0, 100, -500, 1)
    return torch.hann_window(400, periodic=False).pow(0.85), filters.T.contiguous()


@functools.cache
def _slaney_filters(bins: int, rate: int, size: int) -> torch.Tensor:
    make = import_torchaudio().functional.melscale_fbanks
    return make(size // 2 + 1, 0, rate / 2, bins, rate, norm="slaney", mel_scale="slaney").T.contiguous()


@functools.lru_cache(maxsize=16)
def _resampler(rate: int, new_rate: int) -> Any:
    return import_torchaudio().transforms.Resample(rate, new_rate)


def _resample_without_table(wave: torch.Tensor, rate: int, new_rate: int) -> torch.Tensor:
    """Apply torchaudio's filter at rates such as 44,101 Hz, for which its table would take gigabytes."""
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
