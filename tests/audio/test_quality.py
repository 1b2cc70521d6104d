from importlib.resources import files

import numpy as np
import onnxruntime
import pytest
import soundfile
from scipy.signal import resample_poly

from tunebook.audio.clip import AudioRef
from tunebook.audio.quality import bandwidth, dnsmos, loudness, measure


@pytest.fixture
def speech(prompts_en):
    return soundfile.read(prompts_en / "audio/demo-congrats.flac", dtype="float32")[0]


def test_the_rewritten_graph_scores_nine_seconds_as_the_published_one(speech):
    wave, options = speech[:144_160], onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    published = onnxruntime.InferenceSession(str(files("speechmos") / "dnsmos_models/sig_bak_ovr.onnx"), options)
    _, background, overall = published.run(None, {"input_1": wave[None]})[0][0]
    expected = (
        -0.13166888 * background**2 + 1.60915514 * background - 0.39604546,
        -0.06766283 * overall**2 + 1.11546468 * overall + 0.04602535,
    )
    assert dnsmos(wave) == pytest.approx(expected, abs=1e-4)


def test_noise_is_found_in_any_part_of_a_long_clip_and_at_any_gain(speech, tmp_path):
    def measured(wave):
        soundfile.write(tmp_path / f"{wave.std()}.wav", wave, 16000, "FLOAT")
        return measure(AudioRef(str(tmp_path / f"{wave.std()}.wav")))

    noisy = speech[: 20 * 16000].copy()
    noisy[15 * 16000 : 19 * 16000] += np.random.default_rng(0).normal(0, speech.std() / 3, 4 * 16000)
    loud, soft = measured(noisy), measured(noisy / 100)
    assert loud["background"] < 2.6 < 3.3 < measured(speech[: 20 * 16000])["background"]
    assert soft == pytest.approx(loud | {"loudness": loud["loudness"] - 40}, abs=0.1)


@pytest.mark.parametrize(("through", "stored"), [(8000, 16000), (8000, 48000), (16000, 44100), (16000, 16000)])
def test_the_bandwidth_is_that_of_the_lowest_rate_that_the_sound_has_been_through(speech, through, stored):
    wave = resample_poly(speech[:80_000], through, 16000, window=("kaiser", 9))
    wave = resample_poly(wave, stored, through, window=("kaiser", 9))
    assert 0.95 < bandwidth(np.round(wave * 2**15) / 2**15, stored) / (through / 2) < 1.3  # the filter has a slope


@pytest.mark.parametrize("rate", [16000, 22050, 48000])
def test_a_full_scale_tone_has_the_loudness_that_the_standard_gives(rate):
    tone = np.sin(2 * np.pi * 997 * np.arange(2 * rate) / rate).astype(np.float32)
    assert [loudness(gain * tone, rate) for gain in (1, 0.1, 0)] == pytest.approx([-3.01, -23.01, -70], abs=0.1)


@pytest.mark.parametrize(("samples", "rate"), [(np.zeros(1600), 16000), (np.ones(100) / 2, 1000)])
def test_silence_and_odd_rates_have_finite_measures(samples, rate, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples, rate)
    assert np.isfinite(list(measure(AudioRef(str(tmp_path / "a.wav"))).values())).all()
