"""Corpora that could be misread with no error."""

import pytest

from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(files, audio=("a1.wav", "b2.wav"), **flags):
        for name, text in {**dict.fromkeys(audio, "sound"), **files}.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_text(text)
        return list(read_corpus(str(tmp_path / "in"), CorpusConfig(**flags), tmp_path / "work").clips)

    return read


@pytest.mark.parametrize(
    "text", ["Hello, world", 'He said, "yes"', '"Yes", he said', 'Well, "yes", sir', "A, b, c.", '"No," I said']
)
@pytest.mark.parametrize(
    ("header", "tail", "speaker"),
    [
        ("", "", ""),
        ("file_name,text", "", ""),
        ("file_name,text,", "", ""),
        ("file_name,text,speaker", ",ann", "ann"),
        ("file_name,text,speaker", ",", ""),
    ],
)
def test_a_text_typed_without_quotes_stays_whole(read, header, tail, speaker, text):
    clips = read({"metadata.csv": f"{header}\na1.wav,{text}{tail}\nb2.wav,Fine, thanks{tail}"})
    assert [(c.text, c.speaker, c.problem) for c in clips] == [(text, speaker, None), ("Fine, thanks", speaker, None)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [("a1.wav,Well, yes", "malformed_row"), ("a1.wav,Well., ann", "Well."), ("a1.wav, Well, ann", "Well")],
)
def test_half_a_sentence_is_not_taken_for_a_speaker(read, row, expected):
    (clip,) = read({"metadata.csv": f"file_name,text,speaker\n{row}"}, ["a1.wav"])
    assert (clip.problem or clip.text) == expected


@pytest.mark.parametrize("header", ["", "file_name,text,speaker"])
def test_a_stray_space_after_a_quoted_text_changes_nothing(read, header):
    clips = read({"metadata.csv": f'{header}\na1.wav,"Hi, you", ann \nb2.wav,"Say ""yes""", ann'})
    assert [(clip.text, clip.speaker) for clip in clips] == [("Hi, you", "ann"), ('Say "yes"', "ann")]


def test_a_text_typed_without_quotes_stays_whole_before_a_quoted_cell(read):
    table = 'file_name,text,speaker,instruct,recording,at_seconds\na.flac,Well, yes,bob,,"bob/a, b.wav",0'
    (clip,) = read({"metadata.csv": table}, ["a.flac"])
    assert (clip.text, clip.speaker, clip.instruct, clip.problem) == ("Well, yes", "bob", None, None)


@pytest.mark.parametrize("name", ["none", "NA", "nan", "-"])
def test_an_id_is_never_taken_for_an_empty_cell(read, name):
    (clip,) = read({"metadata.csv": f"id,file,text\n{name},a1.wav,Hi"}, ["a1.wav"])
    assert (clip.id, clip.problem) == (name, None)


def test_side_cars_from_several_editors_and_a_damaged_one(read, tmp_path):
    said = "Сегодня хорошая погода, пойдём в парк."
    saved = [said.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1251")] + [bytes(500), b"Yes."]
    (tmp_path / "in").mkdir()
    for number, data in enumerate(saved):
        (tmp_path / f"in/{number}.txt").write_bytes(data)
    clips = read({}, [f"{number}.wav" for number in range(6)])
    assert [clip.problem or clip.text for clip in clips] == [said] * 4 + ["unreadable_transcript", "Yes."]


def test_a_quoted_line_break_does_not_hide_a_column(read):
    clips = read({"metadata.csv": 'a1.wav,It left.,ann\nb2.wav,"Two\nlines here",ann'})
    assert [(clip.text, clip.speaker) for clip in clips] == [("It left.", "ann"), ("Two lines here", "ann")]


def test_a_known_speaker_may_have_a_stray_space(read):
    clips = read({"metadata.csv": "file_name,text,speaker\na1.wav,Well, ann\nb2.wav,Yes,ann"})
    assert [(clip.text, clip.speaker, clip.problem) for clip in clips] == [("Well", "ann", None), ("Yes", "ann", None)]


@pytest.mark.parametrize("text", ["Yes", "Yes."])
def test_a_zero_byte_is_named_and_not_taken_for_utf16(read, text):
    with pytest.raises(UserError, match="line 2: this is not utf-8 text"):
        read({"metadata.csv": f"file_name,text\na1.wav,{text}\0\n"})


def test_a_last_column_is_the_text_only_if_it_is_the_normalized_one(read):
    def texts(first, second, **flags):
        return [clip.text for clip in read({"metadata.csv": f"a1|{first}\nb2|{second}"}, **flags)]

    assert texts("Hi there.|3.21", "Well then.|4.5") == ["Hi there.", "Well then."]
    assert texts("In 1984.|In nineteen eighty-four.", "共3个。|共三个。") == ["In nineteen eighty-four.", "共三个。"]
    numbered = read({"metadata.csv": "a1|0|Hi there.\nb2|1|Well then."})
    assert [(clip.speaker, clip.text) for clip in numbered] == [("0", "Hi there."), ("1", "Well then.")]
    phonemes = "你好世界。|ni3 hao3 shi4 jie4", "谢谢大家。|xie4 xie4 da4 jia1"
    with pytest.raises(UserError, match=r"--data\.text-column"):
        texts(*phonemes)
    assert texts(*phonemes, text_column="2") == ["你好世界。", "谢谢大家。"]


def test_an_empty_normalized_text_falls_back(read):
    clips = read({"metadata.csv": "file,text,normalized_text\na1,2,Two\nb2,Three,"})
    assert [clip.text for clip in clips] == ["Two", "Three"]


def test_folders_of_side_cars_are_splits(read):
    names = ["dev-clean/1", "test-clean/2", "train-clean-100/3"]
    corpus = {f"{name}.txt": name for name in names}, [f"{name}.wav" for name in names]
    assert [clip.problem or clip.split for clip in read(*corpus)] == ["validation", "other_split", "train"]
    assert [(clip.text, clip.problem) for clip in read(*corpus, split="test")] == [("test-clean/2", None)]
    with pytest.raises(UserError, match="no folder"):
        read(*corpus, split="other")


def test_transcripts_in_a_tree_of_their_own(read):
    texts = {"txt/ann/1.txt": "One", "txt/bob/1.txt": "Two", "txt/bob/2.txt": "Gone"}
    clips = read(texts, ["wav48/ann/1.wav", "wav48/ann/2.wav", "wav48/bob/1.wav"])
    expected = [("One", "ann"), ("no_transcript", "ann"), ("Two", "bob"), ("missing_audio", "")]
    assert [(clip.problem or clip.text, clip.speaker) for clip in clips] == expected


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_an_empty_json_does_not_start_whisper(read, content):
    with pytest.raises(UserError, match=r"transcripts\.json names none of the audio"):
        read({"transcripts.json": content})


def test_text_files_that_are_not_read_are_named(read, capsys):
    read({"notes.txt": "Recorded in May", "a1.json": "{}", "b2.info.json": "{}"})
    assert "not read as transcripts: a1.json, b2.info.json, notes.txt" in capsys.readouterr().err
