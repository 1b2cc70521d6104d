import pytest

from tunebook.encoding import read_text
from tunebook.errors import UserError

CHINESE = "今天天气很好，我们去公园散步吧。"
TEXTS = dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"], CHINESE) | {
    "cp950": "請輸入您的密碼，然後按井號鍵。",
    "cp932": "パスワードを入力してください。",
    "cp949": "오늘은 날씨가 좋으니 공원에 갑시다.",
    "cp1250": "Dziękuję, proszę wpisać hasło i nacisnąć krzyżyk.",
    "cp1251": "Сегодня хорошая погода, пойдём в парк.",
    "cp1252": "Le café est déjà prêt, à côté de la fenêtre.",
}


@pytest.mark.parametrize("encoding", TEXTS)
def test_encoding_is_detected(tmp_path, encoding):
    (tmp_path / "t").write_bytes(f"file,text\r\na.wav,{TEXTS[encoding]}\r".encode(encoding))
    assert read_text(tmp_path / "t", 1000) == f"file,text\na.wav,{TEXTS[encoding]}\n"


@pytest.mark.parametrize("text", ["谢谢", "安"])
def test_the_named_encoding_settles_doubt(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode("gbk"))
    assert read_text(tmp_path / "t", 1000, "gbk") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a" * 1001, "too large"),
        (bytes(range(256)), "not a text file"),
        (b"PK\x03\x04", "workbook"),
        ("안녕".encode("cp949"), "--data.encoding"),
        (f"{CHINESE}\n{CHINESE}".encode()[:-1], "line 2"),
    ],
)
def test_bad_files_are_explained(tmp_path, data, message):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "t", 1000)
