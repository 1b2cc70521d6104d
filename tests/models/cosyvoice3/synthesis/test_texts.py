"""Splitting a text, and reading a file of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.synthesize_texts import file_name, read_lines
from tunebook.models.cosyvoice3.text_cleanup import segments

TEXTS = ["Well, yes; it is.", 'She said "no".', "Déjà vu"]


@pytest.mark.parametrize(
    ("typed", "spoken"),
    [
        ("The 21st of 1,200 is 3.05", "The twenty-first of one thousand, two hundred is three point zero five."),
        ("Dial 007 for mp3 [M][IH1][T]", "Dial zero zero seven for mp three [M][IH1][T]."),
        ("Wait...\n what?!", "Wait. what?"),
        ("У меня 3 кошки", "У меня 3 кошки."),
        ("高 3.5 米.[breath]好", "高3.5米。[breath]好。"),
    ],
)
def test_clean_up(typed, spoken):
    assert segments(typed, len) == [spoken]


def test_tags_numbers_and_addresses_are_not_cut():
    sentence = "[breath] See example.com at 10:30, <strong>now. Yes, now.</strong> It costs 3.50 in all."
    assert [part.strip() for part in segments(" ".join([sentence] * 3), len, clean=False)] == [sentence] * 3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "好", "word ", "b, ", "c. ", "क।", "[breath]"]), st.integers(1, 150))))
def test_any_text_comes_apart_into_short_segments_with_nothing_lost(runs):
    text = "".join(word * count for word, count in runs).strip()
    parts = segments(text, len, clean=False)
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
