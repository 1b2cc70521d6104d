import pyarrow as pa
import pyarrow.parquet as pq

from tunebook.data import columnar


def test_an_open_reader_closes_quietly_when_the_module_is_torn_down(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(4)}), tmp_path / "file")
    batches = columnar.ColumnarFile(tmp_path / "file").batches(["n"], 2)
    assert next(batches)["n"].to_pylist() == [0, 1]
    for name in "pa", "GeneratorExit":  # as at exit, when names become None
        monkeypatch.setattr(columnar, name, None, raising=False)
    batches.close()
    assert list(batches) == []
