import csv
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.audio.decode import read_bytes
from tunebook.data.tables import protect
from tunebook.errors import UserError

A, B = '"Well," he said.', "Two; of them"
QUOTED = '"""Well,"" he said."'
ROWS = [{"audio": "wavs/a1.wav", "text": A}, {"audio": "wavs/b2.wav", "text": B}]
LAYOUTS = [
    {"metadata.csv": f"file_name,text\nwavs/a1.wav,{QUOTED}\nwavs/b2.wav,{B}"},
    {"mine.csv": f'My clips;\n\nFile Name;Transcript\nD:\\set\\wavs\\A1.WAV;{QUOTED}\n;\nb2;"{B}"'},
    {"metadata.csv": f"file_name,text\nwavs/a1.wav,{A}\nwavs/b2.wav,{B}"},
    {"metadata.jsonl": "\n".join(map(json.dumps, ROWS))},
    {"metadata.json": "\n".join(json.dumps(row, indent=1) for row in ROWS)},
    {"metadata.csv": f"file , text\na1 , {QUOTED} \nb2 , \x1b[32m{B}\x1b[0m"},
    {"metadata.json": json.dumps({"data": ROWS}, indent=1)},
    {"metadata.csv": f"a1|{A}|{A}\nb2|2; of them|{B}"},
    {"voice.list": f"wavs/a1.wav|ann|EN|{A}\nwavs/b2.wav|ann|EN|{B}"},
    {"validated.tsv": f"client_id\tpath\tsentence\nx\ta1.wav\t{A}\nx\tb2.wav\t{B}"},
    {"wavs/a1.lab": A, "wavs/b2.normalized.txt": B, "wavs/b2.original.txt": "2"},
    {"wav.scp": "a wavs/a1.wav\nb wavs/b2.wav", "text": f"b {B}\na\t{A}"},
]


def make(root, files):
    (root / "wavs").mkdir(exist_ok=True)
    for name, text in {"wavs/a1.wav": "a", "wavs/b2.wav": "b", **files}.items():
        (root / name).write_text(text)
    return root


def clips(path, **flags):
    return list(read_corpus(str(path), CorpusConfig(**flags)).clips)


@pytest.mark.parametrize("files", LAYOUTS)
def test_every_layout_gives_the_same_clips(tmp_path, files):
    found = [(read_bytes(clip.audio), clip.text, clip.problem) for clip in clips(make(tmp_path, files))]
    assert found == [(b"a", A, None), (b"b", B, None)]


def test_every_row_and_file_is_accounted_for(tmp_path):
    make(tmp_path, {"metadata.csv": 'file,text\nwavs/a1.wav,"Open\nother/b2.wav,Closed"'})
    expected = [("wavs/a1.wav", None), ("other/b2.wav", "missing_audio"), ("wavs/b2.wav", "no_transcript")]
    assert [(clip.id, clip.problem) for clip in clips(tmp_path)] == expected


def test_splits_and_segments(tmp_path):
    make(tmp_path, {"train.csv": "file,text,start,end\na1,x,1,1:02.5", "dev.csv": "file,text\nb2,y"})
    assert [(clip.split, clip.audio.end) for clip in clips(tmp_path)] == [("validation", None), ("train", 62.5)]
    assert [clip.text for clip in clips(tmp_path, split="dev")] == ["y"]
    make(tmp_path, {"wav.scp": "r wavs/a1.wav", "segments": "u r 1.5 3", "text": "u hi", "instruct": "u Slowly."})
    clip = clips(tmp_path)[0]
    assert (clip.id, clip.audio.start, clip.audio.end, clip.instruct) == ("u", 1.5, 3, "Slowly.")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav.scp": "a cat wavs/a1.wav |", "text": "a hi"}, "line 1: a is a command"),
        ({"one.csv": "file,text\na1,x", "two.csv": "file,text\nb2,y"}, "several lists"),
        ({"metadata.csv": "take,said\nwavs/a1.wav,x"}, "--data.text-column"),
        ({"data.list": "gone.tar"}, "line 1: the shard"),
        ({"data.list": "bad.tar", "bad.tar": "PAR1"}, "not a whole Parquet"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        clips(make(tmp_path, files))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("a1=' \",;|\n你", max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, separator):
    root = make(tmp_path_factory.mktemp("csv"), {})
    texts = [" ".join(text.split()) for text in texts]
    with (root / "metadata.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("file", "text"), *(("a1.wav", protect(t)) for t in texts)])
    assert [clip.text for clip in clips(root) if not clip.problem] == texts


def test_datasets_on_disk(tmp_path):
    import datasets

    table = pa.table({"sound": [{"bytes": b"a", "path": "a.wav"}, {"bytes": None, "path": None}], "said": [A, B]})
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    first, second = clips(tmp_path / "saved", text_column="said")
    assert (first.id, first.text, read_bytes(first.audio), second.problem) == ("a.wav", A, b"a", "missing_audio")


@pytest.mark.golden
def test_kaldi_and_shards_hold_the_same_features(golden):
    if not (golden / "parquet").is_dir():
        pytest.skip("this set has no parquet sample")
    kaldi, shards = (
        [(c.id, c.text, c.instruct, list(c.speech_tokens), read_bytes(c.audio)) for c in clips(golden / name)]
        for name in ("parquet/kaldi", "parquet")
    )
    assert kaldi == shards != []
