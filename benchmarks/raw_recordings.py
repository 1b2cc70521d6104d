"""Join clips into one long recording, have it cut and transcribed, and compare with the clips and their true text.

python benchmarks/raw_recordings.py ../shared/speech/prompts-en
"""

import argparse
import tempfile
import time
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from transformers import WhisperTokenizer

from tunebook.audio import decode
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.transcribe import Transcriber


def join(corpus: str, minutes: float, pause: float) -> tuple[np.ndarray, list[decode.Audio], list[str]]:
    """Join clips into one long recording. Return it with the clips and their texts."""
    originals, truth, parts = [], [], []
    for clip in read_corpus(corpus, CorpusConfig()).clips:
        if clip.audio and decode.probe(clip.audio)[0] <= 30:
            originals.append(decode.load(clip.audio))
            truth.append(clip.text)
            rate = originals[-1].rate
            parts += [originals[-1].samples[0], np.zeros(round(pause * rate), np.float32)]
            if sum(map(len, parts)) >= minutes * 60 * rate:
                break
    return np.concatenate(parts), originals, truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="English clips of one sample rate; those of up to 30 s are taken in order")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds of silence between clips")
    parser.add_argument("--model", default="openai/whisper-base")
    args = parser.parse_args()

    wave, originals, truth = join(args.corpus, args.minutes, args.pause)
    rate = originals[0].rate

    kept, lengths, heard = np.zeros(len(wave), bool), [], []
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(f"{folder}/long.flac", wave, rate)
        began = time.perf_counter()
        config = CorpusConfig(whisper_model=args.model, language="en")
        for clip in read_corpus(f"{folder}/long.flac", config, Path(folder, "work")).clips:
            assert clip.audio, clip.problem
            start = int(Path(clip.audio.path).stem) * rate // 1000
            lengths.append(decode.probe(clip.audio)[0])
            kept[start : start + round(lengths[-1] * rate)] = True
            heard.append(clip.text)
    # Speech is judged apart from the detector under test: 20 ms frames within 40 dB of the loudest.
    size = rate // 50
    power = np.square(wave[: len(wave) // size * size]).reshape(-1, size).mean(axis=1)
    speech = np.repeat(power > power.max() / 1e4, size)
    print(f"{len(wave) / rate:.0f} s from {len(originals)} clips, done in {time.perf_counter() - began:.0f} s")
    print(f"cut into {len(lengths)} clips of {min(lengths):.1f} to {max(lengths):.1f} s")
    print(f"speech kept: {kept[: len(speech)][speech].mean():.1%}")

    normalize = WhisperTokenizer.from_pretrained(args.model).normalize

    def error_rate(texts: list[str]) -> float:
        return jiwer.wer(normalize(" ".join(truth)), normalize(" ".join(texts)))

    print(f"WER of the cut clips: {error_rate(heard):.1%}", flush=True)
    whisper = Transcriber(args.model, "en")
    batches = (originals[n : n + whisper.batch_size] for n in range(0, len(originals), whisper.batch_size))
    print(f"WER of the original clips: {error_rate([text for batch in batches for text in whisper(batch)]):.1%}")


if __name__ == "__main__":
    main()
