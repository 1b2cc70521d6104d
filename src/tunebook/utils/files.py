"""Atomic writes, bounded reads, file locks and digests; and where tunebook's own files lie."""

import contextlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunebook.errors import UserError, disk_full_reason

_TEMPORARY = ".partial"


@contextlib.contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder; it becomes `target`, flushed to disk, if the block succeeds.
    All of it gets the modes of new files there: safetensors makes private files, and copies keep their source's."""
    if target.is_symlink():  # the user has sent it elsewhere, perhaps to a larger disk
        target = target.resolve()
    temporary = _temporary_name(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = _mode_of_new(temporary)
        yield temporary
        for path in [*temporary.rglob("*"), temporary] if temporary.is_dir() else [temporary]:
            _set_mode(path, mode)
            _sync(path)
        if target.is_dir() and temporary.is_dir():
            discard(target)  # a rename cannot replace a folder
        temporary.replace(target)
        _sync(target.parent)
    except Exception as error:
        reason = disk_full_reason(error) or (isinstance(error, OSError) and (error.strerror or error))
        if isinstance(error, UserError) or not reason:
            raise
        raise UserError(f"cannot write {target}: {reason}") from error
    finally:
        _remove(temporary)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold the lock file `path` and yield True; or yield False if another process holds it and `wait` is off.
    The operating system frees the lock however the process ends."""
    import filelock  # it imports asyncio, which `--help` need not wait for

    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait, poll_interval=0.1)
    except filelock.Timeout:
        pass
    except (OSError, NotImplementedError) as error:
        raise UserError(f"cannot write and lock files in {path.parent}: {error}") from error
    try:
        yield lock.is_locked
    finally:
        lock.release()


def discard(path: Path) -> None:
    """Delete a folder so that a crash on the way leaves no part of it under its name."""
    _remove(path.rename(_temporary_name(path)))


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f".*{_TEMPORARY}"):
        _remove(path)


def check_writable(folder: Path, option: str) -> None:
    """Refuse a folder that could not be made or written, before the work whose result would go there."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.exists():
        raise UserError(f"{option} {folder}: {existing} is a link that leads nowhere")
    if not existing.is_dir():
        raise UserError(f"{option} {folder}: {existing} is a file")
    if not os.access(existing, os.W_OK):
        raise UserError(f"{option} {folder}: {existing} is read-only")


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file of at most `limit` bytes, or explain why not."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise UserError(f"{path} is a folder, not a file")
        with path.open("rb") as file:
            # A pipe or a device has no size to go by.
            data = b"" if status.st_size > limit else file.read((status.st_size or limit) + 1)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    if max(status.st_size, len(data)) > limit:
        size = f"{limit / 2**20:g} MB" if limit >= 2**20 else f"{limit:,} bytes"
        raise UserError(f"{path} is too large: the limit for such a file is {size}")
    return data


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def digest(*paths: Path) -> str:
    import xxhash

    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
    return hasher.hexdigest()


def cache_root() -> Path:
    """Give the folder for derived files: TUNEBOOK_CACHE, else one in the user's cache folder."""
    if folder := os.environ.get("TUNEBOOK_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunebook"


def bundled_root() -> Path:
    """Give the folder of the recipes and launcher files: inside the package in a wheel, else the checkout."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]


def find_file(name: str) -> Path:
    """Find the file `name`, or else the shipped file of that name, so that `ds_configs/zero3.json` works anywhere."""
    path = Path(name).expanduser()
    shipped = bundled_root() / path
    return (shipped if not path.exists() and shipped.is_file() else path).absolute()


def _temporary_name(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:8]}{_TEMPORARY}")


def _mode_of_new(path: Path) -> int:
    """Make a folder there and read its mode, which follows the umask or a default ACL."""
    path.mkdir()
    mode = stat.S_IMODE(path.stat().st_mode)
    path.rmdir()
    return mode


def _set_mode(path: Path, folder_mode: int) -> None:
    status = path.lstat()
    with contextlib.suppress(OSError):  # some file systems have no modes
        if stat.S_ISDIR(status.st_mode):
            path.chmod(folder_mode)
        elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1:  # a link would change its source too
            path.chmod(folder_mode & 0o666)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
