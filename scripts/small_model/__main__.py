"""Build `builtin:small` from nothing. Run it again to resume. docs/small-model.md says what it needs.

python -m scripts.small_model NLTK_DATA/corpora
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.small_model import frontend
from scripts.small_model.folder import SPEAKER_SIZE, write_untrained
from scripts.small_model.package import write_clips, write_model
from scripts.small_model.phones import to_tokens
from scripts.small_model.readings import Rhythm, write_readings
from scripts.small_model.recordings import BASE_VOICES, CORI, DEFAULT_SPEAKER, read_clips, record
from scripts.small_model.texts import Texts, read_texts
from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.demo import SMALL_FILES
from tunebook.utils.files import atomic

TRAIN = Path(__file__).parents[2] / "recipes/cosyvoice3/train.py"
FIRST_RUN_SENTENCES = 200, 260
LM_POSITIONS = 7_500_000
SHARED = """--preset full --data.min-seconds 0 --data.validation-fraction 0 --evaluation.samples 0 --export.max-voices 0
    --training.gradient-accumulation-steps 1 --training.max-grad-norm 1 --training.log-interval 50
    --checkpoint.interval 200 --optimizer.name muon --optimizer.betas 0.9 0.98 --optimizer.weight-decay 0.02
    --optimizer.schedule linear --optimizer.warmup-ratio 0.01"""
LM = """--training.epochs 1 --loader.no-shuffle --training.token-budget 2400 --optimizer.lr 1.2e-2
    --optimizer.muon-lr 4e-3 --model.interleave-probability 0.15 --model.pass-tokens 0"""
FLOW = """--model.train-module flow --training.steps 3600 --training.token-budget 1200 --optimizer.lr 5e-3
    --flow.dropout 0 --flow.chunked-probability 0.25"""


class Build:
    def __init__(self, corpora: Path, work: Path) -> None:
        self.corpora, self.work, self.untrained = corpora, work.absolute(), work.absolute() / "untrained"

    @functools.cached_property
    def texts(self) -> Texts:
        return read_texts(self.corpora)

    def clips(self, *voices: str) -> list[dict[str, Any]]:
        return [clip for voice in voices or BASE_VOICES for clip in read_clips(self.work / "recordings" / voice)]

    def recordings(self) -> None:
        short = [text for text in self.texts.train if len(text.split()) <= 20]
        for index, (name, (minutes, speakers)) in enumerate(BASE_VOICES.items()):
            record(self.work / "recordings" / name, speakers, short[index :: len(BASE_VOICES)], minutes)

    def folder(self) -> None:
        encoder, tokenizer = self.untrained / files.SPEAKER_ENCODER, self.untrained / files.SPEECH_TOKENIZER
        _once(self.untrained, lambda path: write_untrained(path, self.texts.train))
        _once(tokenizer, lambda path: frontend.write_tokenizer(path, self.clips(), steps=5000))
        _once(encoder, lambda path: frontend.write_speaker_encoder(path, self.clips(), steps=1000))

    def lm(self) -> None:
        rhythm = Rhythm(clip["phones"] for clip in self.clips("ljspeech"))
        table = self.work / "readings.parquet"
        _once(table, lambda path: write_readings(path, self.texts, rhythm, LM_POSITIONS))
        self._train("lm", table, LM)

    def flow(self) -> None:
        rows = [
            {key: clip[key] for key in ("audio", "text", "speaker")}
            # The flow will get exact phones from the LM, and the tokenizer's in prompts and in fine-tuning.
            | {"speech_token": to_tokens(clip["phones"]) if index % 3 else None}
            # Synthesis gives a vector of zeros where no voice is asked for.
            | {"utt_embedding": [0.0] * SPEAKER_SIZE if clip["speaker"] == DEFAULT_SPEAKER else None}
            for index, clip in enumerate(self.clips())
        ]
        _once(table := self.work / "recordings.parquet", lambda path: pq.write_table(pa.Table.from_pylist(rows), path))
        self._train("flow", table, FLOW)

    def package(self) -> None:
        """Replace the shipped files."""
        record(self.work / "cori", [CORI], self.texts.test[slice(*FIRST_RUN_SENTENCES)])
        write_clips(SMALL_FILES / "clips", read_clips(self.work / "cori"))
        write_model(SMALL_FILES / "model", self.untrained, self.work / "lm/export", self.work / "flow/export")

    def _train(self, name: str, data: Path, flags: str) -> None:
        paths = "--model.path", self.untrained, "--data.path", data, "--training.output-dir", self.work / name
        flags += " --data.no-check-quality"  # synthetic speech has no background
        if status := subprocess.run([sys.executable, TRAIN, *paths, *SHARED.split(), *flags.split()]).returncode:
            sys.exit(status)


STAGES = "recordings", "folder", "lm", "flow", "package"


def _once(path: Path, write: Callable[[Path], None]) -> None:
    if not path.exists():
        with atomic(path) as temporary:
            write(temporary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, help="the folder with NLTK's gutenberg/ and state_union/")
    parser.add_argument("--work", type=Path, default=Path("out/small-model"))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="lm and flow can run side by side")
    args = parser.parse_args()
    build = Build(args.corpora, args.work)
    for stage in args.stages:
        getattr(build, stage)()


if __name__ == "__main__":
    main()
