"""Encodings, and the files of a speech corpus: what other writers wrote comes back, and damage is never misread."""

import contextlib
import io
import json
import wave

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from tests.audio.corpora.test_layouts import LAYOUTS, make
from tests.parsers.damage import (
    JSON,
    MARKS,
    NUMBERS,
    WORDS,
    assert_damage_stays_in_its_row,
    assert_read_or_refused,
    quick,
)
from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.utils.text_io import read_text

letters = st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")
sentences = st.text(letters, max_size=12).map(lambda text: " ".join(f"So {text}".split()))
transcripts = st.lists(sentences, min_size=2, max_size=2)
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]


def clips(path):
    return list(read_corpus(str(path), CorpusConfig(), transcribe=False).clips)


@quick
@given(st.lists(st.text(letters), max_size=4), st.sampled_from(UNICODE), st.sampled_from(["\n", "\r\n", "\r"]))
def test_unicode_comes_back_with_any_line_end(tmp_path_factory, lines, encoding, end):
    (path := tmp_path_factory.mktemp("text") / "a").write_bytes(end.join(lines).encode(encoding))
    assert read_text(path, 1 << 20) == "\n".join(lines)


@pytest.mark.parametrize("encoding", [None, "gbk", "utf-16"])
def test_any_bytes_as_text(tmp_path, encoding):
    def verify(text, data):
        """Valid UTF-8 is never taken for anything else."""
        plain = data.decode(errors="replace")
        if encoding != "utf-16" and not set(plain) & set("\0\ufffd"):
            assert text == plain.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")

    def read():
        return read_text(tmp_path / "a", 999, encoding)

    for saved in ["utf-16"] if encoding == "utf-16" else ["utf-8", "utf-16", "utf-16-be", "gb18030"]:
        files = {"a": "file,text\na.wav,今天天气很好，我们去公园散步吧。\n".encode(saved)}
        assert_read_or_refused(read, tmp_path, files, MARKS + WORDS, 40, verify=verify)


JSON_SHAPES = {
    "lines": lambda rows, **style: "\n".join(json.dumps(row, **style) for row in rows),
    "list": json.dumps,
    "wrapped": lambda rows, **style: json.dumps({"version": 1, "clips": rows}, **style),
    "columns": lambda rows, **style: json.dumps({key: [row[key] for row in rows] for key in rows[0]}, **style),
    "keyed": lambda rows, **style: json.dumps({row["audio"]: {"text": row["text"]} for row in rows}, **style),
    "pairs": lambda rows, **style: json.dumps({row["audio"]: row["text"] for row in rows}, **style),
}


@pytest.mark.parametrize("shape", JSON_SHAPES)
@quick
@given(transcripts, st.sampled_from([None, 1, "\t"]), st.booleans())
def test_json_of_any_shape_comes_back(tmp_path_factory, shape, texts, indent, escaped):
    rows = [{"audio": f"wavs/{name}.wav", "text": text} for name, text in zip(["a1", "b2"], texts, strict=True)]
    content = JSON_SHAPES[shape](rows, indent=indent, ensure_ascii=escaped)
    found = clips(make(tmp_path_factory.mktemp("json"), {"metadata.json": content}))
    assert [{"audio": "wavs/" + clip.audio.path[-6:], "text": clip.text} for clip in found] == rows


def test_json_keyed_by_split_keeps_the_splits(tmp_path):
    content = {"train": [{"audio": "a1", "text": "One"}], "dev": [{"audio": "b2", "text": "Two"}]}
    found = clips(make(tmp_path, {"metadata.json": json.dumps(content)}))
    assert [(clip.text, clip.split) for clip in found] == [("One", "train"), ("Two", "validation")]


@quick
@given(st.integers(0, 10**7), st.integers(1, 10**5), st.sampled_from(["end", "duration"]), st.sampled_from(".,"))
def test_times_in_seconds_or_on_a_clock(tmp_path_factory, start, length, column, point):
    def clock(ms):
        return f"{ms // 3_600_000}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"

    second = start + length if column == "end" else length
    table = f"file|text|start|{column}\na1|x|{clock(start)}|{clock(second)}\nb2|y|{start / 1000}|{second / 1000}"
    spans = [(clip.audio.start, clip.audio.end) for clip in clips(make(tmp_path_factory.mktemp("t"), {"a.csv": table}))]
    assert spans == [pytest.approx((start / 1000, (start + length) / 1000), abs=1e-6)] * 2


@quick
@given(transcripts, st.sampled_from([" ", "\t", "  "]), st.permutations([0, 1]), st.sampled_from([2.5, -1]))
def test_kaldi_files_are_joined_by_id(tmp_path_factory, texts, gap, order, end):
    def listing(values, order=(0, 1)):
        return "".join(f"u{n}{gap}{values[n]}\n" for n in order)

    files = {"wav.scp": f"r1{gap}wavs/a1.wav\nr2{gap}wavs/b2.wav\n", "text": listing(texts, order)}
    files["utt2spk"] = listing(["ann", "bob"], order[::-1])
    files["segments"] = listing([f"r2{gap}0{gap}1", f"r1{gap}1.5{gap}{end}"])
    found = clips(make(tmp_path_factory.mktemp("kaldi"), files))
    assert [(c.text, c.speaker, c.audio.path[-6:], c.audio.start, c.audio.end, c.problem) for c in found] == [
        (texts[0], "ann", "b2.wav", 0, 1, None),
        (texts[1], "bob", "a1.wav", 1.5, None if end == -1 else end, None),
    ]


def test_a_kaldi_id_with_two_texts_is_not_guessed_at(tmp_path):
    files = {"wav.scp": "a wavs/a1.wav\nb wavs/b2.wav", "text": "a One\na Two\nb Same\nb Same"}
    assert [clip.problem for clip in clips(make(tmp_path, files))] == ["conflicting_rows", None]


@quick
@given(transcripts, st.sampled_from(UNICODE), st.sampled_from([".txt", ".lab", ".wav.txt", ".TXT"]))
def test_side_cars_come_back(tmp_path_factory, texts, encoding, suffix):
    root = make(tmp_path_factory.mktemp("pairs"), {})
    for name, text in zip(["a1", "b2"], texts, strict=True):
        (root / "wavs" / (name + suffix)).write_text(text.replace(" ", "\r\n", 1) + "\n", encoding)
    assert [(clip.text, clip.problem) for clip in clips(root)] == [(text, None) for text in texts]


TIMED = [
    {"metadata.csv": "id,file,text,speaker,start,end,split\nx,a1,One,ann,0:01.5,1:00:00,train\ny,b2,Two,bob,0,1,dev"},
    {"wav.scp": "r wavs/a1.wav", "segments": "u r 1.5 0:03\nv r 3 -1", "text": "u Hi\nv Ho", "utt2spk": "u ann"},
]


@pytest.mark.parametrize("files", LAYOUTS + TIMED)
def test_any_bytes_in_a_layout(tmp_path, files):
    def read():
        for clip in clips(tmp_path):  # a prepared set stores these as UTF-8
            "".join([clip.id, clip.text, clip.speaker]).encode()

    assert_read_or_refused(read, make(tmp_path, {}), files, MARKS * 2 + JSON, 120)


LISTINGS = {
    "metadata.csv": (["file_name,text,speaker"], 'c{0}.wav,"Take {0}, he said ""so"".",ann{0}'),
    "typed.csv": (["file_name,speaker,text"], "c{0}.wav,ann{0},Take {0}, he said."),
    "clips.tsv": (["path\tsentence\tclient_id"], 'c{0}.wav\tTake {0}, he said "so".\tann{0}'),
    "voice.list": ([], "c{0}.wav|ann{0}|EN|Take {0}, he said."),
    "ids.txt": ([], "c{0} Take {0}, he said."),
    "metadata.jsonl": ([], '{{"audio": "c{0}.wav", "text": "Take {0}.", "speaker": "ann{0}"}}'),
}


@pytest.mark.parametrize("name", LISTINGS)
def test_a_damaged_row_changes_no_other_clip(tmp_path, name):
    def read():
        return [(clip.audio.path, clip.text, clip.speaker) for clip in clips(tmp_path / name) if not clip.problem]

    header, row = LISTINGS[name]
    for number in range(8):
        (tmp_path / f"c{number}.wav").touch()
    assert_damage_stays_in_its_row(read, tmp_path / name, header, list(map(row.format, range(8))), MARKS * 2 + JSON)


@quick
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1000, 96000), st.binary(min_size=12, max_size=200))
def test_what_the_wave_module_wrote_comes_back(tmp_path_factory, width, channels, rate, data):
    data, path = data[: len(data) - len(data) % (width * channels)], tmp_path_factory.mktemp("wav") / "a.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data)
    values = [int.from_bytes(data[at : at + width], "little", signed=width > 1) for at in range(0, len(data), width)]
    expected = np.reshape(values, (-1, channels)).T / 2 ** (8 * width - 1) - (width == 1)
    np.testing.assert_allclose(decode.load(AudioRef(str(path))).samples, expected, atol=1e-7)
    assert decode.probe(AudioRef(str(path))) == (expected.shape[1] / rate, rate)


def encoded(kind):
    tone, buffer = np.sin(np.arange(4000, dtype=np.float32) / 5) / 2, io.BytesIO()
    if codec := {"mp4": "aac", "webm": "libopus"}.get(kind):
        with av.open(buffer, "w", kind, options={"fflags": "+bitexact"}) as container:
            stream = container.add_stream(codec, 16000, layout="mono", bit_rate=16000)
            frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
            frame.rate, frame.pts = 16000, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    else:
        soundfile.write(buffer, tone, 16000, format=kind)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "ogg", "mp3", "mp4", "webm"])
def test_any_bytes_as_audio(tmp_path, kind):
    def read():
        path = str(tmp_path / "a")
        decode.probe(AudioRef(path))
        decode.load(AudioRef(path, start=0.1, end=0.2))
        return decode.load(AudioRef(path)).samples

    def verify(samples, data):
        assert np.isfinite(samples).all()
        if kind == "flac":  # its frames have checksums, so only the length in its header can be wrong
            np.testing.assert_array_equal(samples[0], tone[: samples.shape[1]])
        elif kind in ("wav", "aiff", "ogg", "mp4") and sound.startswith(data):  # these show a cut
            assert samples.shape[1] >= len(tone)

    sound, tone = encoded(kind), soundfile.read(io.BytesIO(encoded("flac")), dtype="float32")[0]
    assert_read_or_refused(read, tmp_path, {"a": sound}, WORDS, 80, decode.AudioError, verify)


def shard(kind):
    cells = [{"bytes": b"sound", "path": "a.wav"}, {"bytes": b"noise", "path": "b.wav"}]
    table, buffer = pa.table({"audio": cells, "text": ["One", "Two"], "speech_token": [[1, 2], [3]]}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, buffer, compression="none")
    else:
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
    return buffer.getvalue()


def test_any_bytes_in_a_list_of_shards(tmp_path):
    for name, files in {
        "listed": {"data.list": "# shards\n/old/place/a.arrow\n"},
        "saved": {"state.json": '{"_data_files": [{"filename": "a.arrow"}]}', "dataset_info.json": "{}"},
    }.items():
        (root := tmp_path / name).mkdir()
        (root / "a.arrow").write_bytes(shard("arrow"))
        assert_read_or_refused(lambda root=root: clips(root), root, files, MARKS + JSON + NUMBERS, 100)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_any_bytes_in_a_shard(tmp_path, kind):
    def read():
        return [clip.audio and decode.read_bytes(clip.audio) for clip in clips(tmp_path)]

    def verify(found, data):
        """Each clip has the audio that pyarrow finds in its row."""
        with contextlib.suppress(pa.ArrowException, OSError, KeyError, UnicodeError):
            file = pq.ParquetFile(io.BytesIO(data)).read() if kind == "parquet" else pa.ipc.open_stream(data).read_all()
            cells = zip(found, file["audio"].to_pylist(), strict=False)
            assert all(audio == cell["bytes"] for audio, cell in cells if audio)

    refusal = UserError, decode.AudioError
    assert_read_or_refused(read, tmp_path, {f"a.{kind}": shard(kind)}, WORDS, 300, refusal, verify)
