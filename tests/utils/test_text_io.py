import io
import itertools
import zipfile

import pytest

from tunebook.errors import UserError
from tunebook.utils.text_io import decode_together, is_damaged, open_text, read_text

CHINESE = ["今天天气很好，我们去公园散步吧。", "请输入您的密码。"]
FRENCH = [
    "Le café est déjà prêt, à côté de la fenêtre.",
    "Nous sommes arrivés très tôt.",
    "Où est la gare, s’il vous plaît ?",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
TEXTS = dict.fromkeys([*UNICODE, "gbk"], CHINESE) | {
    "cp950": ["請輸入您的密碼，然後按井號鍵。"],
    "shift_jis": ["パスワードを入力してください。"],
    "cp949": ["오늘은 날씨가 좋으니 공원에 갑시다."],
    "cp1250": ["Dziękuję, proszę wpisać hasło i nacisnąć krzyżyk."],
    "cp1251": ["Сегодня хорошая погода, пойдём в парк."],
    "cp1252": FRENCH,
}


def read(tmp_path, data, encoding=None):
    (tmp_path / "t").write_bytes(data)
    return read_text(tmp_path / "t", 1 << 22, encoding)


def table(texts):
    return "file,text\n" + "".join(f"{number}.wav,{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_table_is_decoded_and_a_code_page_is_announced(tmp_path, capsys, encoding):
    text = table(TEXTS[encoding])
    assert read(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == text
    assert ("reading it as" in capsys.readouterr().err) == (encoding not in UNICODE)


@pytest.mark.parametrize("text", ["", "a", "é", "安", "лл", "BMW is a car.", "MZ", "1+AGE-2 ~{<:~}", "\x1b[0m é", "🙂"])
def test_short_utf8_stays_as_it_is(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "cp1251", "utf-16-le"])
def test_megabytes_of_ascii_can_come_first(encoding):
    text = "a.wav,Plain words.\n" * 120_000 + table(TEXTS[encoding] * 200)
    assert open_text(io.BytesIO(text.encode(encoding))).read() == text


@pytest.mark.parametrize("saved", ["cp1252", "utf-8", "utf-16"])
def test_the_named_encoding_is_for_files_that_are_not_unicode(tmp_path, saved):
    assert read(tmp_path, "Perché è così?".encode(saved), "cp1252") == "Perché è così?"


@pytest.mark.parametrize("encoding", ["gbk", "utf-8", "utf-8-sig", "utf-16"])
def test_short_files_are_decoded_alike_in_any_order(encoding):
    for texts in itertools.permutations(["谢谢", "小猫", "OK", CHINESE[0]]):  # the first two in GBK are valid UTF-8
        assert decode_together([text.encode(encoding) for text in texts], "wavs") == list(texts)


def test_the_named_encoding_settles_short_files_and_a_damaged_one_is_left_out():
    assert decode_together(["谢谢".encode("gbk"), b"\xff"], "wavs", "gbk") == ["谢谢", None]


def test_bad_bytes_in_a_stream_cost_only_their_line():
    lines = open_text(io.BytesIO("é\n".encode() + b"\xff\n" + "ü\n".encode()), "utf-8")
    assert [line for line in lines if not is_damaged(line)] == ["é\n", "ü\n"]


@pytest.mark.parametrize("language", ["gbk", "cp950", "shift_jis", "cp949", "cp1251"])
def test_utf8_with_an_early_bad_byte_is_not_taken_for_a_code_page(tmp_path, language):
    data = table(TEXTS[language] * 20).encode().replace(b"1.wav", b"\xe9.wav", 1)
    with pytest.raises(UserError, match="line 3: this is not utf-8 text"):
        read(tmp_path, data)


def test_a_curly_quote_from_excel_is_enough(tmp_path):
    text = "".join(f"D:\\data\\voice\\wavs\\speaker_{number:06}.wav|ann|ZH|It’s fine.\n" for number in range(30))
    assert read(tmp_path, text.encode("cp1252")) == text


def workbook():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a" * (1 << 23), "too large"),
        (bytes(range(256)), "not a text file"),
        (workbook(), "workbook"),
        ("\n".join(CHINESE).encode()[:-1], "line 2"),
        (table(FRENCH * 200).encode() + table(FRENCH).encode("cp1252"), "line 603"),
    ],
    ids=["large", "binary", "workbook", "cut", "mixed"],
)
def test_bad_files_are_explained(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, data)
