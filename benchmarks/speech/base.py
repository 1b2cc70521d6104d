"""How well `builtin:small` says sentences that it never saw, beside the voice that it learnt from.

python -m benchmarks.speech.base NLTK_DATA/corpora
"""

import functools
from collections.abc import Sequence

from benchmarks.speech.common import Proof, make_parser, record
from benchmarks.speech.scores import Exam, as_speech, print_table
from scripts.small_model.recordings import BASE_VOICES, DEFAULT_SPEAKER, read_clips
from scripts.small_model.texts import words
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.metrics import ClipScore
from tunebook.models.cosyvoice3.inference.synthesizer import Speech


def main() -> None:
    parser = make_parser(__doc__, whisper="openai/whisper-small")
    parser.set_defaults(sentences=200)
    proof = Proof(args := parser.parse_args())
    base = functools.cache(proof.base)
    [speaker] = (speaker for speaker in BASE_VOICES["ljspeech"][1] if speaker.name == DEFAULT_SPEAKER)

    def recordings(name: str, texts: Sequence[str]) -> list[decode.Audio]:
        record(folder := proof.output / "corpora" / name, speaker, texts)
        return [decode.load(AudioRef(clip["audio"])) for clip in read_clips(folder)]

    def through_tokens(audio: decode.Audio) -> Speech:
        return Speech(base().render(base().clone(audio).tokens, base().voice()), base().rate, [])

    exam = Exam(proof.output / "scores", proof.texts.test[: args.sentences], args.judge)
    real = functools.partial(recordings, "test", exam.texts)
    unseen_texts, new_words = zip(*proof.texts.unseen_words[: args.sentences // 4], strict=True)
    unseen = Exam(exam.folder, unseen_texts, args.judge)
    rows = {
        "The model, from text": [exam.sit("base", base)],
        "The synthetic recordings": [exam.score("recordings", lambda: list(map(as_speech, real())))],
        "Their tokens, through flow and vocoder": [exam.score("tokens", lambda: list(map(through_tokens, real())))],
        "The model, on sentences with an unseen word": [unseen.sit("base-unseen", base)],
        "The recordings of those": [
            unseen.score("recordings-unseen", lambda: list(map(as_speech, recordings("unseen", unseen_texts))))
        ],
    }
    print_table(rows, ["error_rate", "cut_off_rate", "runaway_rate"])
    for name, [clips] in list(rows.items())[-2:]:
        print(f"{name}: {_count_heard(new_words, clips)} of the {len(clips)} unseen words were heard right.")


def _count_heard(wanted: Sequence[str], clips: Sequence[ClipScore]) -> int:
    return sum(word in words(clip.hypothesis) for word, clip in zip(wanted, clips, strict=True))


if __name__ == "__main__":
    main()
