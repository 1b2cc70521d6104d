"""Teaching the LM Spanish from eSpeak NG: what it learns, what English loses, and what mixing in old data saves.

python -m benchmarks.speech.language NLTK_DATA/corpora
"""

import functools
import random
import re
from dataclasses import replace
from pathlib import Path

from benchmarks.speech.common import Proof, make_parser, record, tunebook
from benchmarks.speech.scores import Exam, Runs, as_speech, print_table
from scripts.small_model.readings import Rhythm, write_readings
from scripts.small_model.recordings import BASE_VOICES, Speaker, read_clips
from scripts.small_model.recordings import record as record_voices
from scripts.small_model.synthesizers import espeak
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.metrics import ClipScore, count_errors
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.utils.files import atomic

SPEAKER = Speaker("es", functools.partial(espeak, voice="es"))
SENTENCES, STEPS, OLD_SHARE = 1500, 300, 0.2
SHARED = """--training.gradient-accumulation-steps 1 --optimizer.schedule linear --optimizer.warmup-ratio 0.05
    --training.log-interval 50 --evaluation.samples 0 --data.test-fraction 0 --data.max-validation-clips 20"""
LM = "--optimizer.lr 3e-3 --training.micro-batch-size 12 --model.interleave-probability 0"
FLOW = "--model.train-module flow --optimizer.lr 1e-3 --training.micro-batch-size 6 --flow.dropout 0"


def read_proverbs(path: Path) -> list[str]:
    if not path.is_file():
        raise SystemExit(f"{path} does not exist: install Debian's fortunes-es, or give --proverbs")
    texts = (" ".join(entry.split()) for entry in path.read_text(encoding="utf-8").split("\n%\n"))
    plain = (text for text in texts if re.fullmatch(r"(?:[^\W\d]+,? ){4,11}[^\W\d]+\.", text))
    # Many proverbs have variants, which would put a test sentence into the training set.
    distinct = list({" ".join(re.findall(r"\w+", text.lower())[:4]): text for text in plain}.values())
    return random.Random(0).sample(distinct, len(distinct))


def old_data(proof: Proof) -> Path:
    """Write English readings like the last ones that the base trained on."""
    if not (table := proof.output / "corpora/english.parquet").exists():
        record_voices(folder := proof.output / "corpora/rhythm", BASE_VOICES["ljspeech"][1], proof.texts.train[:40])
        with atomic(table) as path:
            rhythm = Rhythm(clip["phones"] for clip in read_clips(folder))
            write_readings(path, proof.texts, rhythm, positions=300_000, start=0.5)
    return table


def by_letters(runs: Runs, exam: Exam) -> Runs:
    def rescore(clip: ClipScore, text: str) -> ClipScore:
        spaced = (" ".join(filter(str.isalpha, words)) for words in (text, clip.hypothesis))
        errors, units, _ = count_errors(*spaced, exam.language)
        return replace(clip, errors=errors, units=units)

    return [list(map(rescore, clips, exam.texts)) for clips in runs]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--proverbs", type=Path, default=Path("/usr/share/games/fortunes/es/refranes.fortunes"))
    proof = Proof(args := parser.parse_args())
    proverbs = read_proverbs(args.proverbs)
    spanish = Exam(proof.output / "scores", proverbs[: args.sentences], args.judge, "es")
    english = Exam(proof.output / "scores", proof.sentences, args.judge)
    new = record(proof.output / "corpora/spanish", SPEAKER, proverbs[-SENTENCES:])
    record(tests := proof.output / "corpora/spanish-test", SPEAKER, spanish.texts)
    recordings = [decode.load(AudioRef(clip["audio"])) for clip in read_clips(tests)]

    def train(name: str, seed: int, *flags: object) -> Path:
        if not (export := (run := proof.output / f"runs/{name}-{seed}") / "export").exists():
            paths = "--model.path", args.model, "--training.output-dir", run, "--training.seed", seed
            tunebook("train", *paths, *SHARED.split(), "--training.steps", STEPS, *flags, log=run.with_suffix(".log"))
        return export

    # One flow says all the Spanish, and the base's all the English, so that the rows differ only in their LM.
    flow = train("spanish-flow", 0, "--data.path", new, *FLOW.split())
    mixes = {
        "Spanish alone": ("--data.path", new),
        "With a fifth of English": ("--data.path", new, old_data(proof), "--data.weights", 1 - OLD_SHARE, OLD_SHARE),
    }
    models = {"Base": [args.model] * args.seeds}
    for number, (name, data) in enumerate(mixes.items()):
        models[name] = [train(f"spanish-mix{number}", seed, *data, *LM.split()) for seed in proof.seeds]

    def with_spanish_flow(model: Path) -> Synthesizer:
        synthesizer = Synthesizer.load(flow)
        synthesizer.lm = Synthesizer.load(model).lm
        return synthesizer

    def plain_voice(synthesizer: Synthesizer) -> Voice:
        return proof.base().voice()

    for exam, load, voice in (spanish, with_spanish_flow, Synthesizer.voice), (english, Synthesizer.load, plain_voice):
        rows = {
            name: [
                exam.sit(f"language-{exam.language}-{number}", functools.partial(load, path), voice, seed)
                for seed, path in enumerate(paths)
            ]
            for number, (name, paths) in enumerate(models.items())
        }
        if exam is spanish:
            rows["The recordings"] = [exam.score("language-es-real", lambda: list(map(as_speech, recordings)))]
        print(f"\nIn the language {exam.language}")
        print_table(rows, ["error_rate"], "Base")
        if exam is spanish:  # Whisper gets half of eSpeak NG's own words wrong, so letters tell more
            print("\nThe same, by letters")
            print_table({name: by_letters(runs, exam) for name, runs in rows.items()}, ["error_rate"], "Base")


if __name__ == "__main__":
    main()
