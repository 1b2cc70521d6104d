"""Find the file that a row names, as it was written on whatever machine."""

# Paths are strings here: pathlib would take most of the time that a large corpus needs.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tunebook.audio.clip import AudioRef, Clip
from tunebook.errors import UserError
from tunebook.utils.outputs import is_output

_SOUND = "wav wave flac mp3 ogg oga opus m4a m4b aac wma aif aiff aifc au caf amr ape wv w64 sph ac3 mka"
_VIDEO = "mp4 m4v mov mkv webm avi flv wmv mpg mpeg mts m2ts 3gp"
AUDIO_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_SOUND} {_VIDEO}".split())
_MAX_DEPTH = 32
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def _is_hidden(name: str) -> bool:
    """Tell whether a system or an editor left this file behind. A clip's own name may start with a dot."""
    return name.startswith(("._", "~$", ".~")) or name == "__MACOSX" or (name[0] == "." and not is_audio_name(name))


def plain_name(name: str) -> str:
    """Compose the accents that macOS stores apart, and remove the marks that come along with a copied name."""
    return name if name.isascii() else unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).strip()


def name_shape(name: str) -> str:
    """Reduce a name to its kinds of characters, which the ids of one corpus share: `p225_001` gives `a0_0`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name[:200]))


def fold(name: str) -> str:
    """Normalize a name as Windows and macOS do to compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def listing(folder: str) -> list[os.DirEntry[str]]:
    """List a folder by name, without hidden files and what tunebook wrote there."""
    try:
        with os.scandir(folder) as entries:
            wanted = (entry for entry in entries if not _is_hidden(entry.name) and not is_output(entry))
            return sorted(wanted, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"cannot read the folder {folder}: {error.strerror}") from None


def walk(root: str) -> Iterator[str]:
    """Yield the files under a folder, sorted. Links are followed, each folder once."""
    seen: set[str] = set()

    def visit(folder: str, depth: int) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in seen or (depth and not os.access(folder, os.R_OK)):
            return
        if depth > _MAX_DEPTH:
            raise UserError(f"{root} has folders nested more than {_MAX_DEPTH} deep")
        seen.add(real)
        for entry in listing(folder):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from visit(entry.path, depth + 1)
            else:
                yield entry.path

    return visit(root, 0)


def bases(folder: Path) -> list[str]:
    """List where a relative path in a list may start: the list's folder, the working directory, or a folder above."""
    return list(dict.fromkeys(map(str, (folder, *folder.parents[:1], Path.cwd(), *folder.parents[1:4]))))


class AudioFolder:
    """The audio under one folder, and which of it the rows have named."""

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self.named: set[str] = set()
        self._homes: dict[tuple[Path, str], list[str]] = {}

    @functools.cached_property
    def files(self) -> list[str]:
        return list(walk(self.root))

    @functools.cached_property
    def audio(self) -> list[str]:
        return [path for path in self.files if is_audio_name(path)]

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for path in self.audio:
            found[fold(path[path.rfind("/") + 1 : path.rfind(".")])].append(path)
        return found

    def relative(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")

    def locate(self, written: str, folder: Path) -> tuple[AudioRef | None, str | None]:
        """Find the audio that a list in `folder` means by `written`, or the problem, and note it as named."""
        found = self.matches(written, folder)
        self.named.update(found)
        if len(found) == 1:
            return AudioRef(found[0]), None
        return None, "ambiguous_audio" if found else "missing_audio"

    def matches(self, written: str, folder: Path) -> list[str]:
        """List the files that a list in `folder` may mean by `written`."""
        found = self._matches(written, folder)
        if not found and (plain := plain_name(written).strip("\"'“”")) != written:
            return self._matches(plain, folder)
        return found

    def _matches(self, written: str, folder: Path) -> list[str]:
        path = written.replace("\\", "/")
        if not path or "\0" in path or len(path) > 4096:
            return []
        parent, slash, name = path.rpartition("/")
        homes = self._folders(folder, parent + slash)
        for home in homes if slash else homes[:1]:
            if os.path.isfile(exact := f"{home}/{name}"):
                return [exact]
        if path != written and os.path.isfile(exact := os.path.join(folder, written)):
            return [exact]
        if found := self._search(path, folder, homes):
            return found
        return [exact for home in homes[1:] if os.path.isfile(exact := f"{home}/{name}")][:1]

    def _folders(self, folder: Path, parent: str) -> list[str]:
        """List the existing folders that the folder part of a written path may mean."""
        if (folder, parent) not in self._homes:
            joined = (os.path.normpath(os.path.join(base, os.path.expanduser(parent))) for base in bases(folder))
            homes = [home for home in dict.fromkeys(joined) if os.path.isdir(home)]
            # If the table's own folder has it, a clip missing there is missing, whatever other folders hold.
            own = parent and homes and homes[0] == os.path.normpath(os.path.join(folder, parent))
            self._homes[folder, parent] = homes[:1] if own else homes
        return self._homes[folder, parent]

    def _search(self, path: str, folder: Path, homes: list[str]) -> list[str]:
        """Find files whose path ends as `path` does, or the reverse, in any letter case, with or without a suffix.

        A shared name alone is not enough: `bob/1.wav` is no stand-in for a missing `ann/1.wav`.
        """
        wanted = "/" + fold(re.sub(r"^(\.{0,2}/)+", "", os.path.normpath(path)))
        has_suffix = is_audio_name(wanted)
        name = wanted[wanted.rfind("/") + 1 :]
        ranked: dict[tuple[bool, int, bool], list[str]] = collections.defaultdict(list)
        for candidate in self._by_stem.get(name[: name.rfind(".")] if has_suffix else name, ()):
            own = "/" + fold(self.relative(candidate))
            own = own if has_suffix else own[: own.rfind(".")]
            moved = wanted.endswith(own) and not homes
            if moved or own.endswith(wanted):
                ranked[candidate.startswith(f"{folder}/"), min(len(own), len(wanted)), own == wanted].append(candidate)
        return ranked[max(ranked)] if ranked else []

    def unlisted(self, everywhere: bool) -> Iterator[Clip]:
        """Yield the audio that no row has named: under the whole folder, or only beside the named files."""
        if everywhere:
            paths = self.audio
        else:
            folders = sorted({path[: path.rfind("/")] for path in self.named if path.startswith(self.root + "/")})
            paths = [entry.path for folder in folders for entry in listing(folder) if is_audio_name(entry.name)]
        for path in paths:
            if path not in self.named:
                yield Clip(id=self.relative(path), origin=path, audio=AudioRef(path), text="", problem="no_transcript")
