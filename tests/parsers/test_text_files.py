"""Text corpora, tokenizers, lists of texts and NeuroFlow's files: round trips, and no crash on any bytes."""

import contextlib
import csv
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.neuroflow.test_inputs import container, original_tensors
from tests.parsers.damage import JSON, MARKS, WORDS, assert_damage_stays_in_its_row, assert_read_or_refused, quick
from tests.text.helpers import byte_tokenizer, tok1_bytes, tok1_samples
from tests.text.test_text_data import PLAIN
from tunebook.data.tables import protect
from tunebook.models import neuroflow
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation.seed_tts import read_seed_tts
from tunebook.models.cosyvoice3.inference.segmentation import is_speakable, segments
from tunebook.models.cosyvoice3.inference.text_file import read_lines
from tunebook.models.neuroflow.config import TextModelConfig
from tunebook.models.neuroflow.nfv1 import read_nfv1, write_nfv1
from tunebook.text import tok1
from tunebook.text.config import Preparation
from tunebook.text.prepare.reading import TextReader
from tunebook.text.tokenizers import open_tokenizer
from tunebook.utils.text_io import is_damaged

prose = st.text("a1=' \",;|\t\n\\{}[]#:你🙂", max_size=10).map(lambda text: f"{text}so{text[::-1]}".strip())
texts = st.lists(prose, min_size=1, max_size=4)
separators = st.sampled_from(",;\t|")
quoting = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])


def table(rows, separator=",", quotes=csv.QUOTE_MINIMAL):
    csv.writer(out := io.StringIO(), delimiter=separator, quoting=quotes, lineterminator="\n").writerows(rows)
    return out.getvalue()


def corpus_files(texts, separator=",", quotes=csv.QUOTE_MINIMAL, indent=None):
    rows = [{"id": number, "text": text, "meta": {"tags": ["x"]}} for number, text in enumerate(texts)]
    return {
        "a.jsonl": "\n".join(json.dumps(row, indent=indent) for row in rows),
        "list.json": json.dumps({"name": "x", "data": rows}, indent=indent, ensure_ascii=False),
        "pandas.json": json.dumps({"text": dict(enumerate(texts))}, indent=indent),
        "a.csv": table([("id", "text", "n"), *((number, t, 1) for number, t in enumerate(texts))], separator, quotes),
    }


def texts_of(path):
    return [text for text, _ in TextReader(str(path.parent), Preparation(min_text_len=1)).texts(path.name)]


@quick
@given(texts, separators, quoting, st.sampled_from([None, 2]))
def test_records_of_text_come_back(tmp_path_factory, texts, separator, quotes, indent):
    folder = tmp_path_factory.mktemp("corpus")
    for name, content in corpus_files(texts, separator, quotes, indent).items():
        (folder / name).write_text(content, "utf-8")
        assert texts_of(folder / name) == texts, name


SOUND = ['She said "no", twice.', "Two\nlines; 你好"]
CORPUS = corpus_files(SOUND) | {"a.txt": "\n\n".join(SOUND), "bare.tsv": table(enumerate(SOUND), "\t")}


@pytest.mark.parametrize("name", CORPUS)
def test_any_bytes_in_a_corpus_cost_only_that_file(tmp_path, name):
    def read():
        byte_tokenizer().encode("".join(texts_of(tmp_path / name)))

    assert_read_or_refused(read, tmp_path, {name: CORPUS[name]}, MARKS + JSON, 200, refusal=())


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", ["id,text,n"], '{0},"Take {0}, he said ""so"".",1'),
        ("a.tsv", ["id\ttext"], "{0}\tTake {0}, he said."),
        ("a.jsonl", [], '{{"id": {0}, "text": "Take {0}."}}'),
    ],
)
def test_a_damaged_record_changes_no_other_text(tmp_path, name, header, row):
    rows = list(map(row.format, range(8)))
    assert_damage_stays_in_its_row(lambda: texts_of(tmp_path / name), tmp_path / name, header, rows, MARKS + JSON)


def test_damage_that_leaves_valid_json_is_read_as_the_json_module_reads_it(tmp_path):
    def verify(found, data):
        with contextlib.suppress(ValueError, RecursionError):
            rows = json.loads(data.decode().replace("\ufeff", ""))
            if isinstance(rows, list) and all(isinstance(row, dict) and set(row) == {"text"} for row in rows):
                cells = [row["text"] for row in rows if isinstance(row["text"], str)]
                assert found == [text.strip() for text in cells if text.strip() and not is_damaged(text)]

    files = {"a.json": json.dumps([{"text": f"Take {number} of the long day, he said."} for number in range(3)])}
    assert_read_or_refused(lambda: texts_of(tmp_path / "a.json"), tmp_path, files, MARKS + JSON, 200, (), verify)


@pytest.mark.parametrize("kind", ["plain", "ours"])
def test_any_bytes_as_a_tokenizer(tmp_path, kind):
    def read():
        tokenizer = open_tokenizer(str(tmp_path / "tokenizer.json"))
        return tokenizer.vocab_size, tokenizer.fingerprint

    (tmp_path / "tokenizer.json").write_text(json.dumps(PLAIN))
    if kind == "ours":
        open_tokenizer(str(tmp_path / "tokenizer.json")).save(tmp_path)
    assert_read_or_refused(read, tmp_path, {path.name: path.read_bytes() for path in sorted(tmp_path.iterdir())}, JSON)


def test_any_bytes_as_tok1_are_refused_or_read_as_the_description_says(tmp_path):
    def read():
        file = tok1.Reader(tmp_path / "a.tok1")
        assert [file[number].tolist() for number in range(len(file))] == tok1_samples(tmp_path / "a.tok1")

    assert_read_or_refused(read, tmp_path, {"a.tok1": tok1_bytes([[2, 5, 3], [], [2, 999, 7, 3]], 1000, 9)}, WORDS, 200)


@quick
@given(st.dictionaries(st.text("aw_.0", min_size=1), st.lists(st.integers(1, 3), min_size=1, max_size=4), max_size=4))
def test_nfv1_agrees_with_its_description(tmp_path_factory, shapes):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("nfv1")
    tensors = {name: rng.normal(size=shape).astype("<f4").T for name, shape in shapes.items()}
    (folder / "theirs").write_bytes(container(tensors))
    write_nfv1(folder / "ours", tensors, {"note": "é"})
    assert container(tensors)[4:-4] in (folder / "ours").read_bytes()
    np.testing.assert_equal(read_nfv1(folder / "theirs"), (tensors, None))
    np.testing.assert_equal(read_nfv1(folder / "ours"), (tensors, {"note": "é"}))


def test_any_bytes_as_an_nfv1_without_a_checksum(tmp_path):
    # Few numbers stand for each tensor's many, so that the damage falls on names and sizes.
    tensors = {name: x[(slice(4),) * x.ndim].copy() for name, x in original_tensors().items()}
    settings = TextModelConfig(path=str(tmp_path / "a.nfv1"), num_attention_heads=1)
    assert_read_or_refused(lambda: neuroflow.open_source(settings), tmp_path, {"a.nfv1": container(tensors)}, WORDS)


@quick
@given(texts, separators, quoting, st.booleans())
def test_a_table_of_texts_to_speak_comes_back(tmp_path_factory, texts, separator, quotes, text_first):
    folder, rows = tmp_path_factory.mktemp("lines"), [(f"a{n}", " ".join(text.split())) for n, text in enumerate(texts)]
    cells = [row[:: -1 if text_first else 1] for row in [("id", "text"), *((name, protect(t)) for name, t in rows)]]
    (folder / "a.csv").write_text(table(cells, separator, quotes), "utf-8")
    (folder / "a.jsonl").write_text("\n".join(json.dumps({"id": name, "text": text}) for name, text in rows))
    assert [[line[:2] for line in read_lines(folder / name)] for name in ("a.csv", "a.jsonl")] == [rows, rows]


LISTS = {
    "a.csv": 'id,text,instruct\na1,"Well, yes.",Slowly.\na2,No.,',
    "a.txt": "a1|Well, yes.\na2|No.",
    "kaldi.txt": "utt01 Well, yes.\nutt02 No.",
    "prose.txt": "Well, yes.\n\n[breath] No.",
    "a.jsonl": '{"id": "a1", "text": "Yes."}\n{"id": "a2", "text": "No."}',
}


@pytest.mark.parametrize("name", LISTS)
def test_any_bytes_as_texts_to_speak(tmp_path, name):
    assert_read_or_refused(lambda: read_lines(tmp_path / name), tmp_path, {name: LISTS[name]}, MARKS * 2 + JSON, 200)


SPOKEN = ["0", "1", "007", "1,000", ".5", "st", "th", "a", "好", ".", "!", "<b>", "</b>", "[breath]", "9" * 40]


@quick
@given(st.lists(st.sampled_from(MARKS + SPOKEN)))
def test_segmenting_leaves_something_to_say_if_there_was(parts):
    text = "".join(parts)
    assert bool(segments(text, len)) == is_speakable(text)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    shutil.copyfile(demo_clips() / "synthetic-00.ogg", folder / "p.ogg")
    return folder


@quick
@given(texts, separators, quoting)
def test_an_evaluation_list_comes_back(prompts, texts, separator, quotes):
    rows = [(f"a{n}", " ".join(text.split())[::-1], "p.ogg", " ".join(text.split())) for n, text in enumerate(texts)]
    (prompts / "meta.lst").write_text(table(rows, separator, quotes), "utf-8")
    assert [(t.id, t.prompt.text, t.prompt.id, t.text) for t in read_seed_tts(prompts / "meta.lst")] == rows


def test_any_bytes_as_an_evaluation_list(prompts):
    files = {"meta.lst": 'a|Hello.|p.ogg|"Well, yes."|p.ogg\nb|Hello.|p.ogg|No.\n'}
    assert_read_or_refused(lambda: read_seed_tts(prompts / "meta.lst"), prompts, files, MARKS * 2 + JSON, 200)
