"""Three open synthesisers, each giving its speech with the length of every phone: eSpeak NG, Piper and Flite."""

import ctypes
import functools
import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download

from scripts.small_model.phones import PAUSE, Phone, read_ipa, respell

_PIPER_HOP = 256
# From eSpeak NG's speak_lib.h.
_SYNCHRONOUS, _IPA_EVENTS, _UTF8, _IPA, _PHONEME_EVENT, _RATE, _PITCH = 2, 3, 1, 2, 7, 1, 3


class Reading(NamedTuple):
    wave: np.ndarray
    rate: int
    phones: list[Phone]


class _Event(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("type", "message", "position", "length", "milliseconds", "sample")),
        ("user_data", ctypes.c_void_p),
        ("name", ctypes.c_char * 8),
    ]


_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event))


@functools.cache
def _espeak() -> tuple[Any, int]:
    """Open the library, as the command does not tell when each phone starts. Return it and its sample rate."""
    library = ctypes.CDLL("libespeak-ng.so.1")
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    return library, library.espeak_Initialize(_SYNCHRONOUS, 0, None, _IPA_EVENTS)


@functools.lru_cache(1)
def _select(voice: str) -> None:
    if _espeak()[0].espeak_SetVoiceByName(voice.encode()):
        raise SystemExit(f"eSpeak NG has no voice {voice}")


def to_ipa(text: str, voice: str = "en-us") -> str:
    """Write a text in IPA, keeping its punctuation."""
    _select(voice)

    def clause(match: re.Match[str]) -> str:
        pointer = ctypes.c_char_p(match[0].encode())
        return _espeak()[0].espeak_TextToPhonemes(ctypes.byref(pointer), _UTF8, _IPA).decode().strip()

    return re.sub(r"[^ ,.!?][^,.!?]*", clause, text)


def spell(text: str) -> list[Phone]:
    """List the American phones of a text, after an opening pause."""
    return [Phone(PAUSE), *(phone for phone, _ in read_ipa(to_ipa(text)))]


def espeak(text: str, voice: str, slowness: float = 1.0, pitch: int = 50) -> Reading:
    library, rate = _espeak()
    pieces, starts = [], [(0.0, "")]

    @_Callback
    def collect(samples: Any, count: int, events: Any) -> int:
        pieces.append(np.ctypeslib.as_array(samples, [count]) / 32768 if count > 0 else np.zeros(0))
        for event in itertools.takewhile(lambda event: event.type, map(events.__getitem__, itertools.count())):
            if event.type == _PHONEME_EVENT:
                starts.append((event.milliseconds / 1000, event.name.decode(errors="ignore")))
        return 0

    _select(voice)
    library.espeak_SetSynthCallback(collect)
    library.espeak_SetParameter(_RATE, round(160 / slowness), 0)
    library.espeak_SetParameter(_PITCH, pitch, 0)
    library.espeak_Synth(data := text.encode(), ctypes.c_size_t(len(data) + 1), 0, 1, 0, _UTF8, None, None)
    wave, phones = np.concatenate(pieces), []
    for (start, ipa), (end, _) in itertools.pairwise([*starts, (len(wave) / rate, "")]):
        found = [phone for phone, _ in read_ipa(ipa)] or [Phone(PAUSE)]
        phones += [phone._replace(seconds=max(0.0, end - start) / len(found)) for phone in found]
    return Reading(wave, rate, phones)


@functools.cache
def _piper(voice: str) -> tuple[Any, dict[str, Any]]:
    locale, name, quality = voice.split("-")
    path = f"{locale[:2]}/{locale}/{name}/{quality}/{voice}.onnx"
    model = onnx.load(hf_hub_download("rhasspy/piper-voices", path))
    [durations] = (node.output[0] for node in model.graph.node if node.op_type == "Ceil")
    model.graph.output.add(name=durations)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{path}.json")).read_bytes())
    return onnxruntime.InferenceSession(model.SerializeToString(), options), config


def piper(text: str, voice: str, slowness: float = 1.0) -> Reading:
    session, config = _piper(voice)
    table, rate = config["phoneme_id_map"], config["audio"]["sample_rate"]
    ipa = "".join(symbol for symbol in to_ipa(text, config["espeak"]["voice"]) if symbol in table)
    ids = [table[symbol][0] for symbol in "_".join(f"^{ipa}$")]
    scales = np.array([0.5, slowness, 0.5], np.float32)  # less noise than Piper's own, for steadier speech
    wave, frames = session.run(None, {"input": [ids], "input_lengths": [len(ids)], "scales": scales})
    edges = np.cumsum(frames.ravel()) * _PIPER_HOP / rate
    # Character i lies between edges 2i + 1 and 2i + 2. The blanks and spaces between two phones are shared.
    found = read_ipa(ipa)
    spans = [(0, edges[0]), *((edges[2 * start + 1], edges[2 * end]) for _, (start, end) in found)]
    ends = [(left[1] + right[0]) / 2 for left, right in itertools.pairwise(spans)] + [edges[-1]]
    timed = zip([Phone(PAUSE), *(phone for phone, _ in found)], np.diff(ends, prepend=0).tolist(), strict=True)
    # The American voices take British phones too, but do not say those.
    return Reading(wave.ravel(), rate, respell([p._replace(seconds=seconds) for p, seconds in timed], spell(text)))


def flite(text: str, voice: str, slowness: float = 1.0, pitch: float = 1.0) -> Reading:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        settings = "--setf", f"duration_stretch={slowness}", "--setf", f"f0_shift={pitch}"
        command = "flite", "-voice", voice, *settings, "-psdur", "-t", text, "-o", file.name
        names, ends = zip(
            *(item.split(":") for item in subprocess.check_output(command, text=True).split()), strict=True
        )
        wave, rate = soundfile.read(file.name)
    lengths = np.diff(np.array(ends, float), prepend=0).tolist()
    return Reading(wave, rate, [Phone(name, seconds=seconds) for name, seconds in zip(names, lengths, strict=True)])
