"""How much the pitch of speech moves."""

import numpy as np
from scipy import fft

_LOWEST_HZ, _HIGHEST_HZ, _HOP_SECONDS = 60, 500, 0.02
_LEAST_PERIODICITY, _LEAST_POWER, _OCTAVE_COST = 0.6, 0.01, 0.02
_FEWEST_FRAMES = 5
_NORMAL_IQR = 1.349


def pitch_spread(wave: np.ndarray, rate: int) -> float | None:
    """Estimate the pitch's standard deviation in semitones, or None for speech with hardly any voiced part.

    It is taken from the quartiles, so that a few frames in the wrong octave do not count."""
    if len(pitches := track_pitch(wave, rate)) < _FEWEST_FRAMES:
        return None
    low, high = np.quantile(12 * np.log2(pitches), [0.25, 0.75])
    return float(high - low) / _NORMAL_IQR


def track_pitch(wave: np.ndarray, rate: int) -> np.ndarray:
    """List the pitch of each voiced frame in Hz, by autocorrelation (Boersma, 1993)."""
    lags = np.arange(rate // _HIGHEST_HZ, rate // _LOWEST_HZ)
    if len(wave) < (size := 3 * rate // _LOWEST_HZ):
        return np.zeros(0)
    frames, window = (
        np.lib.stride_tricks.sliding_window_view(wave, size)[:: round(_HOP_SECONDS * rate)],
        np.hanning(size),
    )
    own, of_window = (
        fft.irfft(np.abs(fft.rfft(x, 2 * size)) ** 2)
        for x in ((frames - frames.mean(1, keepdims=True)) * window, window)
    )
    own = own[own[:, 0] > _LEAST_POWER * own[:, 0].max()]
    periodicity = own[:, lags] / own[:, :1] / (of_window[lags] / of_window[0])
    best = (periodicity - _OCTAVE_COST * np.log2(lags)).argmax(1)  # twice the period fits about as well
    return rate / lags[best[periodicity.max(1) > _LEAST_PERIODICITY]]
