"""How well `voice` keeps the main speaker of conversations that are joined from real voices, and what that costs.

python -m benchmarks.speakers SOUNDS            # see benchmarks/conversations.py for SOUNDS and the encoder
python -m benchmarks.speakers SOUNDS --hours 1 10

The thresholds were set on `--half 0` of the prompts, so the default is the other half.
"""

import argparse
import collections
import itertools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from benchmarks.conversations import RATE, is_speech, prompts, with_real_encoder
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.recordings.cutting import cut
from tunebook.audio.corpora.recordings.folder import Recording, clip_start
from tunebook.audio.corpora.recordings.speakers import SEVERAL, Speakers
from tunebook.audio.decode import probe
from tunebook.audio.speakers import FindEncoder
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import SMALL
from tunebook.models.cosyvoice3.data.speakers import SpeakerFinder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend

CONFIG = SpeechDataConfig()
Effect = Callable[[np.ndarray], np.ndarray]


def telephone(wave: np.ndarray) -> np.ndarray:
    return signal.sosfilt(signal.butter(6, [300, 3400], "band", fs=RATE, output="sos"), wave)


def room(wave: np.ndarray) -> np.ndarray:
    """Add an echo of half a second that is as strong as the direct sound, and noise 20 dB down."""
    rng = np.random.default_rng(1)
    echo = rng.normal(size=RATE // 2) * np.exp(-np.arange(RATE // 2) / 1200)
    echoed = wave + signal.fftconvolve(wave, echo / np.linalg.norm(echo))[: len(wave)]
    return 0.7 * echoed + rng.normal(0, 0.005, len(wave))


@dataclass(frozen=True)
class Talk:
    """A host, who has about 70% of the speech, and guests who take turns with them."""

    host: str
    guests: tuple[str, ...]
    gap: tuple[float, float] = (0.2, 0.8)
    """The range of seconds between two turns. Under 0, they overlap."""
    effect: Effect = np.asarray
    guest_effect: Effect = np.asarray

    def record(self, sounds: Path, half: int, seconds: float) -> tuple[np.ndarray, np.ndarray]:
        """Give the sound, and for the host and for the others the samples at which they speak."""
        rng, size = np.random.default_rng(half), round(seconds * RATE)
        host, *guests = (prompts(sounds, voice, half, rng) for voice in (self.host, *self.guests))
        tracks, truth, at = np.zeros((2, size + 16 * RATE)), np.zeros((2, size + 16 * RATE), bool), RATE
        for side in itertools.cycle([0, 1]):
            speaker = guests[rng.integers(len(guests))] if side else host
            for wave in itertools.islice(speaker, int(rng.integers(1, 4 if side else 9))):
                if at > size:
                    return self.effect(tracks[0] + self.guest_effect(tracks[1])), truth
                tracks[side, at : at + len(wave)] += wave
                truth[side, at : at + len(wave)] |= is_speech(wave)
                at += len(wave) + (pause := round(rng.uniform(0.2, 0.7) * RATE))
            at += round(rng.uniform(*self.gap) * RATE) - pause
        raise AssertionError


CONVERSATIONS = {
    "Two women": Talk("allison", ("june",)),
    "A man and a woman": Talk("carlo", ("allison-es",)),
    "Three guests": Talk("june", ("carlo", "ivrvoice", "menardi")),
    "Quick turns, -0.3 to 0.3 s apart": Talk("ivrvoice", ("allison",), gap=(-0.3, 0.3)),
    "In an echoing, noisy room": Talk("allison-es", ("june",), effect=room),
    "Both on the telephone": Talk("menardi", ("allison",), effect=telephone),
    "Two voices unused in tuning, by GSM": Talk("armelle", ("colombian",)),
}
ONE_PERSON = {
    "in two languages": Talk("allison", ("allison-es",)),
    "partly on the telephone": Talk("june", ("june",), guest_effect=telephone),
    "partly in the room": Talk("ivrvoice", ("ivrvoice",), guest_effect=room),
    "partly on the telephone, a man": Talk("carlo", ("carlo",), guest_effect=telephone),
    "unused in tuning": Talk("colombian", ("colombian",)),
}


def label_clips(path: Path, find_encoder: FindEncoder) -> tuple[list[tuple[float, float, str]], np.ndarray]:
    """Run the steps before Whisper. Give each clip's times and label, and the CPU seconds of hearing and cutting."""
    with tempfile.TemporaryDirectory() as name:
        home, times = Path(name), [time.process_time()]
        recording = Recording(path, path.name, probe(AudioRef(str(path)))[0], "", home / "clips" / ("0" * 12))
        (speakers := Speakers(home, find_encoder)).hear([recording], CONFIG.slice_seconds[1])
        times.append(time.process_time())
        cut(recording, CONFIG, speakers.turns(recording))
        times.append(time.process_time())
        name_of = speakers.namer([recording])
        clips = []
        for clip in recording.clips():
            start, length = clip_start(clip), probe(AudioRef(str(recording.folder / clip)))[0]
            clips.append((start, start + length, name_of(recording, clip) if name_of else ""))
    return clips, np.diff(times)


def judge(args: argparse.Namespace) -> None:
    model = args.model or str(with_real_encoder(SMALL, args.output / "real-encoder"))
    (finder := SpeakerFinder(CONFIG, open_folder(model, "prepare"))).find_encoder()
    print("| Recording | Voices found | Host's speech kept | Kept speech that is another's | Without the step |")
    print("|---" * 5 + "|")
    cost, length, total = np.zeros(2), 0.0, np.zeros(3)
    for title, talk in (CONVERSATIONS | ONE_PERSON).items():
        wave, truth = talk.record(args.sounds, args.half, 60 * args.minutes / (2 if title in ONE_PERSON else 1))
        soundfile.write(path := args.output / "talk.flac", wave / max(1, np.abs(wave).max()), RATE)
        clips, seconds = label_clips(path, finder.find_encoder)
        cost, length = cost + seconds, length + len(wave) / RATE
        voices = collections.defaultdict[str, float](float)
        for start, end, label in clips:
            voices[label] += end - start
        voices.pop(SEVERAL, None)
        kept, main = np.zeros(len(wave), bool), max(voices, key=voices.__getitem__)
        for start, end, label in clips:
            kept[round(start * RATE) : round(end * RATE)] |= label == main and end - start >= CONFIG.min_seconds
        if title in ONE_PERSON:
            share = (truth & kept).sum() / truth.sum()
            print(f"| One person: {title} | {len(voices)} of 1 | {share:.1%} | | |", flush=True)
            continue
        own, other = (truth & kept).sum(1)
        total += own, other, truth[0].sum()
        shares = own / truth[0].sum(), other / (own + other), truth[1].sum() / truth.sum()
        cells = title, f"{len(voices)} of {len(talk.guests) + 1}", *(f"{share:.1%}" for share in shares)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| All conversations | | {total[0] / total[2]:.1%} | {total[1] / total[:2].sum():.2%} | |")
    hearing, cutting = cost / length
    print(f"CPU time over {length / 60:.0f} min, in times real time: speakers {hearing:.4f}, cutting {cutting:.4f}")


def peak_memory(path: Path, model: str) -> str:
    """Run with a model's encoder even if it is weak, as a small one makes ten hours affordable."""
    encoder = Frontend(open_folder(model, "prepare")).speaker_vector
    clips, _ = label_clips(path, lambda: encoder)
    return f"{len(clips):,} clips, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB"


def measure_memory(args: argparse.Namespace) -> None:
    wave, _ = CONVERSATIONS["Two women"].record(args.sounds, args.half, 120)
    for hours in args.hours:
        with soundfile.SoundFile(path := args.output / "long.wav", "w", RATE, 1) as file:
            for _ in range(round(hours * 3600 * RATE / len(wave))):
                file.write(wave)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{hours:g} h: {pool.submit(peak_memory, path, args.model or SMALL).result()}", flush=True)
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sounds", type=Path)
    parser.add_argument("--model", help="the folder whose encoder is used; by default one with a real CAM++ is made")
    parser.add_argument("--minutes", type=float, default=8, help="of each conversation")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    parser.add_argument("--hours", type=float, nargs="+", help="measure only the memory for a file of each length")
    parser.add_argument("--output", type=Path, default=Path("out/speakers"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    (measure_memory if args.hours else judge)(args)


if __name__ == "__main__":
    main()
