import io
import itertools
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.audio.stand_in import SureOfEnglish
from tests.models.cosyvoice3.data.reviewing import outcome, reviewing, rows
from tunebook import cli
from tunebook.audio import slicing, transcribe
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.sheet import Sheet
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import extract, store
from tunebook.models.cosyvoice3.data.prepare_output import claim_output
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.review.doubt import differences, doubts_of
from tunebook.utils import files


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("text", "heard", "runs"),
    [
        ("Don't stop, now!", " don’t stop now", []),
        (
            "red green blue",
            "red grin blue.",
            [("both", "red "), ("text", "green "), ("heard", "grin "), ("both", "blue")],
        ),
        ("你好，世界。", "你好世间", [("both", "你好，世"), ("text", "界。"), ("heard", "间")]),
        ("مرحبا يا عالم", "مرحبا عالم", [("both", "مرحبا "), ("text", "يا "), ("both", "عالم")]),
        ("नमस्ते दुनिया", "नमस्ते", [("both", "नमस्ते "), ("text", "दुनिया")]),
        ("", "words", [("heard", "words")]),
    ],
)
def test_differences(text, heard, runs):
    assert differences(text, heard) == runs


def test_poor_sound_and_an_odd_pace_are_doubts():
    columns = {"background": [4, 2, 4, 4.0], "seconds": [4, 4, 1, 4.0], "text_tokens": [[0] * 12] * 4}
    doubts = doubts_of(store.with_missing_columns(pa.table(columns), store.SCHEMA))
    assert [doubt.score > 0 for doubt in doubts] == [False, True, True, False]
    assert doubts[1].notes[0].startswith("Noise or music: its background scores 2.0 of 5")
    assert doubts[2].notes == ("4.0 times the usual amount of text for its length",)


def test_a_corpus_is_never_changed_and_the_next_run_uses_its_corrections(clips, prepare, load, model, by_id, capsys):
    clips.add("short.wav", seconds=0.6)
    clips.add("blank.wav", "")
    clips.add("tiny.wav", seconds=0.05)
    clips.add("copy.wav", "Said again", samples=soundfile.read(clips.root / "5.wav", dtype="int16")[0])
    clips.add("gone.wav")
    (clips.root / "gone.wav").unlink()
    soundfile.write(clips.root / "unlisted.wav", clips.sound(), 16000)
    before, root = contents(clips.root), prepare(clips.root)
    with reviewing(root) as page:
        assert {name: clip["reason"] for name, clip in page.clips("dropped").items()} == {
            **outcome(root)[1],
            "tiny.wav": "too_short_to_tokenize",
        }
        assert page.clips()["short.wav"]["advice"] == "--data.min-seconds is 1"
        page.saves("0.wav", text="First try")
        page.saves("0.wav", text=' =a+b, "he"\n said ')
        page.saves("1.wav", review="drop")
        page.saves("2.wav", speaker="Zoë")
        page.saves("short.wav", review="keep")
        page.saves("copy.wav", review="keep")
        for name, why in {"blank.wav": "needs its text", "gone.wav": "cannot be", "tiny.wav": "cannot be"}.items():
            assert why in page.edit(name, review="keep").json()["error"]["message"]
        assert page.edit("3.wav", text=" ").status_code == page.edit("3.wav", text="a\ufffd").status_code == 400
        page.saves("blank.wav", text="Now with words")
        page.saves("unlisted.wav", text="Nobody listed this")
        promised = page.clips()
        assert rows(root / "metadata.csv")[0]["text"] == '\'=a+b, "he" said'  # no formula for a spreadsheet

        load(root)
        assert "is newer than the set" in capsys.readouterr().err
        kept, dropped = outcome(prepare(clips.root))
        assert kept == {name: clip["text"] for name, clip in promised.items() if not clip["reason"]}
        assert dropped == {"1.wav": "dropped_in_review", "gone.wav": "missing_audio", "tiny.wav": "too_short"}
        trained = load(root, validation_fraction=0)
        assert {utterance.id for utterance in trained.sources[0].train} == kept.keys() >= {"short.wav", "copy.wav"}
        assert load_tokenizer(model).decode(by_id(trained)["0.wav"].text) == '=a+b, "he" said'
        assert trained.report["speakers"]["Zoë"]["clips"] == 1
        assert contents(clips.root) == before

        # The page follows the run, and a second round builds on the first.
        assert page.clips()["unlisted.wav"]["reason"] is None
        page.saves("0.wav", text="Second thoughts")
        page.saves("1.wav", review="keep")
        clips.rows["blank.wav"]["text"] = clips.rows["4.wav"]["text"] = "The corpus has words"
        clips.save()
        page.saves("4.wav", text="Older than the corpus")
        kept, _ = outcome(prepare(clips.root.rename(clips.root.with_name("renamed"))))
        assert [kept[f"{n}.wav"] for n in (0, 1, 4)] == ["Second thoughts", "This is 1.wav", "The corpus has words"]
        assert "the corpus has a newer text" in capsys.readouterr().err
        assert page.clips()["4.wav"]["text"] == "The corpus has words"


def test_sources_and_clips_with_the_same_id_are_told_apart(make_clips, prepare, capsys):
    first, second = make_clips("first", 3), make_clips("second", 3, seed=1)
    for row in second.rows.values():
        row |= {"id": "007", "text": "The same words"}
    first.rows["0.wav"] |= {"id": "007", "text": "The same words"}
    for clips in first, second:
        clips.save()
    root = prepare(first.root, second.root)
    with reviewing(root) as page:
        clips = {clip["key"]: clip for clip in page.get("/clips").json()["clips"]}
        page.saves(clips["second/007"], text="One")
        page.saves(clips["second/007#3"], text="Three")
    prepare(first.root, second.root)
    texts = [store.map_table(root / "sources" / name / store.CLIPS)["text"].to_pylist() for name in ("first", "second")]
    assert (texts[0][0], texts[1]) == ("The same words", ["One", "The same words", "Three"])
    assert "no clip has" not in capsys.readouterr().err
    assert outcome(prepare(first.root))[0]["007"] == "The same words"
    assert "no clip has the source and id of 2 of the rows" in capsys.readouterr().err


def test_the_most_doubtful_come_first_and_pages_do_not_shift(make_clips, prepare, monkeypatch):
    clips = make_clips(count=22)
    clips.add("loud.wav", samples=clips.sound() * 3.4)
    clips.add("short.wav", seconds=0.95)
    heard = iter([f"this is {name}" for name in clips.rows])
    clips.rows["7.wav"]["text"], clips.rows["9.wav"]["text"] = "Some other thing", "That is 9.wav"
    clips.save()

    class Whisper(SureOfEnglish):
        batch_size = 8

        def __call__(self, batch):
            return [next(heard) for _ in batch]

    monkeypatch.setattr(extract, "Transcriber", lambda *_: Whisper())
    with reviewing(prepare(clips.root, "--data.check-transcripts")) as page:
        first = page.get("/clips").json()
        assert first["clips"][0]["name"] == "7.wav"
        top = {clip["name"]: clip for clip in first["clips"][1:4]}
        assert top.keys() == {"9.wav", "loud.wav", "short.wav"}
        assert top["9.wav"]["differences"] == [["text", "That "], ["heard", "this "], ["both", "is 9.wav"]]
        assert "error rate is" in top["9.wav"]["notes"][0]
        assert "clipped" in top["loud.wav"]["notes"][0]
        assert not any(clip["notes"] or clip["differences"] for clip in first["clips"][4:])
        assert page.saves("9.wav", text="This is 9.wav")["differences"] == []
        for clip in first["clips"][:5]:
            page.saves(clip, review="checked")
        rest = page.clips("open", start=first["next"])
        assert sorted([*rest, *(clip["name"] for clip in first["clips"])]) == sorted(clips.rows)
        assert list(page.clips("reviewed")) == [clip["name"] for clip in first["clips"][:5]]
        assert list(page.clips(search="OTHER THING")) == ["7.wav"]
    assert "7.wav" in outcome(prepare(clips.root, "--data.max-word-error-rate", 0.5))[0]  # a person has checked it


@pytest.fixture
def recording(make_clips, monkeypatch):
    """Six bursts, which a stand-in detector takes for speech. Whisper doubts the third, and hears none in the fifth."""
    folder, calls = make_clips("takes", 0), itertools.count()
    parts = [part for seconds in (4, 4, 4, 6, 4, 4) for part in (np.zeros(48000), folder.sound(seconds) + 0.5)]
    soundfile.write(folder.root / "talk.wav", np.concatenate(parts), 16000)

    def speech(wave, rate, longest):
        return (np.flatnonzero(np.diff(wave != 0, prepend=False, append=False)) / rate).reshape(-1, 2).tolist()

    class Whisper(SureOfEnglish):
        batch_size = 1

        def judge(self, clips, language=None):
            number = next(calls)
            return [
                transcribe.Transcript(f"Take {number}, he said", {2: 0.5, 4: 0.01}.get(number, 0.95), "en", number != 4)
            ]

    monkeypatch.setattr(slicing, "_find_speech", speech)
    monkeypatch.setattr(transcribe, "Transcriber", lambda *_, **__: Whisper())
    return folder.root


@pytest.fixture
def transcribed(recording, tmp_path):
    """A folder as `voice --stop-after transcription` leaves it, its table, and the clips' names."""
    with claim_output(root := tmp_path / "set", [str(recording)]):
        corpus = read_corpus(str(recording), CorpusConfig(), root / store.RECORDINGS)
    return root, corpus.files[0], [clip.id for clip in corpus.clips]


def test_recordings_are_corrected_in_their_own_table_before_and_after_the_check(transcribed, recording, prepare):
    root, table, names = transcribed
    with reviewing(root) as page:
        clips = page.clips()
        assert list(clips)[:2] == [names[2], names[4]]
        assert clips[names[2]]["notes"] == ["Whisper is only 50% sure of this text"]
        assert clips[names[4]]["reason"] == "no_speech"
        assert page.saves(names[2], text="Take two, he said")["differences"][1:3] == [
            ["text", "two, "],
            ["heard", "2, "],
        ]
        assert page.saves(names[4], text="It was speech")["reason"] is None
        page.saves(names[0], review="drop")
        assert [row["review"] for row in rows(table)] == ["drop", "", "", "", "", ""]

        kept, dropped = outcome(prepare(recording, "--data.max-seconds", 5))
        assert (kept[names[2]], kept[names[4]]) == ("Take two, he said", "It was speech")
        assert dropped == {names[0]: "dropped_in_review", names[3]: "too_long"}
        assert page.clips()[names[3]]["reason"] == "too_long"
        page.saves(names[3], review="keep")
        table.write_bytes(table.read_bytes().replace(b",drop,", b",,"))  # in a spreadsheet
        assert page.clips("dropped") == {}
        assert list(outcome(prepare(recording, "--data.max-seconds", 5))[0]) == names
        assert not (root / "metadata.csv").exists()

    table.write_bytes(table.read_bytes().replace(b",keep,", b",kep,"))
    with pytest.raises(UserError, match=r"metadata\.csv, line 5: review is 'kep'"):
        prepare(recording)


def test_an_edit_made_elsewhere_is_never_overwritten(transcribed, monkeypatch):
    root, table, names = transcribed

    def elsewhere(old, new):
        status = table.stat()
        table.write_bytes(table.read_bytes().replace(old, new))
        os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))  # as on a disk with a coarse clock

    with reviewing(root) as page:
        seen = page.clips()
        elsewhere(b"Take 0", b"Make 0")
        page.saves(seen[names[1]], text="Mine")
        page.saves(seen[names[0]], speaker="Ann")
        refused = page.edit(seen[names[0]], text="Mine too")
        assert (refused.status_code, refused.json()["text"]) == (409, "Make 0, he said")

        with files.locked(table.with_name(".lock")):  # a run is transcribing
            assert page.edit(seen[names[2]], text="Early").status_code == 423
        with monkeypatch.context() as patch:  # between the reading and the renaming
            patch.setattr(os, "fsync", lambda _: elsewhere(b"Take 3", b"Fake 3"))
            assert "has just changed" in page.edit(seen[names[2]], text="Racing").text
        assert page.clips()[names[2]]["text"] == "Take 2, he said"
        assert [row["text"][:6] for row in rows(table)[:4]] == ["Make 0", "Mine", "Take 2", "Fake 3"]
        assert rows(table)[0]["speaker"] == "Ann"

        elsewhere(table.read_bytes().splitlines(keepends=True)[-1], b"")
        assert page.edit(seen[names[5]], text="Deleted").status_code == 404


def test_edits_that_an_open_spreadsheet_undid_are_applied_again_and_its_own_stay(transcribed):
    root, table, names = transcribed
    with reviewing(root) as page:
        page.saves(names[0], text="First")
        opened = table.read_bytes()
        for text in "Second", "Third":
            page.saves(names[0], text=text)
        page.saves(names[0], review="drop")
        page.saves(names[1], text="Mine")
        assert page.get("/undone").json() == {"count": 0}
        table.write_bytes(opened.replace(b"Take 1", b"Make 1").replace(b"Take 2", b"Make 2"))
        page.saves(names[3], review="checked")
        assert page.get("/undone").json() == {"count": 2}
        assert page.post("/redo").json() == {"count": 0}
    found = [(row["text"][:6], row["review"]) for row in rows(table)[:4]]
    assert found == [("Third", "drop"), ("Make 1", ""), ("Make 2", ""), ("Take 3", "checked")]


def test_only_the_sets_own_audio_is_served_and_only_to_its_own_page(transcribed, recording):
    root, table, names = transcribed
    outside = str(recording / "talk.wav"), os.path.relpath(recording / "talk.wav", table.parent)
    with table.open("a") as file:
        file.writelines(f"{name},Not a clip\n" for name in outside)
    with reviewing(root) as page:
        clips, before = page.clips(), table.read_bytes()
        key = {"key": clips[names[3]]["key"]}
        wav = page.get("/audio", params=key).content
        played, stored = (soundfile.read(file)[0] for file in (io.BytesIO(wav), table.parent / names[3]))
        np.testing.assert_allclose(played, stored, atol=1e-4)
        assert b"ynthetic" not in wav
        part = page.get("/audio", params=key, headers={"Range": "bytes=100-"})
        assert (part.status_code, part.content) == (206, wav[100:])
        for name in outside:
            assert page.get("/audio", params={"key": clips[name]["key"]}).status_code == 404
            assert page.get("/audio", params={"key": name}).status_code == 404

        edit = {**key, "changes": {"review": "drop"}, "was": {"review": ""}}
        for stranger in {"Origin": "http://other.test"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "other.test"}:
            assert page.get("/clips", headers=stranger).status_code == 403
            assert page.get("/audio", params=key, headers=stranger).status_code == 403
            assert page.post("/edit", json=edit, headers=stranger).status_code == 403
            assert page.post("/redo", headers=stranger).status_code == 403
        assert page.post("/edit", json=edit | {"changes": {"file_name": "x"}}).status_code == 400
        assert page.edit(names[0], text="a" * 20_001).status_code == 400
        assert table.read_bytes() == before


def test_segments_are_played_alone_and_a_long_file_in_part(clips, prepare):
    clips.add("long.wav", seconds=70)
    clips.add("whole.wav", seconds=5, start=1, end=3)
    with reviewing(prepare(clips.root)) as page:
        for name, seconds in {"long.wav": 60, "whole.wav@1": 2}.items():
            wav = page.get("/audio", params={"key": page.clips()[name]["key"]}).content
            assert soundfile.info(io.BytesIO(wav)).duration == seconds


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from(",;\t|"), st.lists(st.text("ab ,;|\"'=1é好", min_size=1).map(str.strip), min_size=3, max_size=3))
def test_a_sheet_changes_only_the_cells_that_are_set(tmp_path_factory, separator, texts):
    table = tmp_path_factory.mktemp("sheet") / "metadata.csv"
    lines = ["My clips", "file_name,text,note", 'a.wav,"two\nlines",x', "", "b.wav,as typed,y", "c.wav,short"]
    table.write_text("\n".join(lines).replace(",", separator), "utf-16")
    sheet = Sheet(table, CorpusConfig())
    for index, text in (0, texts[0]), (2, texts[1]), (0, texts[2]):
        sheet.set(index, {"text": text})
        sheet.save()
    title, rest = table.read_text("utf-8-sig").split("\n", 1)
    assert (title, rest.split("\n")[3]) == (lines[0], lines[4].replace(",", separator))
    sheet.add_column("review")
    sheet.save()
    assert Sheet(table, CorpusConfig()).rows == sheet.rows
    assert [row["text"] for row in sheet.rows] == [texts[2], "as typed", texts[1]]
    table.write_text(table.read_text("utf-8-sig").split("\n", 1)[1], "utf-8")
    found = rows(table, delimiter=separator)
    assert [(row["review"], row["note"]) for row in found] == [("", "x"), ("", "y"), ("", "")]
    assert found[0]["text"] in (texts[2], f"'{texts[2]}")


def test_a_text_with_bare_commas_survives_a_new_column(transcribed, recording):
    root, table, names = transcribed
    table.write_bytes(table.read_bytes().replace(b'"', b""))
    with reviewing(root) as page:
        page.saves(names[1], review="checked")
    clips = list(read_corpus(str(recording), CorpusConfig(), root / store.RECORDINGS).clips)
    assert [(clip.text, clip.review) for clip in clips[:2]] == [
        ("Take 0, he said", None),
        ("Take 1, he said", "checked"),
    ]


def test_folders_that_cannot_be_reviewed(clips, prepare, tmp_path, capsys):
    def refusal(folder):
        with pytest.raises(SystemExit):
            cli.main(["cosyvoice3", "review", str(folder), "--port", "0"])
        return capsys.readouterr().err

    assert "give the --output folder" in refusal(clips.root)
    root = prepare(clips.root)
    assert f"a copy of the prepared set {root}" in refusal(prepare(root, output=tmp_path / "copy"))
    shutil.copytree(root, tmp_path / "voice/data")
    (tmp_path / "voice/voice.json").write_text(json.dumps({"format": 1, "name": "ann"}))
    (tmp_path / "voice/data/metadata.csv").write_text("id,text\n0.wav,One\n0.wav,Two\n")
    assert "line 3: 0.wav has a row already" in refusal(tmp_path / "voice")
    store.write_manifest(root, {"unfinished": True})
    assert "not fully prepared" in refusal(root)
