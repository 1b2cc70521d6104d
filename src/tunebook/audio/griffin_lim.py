"""A wave from a 24 kHz log-mel with no trained vocoder: intelligible, if a little metallic. It runs on the CPU."""

import numpy as np
import torch
from torch.nn import functional

from tunebook.audio.features import MEL_HOP, MEL_WINDOW, mel_filters_24k

_OVERLAP = MEL_WINDOW // MEL_HOP
_EDGE = (MEL_WINDOW - MEL_HOP) // 2
_HELD_BACK = 2 * _OVERLAP
_ITERATIONS = 64
_MOMENTUM = 0.9
_LOUDEST = 10.0
"""A log-mel value far above any signal's in [-1, 1]; an untrained network's output can overflow without it."""


def griffin_lim(
    mel: torch.Tensor, final: bool = True, known: torch.Tensor | None = None, seed: int = 0
) -> torch.Tensor:
    """Make `MEL_HOP` samples for each frame of `mel` [80, frames], which is `log_mel_24k` transposed.

    To stream, pass the mel so far with `final` off, which holds the unsettled end back, and the earlier result as
    `known`. The new result starts with exactly those samples, and continues their phase.
    """
    known = torch.zeros(0) if known is None else known
    settled = max(0, len(known) // MEL_HOP - _OVERLAP)
    wanted = mel.float().cpu().T[settled:].clamp(max=_LOUDEST).exp()
    wave = _estimate_phase(wanted, known[settled * MEL_HOP :], np.random.default_rng(seed)).clamp(-0.99, 0.99)
    wave = torch.cat([known[: settled * MEL_HOP], wave])
    return wave if final else wave[: max(len(known), len(wave) - _HELD_BACK * MEL_HOP)]


def _estimate_phase(wanted: torch.Tensor, start: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Run fast Griffin-Lim (Perraudin et al., 2013).

    A mel leaves the fine structure of the spectrum open, so each round rescales
    the signal's own magnitudes to the wanted bands, and does not impose one smooth guess.
    """
    filters = mel_filters_24k()
    spread = filters / filters.sum(0).clamp(min=1e-12)  # shares the bands' gains out over their bins
    window = torch.hann_window(MEL_WINDOW)
    weight = _overlap_add(window.square().expand(len(wanted), -1)).clamp(min=1e-3)

    def signal(spectrum: torch.Tensor) -> torch.Tensor:
        wave = _overlap_add(torch.fft.irfft(spectrum) * window) / weight
        wave[_EDGE : _EDGE + len(start)] = start
        return wave

    def match_mel(spectrum: torch.Tensor) -> torch.Tensor:
        magnitude = torch.from_numpy(np.abs(spectrum.numpy()))  # numpy's abs is vectorised
        return spectrum * ((wanted / (magnitude @ filters.T).clamp(min=1e-9)) @ spread)

    angles = torch.from_numpy(rng.random((len(wanted), filters.shape[1]), np.float32)) * (2 * np.pi)
    spectrum = previous = match_mel(torch.polar(torch.ones_like(angles), angles))
    for _ in range(_ITERATIONS):
        current = torch.fft.rfft(signal(spectrum).unfold(0, MEL_WINDOW, MEL_HOP) * window)
        spectrum, previous = match_mel(current + _MOMENTUM * (current - previous)), current
    return signal(spectrum)[_EDGE:-_EDGE]


def _overlap_add(frames: torch.Tensor) -> torch.Tensor:
    parts = frames.reshape(len(frames), _OVERLAP, MEL_HOP).unbind(1)
    return torch.stack([functional.pad(p, (0, 0, i, _OVERLAP - 1 - i)) for i, p in enumerate(parts)]).sum(0).flatten()
