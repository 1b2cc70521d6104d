import numpy as np
import pytest

from tunebook.audio.pitch import pitch_spread, track_pitch

RATE = 24_000


def buzz(hertz):
    """A voice-like sound with the pitch given for each sample."""
    phase = 2 * np.pi * np.cumsum(hertz) / RATE
    return sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)).astype(np.float32) / 4


@pytest.mark.parametrize("hertz", [75, 120, 220, 410])
def test_a_steady_voice_has_its_pitch_and_no_spread(hertz):
    wave = buzz(np.full(RATE, hertz))
    assert track_pitch(wave, RATE) == pytest.approx(hertz, rel=0.01)
    assert pitch_spread(wave, RATE) < 0.15


def test_an_even_glide_over_an_octave_has_quartiles_six_semitones_apart_whatever_the_pauses():
    wave = np.pad(buzz(110 * 2 ** np.linspace(0, 1, 3 * RATE)), RATE)
    assert pitch_spread(wave, RATE) == pytest.approx(6 / 1.349, rel=0.05)


@pytest.mark.parametrize("wave", [np.zeros(RATE), np.ones(10), np.random.default_rng(0).normal(size=RATE)])
def test_a_sound_with_no_voice_has_no_spread(wave):
    assert pitch_spread(wave, RATE) is None
