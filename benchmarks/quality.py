"""Put music or noise under recorded speech, and count the clips that the quality filters catch.

apt-get install asterisk-core-sounds-{es,fr,it,ru}-g722 asterisk-moh-opsound-g722
python benchmarks/quality.py ../shared/speech/prompts-en /usr/share/asterisk --half test

The limits were chosen on `--half tune`. The halves share no recording and no piece of music.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import soundfile
from scipy.signal import resample_poly

from tunebook.audio.corpora import read_corpus
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data.extract import measure_quality, read_headers
from tunebook.models.cosyvoice3.data.quality import MILD, below_limits, is_clean
from tunebook.models.cosyvoice3.data.scan import scan
from tunebook.models.cosyvoice3.data.store import numbers

RATE = 16_000
HALVES = "test", "tune"
SHARES = {"clean": 10, "music_10": 4, "noise_10": 3, "music_20": 1, "music_0": 1, "telephone": 1}
"""The kinds of clip in a corpus. The number in a name is how many dB the background lies under the speech."""
_NOT_SPEECH = re.compile(r"beep|tone|silence|monkeys|confbridge-(join|leave)")


def read(path: Path) -> np.ndarray:
    if path.suffix != ".g722":
        return soundfile.read(path, dtype="float32")[0]
    with av.open(str(path), format="g722") as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode()]) / np.float32(2**15)


def clips_of(voice: Path, half: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield clips of 1 to 30 s. Most prompts are a few words, so they are joined up to a random length."""
    paths = sorted(path for suffix in ("flac", "g722") for path in voice.rglob(f"*.{suffix}"))
    paths = [path for path in paths if not _NOT_SPEECH.search(str(path.relative_to(voice))) and path.stat().st_size]
    paths = paths[half::2]
    while True:
        wave, seconds = np.zeros(0, np.float32), rng.uniform(1, 10)
        while len(wave) < seconds * RATE:
            wave = np.concatenate([wave, read(paths[rng.integers(len(paths))])])
        yield wave[: 30 * RATE]


def noise(size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw white, pink or brown noise, or something between them, from 50 Hz up."""
    hertz = np.fft.rfftfreq(size, 1 / RATE)
    slope = (hertz >= 50) * np.maximum(hertz, 50) ** -rng.uniform(0, 1)
    return np.fft.irfft(np.fft.rfft(rng.normal(size=size)) * slope, size)


def mix(speech: np.ndarray, background: np.ndarray, decibels: float) -> np.ndarray:
    """Add a background whose power is so much under the clip's, and keep the clip's level."""
    mixed = speech + background * speech.std() / background.std() * 10 ** (-decibels / 20)
    return (mixed * min(speech.std() / mixed.std(), 0.99 / np.abs(mixed).max())).astype(np.float32)


def write_voice(voice: Path, folder: Path, music: list[np.ndarray], half: int, count: int) -> None:
    """Write a corpus of one voice. Each file's name starts with its kind."""
    rng, kinds = np.random.default_rng([half, *voice.name.encode()]), np.repeat(list(SHARES), list(SHARES.values()))
    folder.mkdir()
    for number, wave in zip(range(count), clips_of(voice, half, rng), strict=False):
        kind, piece = kinds[number % len(kinds)], music[rng.integers(len(music))]
        if kind == "telephone":
            wave = resample_poly(resample_poly(wave, 1, 2), 2, 1).clip(-1, 1)
        elif kind != "clean":
            start = rng.integers(len(piece) - len(wave))
            background = piece[start : start + len(wave)] if kind.startswith("music") else noise(len(wave), rng)
            wave = mix(wave, background, int(kind.partition("_")[2]))
        soundfile.write(folder / f"{kind}-{number}.wav", wave, RATE)
        (folder / f"{kind}-{number}.txt").write_text(f"This is clip {number}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path, help="a folder of FLAC prompts")
    parser.add_argument("asterisk", type=Path, help="the folder with Debian's sounds/ and moh/")
    parser.add_argument("--half", choices=HALVES, default="test")
    parser.add_argument("--clips", type=int, default=200, help="of each voice")
    args = parser.parse_args()

    half = HALVES.index(args.half)
    music = [read(path) for path in sorted((args.asterisk / "moh").glob("*.g722"))[half::2]]
    voices = [args.english, *(path for path in sorted(args.asterisk.glob("sounds/*_*_*")) if path.name[:2] != "en")]
    totals, seconds, spent = np.zeros((len(SHARES), 3), int), 0.0, 0.0
    for voice in voices:
        with tempfile.TemporaryDirectory() as root:
            write_voice(voice, Path(root, "clips"), music, half, args.clips)
            config = SpeechDataConfig(cache_dir=f"{root}/cache", processes=1)
            clips = read_headers(scan(read_corpus(f"{root}/clips", config).clips, 1, reuse=False)[0], config)
            began = time.process_time()
            table = measure_quality(clips, config)[:]
            spent += time.process_time() - began
        seconds += numbers(table, "seconds").sum()
        kinds = np.array([Path(name).name.partition("-")[0] for name in table["id"].to_pylist()])
        lm = np.any(list(below_limits(table, MILD).values()), axis=0)
        counts = np.array(
            [[marks[kinds == kind].sum() for marks in (kinds != "", lm, lm | ~is_clean(table))] for kind in SHARES]
        )
        totals += counts
        print(voice.name, *(f"{kind} {flow}/{count}" for kind, (count, _, flow) in zip(SHARES, counts, strict=True)))
    print("| Clips | Count | Dropped for the LM | Dropped for the flow |\n|---|---|---|---|")
    for kind, (count, for_lm, for_flow) in zip(SHARES, totals, strict=True):
        print(f"| {kind} | {count} | {for_lm / count:.1%} | {for_flow / count:.1%} |")
    print(f"{seconds:.0f} s of audio took {spent:.0f} s of one core: {seconds / spent:.0f} times real time")


if __name__ == "__main__":
    main()
