"""Encode mono audio, whole or as a stream, with tags that say that it is synthetic speech."""

import io
from collections.abc import Iterable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

SYNTHETIC: Mapping[str, str] = {"comment": "Synthetic speech, made with tunebook", "genre": "Synthetic speech"}
"""The genre says it too, as FFmpeg puts an MP3's comment in a frame that many players do not show."""


class _Format(NamedTuple):
    media_type: str
    container: str
    codec: str
    bit_rate: int = 0


_FORMATS = {
    "mp3": _Format("audio/mpeg", "mp3", "libmp3lame", 64000),
    "opus": _Format("audio/ogg", "ogg", "libopus", 48000),
    "aac": _Format("audio/aac", "adts", "aac", 64000),
    "flac": _Format("audio/flac", "flac", "flac"),
    "wav": _Format("audio/wav", "wav", "pcm_s16le"),
    "pcm": _Format("audio/pcm", "s16le", "pcm_s16le"),
}
MEDIA_TYPES = {kind: known.media_type for kind, known in _FORMATS.items()}
_MUXER_OPTIONS = {"fflags": "+bitexact", "write_id3v2": "1"}  # the same bytes each time; tags in AAC too
_STREAM_OPTIONS = {"flush_packets": "1", "page_duration": "100000"}  # Ogg would hold back a second


class Encoder:
    """Turns pieces of a wave into pieces of a stream, whose header gives no length.

    Given a seekable `file`, it writes there instead, and completes the header at the end.
    """

    def __init__(
        self, kind: str, rate: int, tags: Mapping[str, str] = SYNTHETIC, file: IO[bytes] | None = None
    ) -> None:
        import av

        _, container, codec, bit_rate = _FORMATS[kind]
        self._rate, self._samples, self._pending = rate, 0, _Pending()
        options = _MUXER_OPTIONS | ({"rf64": "auto"} if file else _STREAM_OPTIONS)  # a plain WAV ends at 4 GB
        self._container: Any = av.open(file or self._pending, "w", format=container, container_options=options)
        self._container.metadata.update(tags)
        rates = sorted(av.Codec(codec, "w").audio_rates or [rate])
        nearest = next((known for known in rates if known >= rate), rates[-1])
        self._stream: Any = self._container.add_stream(codec, rate=nearest, layout="mono", bit_rate=bit_rate)
        self._container.start_encoding()

    def write(self, wave: np.ndarray) -> bytes:
        """Encode samples from -1 to 1. Return the bytes that are ready, which may be none."""
        import av

        if len(wave):
            frame = av.AudioFrame.from_ndarray(to_pcm(wave)[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._samples
            self._samples += len(wave)
            self._container.mux(self._stream.encode(frame))
        return self._pending.take()

    def close(self) -> bytes:
        """Return the rest of the stream."""
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pending.take()


class _Pending(bytearray):
    """A file that cannot seek, so that FFmpeg never goes back to bytes that were sent."""

    write = bytearray.extend

    def take(self) -> bytes:
        data = bytes(self)
        self.clear()
        return data


def encode(wave: np.ndarray, rate: int, kind: str, tags: Mapping[str, str] = SYNTHETIC) -> bytes:
    """Encode a whole wave, with its length in the header."""
    encode_to(buffer := io.BytesIO(), [wave], rate, kind, tags)
    return buffer.getvalue()


def encode_to(file: IO[bytes], waves: Iterable[np.ndarray], rate: int, kind: str, tags: Mapping[str, str]) -> None:
    """Write the waves to a seekable file. `kind` may also be ogg, for Vorbis, which PyAV cannot encode."""
    if kind != "ogg":
        encoder = Encoder(kind, rate, tags, file)
        for wave in waves:
            encoder.write(wave)
        encoder.close()
        return
    import soundfile

    with soundfile.SoundFile(file, "w", rate, 1, format="OGG") as sound:
        for name, value in tags.items():
            setattr(sound, name, value)
        for wave in waves:
            for start in range(0, len(wave), rate):  # the Vorbis encoder keeps a whole block on its stack
                sound.write(to_pcm(wave[start : start + rate]))


def to_pcm(wave: np.ndarray) -> np.ndarray:
    return np.rint(wave.clip(-1, 1) * 32767).astype("<i2")
