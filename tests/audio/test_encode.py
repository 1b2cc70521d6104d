import io

import av
import numpy as np
import pytest

from tunebook.audio.encode import MEDIA_TYPES, Encoder, encode
from tunebook.report import Take

RATE = 24000
TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)


def read(data):
    with av.open(io.BytesIO(data)) as file:
        tags = {name.lower(): value for name, value in (file.metadata | file.streams[0].metadata).items()}
        resampler = av.AudioResampler("flt", rate=RATE)
        blocks = [block.to_ndarray()[0] for frame in file.decode() for block in resampler.resample(frame)]
    return np.concatenate(blocks), tags


@pytest.mark.parametrize("kind", MEDIA_TYPES)
def test_a_stream_comes_early_and_says_that_it_is_synthetic(kind):
    encoder = Encoder(kind, RATE)
    pieces = [*map(encoder.write, np.split(TONE, [RATE // 2, RATE // 2, RATE])), encoder.close()]
    assert len(pieces[0]) > len(b"".join(pieces)) / 8
    for data in b"".join(pieces), encode(TONE, RATE, kind):
        if kind == "pcm":
            assert np.frombuffer(data, "<i2") / 32767 == pytest.approx(TONE, abs=2e-5)
            continue
        wave, tags = read(data)
        assert tags["comment"].startswith("Synthetic speech") and tags["genre"] == "Synthetic speech"
        assert len(wave) / RATE == pytest.approx(2, abs=0.1)
        assert np.abs(np.fft.rfft(wave[:RATE])).argmax() == 440 and wave.std() == pytest.approx(TONE.std(), rel=0.1)


def test_a_recording_in_a_report_is_not_called_synthetic():
    assert b"ynthetic" not in Take.of_audio("real", TONE, 37000).mp3
    assert read(Take.of_audio("tuned", TONE, RATE, synthetic=True).mp3)[1]["genre"] == "Synthetic speech"
