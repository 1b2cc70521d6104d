"""Corpora in the shapes that they are published in: each clip gets its words and its speaker, or the run stops."""

import json
import shutil
import tracemalloc

import pytest

from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpora.reading import UntranscribedError
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.scan import scan

FERRY = "The ferry leaves at noon, weather allowing."
FOG = "今天早上河边有雾"
EMILIA = ["EN_B00000_S00000", "EN_B00000_S00001", "EN_B00001_S00000", "EN_B00001_S00001"]


def clips(path, **flags):
    return list(read_corpus(str(path), CorpusConfig(**flags), transcribe=False).clips)


@pytest.fixture
def read(tmp_path):
    def read(files, audio=("a1.wav", "b2.wav"), at="", **flags):
        for name, content in {**dict.fromkeys(audio, "sound"), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return clips(tmp_path / at, **flags)

    return read


def texts(found):
    return [clip.problem or clip.text for clip in found]


def speakers(found):
    return [clip.problem or clip.speaker for clip in found]


@pytest.mark.parametrize(
    ("case", "first", "expected"),
    [
        ("aishell3-pinyin-between-characters", FOG, ["SPK0001"] * 2 + ["SPK0002"] * 2),
        ("aishell3-pinyin-between-characters/train/content.txt", FOG, ["SPK0001"] * 2 + ["SPK0002"] * 2),
        ("baker-prosody-marks", f"{FOG}。", [""] * 4),
        ("emotion-read-as-speaker", FERRY, ["0011"] * 6),
        ("table-loses-speaker-folders", "THE FERRY LEAVES AT NOON WEATHER ALLOWING", ["11", "11", "12", "12"]),
        ("vctk-mic-suffix", FERRY, ["p901", "other_microphone"] * 2 + ["p902", "other_microphone"] * 2),
        ("festival-prompts", FERRY, [""] * 6),
        ("jsut-colon", "船は正午に港を出ます。", [""] * 4),
        ("json-sidecars", FERRY, EMILIA),
        ("emilia-many-lists", FERRY, EMILIA),
        ("wrapped-row-kept-short", FERRY, ["", "", "malformed_row", ""]),
        ("invisible-mark-in-path", FERRY, ["ann"] * 5),
    ],
)
def test_published_shapes(cases, tmp_path, case, first, expected):
    name, _, inner = case.partition("/")
    root = tmp_path / "data"
    for file in (cases / "corpora" / name / "data").rglob("*.*"):
        if file.is_file():
            (copy := root / file.relative_to(cases / "corpora" / name / "data")).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(file, copy)
    for clip in (cases / "corpora" / name / "clips.txt").read_text().split():
        (root / clip).parent.mkdir(parents=True, exist_ok=True)
        (root / clip).write_text("sound")
    found = clips(root / inner)
    assert (found[0].text, speakers(found)) == (first, expected)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("去 qu4 哪儿 nar3", "去哪儿"),
        ("“下雨#2了#3”，他#1说#4。", "“下雨了”，他说。"),
        ("下雨%了$他%说$", "下雨了他说"),
        ("港(みなと)を出《で》ます。,ミナトヲデマス。", "港を出ます。"),
        ("银行(hang2)到了", "银行到了"),
        ("(3개)/(세 개) 주세요", "세 개 주세요"),
        *[(text, text) for text in ("排名#1的歌", "Play C#4.", "我 用 mp3", "涨了5%", "東京(日本)", "给[j][ǐ]予")],
    ],
)
def test_readings_and_prosody_marks_are_not_words(read, written, said):
    assert texts(read({"a1.txt": written}, ["a1.wav"])) == [said]
    assert texts(read({"wav.scp": "a a1.wav", "text": f"a {written}"}, [], at="wav.scp")) == [said]
    assert texts(read({"metadata.jsonl": json.dumps({"audio": "a1", "text": written})}, [], at="metadata.jsonl")) == [
        said
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a1.txt", "0.000000\t1.500000\tThe ferry\n\\\t100.0\t900.0\n1.5\t3\tleaves.\n", "The ferry leaves."),
        ("a1.txt", "0,25\t1,5\tThe ferry leaves.", "The ferry leaves."),
        ("a1.txt", "# Exported in May\nstart\tend\tlabel\n0.0\t1.5\tHello.", "Hello."),
        ("a1.txt", "0.0\t1.5\tThe ferry\nleaves.", "malformed_row"),
        ("a1.txt", "0.0;1.5;Hello.", "malformed_row"),
        ("a1.TXT", "0 46797 The ferry leaves.", "The ferry leaves."),
        ("a1.lab", "0 900000 sil\n900000 4000000 ferry -81.5\n4000000 9000000 leaves\n", "ferry leaves"),
        ("a1.lab", "0.0 0.4 今天\n0.4 0.9 有雾", "今天有雾"),
        ("a1.txt", "[00:00.000 --> 00:02.000] The ferry\n[00:02.000 --> 00:03.000] leaves.", "The ferry leaves."),
        (
            "a1.srt",
            "1\n00:00:00,0 --> 00:00:01,0\n<i>The</i>\nferry\n\n2\n0:00:01,0 --> 0:00:02,0\nleft",
            "The ferry left",
        ),
        ("a1.vtt", "WEBVTT\n\n00:00.000 --> 00:02.000 align:start\n<v Ann>Hello.", "Hello."),
        ("a1.wav.trn", "今天有雾\njin1 tian1 you3 wu4\nj in1 t ian1 ii iu3 uu u4", "今天有雾"),
        ("a1.lab", "0 10 sil\n10 20 hh\n20 30 ah0\n30 40 l\n40 50 ow1", "phonetic_labels"),
        ("a1.lab", "#\n0.2 125 pau\n0.3 125 hh\n0.4 125 ay", "phonetic_labels"),
        *[
            ("a1.txt", text, text)
            for text in ("10 20 people came", "0 1 2 3", "1990 2000 were good", "#", "9:30 sharp")
        ],
    ],
)
def test_a_side_car_gives_its_words_alone(read, name, content, expected):
    assert texts(read({name: content}, ["a1.wav"])) == texts(read({}, [], at="a1.wav")) == [expected]


def test_a_long_recording_is_cut_at_its_labels(read):
    found = read({"a1.txt": "1.5\t4.0\tOne.\n40.0\t44.5\tTwo."}, ["a1.wav"])
    assert [(c.text, c.audio.start, c.audio.end) for c in found] == [("One.", 1.5, 4), ("Two.", 40, 44.5)]


@pytest.mark.parametrize(
    ("first", "expected"),
    [("[Music]", "Hello."), ("♪ Row the boat ♪", "annotated_subtitle"), ("BOB: Hi.", "annotated_subtitle")],
)
def test_a_short_clip_takes_the_words_of_its_subtitles_if_they_are_one_speakers(read, first, expected):
    content = f"00:00.000 --> 00:01.000\n{first}\n\n00:01.000 --> 00:03.000\nANN: Hello."
    assert texts(read({"a1.vtt": content}, ["a1.wav"])) == [expected]


def test_a_list_of_texts_wins_over_phone_labels(read):
    files = {"lab/a1.lab": "#\n0.3 125 hh\n0.4 125 ay", "etc/txt.done.data": '( a1 "Say \\"hi\\"." )'}
    assert texts(read(files, ["wav/a1.wav"])) == ['Say "hi".']


@pytest.mark.parametrize("step", [1, -1])
def test_side_cars_in_a_code_page_are_read_together(read, step):
    said = ["谢谢", "小猫", "今天早上河边有雾，我们明天去买水果。", "请把窗户轻轻关上，小猫在院子里睡觉。"][::step]
    files = {f"{n}.txt": text.encode("gbk") for n, text in enumerate(said)}
    files |= {"4.txt": "你好，很高兴见到你".encode(), "5.txt": "再见".encode("utf-16")}
    assert texts(read(files, [f"{n}.wav" for n in range(6)])) == [*said, "你好，很高兴见到你", "再见"]


def test_a_caption_and_empty_cells_are_not_text(read):
    rows = "file,caption,utterance,instruct,speaker,start,end\na1,A calm man,Hi,None,nan,,2\nb2,Loud,None,nan,Nan,1,3"
    found = [(c.text, c.instruct, c.speaker, c.audio.start, c.audio.end) for c in read({"metadata.csv": rows})]
    assert found == [("Hi", None, "", 0, 2), ("None", None, "Nan", 1, 3)]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file,text\na1.wav,Nobody had told\nthe gardener, it seems.\nb2.wav,Fine."},
        {"metadata.csv": "a1|It rained.\nThen it\nstopped.\nb2|Fine."},
        {"list.txt": "a1 Nobody had told\nthe gardener.\nb2 Fine."},
    ],
)
def test_half_a_wrapped_row_is_not_kept(read, files):
    assert texts(read(files)) == ["malformed_row", "Fine."]


def test_half_a_wrapped_kaldi_text_is_not_kept(read):
    found = read({"wav.scp": "a1 a1.wav\nb2 b2.wav", "text": "a1 Nobody had told\nthe gardener.\nb2 Fine."})
    assert texts(found)[:2] == ["malformed_row", "Fine."]


def test_a_missing_clip_does_not_cost_the_row_above(read):
    found = read({"metadata.csv": "file,text\na1,One\nc3,Gone\nb2,Two.\n\nTwo clips in all"})
    assert texts(found) == ["One", "missing_audio", "Two.", "missing_audio"]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("alice/day1 alice/day2 bob/day1 bob/day2", "alice alice bob bob"),
        ("day1/alice day1/bob day2/alice", "alice bob alice"),
        ("alice/Angry alice/Sad bob/Angry", "alice alice bob"),
        ("north/1 south/1", "north/1 south/1"),
    ],
)
def test_folders_name_the_speakers(read, folders, expected, listed):
    audio = [f"{folder}/clip.wav" for folder in folders.split()]
    files = (
        {"metadata.csv": "\n".join(f"{name}|Hi." for name in audio)} if listed else {f"{n}.txt": "Hi." for n in audio}
    )
    assert speakers(read(files, audio)) == expected.split()


COMPOSED, DECOMPOSED = "Jos\u00e9", "Jose\u0301"


@pytest.mark.parametrize("other", [DECOMPOSED, f"\u202a{COMPOSED}"])
@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file,text,speaker\na1,Hi,{0}\nb2,Ho,{1}"},
        {"metadata.csv": "a1|Hi\nb2|Ho\nc3|Ha"},
        {"wav.scp": "a1 a1.wav\nb2 b2.wav", "text": "a1 Hi\nb2 Ho", "utt2spk": "a1 {0}\nb2 {1}"},
        {"{0}/a1.txt": "Hi", "{1}/b2.txt": "Ho"},
    ],
)
def test_a_name_is_one_speaker_however_unicode_spells_it(read, files, other):
    files = {name.format(COMPOSED, other): text.format(COMPOSED, other) for name, text in files.items()}
    found = read(files, [f"{COMPOSED}/a1.wav", f"{other}/b2.wav", "ann/c3.wav"])
    assert [clip.speaker for clip in found if clip.text in ("Hi", "Ho")] == [COMPOSED] * 2


def test_namesakes_stay_apart_however_unicode_spells_them(read):
    audio = [f"north/{COMPOSED}/a1.wav", f"south/{DECOMPOSED}/a1.wav"]
    assert speakers(read({f"{name}.txt": "Hi" for name in audio}, audio)) == [f"north/{COMPOSED}", f"south/{COMPOSED}"]


def test_a_title_in_a_kaldi_file_costs_no_clip(read):
    found = read({"wav.scp": "a1 a1.wav\nb2 b2.wav", "text": "My transcripts\na1 Hi\nb2 Ho"})
    assert texts(found) == ["Hi", "Ho", "missing_audio"]


def test_numbered_speakers_of_two_listings_stay_apart(read):
    folders = "north", "south"
    files = {f"{name}/metadata.csv": "file,text,speaker\na1,Hi,1\nb2,Ho,ann" for name in folders}
    found = read(files, [f"{name}/{clip}.wav" for name in folders for clip in ("a1", "b2")])
    assert speakers(found) == ["north/1", "ann", "south/1", "ann"]


@pytest.mark.parametrize("cells", [("Angry", "Sad"), ("F", "M"), ("en", "zh"), ("3.5", "4.25")])
def test_no_other_column_is_taken_for_a_speaker(read, cells):
    assert speakers(read({"metadata.csv": "a1|Hi there.|{}\nb2|Well then.|{}".format(*cells)})) == ["", ""]


@pytest.mark.parametrize("cells", [("news", "story"), ("48213", "51077")])
def test_a_column_that_may_be_speakers_stops_with_the_rows_and_the_flag(read, cells):
    files = {"metadata.csv": "a1|Hi there.|{}\nb2|Well then.|{}".format(*cells)}
    with pytest.raises(UserError, match=r"(?s)--data.speaker-column 3.*--data.text-column 2.*\n  a1\|Hi there"):
        read(files)
    assert speakers(read(files, speaker_column="3")) == list(cells)
    assert [(clip.text, clip.speaker) for clip in read(files, text_column="2")] == [
        ("Hi there.", ""),
        ("Well then.", ""),
    ]


def test_two_versions_of_a_list_are_not_joined(read):
    with pytest.raises(UserError, match=r"(?s)several lists.*--data.path.*a1\|Old.*a1\|New"):
        read({"v1.csv": "a1|Old\nb2|Same", "v2.csv": "a1|New\nb2|Same"})


@pytest.mark.parametrize("listed", [False, True])
def test_test_is_left_out_with_no_folder_named_train(read, listed):
    files = (
        {f"{n}/metadata.csv": "a1|Hi" for n in ("test", "wavs")}
        if listed
        else {"test/a1.txt": "Hi", "wavs/a1.txt": "Hi"}
    )
    assert texts(read(files, ["test/a1.wav", "wavs/a1.wav"])) == ["other_split", "Hi"]


@pytest.mark.parametrize(
    ("files", "at", "message"),
    [
        ({"wavs/a1.TextGrid": 'File type = "ooTextFile"'}, "", "(?s)seems to hold transcripts.*ooTextFile"),
        ({"wavs/a1.en.lrc": "1"}, "", "seems to hold transcripts"),
        ({"all.xml": '<u id="a1">Hi</u><u id="b2">Ho</u>'}, "", "seems to hold transcripts"),
        ({"script.txt": "One.\nTwo.\nThree."}, "", "seems to hold transcripts"),
        ({"wavs/a1.json": '{"asr": "We counted the boats twice."}'}, "", "--data.text-column"),
        ({"metadata.csv": "a1|Hi\nb2|Ho"}, "wavs", r"metadata\.csv\. Give --data.path"),
        ({"txt/a1.txt": "Hi"}, "wavs", r"a1\.txt\. Give --data.path"),
    ],
)
def test_whisper_does_not_start_beside_transcripts(read, files, at, message):
    with pytest.raises(UserError, match=message):
        read(files, ["wavs/a1.wav", "wavs/b2.wav", "wavs/c3.wav"], at)


def test_a_json_side_car_takes_the_column_flags(read):
    found = read({"a1.json": '{"asr": "Hi", "who": "ann"}'}, ["a1.wav"], text_column="asr", speaker_column="who")
    assert [(clip.text, clip.speaker) for clip in found] == [("Hi", "ann")]


def test_notes_do_not_keep_whisper_from_recordings(read):
    with pytest.raises(UntranscribedError):
        read({"notes.txt": "Recorded in May", "a1.json": '{"device": "H4n"}', "README.txt": "Has a1 and b2"})


@pytest.mark.parametrize("output", ["out", "."])
def test_a_run_inside_its_corpus_does_not_read_itself(read, output):
    before = read({"a/list.txt": "a1|Hi\nb2|Ho"}, ["a/a1.wav", "a/b2.wav"])
    written = {".tunebook": "", "metrics.jsonl": '{"id": "a1", "text": "x"}', "evaluation/a1.wav": "sound"}
    assert read({f"{output}/{name}": content for name, content in written.items()}, []) == before


def problems(tmp_path, said):
    (tmp_path / "a.wav").touch()
    found = (Clip(id="a", origin="a", audio=AudioRef(str(tmp_path / "a.wav")), text=text) for text in said)
    return scan(found, 100, True)[0]["problem"].to_pylist()


def test_letters_lost_to_a_code_page_drop_their_rows(tmp_path):
    polish = ["Cześć, proszę wpisać", "Dziękuję bardzo.", "Proszę o wodę.", "Żaba skacze.", "Idę", "Dobry dom."]
    saved = [text.encode("cp1252", "replace").decode("cp1252") for text in polish]
    assert problems(tmp_path, saved) == ["lost_letters"] * 5 + [None]
    assert problems(tmp_path, [saved[0], "Is it you?"]) == ["lost_letters", None]
    sound = ["Is it you? said he.", "What?? No!", "你好?我很好", "Quoi ? Non.", "See a.com/watch?v=1", '"Why?" he said']
    assert problems(tmp_path, sound) == [None] * len(sound)


def test_a_huge_cell_costs_no_more_than_its_file(read, tmp_path):
    (tmp_path / "metadata.csv").write_text(f"file|text\na1|{'so it is ' * 700_000}\nb2|Fine.")
    read({})  # imports
    tracemalloc.start()
    table, _ = scan(clips(tmp_path), 100, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table[:].select(["problem", "text"]).to_pydict() == {
        "problem": ["oversized_text", None],
        "text": ["", "Fine."],
    }
    assert peak < 40 << 20
