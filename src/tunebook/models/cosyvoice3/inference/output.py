"""Write speech to a file, a stream or a folder, and replace only speech that was synthesized.

A file's comment tag holds a digest of its sound. A recording has no such tag, and an edit no longer matches it.
"""

import contextlib
import io
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
import xxhash

from tunebook.errors import UserError
from tunebook.utils.files import atomic, write_json
from tunebook.utils.manifest import read_manifest

STANDARD_OUTPUT = Path("-")
SUFFIXES = ".wav", ".flac", ".ogg", ".mp3"
LISTING, FORMAT = "synthesized.json", 1
_TAG = "tunebook "
_UNKNOWN_SIZE = 0x7FFFF000
"""What players take for a stream with no known end."""


def is_pipe(path: Path) -> bool:
    """Tell whether `path` is a pipe or a device, such as /dev/null. A rename cannot replace either."""
    return path == STANDARD_OUTPUT or (path.exists() and not path.is_file() and not path.is_dir())


def check_file(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that cannot be written as audio, or that is one of the inputs."""
    if path == STANDARD_OUTPUT:
        if sys.stdout.isatty():
            raise UserError("--output - would write audio to the terminal: pipe it into a player, or name a file")
        return
    try:
        os.fsencode(path)
        if path.is_dir() or not (is_pipe(path) or path.suffix.lower() in SUFFIXES):
            raise UserError(f"--output {path} must be a file whose name ends in one of {', '.join(SUFFIXES)}")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise UserError(f"--output {path} would replace an input: choose another name")
        parent = next(folder for folder in path.absolute().parents if folder.exists())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    except UnicodeError:
        raise UserError(f"this locale cannot spell the file name {path}: set PYTHONUTF8=1") from None
    if not is_pipe(path) and not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"cannot write {path}: {parent} is not a folder that can be written to")


def is_replaceable(path: Path) -> bool:
    """Tell whether `path` holds nothing, or only speech as it was synthesized."""
    if path == STANDARD_OUTPUT or not path.is_file() or not path.stat().st_size:
        return True
    with contextlib.suppress(soundfile.SoundFileError), soundfile.SoundFile(os.fsencode(path)) as sound:
        return sound.comment.startswith(_TAG) and sound.comment == _tag(sound)
    return False


def check_replaceable(path: Path) -> None:
    if not is_replaceable(path):
        raise UserError(
            f"{path} exists and was not written by this command, or has changed since: "
            "move it, or choose another --output"
        )


def write_audio(path: Path, wave: np.ndarray, rate: int) -> None:
    if is_pipe(path):
        with _open_output(path) as file:
            file.write(_header(rate, 2 * len(wave)) + _pcm(wave).tobytes())
    else:
        _write_tagged(path, _pcm(wave), rate)


def stream_audio(path: Path, waves: Iterable[np.ndarray], rate: int) -> int:
    """Write a WAV piece by piece, so that a file is whole after each. Return the number of samples."""
    size = 0
    with contextlib.ExitStack() as stack:
        for wave in filter(len, waves):
            if not size:
                file = stack.enter_context(_open_output(path))
                file.write(_header(rate, _UNKNOWN_SIZE))
                file.flush()
                if not is_pipe(path):  # the tag comes last, also after Ctrl-C
                    stack.callback(lambda: _write_tagged(path, *soundfile.read(os.fsencode(path), dtype="int16")))
            size += file.write(_pcm(wave).tobytes())
            file.flush()
            if not is_pipe(path):
                os.pwrite(file.fileno(), _header(rate, min(size, _UNKNOWN_SIZE)), 0)
    return size // 2


@dataclass(frozen=True)
class _Listing:
    files: dict[str, dict[str, Any]]


class OutputFolder:
    """A folder with a file for each text, and a listing of them."""

    def __init__(self, root: Path, names: Sequence[str], inputs: Sequence[Path]) -> None:
        if root == STANDARD_OUTPUT or (not root.is_dir() and (root.exists() or root.suffix.lower() in SUFFIXES)):
            raise UserError(f"--output {root} must be a folder, as --text-file gives a file for each text")
        self.root, self._files = root, dict[str, dict[str, Any]]()
        if (listing := root / LISTING).exists():
            self._files = read_manifest(listing, _Listing, version=FORMAT, advice="Choose another --output.").files
        for name in names:
            check_file(root / name, inputs)
            self._check(name)

    def expect(self, names: Sequence[str]) -> None:
        """List files before writing them, so that the same command can run again after a crash."""
        self._files |= {name: {} for name in names if name not in self._files}
        self.save()

    def write(self, name: str, text: str, speech: Any) -> None:
        """Store a text's speech. If there is none, remove what an earlier run left under its name."""
        self._check(name)  # again, as a long run leaves time to save a recording here
        if speech.seconds:
            write_audio(self.root / name, speech.wave, speech.rate)
            self._files[name] = {"text": text, "seconds": speech.seconds, "cut_off": speech.hit_limit, "tagged": True}
        else:
            (self.root / name).unlink(missing_ok=True)
            self._files.pop(name, None)

    def save(self) -> None:
        write_json(self.root / LISTING, {"format": FORMAT, "files": self._files})

    def _check(self, name: str) -> None:
        path, entry = self.root / name, self._files.get(name, {})
        if path.is_symlink() or is_pipe(path) or (path.exists() and name not in self._files):
            raise UserError(f"{path} exists and was not written by this command: choose another --output")
        if "seconds" in entry and not entry.get("tagged"):  # listed with no tag: its length, to the sample, must do
            with contextlib.suppress(soundfile.SoundFileError):
                if soundfile.info(os.fsencode(path)).duration == entry["seconds"]:
                    return
        check_replaceable(path)


def _write_tagged(path: Path, pcm: np.ndarray, rate: int) -> None:
    """Encode twice, as the digest is of the decoded sound, which a lossy format changes."""
    kind = path.suffix[1:].upper()
    with soundfile.SoundFile(io.BytesIO(_encode(pcm, rate, kind, _TAG))) as sound:
        tag = _tag(sound)
    with atomic(path) as temporary:
        temporary.write_bytes(_encode(pcm, rate, kind, tag))


def _encode(pcm: np.ndarray, rate: int, kind: str, comment: str) -> bytes:
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", rate, 1, format=kind) as encoder:
        encoder.comment = comment
        for start in range(0, len(pcm), rate):  # the Vorbis encoder keeps a whole block on its stack
            encoder.write(pcm[start : start + rate])
    return buffer.getvalue()


def _tag(sound: soundfile.SoundFile) -> str:
    """Make a tag that fits the 28 characters of an MP3's comment."""
    return _TAG + xxhash.xxh3_64_hexdigest(sound.read(sound.frames, dtype="int16").tobytes(), seed=sound.samplerate)


@contextlib.contextmanager
def _open_output(path: Path) -> Iterator[BinaryIO]:
    try:
        if path != STANDARD_OUTPUT:
            path.parent.mkdir(parents=True, exist_ok=True)
        # A descriptor of its own: Python would complain at exit of what a closed pipe left in sys.stdout.
        with os.fdopen(os.dup(1), "wb") if path == STANDARD_OUTPUT else path.open("wb") as file:
            yield file
    except BrokenPipeError:
        raise SystemExit(141) from None  # the player was closed
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _pcm(wave: np.ndarray) -> np.ndarray:
    return np.rint(wave * 32767).astype("<i2")


def _header(rate: int, size: int) -> bytes:
    """Build the WAV header of 16-bit mono, as soundfile cannot write a WAV to a pipe."""
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return b"RIFF" + struct.pack("<I", size + 36) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", size)
