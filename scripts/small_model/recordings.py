"""The synthetic recordings that the base learns from, and those of the voices that it never hears."""

import functools
import itertools
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from scipy.signal import resample_poly

from scripts.small_model.phones import PAUSE, Phone
from scripts.small_model.synthesizers import Reading, espeak, flite, piper

RATE = 24_000
TABLE = "clips.jsonl"
_LEVEL, _NOISE = 0.07, 2e-4


@dataclass(frozen=True)
class Speaker:
    name: str
    read: Callable[..., Reading]
    shift: float = 1.0
    """Raises the pitch and the formants by this factor, as a smaller speaker would."""


def _speakers(read: Callable[..., Reading], voice: str, shifts: Sequence[float], **options: Any) -> list[Speaker]:
    name = "-".join([voice, *map(str, options.values())])
    return [Speaker(f"{name}-{shift}", functools.partial(read, voice=voice, **options), shift) for shift in shifts]


def _flite_speakers(voice: str, shifts: Sequence[float]) -> list[Speaker]:
    return [speaker for pitch in (0.8, 1.0, 1.3) for speaker in _speakers(flite, voice, shifts, pitch=pitch)]


_ESPEAK = [
    speaker for v in ("", "+m3", "+f2", "+f4", "+klatt") for speaker in _speakers(espeak, f"en-us{v}", (1.0, 1.1))
]
BASE_VOICES = {
    "ljspeech": (55, _speakers(piper, "en_US-ljspeech-medium", (0.8, 0.86, 0.92, 0.96, 1.0, 1.06, 1.12))),
    "john": (35, _speakers(piper, "en_US-john-medium", (0.9, 1.0, 1.08, 1.16, 1.26))),
    "slt": (18, _flite_speakers("slt", (0.9, 1.0, 1.1))),
    "awb": (18, _flite_speakers("awb", (0.92, 1.0, 1.16))),
    "kal": (14, _flite_speakers("kal16", (1.0, 1.16))),
    "espeak": (10, _ESPEAK),
}
"""For each folder, its minutes of speech and its speakers."""
DEFAULT_SPEAKER = "en_US-ljspeech-medium-1.0"
CORI = Speaker("cori", functools.partial(piper, voice="en_GB-cori-high"))
RMS = Speaker("rms", functools.partial(flite, voice="rms"))


def record(folder: Path, speakers: Sequence[Speaker], texts: Sequence[str], minutes: float = np.inf) -> None:
    """Have the speakers take turns, until the texts or the minutes are used up. A stopped call goes on."""
    folder.mkdir(parents=True, exist_ok=True)
    done = read_clips(folder)
    seconds = sum(clip["seconds"] for clip in done)
    turns = enumerate(zip(texts, itertools.cycle(speakers)))
    with (folder / TABLE).open("a") as table:
        for number, (text, speaker) in itertools.islice(turns, len(done), None):
            if seconds >= 60 * minutes:
                break
            wave, phones = _read_aloud(speaker, text, random.Random(number))
            soundfile.write(folder / (name := f"{number:05}.flac"), wave, RATE)
            clip = {"audio": name, "text": text, "speaker": speaker.name, "seconds": len(wave) / RATE, "phones": phones}
            print(json.dumps(clip), file=table, flush=True)
            seconds += clip["seconds"]


def read_clips(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / TABLE).read_text().splitlines() if (folder / TABLE).exists() else []
    return [
        clip | {"audio": str(folder / clip["audio"]), "phones": [Phone(*phone) for phone in clip["phones"]]}
        for clip in map(json.loads, lines)
    ]


def _read_aloud(speaker: Speaker, text: str, rng: random.Random) -> tuple[np.ndarray, list[Phone]]:
    wave, rate, phones = speaker.read(text, slowness=speaker.shift * rng.uniform(0.92, 1.12))
    margin = rng.uniform(0.04, 0.16)
    wave = np.pad(wave * _LEVEL / wave.std(), round(margin * rate))
    wave += np.random.default_rng(rng.getrandbits(32)).normal(0, _NOISE, len(wave))  # no room is wholly silent
    wave = resample_poly(wave, RATE // 50, round(rate * speaker.shift / 50)).clip(-1, 1)
    phones = [Phone(PAUSE, seconds=margin), *phones, Phone(PAUSE, seconds=margin)]
    joined = []
    for is_pause, run in itertools.groupby(phones, lambda phone: phone.name == PAUSE):
        own = [phone._replace(seconds=phone.seconds / speaker.shift) for phone in run]
        joined += [Phone(PAUSE, seconds=sum(phone.seconds for phone in own))] if is_pause else own
    return wave, joined
