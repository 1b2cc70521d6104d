"""A `datasets` set as a corpus of text."""

import functools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunebook.data import sets
from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.utils import files
from tunebook.utils.console import log_info
from tunebook.utils.hub import is_hub_name
from tunebook.utils.outputs import is_output

SHARD = ".datasets-shard"
"""The suffix of our links to a set's files. Arrow files that merely lie in a folder of text are not read."""
_FORMATS = ".parquet", ".arrow"
_FILE_NAME = re.compile(r"\.(txt|md|n?d?jsonl?|[ct]sv|tok1|parquet|arrow)$", re.IGNORECASE)


def is_set(name: str) -> bool:
    """Tell whether `name` is a Parquet or Arrow file, a folder of Parquet alone, a saved set or OWNER/NAME[:SUBSET]."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return sets.is_saved(path) or _is_parquet_folder(path)
        if path.exists():
            return path.suffix.lower() in _FORMATS
    except OSError:
        return False  # reading it as a corpus tells why
    return is_hub_name(re.sub(r":[\w.-]+$", "", name)) and not _FILE_NAME.search(name)


def corpus_of(name: str) -> Path:
    """Make a folder of links to the files of the set's training split, or of its only one."""
    shards = [Path(file).resolve() for file in _training_files(name)]
    path = Path(name).expanduser()
    stem = (path.resolve() if path.exists() else Path(name.partition(":")[0])).stem or "set"
    folder = files.cache_root() / "text" / "sets" / hash_key(list(map(str, shards))) / stem
    with files.locked(folder.parent.with_suffix(".lock")):
        if not folder.exists():
            with files.atomic(folder) as temporary:
                temporary.mkdir()
                for number, shard in enumerate(shards):
                    (temporary / f"{number:06}-{shard.stem}{SHARD}").symlink_to(shard)
    return folder


def _files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, but for hidden ones and tunebook's own output."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and not is_output(entry):
                yield from _files(Path(entry)) if entry.is_dir(follow_symlinks=False) else [Path(entry)]


def _is_parquet_folder(folder: Path) -> bool:
    """Tell whether all files but a card are Parquet. Spark keeps files of its own in a folder named NAME.parquet."""
    names = (f"{file.relative_to(folder)}/" for file in _files(folder) if file != folder / "README.md")
    return all(".parquet/" in name for name in names) and any(file.suffix == ".parquet" for file in _files(folder))


def _training_files(name: str) -> Sequence[str | Path]:
    """List the files of the training split. Parquet is read where it lies: the library would copy it as Arrow."""
    path, choose = Path(name).expanduser(), functools.partial(_choose_split, name)
    if path.is_file():
        return [path]
    if not path.exists():
        repository, _, subset = name.partition(":")
        [found] = sets.fetch(repository, subset or None, choose, "train", convert=True).values()
        return found
    if sets.is_saved(path):
        folders = sets.saved_splits(path)
        return sets.saved_shards(folders[choose(list(folders))[0]])
    splits = _parquet_splits(name, path)
    return splits[choose(list(splits))[0]]


def _choose_split(name: str, splits: list[str]) -> list[str]:
    if len(splits) == 1:
        return splits
    if "train" not in splits:
        raise UserError(f"{name} has no split named train, but {', '.join(splits)}: give the files of one")
    log_info(f"{name}: reading the split train, and not {', '.join(split for split in splits if split != 'train')}")
    return ["train"]


def _parquet_splits(name: str, folder: Path) -> sets.SplitFiles:
    """Let the library sort a folder's Parquet files into splits, by its card or their names."""
    import datasets

    shards = [file for file in _files(folder) if file.suffix == ".parquet"]
    # The library guesses the format and the splits from every file that it finds, so it is shown only the set's.
    with tempfile.TemporaryDirectory() as links, sets.offline():
        for file in *shards, *folder.glob("README.md"):
            (link := Path(links, file.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
        try:
            named = datasets.load_dataset_builder(links).config.data_files
        except Exception as error:  # the library raises many unrelated types
            raise UserError(f"{name} is not a `datasets` set: {first_line(error.__cause__ or error)}") from error
        splits = {str(split): [os.path.realpath(file) for file in paths] for split, paths in named.items()}
    # Once a name has a word such as train, dev or test in it, the library drops every file whose name has none.
    placed = {Path(file) for split in splits.values() for file in split}
    if left := sorted(str(file.relative_to(folder)) for file in shards if file.resolve() not in placed):
        raise UserError(
            f"{name}: its card or the names of its files give the split(s) {', '.join(splits)}, and leave out "
            f"{len(left):,} file(s), such as {left[0]}. Give the files or the folder to train on."
        )
    return splits
