"""Plain training on the best reading, DPO and GRPO, each with the same number of readings.

python -m benchmarks.speech.post_training NLTK_DATA/corpora --speech SPEECH
"""

import dataclasses
import functools
from pathlib import Path

from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

from benchmarks.speech import judges
from benchmarks.speech.common import REAL, Proof, make_parser, record, tunebook
from benchmarks.speech.scores import Exam, Runs, as_speech, estimate, print_table
from scripts.small_model import recordings
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.utils.files import write_text

READINGS, TEXTS_A_STEP, STEPS, INTERVAL, HELD_OUT = 8, 4, 10, 4, 20
BUDGET = READINGS * TEXTS_A_STEP * STEPS + HELD_OUT * 4
"""GRPO's four validations count too."""
RATE = 2e-4
WINDOW_SECONDS, MOST_WORDS = 8, 8
START, METHODS = "Start", {"full": "Best reading", "dpo": "DPO", "grpo": "GRPO"}
_PRESET_BATCH = 16


def short_whisper(name: str, folder: Path) -> Path:
    """Save Whisper with a shorter window, as it takes as long for 3 s as for 30."""
    if not (folder / "tokenizer.json").exists():
        model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
        weights, positions = model.state_dict(), "model.encoder.embed_positions.weight"
        model.config.max_source_positions = 50 * WINDOW_SECONDS
        weights[positions] = weights[positions][: model.config.max_source_positions]
        model.save_pretrained(folder, state_dict=weights)
        processor.feature_extractor = WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS)
        processor.save_pretrained(folder)
    return folder


class Trial:
    """The runs that start from one model."""

    def __init__(self, proof: Proof, name: str, model: object, exam: Exam) -> None:
        self.proof, self.name, self.model, self.exam = proof, name, model, exam
        self.folder = proof.output / "post-training" / name
        whisper = short_whisper(proof.args.chooser, proof.output / "short-whisper")
        self.recogniser = "--evaluation.whisper-model", whisper, "--evaluation.language", "en"

    def texts(self, seed: int, count: int) -> Path:
        short = [text for text in self.proof.texts.tune if 5 <= len(text.split()) <= MOST_WORDS]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(
            path := self.folder / f"texts-{seed}-{count}.txt", "\n".join(short[seed :: self.proof.args.seeds][:count])
        )
        return path

    def pairs(self, seed: int) -> Path:
        if not (output := self.folder / f"pairs-{seed}").joinpath("pairs_report.json").exists():
            flags = "--text-file", self.texts(seed, BUDGET // READINGS), "--seed", seed, *self.recogniser
            tunebook("pairs", "--model.path", self.model, "--output", output, *flags, log=output.with_suffix(".log"))
        return output

    def train(self, preset: str, seed: int, as_shipped: bool) -> Path:
        """Train, and return the export. `as_shipped` keeps the preset's own rate and batch size."""
        run = self.folder / f"{preset}{'-as-shipped' * as_shipped}-{seed}"
        if (run / "export").exists():
            return run / "export"
        flags: list[object] = ["--evaluation.samples", 0, "--data.test-fraction", 0, "--training.seed", seed]
        if not as_shipped:
            flags += "--optimizer.lr", RATE, "--training.micro-batch-size", TEXTS_A_STEP
            flags += "--training.gradient-accumulation-steps", 1
        if preset == "grpo":
            steps, size = (3, _PRESET_BATCH) if as_shipped else (STEPS, TEXTS_A_STEP)
            count = steps * size + HELD_OUT
            flags += "--data.path", self.texts(seed, count), "--data.validation-fraction", HELD_OUT / count
            flags += "--training.steps", steps, "--validation.interval", INTERVAL, *self.recogniser
        else:
            flags += "--data.path", self.pairs(seed), "--data.validation-fraction", 0.1
        flags += "--preset", preset, "--model.path", self.model, "--training.output-dir", run
        tunebook("train", *flags, log=run.with_suffix(".log"))
        return run / "export"

    def scores(self, preset: str | None, seeds: range, as_shipped: bool = False) -> Runs:
        name, found = f"post-training-{self.name}-{preset or 'start'}{'-as-shipped' * as_shipped}", []
        voice = Synthesizer.load(self.model).voice()  # plain training would store another
        for seed in seeds:
            model = self.train(preset, seed, as_shipped) if preset else self.model
            found.append(self.exam.sit(name, functools.partial(Synthesizer.load, model), lambda _: voice, seed))
        return found

    def compare(self, floor: float, seeds: range, as_shipped: bool = False) -> None:
        rows = {START: self.scores(None, seeds)}
        rows |= {title: self.scores(preset, seeds, as_shipped) for preset, title in METHODS.items()}
        print(f"\nFrom the {self.name} model" + ", with the presets' own rates and batches" * as_shipped)
        print_table(rows, ["error_rate", "similarity"], START)
        start, *others = (estimate(runs, "error_rate").value for runs in rows.values())
        for title, rate in zip(METHODS.values(), others, strict=True):
            print(f"{title} removes {(start - rate) / (start - floor):.0%} of the errors above the recordings'")


def misreading_model(proof: Proof) -> Path:
    """Tune the LM on real speech, whose noisy tokens make it misread."""
    if not (export := proof.output / "post-training/lora/export").exists():
        tunebook(
            *("train", "--preset", "lora", "--model.path", proof.args.model, "--data.path", proof.args.speech),
            *("--optimizer.lr", 7e-4, "--training.epochs", 2, "--evaluation.samples", 0),
            *("--training.output-dir", export.parent),
            log=export.parent.with_suffix(".log"),
        )
    return export


def main() -> None:
    parser = make_parser(__doc__, "facebook/wav2vec2-base-960h")
    parser.set_defaults(sentences=80, chooser="openai/whisper-base")
    proof = Proof(args := parser.parse_args())
    sentences = [text for text in proof.texts.test[::-1] if len(text.split()) <= MOST_WORDS][: args.sentences]
    [speaker] = (one for one in recordings.BASE_VOICES["ljspeech"][1] if one.name == recordings.DEFAULT_SPEAKER)
    folder = record(proof.output / "post-training/recordings", speaker, sentences).parent
    real = [decode.load(AudioRef(clip["audio"])) for clip in recordings.read_clips(folder)]
    exam = Exam(proof.output / "scores", sentences, args.judge, target=judges.voiceprint(map(judges.at_16k, real)))
    own = [exam.score("post-training-recordings", lambda: list(map(as_speech, real)))]
    print_table({"Recordings": own}, ["error_rate"])
    floor = estimate(own, "error_rate").value

    if args.speech:
        as_speaker = dataclasses.replace(exam, target=proof.exam(REAL).target)
        Trial(proof, "tuned", misreading_model(proof), as_speaker).compare(floor, proof.seeds)
    base = Trial(proof, "base", args.model, exam)
    base.compare(floor, proof.seeds)
    base.compare(floor, range(1), as_shipped=True)


if __name__ == "__main__":
    main()
