import csv
import io
import json
import os
import subprocess
import sys

import pytest

from tests.text.helpers import byte_tokenizer, run, sentences, texts_in, tok1_bytes, tok1_samples, write
from tunebook import cli
from tunebook.errors import UserError
from tunebook.text import tok1
from tunebook.text.prepare import folder, jobs, listing, reading
from tunebook.utils import text_io

TEXTS = [*sentences(0, 40), "two lines,\nin one text"]


def table(separator):
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [["Export"], ["id", " Text", "n"], *([n, text, 1] for n, text in enumerate(TEXTS))]
    )
    return out.getvalue()


KINDS = {
    "a.txt": "\n \n".join(TEXTS),
    "a.MD": "\n\n\n".join(TEXTS) + "\n",
    "a.jsonl": "\n".join(json.dumps({"title": "not this one", "text": t}, ensure_ascii=False) for t in TEXTS),
    "a.json": json.dumps({"name": "not this either", "data": [{"Content": t} for t in TEXTS]}, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS, indent=1, ensure_ascii=False),
    "a.csv": table(";"),
    "a.tsv": table("\t"),
}


def report(output):
    return json.loads((output / "data_report.json").read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030"])
@pytest.mark.parametrize("streamed", [False, True])
def test_every_kind_and_encoding_gives_the_same_texts(tmp_path, monkeypatch, encoding, streamed):
    if streamed:
        monkeypatch.setattr(text_io, "BLOCK", 1024)
        monkeypatch.setattr(jobs, "JOB_BYTES", 100)
    files = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in KINDS.items()}
    run(write(tmp_path / "in", files), tmp_path / "out", max_seq_len=17)
    assert texts_in(tmp_path / "out") == TEXTS * len(KINDS)
    samples = tok1_samples(tmp_path / "out/train.tok1")
    assert (tmp_path / "out/train.tok1").read_bytes() == tok1_bytes(samples, 260, 17)
    assert max(map(len, samples)) == 17 and sum(ids[-1] == 3 for ids in samples) == len(TEXTS) * len(KINDS)


def test_a_text_without_end_is_cut_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(text_io, "BLOCK", 512)
    monkeypatch.setattr(reading, "MAX_TEXT", 400)
    run(write(tmp_path / "in", {"a.txt": "\n".join(TEXTS)}), tmp_path / "out")
    assert len(texts := texts_in(tmp_path / "out")) > 5
    assert " ".join(texts).split() == " ".join(TEXTS).split()


def test_faults_are_counted_and_named(tmp_path, capsys):
    files = {
        "bad-byte.txt": "中文的第一段在这里面写着呢\n\n".encode() * 2 + b"a bad byte \xff here",
        "binary.txt": bytes(range(256)),
        "cut.json": '[{"text": "the first is whole"}, {"text": "the sec',
        "line.jsonl": '{"text": "a sound line"}\n{"text": oops}\n{"text": "tiny"}',
        "keys.jsonl": '{"story": "under another key"}',
        "quote.tsv": 'id\ttext\n1\t"an open quote\n2\tthe next row stays',
        "paper.pdf": "%PDF-",
    }
    corpus = write(tmp_path / "in", files)
    (corpus / "gone.txt").symlink_to("nowhere")
    (corpus / "loop").symlink_to(corpus)
    flags = "--tokenizer=bpe:260", "--encoding=utf-8"
    cli.main(["neuroflow", "prepare", "--corpus", str(corpus), "--output", str(corpus / "out"), *flags])
    found = report(corpus / "out")
    assert found["dropped"] == {
        "partly_read": ["bad-byte.txt", "cut.json", "line.jsonl"],
        "unreadable": ["binary.txt", "gone.txt"],
        "no_text": ["keys.jsonl"],
    }
    assert (found["kept"], found["short_texts"], found["other_files"]) == (6, 2, {".pdf": 1})
    assert "line.jsonl: line 2 is not valid JSON" in capsys.readouterr().out
    run(corpus / "keys.jsonl", tmp_path / "keys", text_fields=("Story",))
    assert texts_in(tmp_path / "keys") == ["under another key"]
    with pytest.raises(UserError, match=r"(?s)no text to train on.*--text-fields"):
        run(corpus / "keys.jsonl", tmp_path / "keys")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    files = {f"a/{part}/{n}.txt": "\n\n".join(sentences(f"a{part}{n}", 20, 8)) for part in "xy" for n in range(20)}
    files["b/big.jsonl"] = "\n".join(json.dumps({"text": text}) for text in sentences("b", 2000, 8))
    files["c/small.txt"] = "\n\n".join(sentences("c", 10, 8))
    return write(tmp_path_factory.mktemp("corpus"), files)


def test_the_cap_is_fair_at_each_level(tmp_path, corpus, monkeypatch):
    run(corpus, tmp_path / "all")
    run(corpus, tmp_path / "capped", max_samples=410)
    everything = texts_in(tmp_path / "all")
    shares = {"ax": 100, "ay": 100, "b": 200, "c": 10}
    expected = [t for part, n in shares.items() for t in [t for t in everything if t.startswith(f"text {part}")][:n]]
    assert texts_in(tmp_path / "capped") == expected
    run(corpus, tmp_path / "loose", max_samples=len(everything))
    assert texts_in(tmp_path / "loose") == everything
    assert tok1.Reader(tmp_path / "loose/train.tok1").checksum == tok1.Reader(tmp_path / "all/train.tok1").checksum
    monkeypatch.setattr(listing, "_MAX_GROUPS", 4)
    run(corpus, tmp_path / "merged", max_samples=410)
    assert {text[5:7] for text in texts_in(tmp_path / "merged")} == {"ax", "ay", "b/", "c/"}


KILLED = """
import os, sys
from tunebook import cli
from tunebook.text.prepare import folder, jobs

folder.SAVE_SECONDS, jobs.JOB_BYTES, save, saves = 0, 4096, folder.Tok1Writer.save, iter(range(int(sys.argv[1])))

def save_or_die(self):
    if next(saves, None) is None:
        for file in self._files.values():
            file.flush()
        os.kill(os.getpid(), 9)
    save(self)

folder.Tok1Writer.save = save_or_die
cli.main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "saves"), [(None, 25), (2000, 21)])
def test_workers_and_a_kill_change_no_byte(tmp_path, corpus, monkeypatch, capsys, cap, saves):
    run(corpus, tmp_path / "plain", max_samples=cap, workers=1)
    byte_tokenizer().save(tmp_path / "bytes")
    command = [
        "neuroflow",
        "prepare",
        f"--corpus={corpus}",
        f"--tokenizer={tmp_path}/bytes",
        f"--output={tmp_path}/out",
    ]
    command += [f"--max-samples={cap}"]
    assert subprocess.run([sys.executable, "-c", KILLED, str(saves), *command, "--workers=2"]).returncode == -9
    assert not (tmp_path / "out/train.tok1").exists()
    monkeypatch.setattr(jobs, "JOB_BYTES", 4096)
    cli.main([*command, "--workers=3"])
    assert "Resuming after" in capsys.readouterr().out
    for name in folder.SAMPLES, folder.INDEX:
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


def test_work_is_skipped_only_if_nothing_changed(tmp_path):
    corpus, out = write(tmp_path / "in", {"a.txt": "the first text"}), tmp_path / "out"
    assert run(corpus, out) and not run(corpus, out, workers=2)
    status = (corpus / "a.txt").stat()
    write(corpus, {"a.txt": "the other text"})
    os.utime(corpus / "a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run(corpus, out) and texts_in(out) == ["the other text"]
    assert run(write(corpus, {"b/b.md": "one more text"}), out) and run(corpus, out, max_seq_len=9)
    os.truncate(out / "train.tok1", 30)
    assert run(corpus, out, max_seq_len=9) and not run(corpus, out, max_seq_len=9)
    cli.main(["neuroflow", "prepare", f"--corpus={corpus}", f"--output={out}", "--max-seq-len=9"])
    assert tok1.Reader(out / "train.tok1").vocab_size > 260
    with pytest.raises(UserError, match="was not written by this command"):
        run(corpus, write(tmp_path / "theirs", {"train.tok1": "theirs"}))
