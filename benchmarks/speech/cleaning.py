"""Whether cleaning makes a better voice of an hour with a guest and music.

python -m benchmarks.speech.cleaning NLTK_DATA/corpora --speech SPEECH --music MOH

The host is the real speaker, who says each clip of SPEECH once. The guest is Flite's `rms`. Music lies 10 dB under
every third turn of the host, and interludes fill the hour. MOH is usr/share/asterisk/moh of Debian's
asterisk-moh-opsound-g722. Every run gets the true text, as subtitles that name no speaker, to spare Whisper.

The small model's encoder is too weak to tell the two apart. In the last row, a real CAM++ (see
benchmarks/conversations.py) therefore labels the clips, and the unchanged small model then trains on that table.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pysubs2
import soundfile

from benchmarks.conversations import RATE, is_speech, load, with_real_encoder
from benchmarks.speech import judges
from benchmarks.speech.common import NAME, REAL, Proof, make_parser, record, tunebook
from benchmarks.speech.scores import print_table
from benchmarks.speech.voice import BASE, describe
from scripts.small_model.recordings import RMS
from tunebook.audio import decode
from tunebook.audio.clip import Clip
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.recordings.folder import clip_start
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.utils.files import atomic

KINDS = HOST, MUSIC, GUEST = "the host", "the host over music", "the guest"
RAW = "Without cleaning"
_SHARES = {HOST: 0.4, GUEST: 0.17}  # of the whole length
_TURN_SECONDS, _LEVEL = 24, 0.05
_READING = "--data.language", "en", "--data.no-check-subtitles"


def turns(clips: Sequence[Clip], seconds: float, turn_seconds: float) -> Iterator[list[tuple[np.ndarray, str]]]:
    """Group so many seconds of clips into turns. Each clip is at one level, without its outer silence."""
    turn, total, count = [], 0.0, 0
    for clip in clips:
        if clip.audio and total < seconds and decode.probe(clip.audio)[0] < 15 and not set(clip.text) & set("[(<"):
            loud = np.flatnonzero(is_speech(wave := judges.at_16k(decode.load(clip.audio))))
            turn.append((wave[loud[0] : loud[-1]] * _LEVEL / wave[loud].std(), clip.text))
            if (total := total + len(wave) / RATE) >= (count + 1) * turn_seconds:
                yield turn
                turn, count = [], count + 1


def record_show(proof: Proof, folder: Path) -> None:
    """Write show.flac and show.srt, and beside the folder who truly speaks when."""
    seconds, rng = 60 * proof.args.minutes, np.random.default_rng(0)
    texts = [text for text in proof.texts.tune if len(text.split()) <= 20]
    table = record(folder.with_name("guest"), RMS, texts, _SHARES[GUEST] * seconds / 60)
    guest_clips, guest_seconds = list(read_corpus(str(table), CorpusConfig()).clips), _SHARES[GUEST] * seconds
    hosts = list(turns(proof.clips(REAL), _SHARES[HOST] * seconds, _TURN_SECONDS))
    guests = list(turns(guest_clips, guest_seconds, _TURN_SECONDS * _SHARES[GUEST] / _SHARES[HOST]))
    music = np.concatenate([wave / wave.std() for wave in map(load, sorted(proof.args.music.glob("*.g722")))]) * _LEVEL

    def play(length: int) -> np.ndarray:
        return music.take(rng.integers(len(music)) + np.arange(length), mode="wrap")

    show, cues, truth, at = np.zeros(round(seconds * RATE), np.float32), pysubs2.SSAFile(), [], RATE
    for number, (host, guest) in enumerate(zip(hosts, guests, strict=False)):
        for kind, turn in (MUSIC if number % 3 == 1 else HOST, host), (GUEST, guest):
            start = at
            for wave, text in turn:
                show[at : at + len(wave)] = wave
                cues.append(pysubs2.SSAEvent(1000 * at // RATE, 1000 * (at + len(wave)) // RATE, text))
                at += len(wave) + round(rng.uniform(0.3, 0.8) * RATE)
            if kind == MUSIC:
                bed = play(at - start)
                show[start:at] += bed * (_LEVEL / bed.std() * 10**-0.5)
            truth.append((start / RATE, at / RATE, kind))
        if number % 5 == 4:
            interlude = play(max(len(show) * (number + 1) // (len(hosts) + 1) - at, 0))
            show[at : at + len(interlude)] = interlude
            at += len(interlude) + RATE
    show[at:] = play(len(show) - at)
    folder.with_name("truth.json").write_text(json.dumps(truth))
    with atomic(folder) as temporary:
        temporary.mkdir(exist_ok=True)
        soundfile.write(temporary / "show.flac", decode.within_full_scale(show), RATE)
        cues.save(str(temporary / "show.srt"))


def kept_minutes(run: Path, truth: list[tuple[float, float, str]]) -> str:
    """Say what the clips that pass the filters truly hold. The flow's own, harder filter comes on top."""
    report = json.loads((run / "data/data_report.json").read_bytes())
    dropped, minutes = set(itertools.chain(*report["dropped"].values())), dict.fromkeys(KINDS, 0.0)
    for clip in store.map_table(run / "data" / store.CLIPS).select(["id", "seconds"]).to_pylist():
        if clip["id"] not in dropped:
            at = clip_start(Path(clip["id"]).name)
            for start, end, kind in truth:
                minutes[kind] += max(min(end, at + clip["seconds"]) - max(start, at), 0) / 60
    return ", ".join(f"{total:.1f} min of {kind}" for kind, total in minutes.items())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--music", type=Path, required=True, help="a folder of .g722 files")
    parser.add_argument("--minutes", type=float, default=60)
    parser.set_defaults(seeds=1)
    args = parser.parse_args()
    if not args.speech:
        parser.error("the host needs --speech")
    proof, name = Proof(args), f"show-{args.minutes:g}"
    if not (show := proof.output / "corpora" / name / "show").exists():
        record_show(proof, show)
    encoder = with_real_encoder(args.model, proof.output / "real-encoder")

    def labelled(seed: int) -> Path:
        if not (run := proof.output / f"runs/{name}-labelled-{seed}").joinpath("data", store.CLIPS).exists():
            words = "voice", show, "--name", NAME, "--output", run, "--model.path", encoder, *_READING
            tunebook(*words, "--stop-after", "transcription", log=run.with_suffix(".log"))
        return proof.voice(f"{name}-labelled", show, seed, *_READING)

    off = "--data.no-find-speakers", "--data.no-check-quality"
    runs = {
        RAW: [proof.voice(f"{name}-raw", show, seed, *_READING, *off) for seed in proof.seeds],
        "Cleaned, with its own encoder": [proof.voice(f"{name}-own", show, seed, *_READING) for seed in proof.seeds],
        "Cleaned, with a real encoder's labels": list(map(labelled, proof.seeds)),
    }
    rows = {BASE: proof.base_scores(REAL, labelled(0))}
    rows |= {title: proof.export_scores(REAL, own) for title, own in runs.items()}
    print_table(rows, ["similarity", "error_rate"], RAW)
    truth = json.loads(show.with_name("truth.json").read_bytes())
    whole = (f"{sum(end - start for start, end, own in truth if own == kind) / 60:.1f} min of {kind}" for kind in KINDS)
    print(f"\nThe recording has {', '.join(whole)}")
    for title, own in runs.items():
        print(f"{title}: kept {kept_minutes(own[0], truth)}; its verdict was {'; '.join(map(describe, own))}")


if __name__ == "__main__":
    main()
