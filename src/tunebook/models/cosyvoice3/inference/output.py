"""Write speech to a file, a stream or a folder, and replace only speech that was synthesized.

A file's comment tag ends in a digest of its sound. A recording has no such tag, and an edit no longer matches it.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import soundfile
import xxhash

from tunebook.audio.encode import SYNTHETIC, Encoder, encode_to, to_pcm
from tunebook.errors import UserError
from tunebook.utils.files import atomic, write_json
from tunebook.utils.manifest import read_manifest

STANDARD_OUTPUT = Path("-")
SUFFIXES = ".wav", ".flac", ".ogg", ".mp3"
LISTING, FORMAT = "synthesized.json", 1


def is_pipe(path: Path) -> bool:
    """Tell whether `path` is a pipe or a device, such as /dev/null. A rename cannot replace either."""
    return path == STANDARD_OUTPUT or (path.exists() and not path.is_file() and not path.is_dir())


def is_one_file(path: Path) -> bool:
    """Tell whether `path` is meant as audio, even in a format that is not written, and not as a folder."""
    return is_pipe(path) or (not path.is_dir() and path.suffix.lower() in (*SUFFIXES, ".aac", ".m4a", ".m4b", ".opus"))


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
    import av

    with contextlib.suppress(av.FFmpegError, soundfile.SoundFileError, OSError, IndexError):
        with path.open("rb") as file:
            comment, digest = _read_comment_and_digest(file, path.suffix[1:].lower())
        return comment == _comment(digest) or (comment.startswith("tunebook ") and comment == _first_comment(path))
    return False


def check_replaceable(path: Path) -> None:
    if not is_replaceable(path):
        raise UserError(
            f"{path} exists and was not written by this command, or has changed since: "
            "move it, or choose another --output"
        )


def write_audio(path: Path, wave: np.ndarray, rate: int) -> None:
    with _spool(path) as spool:
        spool.write(to_pcm(wave).tobytes())
        _write_tagged(path, spool, rate)


def write_pieces(path: Path, waves: Iterable[np.ndarray], rate: int, live: bool = False) -> int:
    """Write the waves as one file, with only one of them in memory. Return the number of samples; with none, no file
    is made. If `live`, the file is a WAV that can be played after each wave, and that Ctrl-C leaves whole."""
    with _spool(path) as spool, contextlib.ExitStack() as stack:
        for wave in filter(len, waves):
            if live and not spool.tell():
                file, encoder = stack.enter_context(_open_output(path)), Encoder("wav", rate)
                if not is_pipe(path):  # the length and the digest come last
                    stack.callback(_write_tagged, path, spool, rate)
            spool.write(to_pcm(wave).tobytes())
            if live:
                file.write(encoder.write(wave))
                file.flush()
        if (samples := spool.tell() // 2) and not live:
            _write_tagged(path, spool, rate)
        return samples


@dataclass(frozen=True)
class _Listing:
    files: dict[str, dict[str, Any]]


class OutputFolder:
    """A folder with a file for each text, and a listing of them."""

    def __init__(self, root: Path, names: Sequence[str], inputs: Sequence[Path]) -> None:
        if root.exists() and not root.is_dir():
            raise UserError(f"--output {root} must be a folder, or a file that ends in one of {', '.join(SUFFIXES)}")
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


def _write_tagged(path: Path, spool: IO[bytes], rate: int) -> None:
    """Encode the spooled samples twice, as the digest is of the encoded sound and stands before it."""

    def waves() -> Iterator[np.ndarray]:
        spool.seek(0)
        while block := spool.read(1 << 20):
            yield np.frombuffer(block, "<i2") / 32767

    kind = "wav" if is_pipe(path) else path.suffix[1:].lower()
    with _spool(path) as draft:
        encode_to(draft, waves(), rate, kind, SYNTHETIC)
        draft.seek(0)
        if is_pipe(path):
            with _open_output(path) as pipe:
                shutil.copyfileobj(draft, pipe)
            return
        _, digest = _read_comment_and_digest(draft, kind)
    with atomic(path) as temporary, temporary.open("wb") as file:
        encode_to(file, waves(), rate, kind, {**SYNTHETIC, "comment": _comment(digest)})


def _read_comment_and_digest(file: IO[bytes], kind: str) -> tuple[str, str]:
    import av

    with av.open(file, "r", format=kind, metadata_errors="replace") as container:
        stream = container.streams.audio[0]
        digest = xxhash.xxh3_64(seed=stream.rate)
        for packet in container.demux(stream):
            digest.update(bytes(packet))
        tags = {name.lower(): value for name, value in (container.metadata | stream.metadata).items()}
    return tags.get("comment", ""), digest.hexdigest()


def _comment(digest: str) -> str:
    return f"{SYNTHETIC['comment']} ({digest})"


def _first_comment(path: Path) -> str:
    """Make the first version of the comment, whose digest is of the decoded samples."""
    with soundfile.SoundFile(os.fsencode(path)) as sound:
        samples = sound.read(sound.frames, dtype="int16").tobytes()
        return f"tunebook {xxhash.xxh3_64_hexdigest(samples, seed=sound.samplerate)}"


@contextlib.contextmanager
def _spool(path: Path) -> Iterator[IO[bytes]]:
    """Open a nameless file on the output's disk, as the temporary folder may lie in memory."""
    folder = None if is_pipe(path) else next(folder for folder in path.absolute().parents if folder.exists())
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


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
