import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tunebook.audio import features
from tunebook.audio.features import import_torchaudio


def noise(samples, offset=0.0):
    return torch.randn(samples, generator=torch.Generator().manual_seed(samples)) * 0.1 + offset


def assert_near(found, expected, tolerance):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.golden
def test_features_match_the_reference(golden):
    expected = load_file(golden / "golden/frontend.safetensors")
    samples, rate = soundfile.read(golden / "golden/clip.wav", dtype="float32", always_2d=True)
    wave_16k, wave_24k = (features.resample(torch.from_numpy(samples.mean(1)), rate, new) for new in (16000, 24000))
    assert_near(wave_16k, expected["wave_16k"].flatten(), 2e-5)
    assert_near(wave_24k, expected["wave_24k"].flatten(), 2e-5)
    assert_near(features.log_mel_24k(wave_24k), expected["mel_24k"], 2e-3)
    assert_near(features.whisper_log_mel(wave_16k), expected["whisper_mel"], 2e-3)
    assert_near(features.kaldi_fbank(wave_16k), expected["kaldi_fbank"], 1e-2)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(400, 20_000), st.sampled_from([0.0, 0.3]))
def test_kaldi_fbank_equals_torchaudios(samples, offset):
    wave = noise(samples, offset)
    expected = import_torchaudio().compliance.kaldi.fbank(wave[None], num_mel_bins=80, dither=0)
    assert_near(features.kaldi_fbank(wave), expected, 1e-2)


def test_whisper_log_mel_equals_that_of_transformers():
    from transformers import WhisperFeatureExtractor

    wave = noise(16_123)
    expected = WhisperFeatureExtractor(feature_size=128)(wave.numpy(), sampling_rate=16000, padding="longest")
    assert_near(features.whisper_log_mel(wave), torch.tensor(expected.input_features[0]), 2e-3)


@pytest.mark.parametrize("extra", [0, 1, 479, 480, 959])
def test_mel_has_a_frame_for_each_480_samples(extra):
    assert features.log_mel_24k(noise(9600 + extra)).shape == (20 + extra // 480, 80)


@pytest.mark.parametrize("rate", [8000, 11_025, 15_999, 44_100, 44_101, 192_001])
def test_resampling_follows_the_windowed_sinc_formula_at_any_rate(rate):
    wave, cutoff = noise(1501), 0.99 * min(rate, 16000)
    tau = cutoff * (np.arange(len(wave)) / rate - np.arange(-(-len(wave) * 16000 // rate))[:, None] / 16000)
    weights = np.where(np.abs(tau) < 6, np.sinc(tau) * np.cos(np.pi * tau / 12) ** 2, 0) * cutoff / rate
    assert_near(features.resample(wave, rate, 16000), torch.from_numpy(weights @ wave.numpy()).float(), 2e-5)


@pytest.mark.slow
def test_torchaudio_imports_when_its_extension_cannot_load():
    script = """
import torch
def refuse(path): raise OSError("libc10_cuda.so: cannot open shared object file")
torch.ops.load_library = refuse
from tunebook.audio.features import import_torchaudio
assert import_torchaudio().functional.resample(torch.ones(100), 2, 3).shape == (150,)
import torchaudio
assert torchaudio is import_torchaudio()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
