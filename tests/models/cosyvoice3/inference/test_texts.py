"""Splitting a text, and reading a file of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.audio.corpora.columns import as_text
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data.transcripts import encode
from tunebook.models.cosyvoice3.inference.prompter import Prompter
from tunebook.models.cosyvoice3.inference.segmentation import segments
from tunebook.models.cosyvoice3.inference.text_file import file_name, read_lines
from tunebook.text.normalization import as_spoken

TEXTS = ["Well, yes; it is.", 'She said "no".', "Déjà vu"]


AS_TYPED = [
    ".5 percent",
    "$42.50 at 09:05, -5 or 3% in the 1990s",
    "Der Zug hat 12 Wagen",
    "15.000 rupiah",
    "A café has 3 cats",
    "A cafe has 3 cats",
    "오늘 新 도서관에 같이 갑시다.",
    "The sign 茶 means tea. Mr. Lee",
    "Press 1 for room 10",
    "Wait...  what?!",
    "高 3.5 m²（大约）.[breath]好，",
]


def test_the_lm_gets_the_tokens_that_training_gave_it(demo):
    prompter = Prompter(demo.folder)
    for text in AS_TYPED:
        assert segments(text, len) == [" ".join(text.split())]
        [trained] = encode([as_spoken(as_text(text))], prompter.tokenizer).to_pylist()
        [request] = prompter.requests(text, demo.voice(), None, 0, demo.sampling, clean=True)
        ids = list(request.input_ids)
        assert ids[ids.index(prompter.marker) + 1 : -1] == trained


@pytest.mark.parametrize(
    ("typed", "spoken"),
    [
        ("Chapter 1\n\nit was late\n", "Chapter 1. it was late"),
        ("The ferry (old)\r\nIt left at noon.", "The ferry (old). It left at noon."),
        ("Bring:\n- 2 eggs\n- salt", "Bring: - 2 eggs. - salt"),
        ("<strong>Why?</strong>\n\n* * *\n\nSo.", "<strong>Why?</strong> * * * So."),
        ("第一章\n\n他来了，\n又走了。", "第一章。他来了，又走了。"),
        ("好" * 30 + "\n了。", "好" * 30 + "了。"),
        ("오늘은\n\n갑시다.", "오늘은. 갑시다."),
        ("It left\nat noon.", "It left at noon."),
        ("On " + "and on " * 8 + "to\nParis.", "On " + "and on " * 8 + "to Paris."),
    ],
)
def test_a_heading_gets_a_pause_and_a_wrapped_line_gets_none(typed, spoken):
    assert segments(typed, len) == [spoken]
    assert segments(typed, len, clean=False) == [" ".join(typed.split())]


@pytest.mark.parametrize(
    "phrase",
    ["Jan. 3rd", "Mrs. Lee", "J. K. Smith", "the U.S. Army", "approx. five", "am 3. Mai", "г. 1990", "a.org/?b=c"],
)
def test_an_abbreviation_does_not_end_a_sentence(phrase):
    sentence = f"We had all been waiting in the hall for a long time, because of {phrase} and the others."
    assert [part.strip() for part in segments(" ".join([sentence] * 3), len)] == [sentence] * 3


def test_tags_numbers_and_addresses_are_not_cut():
    sentence = "[breath] See example.com at 10:30, <strong>now. Yes, now.</strong> It costs 3.50 in all."
    assert [part.strip() for part in segments(" ".join([sentence] * 3), len, clean=False)] == [sentence] * 3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "好", "word ", "b, ", "c. ", "क।", "[breath]"]), st.integers(1, 150))))
def test_any_text_comes_apart_into_short_segments_with_nothing_lost(runs):
    text = "".join(word * count for word, count in runs).strip()
    parts = segments(text, len)
    assert "".join(parts) == text
    assert all(len(part) <= 200 and part.count("[") == part.count("]") for part in parts)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\na1,"Well, yes; it is."\na2,"She said ""no""."\na3,Déjà vu'),
        ("a.csv", 'My lines;;\n\nText;ID;\n"Well, yes; it is.";a1;\n;;\n"She said ""no"".";a2;\nDéjà vu;a3;'),
        ("a.txt", 'file_name,text\na1.wav,Well, yes; it is.\na2.wav,She said "no".\na3.wav,Déjà vu'),
        ("a.txt", 'a1|Well, yes; it is.\na2|She said "no".\na3|Déjà vu'),
        ("a.csv", 'a1,Well, yes; it is.\na2,She said "no".\na3,Déjà vu'),
        (
            "a.jsonl",
            "\n".join(f'{{"id": "a{n}", "text": "{t}"}}' for n, t in enumerate(TEXTS, 1)).replace('"no"', '\\"no\\"'),
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tables_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    assert [line[:2] for line in read_lines(tmp_path / name)] == list(zip(["a1", "a2", "a3"], TEXTS, strict=True))


@pytest.mark.parametrize(
    "texts",
    [
        TEXTS,
        ["Well, yes.", "No, never."],
        ["1,000 came.", "2,000 left."],
        ["[breath] Hello.", "Text me", "Name, please."],
        ["Text, images and sound"],
        ["Words, words, words."],
        ["Read the content.", "Key words", "content", "Name, sentence"],
    ],
)
def test_prose_is_not_taken_for_a_table(tmp_path, texts):
    (tmp_path / "a.txt").write_text("\n\n".join(texts), "utf-8")
    assert [line[:2] for line in read_lines(tmp_path / "a.txt")] == [(f"{n:04}", t) for n, t in enumerate(texts, 1)]


def test_an_instruction_of_none_is_none_as_in_training(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,instruct\na1,None,None\na2,Two,nan\na3,Three,Slowly.")
    assert [line[1::2] for line in read_lines(tmp_path / "a.csv")] == [("None", ""), ("Two", ""), ("Three", "Slowly.")]


@pytest.mark.parametrize("header", ["", "Text\n"])
def test_a_spreadsheet_of_one_column(tmp_path, header):
    (tmp_path / "a.csv").write_text(header + '"Well, yes; it is."\n"She said ""no""."\nDéjà vu\n', "utf-8")
    assert [line.text for line in read_lines(tmp_path / "a.csv")] == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n\n", "holds no texts"),
        ("id,text\na/b,One\nA_b,Two", r"line 3 and .* line 2 would both be A_b.wav"),
        ("text,id\nWell, yes,a1", "line 2 has more cells"),
        ("a1|One\na2|Two\nThree", "this line has no id: 'Three'"),
        ("id,script\na1,One\na2,Two", "no column named text; it has id, script"),
        ("One more|a1\nTwo|b.wav", "ids second, as in 'a1'"),
        ("a1|bob|One\na2|bob|Two", "more than two columns"),
    ],
)
def test_a_file_in_doubt_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        read_lines(tmp_path / "a.txt")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["..", "/", "\\", ":", "\0", "~", "-", "a", "好" * 50, ".wav"])).map("".join))
def test_no_id_leaves_the_folder(name):
    name = file_name(name)
    assert not set(name) & set("/\\:\0") and not name.startswith((".", "-")) and len(name.encode()) <= 200
