"""What the proofs share: their flags, the speakers' corpora, and runs of `voice`. All work is kept, and shared."""

import argparse
import csv
import functools
import itertools
import random
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.speech import judges
from benchmarks.speech.scores import Exam, Runs
from scripts.small_model import recordings
from scripts.small_model.texts import read_texts
from tunebook.audio import decode
from tunebook.audio.clip import Clip
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.models.cosyvoice3.constants import SMALL, VOICES
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice, read_voices
from tunebook.utils.files import atomic

SPEAKERS = SYNTHETIC, REAL = "synthetic", "real"
NAME = "speaker"
_FIRST_SENTENCE = 300
"""The earlier test sentences are for the base's own scores and for the first run."""


def make_parser(description: str | None, whisper: str = "openai/whisper-base") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder with NLTK's gutenberg/ and state_union/")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--output", type=Path, default=Path("out/proofs"), help="the same folder again resumes")
    parser.add_argument("--sentences", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--judge", default=whisper, help="the recogniser that scores the results")
    parser.add_argument("--chooser", default="openai/whisper-tiny", help="the Whisper that `voice` itself uses")
    parser.add_argument("--speech", help="a corpus of one real speaker, in English")
    return parser


class Proof:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.output, self.seeds = args, args.output.absolute(), range(args.seeds)
        self.texts = read_texts(args.corpora)
        self.sentences = self.texts.test[_FIRST_SENTENCE:][: args.sentences]
        self.clips, self.exam = functools.cache(self._clips), functools.cache(self._exam)

    def corpus(self, speaker: str, minutes: float) -> Path:
        """Write a table of so many minutes of a speaker that the base has not heard."""
        clips = self.clips(speaker)
        totals = itertools.accumulate(decode.probe(clip.audio)[0] for clip in clips if clip.audio)
        count = sum(total <= 60 * minutes for total in totals)
        rows = ((clip.audio.path, clip.text) for clip in clips[:count] if clip.audio)
        return write_table(self.output / f"corpora/{speaker}-{minutes:g}.csv", rows)

    def voice(self, name: str, corpus: Path, seed: int, *flags: object) -> Path:
        """Run `voice`, with its own settings apart from `flags`, and return its folder."""
        run = self.output / "runs" / f"{name}-{seed}"
        if not (run / "report.html").exists() or not (run / "export").exists():
            tunebook(
                *("voice", corpus, "--name", NAME, "--output", run, "--model.path", self.args.model),
                *("--evaluation.whisper-model", self.args.chooser, "--evaluation.language", "en"),
                *("--training.seed", seed, *flags),
                log=run.with_suffix(".log"),
            )
        return run

    def stored_voice(self, run: Path, zero_shot: bool = False) -> Voice:
        base = self.base()
        base.voices = read_voices(run / "export" / VOICES)
        return base.voice(NAME, reference=zero_shot)

    def base(self) -> Synthesizer:
        return Synthesizer.load(self.args.model)

    def base_scores(self, speaker: str, run: Path, zero_shot: bool = False) -> Runs:
        """Score the base in the voice that a run stored. Zero-shot, its LM continues that voice's clip too."""
        name = f"{run.name}-base" + "-zero-shot" * zero_shot
        voice = self.stored_voice(run, zero_shot)
        return [self.exam(speaker).sit(name, self.base, lambda _: voice, seed) for seed in self.seeds]

    def export_scores(self, speaker: str, runs: Sequence[Path], export: str = "export") -> Runs:
        return [
            self.exam(speaker).sit(f"{run.name}-{export}", functools.partial(Synthesizer.load, run / export), seed=seed)
            for seed, run in enumerate(runs)
        ]

    def _clips(self, speaker: str) -> list[Clip]:
        source = self.args.speech
        if speaker == SYNTHETIC:
            short = [text for text in self.texts.tune if len(text.split()) <= 20]
            source = record(self.output / "corpora/rms", recordings.RMS, short, minutes=25)
        clips = [clip for clip in read_corpus(str(source), CorpusConfig()).clips if clip.audio]
        return random.Random(0).sample(clips, len(clips))

    def _exam(self, speaker: str) -> Exam:
        audio = (decode.load(clip.audio) for clip in self.clips(speaker)[::-1] if clip.audio)
        target = judges.voiceprint(judges.at_16k(one) for one in audio if one.samples.shape[1] > 2 * one.rate)
        return Exam(self.output / "scores", self.sentences, self.args.judge, target=target)


def record(folder: Path, speaker: recordings.Speaker, texts: Sequence[str], minutes: float = float("inf")) -> Path:
    """Have a synthesiser read the texts, and return the table of its clips."""
    recordings.record(folder, [speaker], texts, minutes)
    return write_table(
        folder / "metadata.csv", ((clip["audio"], clip["text"]) for clip in recordings.read_clips(folder))
    )


def write_table(path: Path, rows: Iterable[tuple[str, str]]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file_name", "text"), *rows])
    return path


def tunebook(*words: object, log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"tunebook cosyvoice3 {words[0]}: see {log}", flush=True)
    with log.open("a") as file:
        command = sys.executable, "-m", "tunebook", "cosyvoice3", *map(str, words)
        if subprocess.run(command, stdout=file, stderr=file).returncode:
            sys.exit(log.read_text()[-2000:])
