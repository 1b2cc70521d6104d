"""A `datasets` set gives the samples of the same rows as JSON Lines."""

import json

import datasets
import pytest

from tests.text.helpers import write
from tunebook import cli
from tunebook.text.prepare import sets

ROWS = [{"id": n, "title": "left out", "Text": f"Row {n} tells of the mill by the river." * (n % 4)} for n in range(40)]
OTHERS = datasets.Dataset.from_list([{"id": 0, "title": "left out", "Text": "This split is for testing only."}])


def samples(corpus, output, tokenizer):
    cli.main(
        ["deepseek_v3", "prepare", "--corpus", str(corpus), "--output", str(output), "--tokenizer", str(tokenizer)]
    )
    return (output / "train.tok1").read_bytes()


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "converted")
    monkeypatch.chdir(tmp_path)


def test_each_form_of_a_set(tmp_path, monkeypatch, capsys):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    expected = samples("rows.jsonl", tmp_path / "expected", "bpe:300")
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk("one", num_shards=3)
    datasets.DatasetDict(test=OTHERS, train=rows).save_to_disk("splits")
    rows.to_parquet("clone/data/train-00000.parquet")
    OTHERS.to_parquet("clone/data/test-00000.parquet")
    (tmp_path / "clone/README.md").write_text("A card, which is no part of the text.")
    rows.to_parquet("all.parquet")
    (tmp_path / "all.parquet").rename("notes [v2]: all.parquet")
    load, hub = datasets.load_dataset, {("owner/set", "en"): ("clone",)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **rest: load(*hub.get(names, names), **rest))
    for number, name in enumerate(["one", "splits", "clone", "notes [v2]: all.parquet", "owner/set:en"]):
        assert samples(name, tmp_path / f"out-{number}", "expected/tokenizer") == expected, name
        assert ("reading the split train, and not test" in capsys.readouterr().out) == (number in (1, 2, 4))
    write(tmp_path / "clone/out", {".tunebook": "", "run.json": "{}", "metrics.jsonl": "{}", "eval/train.json": "{}"})
    samples("clone", tmp_path / "out-2", "expected/tokenizer")
    assert "out-2 is up to date" in capsys.readouterr().out


def test_a_folder_of_text_stays_one_whatever_lies_in_it(tmp_path):
    OTHERS.to_parquet("mixed/table.parquet")
    (tmp_path / "mixed/notes.txt").write_text("Some text.")
    assert not any(map(sets.is_set, ["mixed", "mixed/absent", "absent/notes.txt", "absent", "./absent"]))


def test_mistakes(tmp_path, capsys):
    datasets.DatasetDict(a=OTHERS, b=OTHERS).save_to_disk("splits")
    OTHERS.select_columns("id").to_parquet("numbers.parquet")
    for name in "books", "dev-logs":
        OTHERS.to_parquet(f"loose/{name}.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "numbers.parquet").read_bytes()[:-9])
    for name, message in (
        ("splits", "no split named train, but a, b"),
        ("numbers.parquet", "no text under a known key or column, only id"),
        ("cut.parquet", "Parquet magic bytes not found"),
        ("loose", "the split(s) validation, and leave out 1 file(s), such as books.parquet"),
    ):
        with pytest.raises(SystemExit, match="2"):
            samples(name, tmp_path / f"out-{name}", "bpe:300")
        assert message in capsys.readouterr().err
