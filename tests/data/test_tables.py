from pathlib import Path

import pytest

from tunebook.data.tables import parse_table, protect, unprotect


def test_a_rows_number_is_the_line_that_an_editor_shows():
    text = 'My clips\n\nfile,text\na.wav,One\n\nb.wav,"Two\nlines"\nc.wav,Three\n'
    table = parse_table(text, Path("a.csv"), lambda cells: "file" in cells, lambda cells: ".wav" in cells[0])
    assert [(number, cells[0]) for number, cells in table.rows()] == [(4, "a.wav"), (6, "b.wav"), (8, "c.wav")]


@pytest.mark.parametrize("text", ["=A1", "+A1", "-A1", "@SUM(A1)", " =A1", "\t=A1", "'=A1", "007", "1/2"])
def test_what_a_spreadsheet_would_work_out_is_marked_as_text(text):
    assert protect(text) == "'" + text
    assert unprotect(protect(text)) == text


@pytest.mark.parametrize("text", ["Well-read", "'Tis so", "Room 7"])
def test_other_text_stays_as_it_is(text):
    assert protect(text) == unprotect(text) == text
