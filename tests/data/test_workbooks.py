import datetime
import os
import zipfile

import openpyxl
import pytest

from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data import workbooks
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.inference.text_file import read_lines
from tunebook.text.config import Preparation
from tunebook.text.prepare.reading import TextReader

TEXTS = ['"Well," she said; "a|b".', 'A 5" nail', "Two\nlines", "河边, naïve"]
READ = [text.replace("\n", " ") for text in TEXTS]


def save(path, **sheets):
    """A cell is a value, or a value with its format. A sheet named `hidden` is so."""
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column)
                cell.value, cell.number_format = value if isinstance(value, tuple) else (value, "General")
    book.save(path)
    return path


@pytest.fixture
def read(tmp_path):
    def read(name="metadata.xlsx", flags=None, **sheets):
        for number in range(4):
            (tmp_path / f"{number:03}.wav").write_text("sound")
        save(tmp_path / name, **sheets)
        (tmp_path / f"~${name}").write_bytes(b"\x05owner")
        return list(read_corpus(str(tmp_path), CorpusConfig(**flags or {})).clips)

    return read


@pytest.mark.parametrize("top", [[], [["File name", "Text"]], [["Takes, May"], [], ["file_name", "text", "speaker"]]])
@pytest.mark.parametrize("name", ["metadata.xlsx", "My takes.XLSX"])
def test_a_sheet_is_read_as_typed(read, top, name):
    rows = [[f"{number:03}.wav", text] for number, text in enumerate(TEXTS)]
    clips = read(name, about=[["Recorded in May"]], takes=[*top, *rows[:3], [], rows[3]], hidden=rows)
    assert [clip.problem or clip.text for clip in clips] == READ
    assert clips[-1].origin.endswith(f"sheet takes, row {len(top) + 5}")


def test_numbers_dates_and_times_are_read_as_they_are_shown(read):
    texts = [1984, (0.125, "0.0%"), (4.5, '"$"#,##0.00'), (datetime.date(2024, 5, 1), "yyyy-mm-dd")]
    times = (datetime.time(0, 1, 15, 500_000), "mm:ss.0"), (datetime.timedelta(seconds=80), "[h]:mm:ss")
    rows = [[(number, "000"), text, 7.0, *times] for number, text in enumerate(texts)]
    clips = read(takes=[["id", "text", "speaker", "start", "end"], *rows])
    assert [clip.problem or clip.text for clip in clips] == ["1984", "12.5%", "$4.50", "2024-05-01"]
    assert {(clip.speaker, clip.audio.start, clip.audio.end) for clip in clips} == {("7", 75.5, 80)}


def test_sheets_are_splits_or_parts_but_not_versions(read):
    sheets = {name: [[f"{n:03}.wav", name]] for n, name in enumerate(["train", "more", "dev", "test"])}
    assert [clip.problem or clip.split for clip in read(**sheets)] == ["train", None, "validation", "other_split"]
    assert [clip.problem or clip.text for clip in read(flags={"split": "test"}, **sheets)] == ["test"]
    with pytest.raises(UserError, match="sheets draft and final"):
        read(draft=[["000.wav", "Hi"]], final=[["000.wav", "Hi."]])
    with pytest.raises(UserError, match=r"(?s)names none of the audio.*Budget"):
        read(costs=[["Budget", 5]])


def test_a_text_table_wins_and_a_newer_workbook_is_named(tmp_path, read, capsys):
    (tmp_path / "metadata.csv").write_text("000.wav,Mine")
    os.utime(tmp_path / "metadata.csv", (1, 1))
    assert read(takes=[["000.wav", "Other"]])[0].text == "Mine"
    assert "metadata.xlsx is newer" in capsys.readouterr().err


def test_a_damaged_or_huge_workbook_is_refused(tmp_path, monkeypatch):
    path = save(tmp_path / "a.xlsx", takes=[["word " * 5000]] * 20)
    with zipfile.ZipFile(path) as archive:
        monkeypatch.setattr(workbooks, "MAX_BYTES", sum(member.file_size for member in archive.infolist()) - 1)
    with pytest.raises(UserError, match=r"a\.xlsx \(it unpacks to over"):
        workbooks.read_sheets(path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(UserError, match="cannot read the workbook"):
        workbooks.read_sheets(path)


@pytest.mark.parametrize("shape", ["bare", "one column", "with ids"])
def test_texts_to_speak_and_text_corpora_take_a_workbook(tmp_path, shape):
    rows = [[text] for text in ["text"] * (shape != "bare") + TEXTS]
    rows = [[f"a{n}" if n else "id", *row] for n, row in enumerate(rows)] if shape == "with ids" else rows
    assert [line.text for line in read_lines(save(tmp_path / "a.xlsx", lines=rows))] == READ
    assert [text for text, _ in TextReader(str(tmp_path), Preparation(min_text_len=1)).texts("a.xlsx")] == READ
    with pytest.raises(UserError, match="several sheets"):
        read_lines(save(tmp_path / "a.xlsx", lines=rows, more=rows))
