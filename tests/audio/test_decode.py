import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from tunebook.audio.clip import AudioRef
from tunebook.audio.decode import AudioError, load, probe, read_bytes

RATE = 48_000
TIME = np.arange(4 * RATE) / RATE
WAVE = (0.4 * np.sin(2 * np.pi * (100 + 20 * TIME) * TIME)).astype(np.float32)
CODECS = {"m4a": "aac", "webm": "libopus", "opus": "libopus"}
FORMATS = ["wav", "flac", "mp3", "ogg", *CODECS]


def write(folder, suffix):
    path = folder / f"a.{suffix}"
    if suffix in CODECS:
        with av.open(str(path), "w") as container:
            stream = container.add_stream(CODECS[suffix], RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    else:
        soundfile.write(path, WAVE, RATE)
    return path.rename(folder / f"你 a:b%d\udcff.{suffix}")


@pytest.mark.parametrize("suffix", FORMATS)
def test_files_and_segments_give_the_signal(tmp_path, suffix):
    path = str(write(tmp_path, suffix))
    assert probe(AudioRef(path)) == (pytest.approx(4, abs=0.05), RATE)
    assert np.abs(load(AudioRef(path)).samples[0, : len(WAVE)] - WAVE).mean() < 0.02
    for start in (2, 0, 1):
        part = load(AudioRef(path, start=start, end=start + 1)).samples[0]
        # WebM's clock counts milliseconds.
        assert np.abs(part - WAVE[start * RATE :][:RATE]).mean() < (0.1 if suffix == "webm" else 0.02)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_file_is_corrupt(tmp_path, suffix):
    path = write(tmp_path, suffix)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert reason(path) == "corrupt_audio"


def reason(path):
    with pytest.raises(AudioError) as caught:
        load(AudioRef(str(path)))
    return caught.value.reason


def test_bad_files_have_reasons(tmp_path):
    assert reason(tmp_path / "gone.wav") == "missing_audio"
    soundfile.write(tmp_path / "none.wav", WAVE[:0], RATE)
    assert reason(tmp_path / "none.wav") == "empty_audio"
    soundfile.write(tmp_path / "nan.wav", WAVE * np.nan, RATE, "FLOAT")
    assert reason(tmp_path / "nan.wav") == "corrupt_audio"


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("real.wav", WAVE, RATE)
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile real.wav\n")
    assert reason(tmp_path / "list.m4a") == "corrupt_audio"


def test_embedded_cells_in_any_order(tmp_path):
    cells = [f"cell {n}".encode() for n in range(100)]
    pq.write_table(pa.table({"audio": cells}), tmp_path / "s", row_group_size=40)
    for row in [*range(100), 3, 77, 41, 39]:
        assert read_bytes(AudioRef(str(tmp_path / "s"), row, "audio")) == cells[row]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("has_sound", [True, False])
def test_a_video_gives_its_sound_track(tmp_path, suffix, has_sound):
    path = tmp_path / f"film.{suffix}"
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", 2, width=32, height=32)
        if has_sound:
            sound = container.add_stream("aac", RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*sound.encode(frame), *sound.encode(None)])
        for shade in range(12):  # 6 s, so longer than the sound
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), shade, np.uint8), "rgb24")))
        container.mux(picture.encode(None))
    if not has_sound:
        assert reason(path) == "empty_audio"
        return
    assert probe(AudioRef(str(path))) == (pytest.approx(4, abs=0.05), RATE)
    whole = load(AudioRef(str(path))).samples[0]
    assert len(whole) == pytest.approx(len(WAVE), abs=1024)  # one AAC frame
    assert np.abs(whole[: 3 * RATE] - WAVE[: 3 * RATE]).mean() < 0.02
    assert np.abs(load(AudioRef(str(path), start=2, end=3)).samples[0] - whole[2 * RATE : 3 * RATE]).mean() < 0.1
