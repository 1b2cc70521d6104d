"""Join clips into one recording, give it good and faulty subtitles, and see what is kept of each and at what cost.

python -m benchmarks.subtitles ../shared/speech/prompts-en
"""

import argparse
import functools
import random
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pysubs2
import soundfile

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.recordings import cutting, subtitled
from tunebook.audio.corpora.recordings.folder import Recording
from tunebook.audio.corpora.recordings.texts import Whisper, read_journal
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.metrics import count_errors
from tunebook.audio.transcribe import Transcriber

Cue = tuple[float, float, str]


def join(corpus: str, minutes: float, path: Path) -> list[Cue]:
    """Write the recording. Its cues share a clip's time by their length, as those of subtitle editors do."""
    cues: list[Cue] = []
    rng, parts, seconds = random.Random(0), [], 0.0
    for clip in read_corpus(corpus, CorpusConfig()).clips:
        if seconds >= 60 * minutes or not clip.audio or set(clip.text) & set("[(<"):
            continue
        audio = decode.load(clip.audio)
        wave, lines = audio.mono(), textwrap.wrap(clip.text, 42)
        start, end = seconds + np.flatnonzero(np.abs(wave) > np.abs(wave).max() / 30)[[0, -1]] / audio.rate
        edges = start + (end - start) * np.cumsum([0, *map(len, lines)]) / sum(map(len, lines))
        edges += [rng.uniform(-0.1, 0.1) for _ in edges]
        cues += zip(edges, edges[1:], lines, strict=False)
        parts += [wave, np.zeros(round(rng.uniform(0.2, 1) * audio.rate), np.float32)]
        seconds += (len(wave) + len(parts[-1])) / audio.rate
    soundfile.write(path, np.concatenate(parts), audio.rate)
    return cues


def cases(cues: list[Cue]) -> Iterator[tuple[str, list[Cue]]]:
    half = cues[len(cues) // 2][0]
    times = {
        "matching": lambda t: t,
        "0.3 s late": lambda t: t + 0.3,
        "1 s late": lambda t: t + 1,
        "30 s late": lambda t: t + 30,
        "second half 2 s late": lambda t: t + 2 * (t >= half),
        "drifting by 0.1%": lambda t: t * 24 / 23.976,
        "drifting by 4%": lambda t: t * 25 / 23.976,
    }
    for name, moved in times.items():
        yield name, [(moved(start), moved(end), text) for start, end, text in cues]
    yield "other words", [(start, end, cues[n - len(cues) // 2][2]) for n, (start, end, _) in enumerate(cues)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="English clips of one sample rate, which are taken in order")
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--model", default="openai/whisper-tiny")
    args = parser.parse_args()
    config, judge = CorpusConfig(whisper_model=args.model), Transcriber(args.model, "en")

    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "long.flac")
        cues, whisper = join(args.corpus, args.minutes, path), Whisper(path, config)
        seconds = decode.probe(AudioRef(str(path)))[0]
        words = sum(len(text.split()) for *_, text in cues)
        print(f"{seconds:.0f} s, {len(cues)} cues, {words} words")

        def recording(case: str) -> Recording:
            return Recording(path, path.name, seconds, "", Path(temporary, case, "long-000000000000"))

        def cost(began: float) -> str:
            return f"{seconds / (time.process_time() - began):.0f} times real time"

        @functools.cache
        def hear(flac: bytes) -> str:
            Path(temporary, "clip.flac").write_bytes(flac)
            return judge([decode.load(AudioRef(f"{temporary}/clip.flac"))])[0]

        began, plain = time.process_time(), recording("none")
        cutting.cut(plain, config)
        whisper.transcribe(plain, plain.clips())
        print(f"no subtitles: {cost(began)}", flush=True)
        for case, changed in cases(cues):
            file = pysubs2.SSAFile()
            file.extend(pysubs2.SSAEvent(round(1000 * max(a, 0)), round(1000 * b), text=t) for a, b, t in changed)
            file.save(srt := f"{temporary}/long.srt")
            began = time.process_time()
            result, dropped = subtitled.cut(recording(case), [srt], whisper, config)
            print(f"{case}: {cost(began)}, {len(result.planned)} clips, {len(dropped)} dropped", flush=True)
            if texts := {result.folder / name: entry["text"] for name, entry in read_journal(result.folder).items()}:
                counts = [count_errors(text, hear(clip.read_bytes()), "en") for clip, text in texts.items()]
                kept = sum(len(text.split()) for text in texts.values()) / words
                rate = sum(count.errors for count in counts) / sum(count.units for count in counts)
                print(f"  {kept:.1%} of the words kept, in which Whisper hears {rate:.1%} otherwise", flush=True)


if __name__ == "__main__":
    main()
