"""A `datasets` set as a corpus. The library finds its files, or fetches them, and no code of the set's is run."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.utils import files
from tunebook.utils.console import log_info
from tunebook.utils.files import locked
from tunebook.utils.hub import ask_hub, explaining, is_hub_name
from tunebook.utils.outputs import is_output

SHARD = ".datasets-shard"
"""The suffix of our links to a set's files. Arrow files that merely lie in a folder of text are not read."""
_SAVED = "dataset_dict.json", "dataset_info.json"
_FORMATS = ".parquet", ".arrow"
_FILE_NAME = re.compile(r"\.(txt|md|n?d?jsonl?|[ct]sv|tok1|parquet|arrow)$", re.IGNORECASE)


def is_set(name: str) -> bool:
    """A Parquet or Arrow file, a folder of Parquet files alone, what `save_to_disk` wrote, or OWNER/NAME[:SUBSET]."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return _is_saved(path) or (_holds_parquet_alone(path) and any(_parquet_files(path)))
        if path.exists():
            return path.suffix.lower() in _FORMATS
    except OSError:
        return False  # reading it as a corpus tells why
    return is_hub_name(re.sub(r":[\w.-]+$", "", name)) and not _FILE_NAME.search(name)


def corpus_of(name: str) -> Path:
    """A folder of links to the files of the set's training split, or of its only one."""
    shards = [Path(file).resolve() for file in _training_files(name)]
    path = Path(name).expanduser()
    stem = (path.resolve() if path.exists() else Path(name.partition(":")[0])).stem or "set"
    folder = files.cache_root() / "text" / "sets" / hash_key(list(map(str, shards))) / stem
    with locked(folder.parent.with_suffix(".lock")):
        if not folder.exists():
            with files.atomic(folder) as temporary:
                temporary.mkdir()
                for number, shard in enumerate(shards):
                    (temporary / f"{number:06}-{shard.stem}{SHARD}").symlink_to(shard)
    return folder


def _is_saved(folder: Path) -> bool:
    return (folder / _SAVED[0]).is_file() or ((folder / _SAVED[1]).is_file() and (folder / "state.json").is_file())


def _holds_parquet_alone(folder: Path, top: bool = True) -> bool:
    """Apart from a card and tunebook's own output. The first other file settles it, so a large corpus costs nothing."""
    with os.scandir(folder) as entries:
        return all(
            entry.name.startswith(".")
            or entry.name.endswith(".parquet")
            or (top and entry.name == "README.md")
            or is_output(entry)
            or (entry.is_dir(follow_symlinks=False) and _holds_parquet_alone(Path(entry.path), top=False))
            for entry in entries
        )


def _parquet_files(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or is_output(entry):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _parquet_files(Path(entry.path))
            elif entry.name.endswith(".parquet"):
                yield Path(entry.path)


def _training_files(name: str) -> list[str]:
    """Local Parquet is read where it lies: the library would first write it all out again as Arrow."""
    path = Path(name).expanduser()
    if path.is_file():
        return [str(path)]

    import datasets

    if path.is_dir() and not _is_saved(path):
        # The library guesses the format and the splits from every file that it finds, so it is shown only the set's.
        with _blaming(name, local=True), tempfile.TemporaryDirectory() as links:
            for file in *_parquet_files(path), *path.glob("README.md"):
                (link := Path(links, file.relative_to(path))).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.absolute())
            named = datasets.load_dataset_builder(links).config.data_files
            splits = {str(split): [os.path.realpath(file) for file in paths] for split, paths in named.items()}
        _check_all_are_placed(name, path, splits)
    else:
        with _blaming(name, local=path.exists()):
            if path.exists():
                found = datasets.load_from_disk(str(path), keep_in_memory=False)
            else:
                found = datasets.load_dataset(*name.split(":"), keep_in_memory=False)
        parts = found if isinstance(found, dict) else {"train": found}
        splits = {split: [entry["filename"] for entry in part.cache_files] for split, part in parts.items()}
    if "train" not in splits and len(splits) != 1:
        raise UserError(f"{name} has no split named train, but {', '.join(splits)}: give the files of one")
    if len(splits) > 1:
        log_info(f"{name}: reading the split train, and not {', '.join(split for split in splits if split != 'train')}")
    return list(splits["train"] if "train" in splits else next(iter(splits.values())))


def _check_all_are_placed(name: str, folder: Path, splits: Mapping[str, Any]) -> None:
    """Once a name has a word such as train, dev or test in it, the library drops every file whose name has none."""
    placed = {Path(file).resolve() for split in splits.values() for file in split}
    if left := sorted(str(file.relative_to(folder)) for file in _parquet_files(folder) if file.resolve() not in placed):
        raise UserError(
            f"{name}: its card or the names of its files give the split(s) {', '.join(splits)}, and leave out "
            f"{len(left):,} file(s), such as {left[0]}. Give the files or the folder to train on."
        )


@contextlib.contextmanager
def _blaming(name: str, local: bool) -> Iterator[None]:
    import datasets

    unreachable = None if local else ask_hub(name.partition(":")[0], "dataset")[1]
    # The library takes no local_files_only. Unless it is offline, it reports even the reading of a local file, and
    # retries for half a minute before it looks in its cache.
    usual = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = usual or local or bool(unreachable)
    try:
        with explaining(unreachable):
            yield
    except Exception as error:  # the library and the hub client raise many unrelated types
        problem = "is not a `datasets` set" if local else "is not here, and the Hugging Face hub gave no such set"
        raise UserError(f"{name} {problem}: {first_line((local and error.__cause__) or error)}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = usual
