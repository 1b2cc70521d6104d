"""A voice here is a tone. The stand-in encoder gives each tone a direction, with about the noise of a real one."""

import csv
import itertools
import json
import re
import shutil
import zlib

import numpy as np
import pytest
import soundfile

from tests.audio.stand_in import SureOfEnglish
from tests.models.cosyvoice3.data.reviewing import reviewing
from tunebook import cli
from tunebook.audio import slicing, speakers, transcribe
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.speakers import SpeakerFinder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.frontend import Frontend

RATE, TONES = 16000, {"a": 200, "b": 500, "c": 900}
DIRECTIONS = speakers.unit(np.random.default_rng(0).normal(size=(len(TONES), 192)))
SEEDS = itertools.count()


def powers(wave):
    spectrum, hertz = np.abs(np.fft.rfft(wave)) ** 2, np.fft.rfftfreq(len(wave), 1 / RATE)
    found = np.array([spectrum[abs(hertz - tone) < 50].sum() for tone in TONES.values()])
    return found / found.sum()


def who(wave):
    return "".join(name for name, share in zip(TONES, powers(wave), strict=True) if share > 0.01)


def encode(wave):
    noise = np.random.default_rng(zlib.crc32(wave.numpy().tobytes())).normal(0, 0.055, 192)
    return (speakers.unit(powers(wave.numpy()) @ DIRECTIONS) + noise).astype(np.float32)


def talk(script):
    """A letter is 2 s of that voice, and a space is a pause of 0.3 s, at which one speaker's clip would go on."""
    rng, times = np.random.default_rng(next(SEEDS)), np.arange(2 * RATE) / RATE
    parts = (
        np.zeros(4800) if c == " " else 0.2 * np.sin(2 * np.pi * TONES[c] * times) + rng.normal(0, 1e-3, len(times))
        for c in f" {script} "
    )
    return np.concatenate(list(parts))


def write(path, wave):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, RATE)
    return path


@pytest.fixture
def tones(tmp_path, monkeypatch):
    class Whisper(SureOfEnglish):
        batch_size = 8

        def __call__(self, clips):
            return [f"{who(clip.mono())} take {next(SEEDS)}" for clip in clips]

    def speech(wave, rate, longest):
        loud = np.abs(wave[: len(wave) // 160 * 160]).reshape(-1, 160).max(1) > 0.005
        return (np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 100).reshape(-1, 2).tolist()

    monkeypatch.setattr(slicing, "_find_speech", speech)
    monkeypatch.setattr(transcribe, "Transcriber", lambda *_, **__: Whisper())
    monkeypatch.setattr(Frontend, "speaker_vector", lambda _, wave: encode(wave))


@pytest.fixture
def read(tmp_path, tones):
    def read(**flags):
        corpus = read_corpus(
            str(tmp_path / "in"), CorpusConfig(**flags), tmp_path / "work", find_encoder=lambda: encode
        )
        return [(clip.text.split()[0], clip.speaker) for clip in corpus.clips if not clip.problem]

    return read


@pytest.fixture
def run(tmp_path, tones, capsys):
    """Runs a command on in/. Gives the kept clips' true voices with their labels, the report and the output."""

    def run(command, *flags, source="in", name="ann"):
        own = ("--name", name, "--stop-after", "check") if command == "voice" else ()
        words = "--data.path", tmp_path / source, "--output", (out := tmp_path / command), *own, *flags
        shared = "--model.path", "builtin:demo", "--data.cache-dir", tmp_path / "cache", "--data.processes", 1
        cli.main(["cosyvoice3", command, *map(str, (*words, *shared))])
        root = out / "data" if command == "voice" else out
        report = json.loads((root / "data_report.json").read_text())
        dropped = set(itertools.chain(*report["dropped"].values()))
        rows = store.map_table(root / store.CLIPS).select(["id", "text", "speaker"]).to_pylist()
        kept = {(row["text"].split()[0], row["speaker"]) for row in rows if row["id"] not in dropped}
        return kept, report, "".join(capsys.readouterr())

    def refused(*words, **options):
        with pytest.raises(SystemExit):
            run(*words, **options)
        return capsys.readouterr().err

    run.refused = refused
    return run


@pytest.mark.parametrize("seed", range(12))
def test_people_are_found_in_any_number_and_keep_their_numbers(seed):
    rng = np.random.default_rng(seed)
    count, size = seed % 4 + 1, (40, 300, 1600)[seed // 4]
    # Two people have a cosine of 0.3, and one person's two sessions 0.75.
    common, own, session = (speakers.unit(rng.normal(size=shape)) for shape in (192, (count, 1, 192), (count, 2, 192)))
    centres = 0.3**0.5 * common + 0.45**0.5 * own + 0.25**0.5 * session
    voices, pairs = speakers.Voices(), set()
    for people in np.arange(size) % count, np.full(20, count - 1):
        vectors = centres[people, rng.integers(2, size=len(people))] + rng.normal(0, 0.055, (len(people), 192))
        labels = voices.label(speakers.unit(vectors), np.full(len(people), 1.5))
        assert np.mean(labels == speakers.UNCLEAR) <= 0.05 * (count > 1)
        pairs |= {pair for pair in zip(people, labels, strict=True) if pair[1] != speakers.UNCLEAR}
    assert len(pairs) == len({label for _, label in pairs}) == len(voices.sums) == count


@pytest.mark.parametrize("model", ["builtin:small", "builtin:demo"])
def test_a_weak_encoder_finds_nobody_and_takes_no_sample(model, capsys):
    finder = SpeakerFinder(SpeechDataConfig(speaker_sample="ann.wav"), open_folder(model, "prepare"))
    assert finder.find_encoder() is None
    assert "too weak" in capsys.readouterr().out
    with pytest.raises(UserError, match="stronger speaker encoder"):
        finder.check_sample()


def test_clips_end_where_the_voice_changes_and_labels_last(tmp_path, read):
    write(tmp_path / "in/2.wav", talk("a a a a"))
    assert read() == [("a", "")]
    write(tmp_path / "in/1.wav", talk("b b a a b aabb b a"))
    one, two = ("a", "speaker-1"), ("b", "speaker-2")
    assert read() == [one, two, one, two, ("ab", "(several)"), two, one]
    [table] = tmp_path.rglob("metadata.csv")
    table.write_text(table.read_text("utf-8-sig").replace("speaker-2", "Bob", 1))
    write(tmp_path / "in/0.wav", talk("c c c b"))
    assert read()[1:] == [("b", "Bob"), one, two, ("ab", "(several)"), two, one, ("c", "speaker-3"), two]


def test_a_short_remark_is_cut_out_of_a_monologue(tmp_path, read):
    write(tmp_path / "in/1.wav", talk("aa aa b aa aa"))
    assert read() == [("a", ""), ("b", "(several)"), ("a", "")]


def test_short_recordings_are_clustered_together_and_folders_name_their_main_voice(tmp_path, read):
    for number, (folder, voice) in enumerate(["aa"] * 5 + ["bb"] * 4 + ["ab", "ac", "ac", "bc"]):
        write(tmp_path / "in" / {"a": "ann", "b": "bob"}[folder] / f"{number}.wav", talk(voice))
    assert set(read()) == {("a", "ann"), ("b", "bob"), ("c", "speaker-3")}


def test_subtitled_clips_are_labelled_and_not_cut_again(tmp_path, read):
    write(tmp_path / "in/1.wav", talk("aaa bbb aabb aaa" + " " * 12))
    cues = {"a": (0.3, 6.3), "b": (6.6, 12.6), "ab": (12.9, 20.9), "a again": (21.2, 27.2)}
    lines = (f"00:{a:06.3f} --> 00:{b:06.3f}\n{text} says this.\n" for text, (a, b) in cues.items())
    (tmp_path / "in/1.vtt").write_text("\n".join(["WEBVTT\n", *lines]))
    found = read(check_subtitles=False, slice_seconds=(3, 10))
    assert found == [("a", "speaker-1"), ("b", "speaker-2"), ("ab", "(several)"), ("a", "speaker-1")]


def test_a_channel_leaves_out_what_leaks_into_it(tmp_path, read):
    first, second = talk("a a a"), talk("b b b")
    left, right = np.concatenate([first, 0.1 * second]), np.concatenate([0.1 * first, second])
    write(tmp_path / "in/1.wav", np.stack([left, right], 1))
    assert (read(channel=2), read(channel=1)) == ([("b", "")], [("a", "")])
    with pytest.raises(UserError, match=r"channel is 3, but .*1\.wav has only 2"):
        read(channel=3)


@pytest.mark.slow
def test_voice_keeps_the_main_speaker_or_the_chosen_one(tmp_path, run):
    write(tmp_path / "in/monday/1.wav", talk("aaa aaa bbb aabb aaa aaa aaa"))
    write(tmp_path / "in/tuesday/1.wav", talk("bbb aa"))  # where the guest says more
    kept, report, output = run("voice")
    assert kept == {("a", "ann")}
    assert {why: len(ids) for why, ids in report["dropped"].items()} == {"other_speaker": 2, "several_speakers": 1}
    assert "Left out 0.2 min of others (speaker-2) and 0.1 min in which the voice changes" in output
    sample = write(tmp_path / "bob.wav", talk("bb"))
    assert run("voice", "--data.speaker-sample", sample)[0] == {("b", "ann")}
    config = SpeechDataConfig(path=(str(tmp_path / "voice/data"),), speaker_sample=str(sample))
    sample.unlink()  # training opens the set with the same flags
    assert len(open_sources(config, open_folder("builtin:demo"))[0].selection.kept) == 2
    assert run("voice", "--merge-speakers")[0] == {("a", "ann"), ("b", "ann"), ("ab", "ann")}
    assert "nobody in the data" in run.refused("voice", "--data.speaker-sample", write(sample, talk("cc")))


@pytest.mark.slow
def test_voice_stops_with_samples_if_nobody_leads(tmp_path, run):
    write(tmp_path / "in/1.wav", talk("aaa bbb aaa bbb aaa bbb aaa bbb aa"))
    assert "no clear main speaker" in run.refused("voice")
    samples = {path.stem: who(soundfile.read(path)[0]) for path in (tmp_path / "voice/speakers").iterdir()}
    assert samples == {"speaker-1": "a", "speaker-2": "b"}
    assert run("voice", "--data.speaker", "speaker-2")[0] == {("b", "ann")}
    assert "which has speaker-1, speaker-2" in run.refused("voice", "--data.speaker", "bob")
    [table] = tmp_path.rglob("metadata.csv")
    table.write_text(table.read_text("utf-8-sig").replace("speaker-2", "ann", 1))  # may only mend a wrong label
    assert "no clear main speaker" in run.refused("voice")
    table.write_text(table.read_text("utf-8-sig").replace("speaker-2", "ann", 2))
    kept, report, _ = run("voice")
    assert (kept, report["kept"]) == ({("b", "ann")}, 4)


@pytest.mark.slow
def test_mended_labels_do_not_change_whose_voice_is_made(tmp_path, run):
    write(tmp_path / "in/1.wav", talk(" ".join(["aaaaa bb"] * 7)))
    run("voice")
    [table] = tmp_path.rglob("metadata.csv")
    table.write_text(table.read_text("utf-8-sig").replace("speaker-2", "ann", 3))
    assert "do not sound like the main speaker" in run.refused("voice")
    assert run("voice", "--data.speaker", "speaker-1")[1]["kept"] == 7 + 3


@pytest.mark.slow
def test_a_filter_does_not_make_the_guest_the_main_speaker(tmp_path, run):
    write(tmp_path / "in/1.wav", talk("aaaaaaaa bbb aaaaaaaa bbb aaaaaaaa bbb aaaaaaaa b aa"))
    assert run("voice", "--data.max-seconds", 10)[0] == {("a", "ann")}
    [table] = tmp_path.rglob("metadata.csv")  # as if Whisper had made nothing of the long clips
    table.write_text(re.sub(r"a take \d+", "", table.read_text("utf-8-sig"), count=3))
    assert run("voice", "--data.max-seconds", 10)[0] == {("a", "ann")}


@pytest.mark.slow
def test_prepare_labels_everyone_and_voice_takes_its_set(tmp_path, run):
    write(tmp_path / "in/1.wav", talk("aaa aaa bbb aaa aaa"))
    assert run("prepare")[0] == {("a", "speaker-1"), ("b", "speaker-2")}
    assert run("voice", source="prepare")[0] == {("a", "ann")}
    assert run("prepare", "--data.speaker", "speaker-2")[0] == {("b", "speaker-2")}


@pytest.mark.slow
def test_voice_on_ready_clips(tmp_path, run):
    def corpus(labels):
        with (tmp_path / "in/metadata.csv").open("w", newline="") as file:
            rows = ((f"{n}.wav", f"{voice} line {n}", labels.get(voice, "")) for n, voice in enumerate(voices))
            csv.writer(file).writerows([("file_name", "text", "speaker"), *rows])

    for number, voice in enumerate(voices := "aabaaabaa"):
        write(tmp_path / f"in/{number}.wav", talk(voice * 2))
    corpus({})
    assert run("voice")[0] == {("a", "ann")}
    assert run("voice", "--data.no-find-speakers")[0] == {("a", ""), ("b", "")}
    corpus({"a": "al", "b": "bo"})
    assert "2 speakers (al, bo)" in run.refused("voice")
    assert run("voice", "--data.no-find-speakers", name="bo")[0] == {("b", "bo")}


@pytest.mark.slow
def test_review_picks_the_voice_and_moves_clips_to_it(tmp_path, run):
    write(tmp_path / "in/1.wav", talk("aaa bbb aaa bbb aaa bbb aaa bbb aa"))
    run.refused("voice")
    with reviewing(tmp_path / "voice/data", "ann") as page:
        assert page.get("/clips").json()["speakers"] == ["speaker-1", "speaker-2"]
        for label, voice in ("speaker-2", "b"), ("speaker-1", "a"):  # the second undoes the first
            page.post("/voice", json={"key": next(iter(page.clips(search=label).values()))["key"]})
            promised = sorted(page.clips("dropped"))
            kept, report, _ = run("voice")
            assert (kept, report["dropped"]) == ({(voice, "ann")}, {"other_speaker": promised})

    write(tmp_path / "in/1.wav", talk("aaa aaa bbb aaa aaa aaa bbb"))
    shutil.rmtree(tmp_path / "voice")
    report = run("voice")[1]
    [guest, other] = report["dropped"]["other_speaker"]
    with reviewing(tmp_path / "voice/data", "ann") as page:
        assert page.saves(guest, speaker="ann")["reason"] is None
    assert run("voice")[1]["dropped"] == {"other_speaker": [other]}  # the guest has not become the voice


@pytest.mark.slow
def test_review_gives_clips_of_a_corpus_to_a_guest_and_back(tmp_path, run):
    for number, voice in enumerate("aaaba"):
        write(tmp_path / f"in/{number}.wav", talk(voice * 2))
    rows = (f"{number}.wav,Line {number},al\n" for number in range(5))
    (tmp_path / "in/metadata.csv").write_text("file_name,text,speaker\n" + "".join(rows))
    run("voice")
    with reviewing(tmp_path / "voice/data", "ann") as page:
        page.saves("3.wav", speaker="guest")
        assert run("voice")[1]["dropped"] == {"other_speaker": ["3.wav"]}
        assert page.saves("3.wav", speaker="ann")["reason"] is None
        assert run("voice")[1]["kept"] == 5
