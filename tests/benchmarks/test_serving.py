import pytest

from benchmarks import serving, synthesis


@pytest.mark.slow
def test_random_weights_stop_by_themselves_and_each_table_has_its_rows(monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(serving, "PUBLISHED", synthesis.TINY)
    monkeypatch.setattr(serving, "SENTENCES", ["Hello"])
    serving.main(["--model", "random", "--bodies", "streamed", "--alone", "1", "--each", "1", "--memory", "10"])
    printed = capsys.readouterr()
    rows = [line.strip("| ").split(" | ") for line in printed.out.splitlines()]
    assert [row[:2] for row in rows[2:4]] == [["Streamed", "1"], ["Streamed", "8"]]
    assert all(float(seconds) > 0 for seconds in rows[2][5:8])
    assert (rows[-2][0], len(rows[-2])) == ("Resident MB", 11)
    assert "cut off" not in printed.err
