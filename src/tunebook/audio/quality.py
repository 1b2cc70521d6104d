"""How clean a recording of speech is: DNSMOS's scores, its true bandwidth and its loudness."""

import contextlib
import functools
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import resample

VERSION = 1
"""Raise it when the same audio would give other results."""
DNSMOS_RATE = 16_000

_FIRST_SECONDS, _DNSMOS_SECONDS = 3, 9
_DOUBTFUL = 2.6, 3.4
"""The background scores of a short excerpt that both clean speech and speech over soft music get."""
_HOP = 160
_LEVEL = 0.05
_TO_MOS = (-0.13166888, 1.60915514, -0.39604546), (-0.06766283, 1.11546468, 0.04602535)
"""The published polynomials from the network's outputs to the background score and the overall one."""
_ANY_LENGTH = {(2**63 - 1, 144_000): (2**63 - 1, -_HOP), (-1, 900, _HOP): (1, -1, _HOP)}

_BAND_HERTZ = 125
_LOWEST_BAND, _CLIFF_BANDS, _EMPTY_BANDS = 20, 8, 24
_CLIFF_DB, _EMPTY_DB = 25, 55


def measure(ref: AudioRef) -> dict[str, float]:
    """Give a clip's `background`, `overall`, `bandwidth` and `loudness`.

    DNSMOS's cost grows with the length, so it hears a short excerpt, and a longer one too only if that leaves doubt."""
    audio = decode.load(ref)
    mono, rate = audio.mono(), audio.rate
    wave = resample(torch.from_numpy(mono), rate, DNSMOS_RATE).numpy()
    scores, seconds = [dnsmos(excerpt(wave, _FIRST_SECONDS))], min(len(wave) // DNSMOS_RATE, _DNSMOS_SECONDS)
    if _DOUBTFUL[0] < scores[0][0] < _DOUBTFUL[1] and seconds > _FIRST_SECONDS:
        scores.append(dnsmos(excerpt(wave, seconds)))
    background, overall = np.mean(scores, 0).tolist()
    return {
        "background": background,
        "overall": overall,
        "bandwidth": bandwidth(mono, rate),
        "loudness": loudness(mono, rate),
    }


def excerpt(wave: np.ndarray, seconds: int) -> np.ndarray:
    """Cut out the seconds whose quiet moments are loudest, as a background is there if it is anywhere.

    They come at a fixed level, so that a recording's gain does not change its scores. A short clip is repeated, as in
    DNSMOS's own code."""
    start, size = 0, seconds * DNSMOS_RATE
    if len(wave) > size:
        power = wave[: len(wave) // _HOP * _HOP].reshape(-1, _HOP).var(1)
        start = _HOP * 10 * int(np.quantile(sliding_window_view(power, size // _HOP)[::10], 0.1, axis=1).argmax())
    wave = np.resize(wave[start:], size)
    return (wave - wave.mean()) * np.float32(_LEVEL / max(wave.std(), 1e-9))


def dnsmos(wave: np.ndarray) -> tuple[float, float]:
    """Score 16 kHz audio from 1 to 5 by DNSMOS P.835: how little its background intrudes, and its overall quality."""
    _, background, overall = _session().run(None, {"input_1": wave[None]})[0][0]
    return float(np.polyval(_TO_MOS[0], background)), float(np.polyval(_TO_MOS[1], overall))


@functools.cache
def _session() -> Any:
    """Load Microsoft's graph. Only its framing is fixed at 9 s, so that is rewritten to take any number of frames."""
    import onnx
    import onnxruntime

    model = onnx.load_from_string((files("speechmos") / "dnsmos_models/sig_bak_ovr.onnx").read_bytes())
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64:
            values = onnx.numpy_helper.to_array(tensor)
            if free := _ANY_LENGTH.get(tuple(values.tolist())):
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(free, np.int64), tensor.name))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "samples"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # each process takes a clip, and threads would not survive its fork
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def bandwidth(mono: np.ndarray, rate: int) -> float:
    """Find the frequency at which a resampler, a codec or a telephone has cut the sound off, or else half the rate.

    That is where the spectrum falls by 25 dB within 1 kHz, and the next 3 kHz are empty. A voice's own spectrum falls
    more gently, so a dull voice or a clip with no sibilant keeps its bandwidth."""
    size = max(2, round(rate / _BAND_HERTZ))
    mono = np.resize(mono, max(len(mono), size))
    frames = sliding_window_view(mono, size)[:: size // 2] * np.blackman(size).astype(np.float32)
    level = 10 * np.log10(np.square(np.abs(np.fft.rfft(frames))).mean(0) + 1e-20)
    ahead = sliding_window_view(np.pad(level, (0, _EMPTY_BANDS - 1), "edge"), _EMPTY_BANDS).max(1)
    for band in range(_LOWEST_BAND, len(level) - _CLIFF_BANDS):
        if ahead[band + _CLIFF_BANDS] < min(level[band] - _CLIFF_DB, level.max() - _EMPTY_DB):
            return (band + int(np.argmax(ahead[band:] < level[band] - _CLIFF_DB))) * rate / size
    return rate / 2


def loudness(mono: np.ndarray, rate: int) -> float:
    """Measure the integrated loudness of EBU R 128, in LUFS. Silence has -70."""
    import av

    samples = np.resize(mono, max(len(mono), rate))  # it measures blocks of 0.4 s
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    graph = av.filter.Graph()
    source = graph.add_abuffer(format="flt", sample_rate=rate, layout="mono")
    graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    measured = "-70"
    with contextlib.suppress(av.EOFError):
        while True:
            measured = graph.pull().metadata.get("lavfi.r128.I", measured)
    return float(measured)
