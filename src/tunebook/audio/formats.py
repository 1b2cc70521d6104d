"""The two decoders: libsndfile where it is exact, and FFmpeg (through PyAV) for the rest."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from tunebook.errors import first_line

Waveform = NDArray[np.float32]

_BLOCK = 1 << 21  # frames; a whole clip, usually
_MAX_RATE = 768_000
_UNKNOWN_SIZE = 0x7FF00000  # writers to a pipe put a size from here up in the header
_DATA_SIZE = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Containers that hold their own audio. Playlists (hls, concat, dash) name other files and addresses, so are left out.
_DEMUXERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_PRE_ROLL = 0.5  # seconds that a codec gets to settle after a seek


class AudioError(Exception):
    """A clip that cannot be used. `reason` is `missing_audio`, `corrupt_audio` or `empty_audio`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1])


def _truncation_error() -> AudioError:
    return AudioError("corrupt_audio", "the file is cut short")


class Sndfile:
    """The decoder for what libsndfile reads: WAV, FLAC, Ogg, most MP3 and the like."""

    def __init__(self, source: str | bytes) -> None:
        self._file = soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else os.fsencode(source))
        self.rate: int = self._file.samplerate
        self.frames: int = self._file.frames
        self.is_float: bool = self._file.subtype in ("FLOAT", "DOUBLE")
        # libsndfile reads what there is of a truncated file, and says so only in its log.
        log = self._file.extra_info
        sizes = _DATA_SIZE.search(log)
        if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
            raise _truncation_error()
        if self._file.format == "OGG" and not _ogg_is_whole(source):
            raise _truncation_error()

    def read(self, start: int, stop: int) -> Waveform:
        # An MP3 frame draws on the frames before it.
        lead = min(start, round(_PRE_ROLL * self.rate)) if self._file.format == "MP3" else 0
        if self._file.tell() != start - lead:
            self._file.seek(start - lead)
        samples = self._file.read(stop - start + lead, dtype="float32", always_2d=True)[lead:]
        if len(samples) < stop - start:
            raise _truncation_error()
        return samples.T

    def blocks(self) -> Iterator[Waveform]:
        for start in range(0, self.frames, _BLOCK):
            yield self.read(start, min(start + _BLOCK, self.frames))

    def close(self) -> None:
        self._file.close()


class FFmpeg:
    """The decoder for all other audio, and for video."""

    def __init__(self, source: str | bytes) -> None:
        self._file = _open(source)
        with self._as_audio_error("it is not audio in a known format"):
            self._start()
        if self._stream is None:
            raise AudioError("empty_audio", "it has no sound track")
        if self._stream.codec_context is None:
            raise AudioError("corrupt_audio", "its codec is not known")
        self.rate: int = self._stream.rate
        self.is_float: bool = self._stream.codec_context.name.startswith("pcm_f")
        self._origin = float((self._stream.start_time or 0) * self._stream.time_base)
        self._moved = False

    @functools.cached_property
    def frames(self) -> int:
        if seconds := self._declared_seconds():
            return round(seconds * self.rate)
        with self._as_audio_error():
            self._seek(0)
            ticks = sum(packet.duration or 0 for packet in self._container.demux(self._stream))
        return round(ticks * self._stream.time_base * self.rate) or sum(b.shape[1] for b in self.blocks())

    def read(self, start: int, stop: int) -> Waveform:
        parts, position = [], None
        with self._as_audio_error():
            origin = self._first_time
            self._seek(start / self.rate - _PRE_ROLL)
            for time, block in self._decode_frames():
                if position is None:
                    position = round((time - origin) * self.rate) if start > _PRE_ROLL * self.rate else 0
                parts.append(block[:, max(start - position, 0) : max(stop - position, 0)])
                position += block.shape[1]
                if position >= stop:
                    break
        if position is None or position < stop - _PRE_ROLL * self.rate:
            raise _truncation_error()
        return np.concatenate(parts, axis=1)

    def blocks(self) -> Iterator[Waveform]:
        end = 0.0
        with self._as_audio_error():
            self._seek(0)
            for time, block in self._decode_frames():
                end = max(end, time) + block.shape[1] / self.rate
                yield block
        if end < self._declared_seconds() - 0.2:
            raise _truncation_error()

    def close(self) -> None:
        self._container.close()
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @functools.cached_property
    def _first_time(self) -> float:
        """Find the first sample's time as later frames count it: a codec's delay can shift the first frame's own."""
        self._seek(0)
        time, count = 0.0, 0
        for time, block in self._decode_frames():
            if count:
                return time - count / self.rate
            count = block.shape[1]
        return time

    def _declared_seconds(self) -> float:
        """Return the length that the header promises; 0 for formats whose length FFmpeg only estimates."""
        name = self._container.format.name.split(",")[0]
        if name in ("mov", "flac") and self._stream.duration:
            return float(self._stream.duration * self._stream.time_base)
        if name == "matroska":
            if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self._stream.metadata.get("DURATION", "")):
                return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]) - self._origin
            if len(self._container.streams) == 1:
                return (self._container.duration or 0) / 1e6
        return 0

    def _seek(self, seconds: float) -> None:
        if seconds > 0:
            self._container.seek(int((self._origin + seconds) / self._stream.time_base), stream=self._stream)
        elif self._moved:  # only a fresh start skips a codec's priming samples as the first pass did
            self._container.close()
            self._file.seek(0)
            self._start()
        self._moved = True

    def _start(self) -> None:
        import av

        # Given a file object, FFmpeg never takes a name for an address.
        options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
        self._container: Any = av.open(self._file, "r", container_options=options, metadata_errors="replace")
        self._stream: Any = self._container.streams.best("audio")

    def _decode_frames(self) -> Iterator[tuple[float, Waveform]]:
        import av

        # Packed, as PyAV mishandles planar frames of 8 channels or more.
        to_float = av.AudioResampler(format="flt", rate=self.rate)
        for frame in self._container.decode(self._stream):
            for block in to_float.resample(frame):
                yield frame.time or 0.0, np.asarray(block.to_ndarray(), np.float32).reshape(block.samples, -1).T

    @staticmethod
    @contextlib.contextmanager
    def _as_audio_error(message: str = "it is damaged") -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            raise AudioError("corrupt_audio", f"{message} ({error.strerror or first_line(error)})") from None


Decoder = Sndfile | FFmpeg


def open_decoder(source: str | bytes) -> Decoder:
    """Open a file's path or bytes with the decoder that its content needs."""
    decoder: Decoder | None = None
    if not _is_mp3_of_unknown_length(source):
        # TypeError: soundfile wants to be told the format of any file named .raw.
        with contextlib.suppress(soundfile.SoundFileError, TypeError):
            decoder = Sndfile(source)
    if decoder is None or not 0 < decoder.frames < 1 << 62:  # a header that was never given its length
        decoder = FFmpeg(source)
    if not 0 < decoder.rate <= _MAX_RATE:
        raise AudioError("corrupt_audio", f"its sample rate is {decoder.rate} Hz")
    return decoder


def _open(source: str | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")


def _is_mp3_of_unknown_length(source: str | bytes) -> bool:
    """Tell whether an MP3 lacks a Xing header. libsndfile then guesses the length, and stops reading there."""
    with _open(source) as file:
        head = file.read(64)
        tagged = head.startswith(b"ID3") and len(head) >= 10
        if tagged:
            file.seek(10 + sum((byte & 0x7F) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True)))
            head = file.read(64)
    return (tagged or head.startswith(b"\xff")) and b"Xing" not in head and b"Info" not in head


def _ogg_is_whole(source: str | bytes) -> bool:
    """Tell whether the last page is all there. Its end-of-stream flag says less: some recorders never set it."""
    with _open(source) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 66_000, 0))
        tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) > 26 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
