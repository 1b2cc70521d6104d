import itertools
from pathlib import Path

import pytest

from tunebook.data.json_records import JsonStream
from tunebook.data.tables import parse_table, protect, read_rows, unprotect


def test_a_rows_number_is_the_line_that_an_editor_shows():
    text = 'My clips\n\nfile,text\na.wav,One\n\nb.wav,"Two\nlines"\nc.wav,Three\n'
    table = parse_table(text, Path("a.csv"), lambda cells: "file" in cells, lambda cells: ".wav" in cells[0])
    assert [(number, cells[0]) for number, cells, _ in table.rows()] == [(4, "a.wav"), (6, "b.wav"), (8, "c.wav")]


def test_a_row_keeps_its_cells_as_they_were_typed():
    (row,) = read_rows(['a,He said, "yes, sir", twice,"b, c"'], ",")
    assert row.merge(1, 2, ",") == ["a", 'He said, "yes, sir", twice', "b, c"]


def test_endless_files_are_streamed():
    rows = read_rows(itertools.cycle(['1,"An open quote', '2,"Two', 'lines"']), ",", 2)
    assert [row[:2] for row in itertools.islice(rows, 2)] == [(1, ["1", '"An open quote']), (2, ["2", "Two\nlines"])]
    blocks = itertools.chain(['{"data": ['], itertools.repeat('{"text": "Hi"},' * 1000))
    assert next(JsonStream(blocks).records(lambda value: "text" in value)) == (("data",), {"text": "Hi"})


@pytest.mark.parametrize("text", ["=A1", "+A1", "-A1", "@SUM(A1)", " =A1", "\t=A1", "'=A1", "007", "1/2"])
def test_what_a_spreadsheet_would_work_out_is_marked_as_text(text):
    assert protect(text) == "'" + text
    assert unprotect(protect(text)) == text


@pytest.mark.parametrize("text", ["Well-read", "'Tis so", "Room 7"])
def test_other_text_stays_as_it_is(text):
    assert protect(text) == unprotect(text) == text
