"""The work folder of a source's recordings. Each recording has a folder under clips/, named after its content."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Literal

from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.utils import files
from tunebook.utils.console import warn
from tunebook.utils.manifest import read_manifest

_Settings = tuple[str, str | None, tuple[float, float]]


@dataclasses.dataclass
class _State:
    """The `.state` file of a work folder."""

    version: Literal[1]
    settings: _Settings
    digests: dict[str, str]
    """Of each known recording, by its name, size and time."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """One file of the source, and its place in the work folder."""

    path: Path
    name: str
    """Its path within the source."""
    seconds: float
    speaker: str
    """The speaker that its folders name, if any."""
    folder: Path
    channel: int | None = None
    planned: tuple[str, ...] = ()
    """Its clips, if subtitles give them. Those of earlier subtitles stay, as prepared sets refer to them."""

    def clips(self) -> list[str]:
        """List the file names of its clips, in order."""
        return sorted(self.planned or (path.name for path in self.folder.glob("[0-9]*.flac")))

    def list_again(self, earlier: list[str]) -> None:
        """Have its new clips listed. The `earlier` ones keep their rows, or stay deleted."""
        if (self.folder / "listed").exists():
            files.write_text(self.folder / "listed-earlier", "\n".join(sorted(self.listed_earlier().union(earlier))))
            (self.folder / "listed").unlink()

    def listed_earlier(self) -> set[str]:
        return set(path.read_text().split()) if (path := self.folder / "listed-earlier").exists() else set()


def clip_name(start: float) -> str:
    return f"{round(start * 1000):09}.flac"


def clip_start(name: str) -> float:
    return int(name[:9]) / 1000


def home_of(source: Path, workdir: Path | None) -> Path:
    """Name the work folder after the place of its recordings."""
    name = f"{_safe_name(source.stem)}-{hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]}"
    home = (workdir or files.cache_root() / "recordings").resolve() / name
    if home.is_relative_to(source.resolve()):
        raise UserError(f"the clips would be written to {home}, inside {source}. Choose a folder outside it.")
    return home


def home_with_work(own: Path, source: Path, recordings: list[str]) -> Path:
    """Find the work folder that these recordings had before they were renamed, moved or copied; or else give `own`.

    It stays where it is, as prepared sets refer to its clips. A mark in it saves reading the recordings again.
    """
    homes = [state.parent for state in sorted(own.parent.glob("*/.state"))]
    if set(homes) <= {own}:
        return own
    paths, mark = [path for path in map(Path, recordings) if path.is_file()], f".for-{own.name}"
    earlier = [home for home in homes if home == own or (home / mark).exists()]
    stamps = {_stamp(source, path) for path in paths}
    for home in earlier:
        with contextlib.suppress(UserError):  # `Digests` reports it
            if stamps.intersection(read_manifest(home / ".state", _State).digests):
                return home
    digests, shared = set(), collections.Counter[Path]()
    for path in paths:
        with contextlib.suppress(OSError):  # it is reported as a clip
            digests.add(files.digest(path)[:10])
    for home in homes:
        held = {folder.name[-12:-2] for folder in home.glob("clips/*")}
        # One jingle that two corpora have in common does not make them one.
        if (count := len(held & digests)) and (home in earlier or 2 * count > min(len(held), len(digests))):
            shared[home] = count
    home = max(shared, key=lambda home: (home in earlier, shared[home]), default=own)
    if home != own:
        (home / mark).touch()
    return home


class Digests:
    """The digests of the known recordings, by which each finds its folder."""

    def __init__(self, home: Path, source: Path, config: CorpusConfig) -> None:
        """Read them, and check that the work so far suits the settings."""
        self._home, self._source, self._config = home, source, config
        self._digests: dict[str, str] = {}
        has_text = any(home.glob("clips/*/journal"))
        if not (home / ".state").exists() or not (has_text or any(home.glob("clips/*/*.flac"))):
            return
        state = read_manifest(home / ".state", _State, advice=f"Move {home} away to start again.")
        model, language, lengths = state.settings
        self._digests = state.digests
        if state.settings == _settings(config):
            return
        if not has_text and lengths == config.slice_seconds:
            self._save()
            return
        message = (
            f"{home} was made with --data.whisper-model {model}, --data.language {language} and --data.slice-seconds "
            f"{lengths[0]:g} {lengths[1]:g}, and may hold your edits. To redo it with other settings, delete it."
        )
        if _settings(config) != _settings(CorpusConfig()) or lengths != config.slice_seconds:
            raise UserError(message)
        warn(message)

    def folder_of(self, path: Path) -> Path:
        """Give a recording its folder. One that was renamed keeps the old one, and so its rows."""
        if (stamp := _stamp(self._source, path)) not in self._digests:
            self._digests[stamp] = files.digest(path)[:12]
            self._save()
        digest, clips = self._digests[stamp], self._home / "clips"
        if self._config.channel:  # each has its own clips
            digest = f"{digest[:10]}x{self._config.channel}"
        return next(clips.glob(f"*-{digest}"), clips / f"{_safe_name(path.stem)}-{digest}")

    def moved(self, recordings: list[Recording]) -> list[Recording]:
        """Pick the recordings that are known by more than one name."""
        pairs = {(stamp.rsplit(":", 2)[0], digest) for stamp, digest in self._digests.items()}
        names = collections.Counter(digest[:10] for _, digest in pairs)
        return [recording for recording in recordings if names[recording.folder.name[-12:-2]] > 1]

    def _save(self) -> None:
        files.write_text(self._home / ".state", json.dumps(vars(_State(1, _settings(self._config), self._digests))))


def name_in(source: Path, path: Path) -> str:
    return str(path.relative_to(source if source.is_dir() else source.parent))


def _stamp(source: Path, path: Path) -> str:
    status = path.stat()
    return f"{name_in(source, path)}:{status.st_size}:{status.st_mtime_ns}"


def _safe_name(name: str) -> str:
    return re.sub(r"\W+", "_", name)[:40]


def _settings(config: CorpusConfig) -> _Settings:
    return config.whisper_model, config.language, config.slice_seconds
