"""Follow an `AudioRef` to its samples."""

import contextlib
import io
import os
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import soundfile

from tunebook.audio.clip import AudioRef
from tunebook.audio.formats import AudioError, Decoder, Waveform, open_decoder
from tunebook.errors import first_line

__all__ = ["Audio", "AudioError", "load", "probe", "read_bytes", "stream", "within_full_scale"]

T = TypeVar("T")
_END_TOLERANCE = 0.5  # seconds by which a segment may overshoot its recording, as in Kaldi
_SCALED_PEAK = 0.99  # below what counts as clipping
_recent = threading.local()


@dataclass(frozen=True, slots=True)
class Audio:
    """A decoded clip."""

    samples: Waveform
    """float32, [channels, frames]."""
    rate: int
    is_float: bool = False
    """Whether the file stores floats, which can pass full scale with no harm to the sound."""

    def channels_cancel(self) -> bool:
        """Tell whether the mean has under half the power that unrelated channels would give, as if one is inverted."""
        count = len(self.samples)
        return count > 1 and bool(2 * count**2 * self.samples.mean(0).var() < self._powers().sum())

    def mono(self) -> Waveform:
        """Average the channels, or take the loudest one if they would cancel."""
        if len(self.samples) == 1:
            mono = self.samples[0]
        else:
            mono = self.samples[self._powers().argmax()] if self.channels_cancel() else self.samples.mean(0)
        peak = np.abs(mono).max(initial=0)
        return mono / peak if peak > 2 else mono  # a loud float file; lossy codecs overshoot by less

    def clipped_share(self) -> float:
        """Measure the share of samples at full scale. Of floats that pass it, only flat tops count."""
        levels = np.abs(self.samples)
        if self.is_float and (peak := levels.max()) > 1:
            top = levels == peak
            return np.count_nonzero(top[:, :-2] & top[:, 1:-1] & top[:, 2:]) / levels.size
        return np.count_nonzero(levels >= 0.999) / levels.size

    def _powers(self) -> Waveform:
        return np.array([channel.var() for channel in self.samples])


def within_full_scale(samples: Waveform) -> Waveform:
    """Scale down samples that an integer format would clip."""
    peak = np.abs(samples).max(initial=0)
    return samples * (_SCALED_PEAK / peak) if peak > 1 else samples


def load(ref: AudioRef) -> Audio:
    """Decode a clip at its own rate, or raise AudioError."""
    with _open_decoder(ref) as decoder:
        if _is_segment(ref):
            samples = decoder.read(*_span(ref, decoder))
        else:
            samples = np.concatenate(list(decoder.blocks()) or [np.empty((1, 0), np.float32)], axis=1)
        if not samples.size:
            raise AudioError("empty_audio", "it holds no samples")
        return Audio(_check_finite(samples), decoder.rate, decoder.is_float)


def stream(ref: AudioRef) -> Iterator[Audio]:
    """Yield a recording in consecutive pieces, for one that is too long to hold in memory."""
    with _open_decoder(ref) as decoder:
        for block in decoder.blocks():
            yield Audio(_check_finite(block), decoder.rate, decoder.is_float)


def probe(ref: AudioRef) -> tuple[float, int]:
    """Return the seconds and the sample rate, from the header where there is one. `load` may yet find damage."""
    with _open_decoder(ref) as decoder:
        start, stop = _span(ref, decoder)
        return (stop - start) / decoder.rate, decoder.rate


def read_bytes(ref: AudioRef) -> bytes:
    """Return the encoded file or cell. A segment becomes a WAV file that decodes to the same samples."""
    if _is_segment(ref):
        return _as_wav(load(ref))
    with _as_audio_error(ref):
        source = _source(ref)
        return source if isinstance(source, bytes) else Path(source).read_bytes()


def _is_segment(ref: AudioRef) -> bool:
    return ref.start is not None or ref.end is not None


def _span(ref: AudioRef, decoder: Decoder) -> tuple[int, int]:
    """Return the clip's first frame, and the one after its last."""
    start = round((ref.start or 0) * decoder.rate)
    stop = decoder.frames if ref.end is None else round(ref.end * decoder.rate)
    if stop > decoder.frames + _END_TOLERANCE * decoder.rate:
        raise AudioError("corrupt_audio", f"it ends at {decoder.frames / decoder.rate:.2f} s, before {ref.end} s")
    stop = min(stop, decoder.frames)
    if not 0 <= start < stop:
        raise AudioError("empty_audio", "it holds no samples")
    return start, stop


def _check_finite(samples: Waveform) -> Waveform:
    if not np.isfinite(samples).all():
        raise AudioError("corrupt_audio", "some samples are not numbers")
    return np.ascontiguousarray(samples)


def _as_wav(audio: Audio) -> bytes:
    scaled = audio.samples.T * 32768
    whole = scaled.clip(-32768, 32767).astype(np.int16)
    samples, subtype = (whole, "PCM_16") if np.array_equal(whole, scaled) else (audio.samples.T, "FLOAT")
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, audio.rate, subtype, format="WAV")
    return buffer.getvalue()


@contextlib.contextmanager
def _as_audio_error(ref: AudioRef) -> Iterator[None]:
    """Turn every way that a file can be bad into an AudioError that names it."""
    name = ref.path if ref.row is None else f"{ref.path}, row {ref.row + 1}"
    try:
        yield
    except AudioError as error:
        raise AudioError(error.reason, f"{name}: {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise AudioError("missing_audio", f"{name}: {error.strerror}") from None
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        raise AudioError("corrupt_audio", f"{name}: {first_line(error)}") from None


@contextlib.contextmanager
def _open_decoder(ref: AudioRef) -> Iterator[Decoder]:
    with _as_audio_error(ref):
        if _is_segment(ref):
            yield _open_cached("recording", ref, ref.row, lambda: open_decoder(_source(ref)))
        else:
            with contextlib.closing(open_decoder(_source(ref))) as decoder:
                yield decoder


def _source(ref: AudioRef) -> str | bytes:
    """Return the path of an audio file, or the bytes of an embedded one."""
    status = Path(ref.path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise AudioError("missing_audio", "it is not a file")
    if not status.st_size:
        raise AudioError("empty_audio", "the file is empty")
    if ref.row is None:
        return ref.path
    from tunebook.data.columnar import CellReader

    cell = _open_cached("cells", ref, None, lambda: CellReader(Path(ref.path), ref.column or "")).get(ref.row)
    if isinstance(cell, dict) and cell.get("array") is not None:
        samples = np.atleast_2d(np.asarray(cell["array"], np.float32))
        return _as_wav(Audio(samples, int(cell.get("sampling_rate") or 0)))
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(data, bytes):
        raise AudioError("missing_audio", "the cell holds no audio")
    if not data:
        raise AudioError("empty_audio", "the cell is empty")
    return data


def _open_cached(slot: str, ref: AudioRef, part: int | None, open_: Callable[[], T]) -> T:
    """Reuse the file that this thread opened last, as the next clip is usually in it too."""
    status = Path(ref.path).stat()
    # After a fork, parent and child would share one file position.
    key = (os.getpid(), ref.path, ref.column, part, status.st_ino, status.st_size, status.st_mtime_ns)
    kept: tuple[Any, T] | None = getattr(_recent, slot, None)
    if kept is None or kept[0] != key:
        kept = (key, open_())
        setattr(_recent, slot, kept)
    return kept[1]
