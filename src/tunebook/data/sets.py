"""The files of a `datasets` set, on disk or on the hub. No code of the set's is run."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.utils import files
from tunebook.utils.hub import ask_hub, explain_download_errors
from tunebook.utils.manifest import read_manifest

SplitFiles = dict[str, list[str]]
ChooseSplits = Callable[[list[str]], list[str]]
FOLDER = ""
"""In place of a split's name, for a set that was downloaded as a folder."""

_STATE, _SPLITS = "state.json", "dataset_dict.json"


@dataclass
class _Shard:
    filename: str


@dataclass
class _SavedSplit:
    shards: Annotated[list[_Shard], Field(alias="_data_files")]


@dataclass
class _SavedSplits:
    splits: list[str]


def is_saved_split(folder: Path) -> bool:
    return (folder / _STATE).is_file() and (folder / "dataset_info.json").is_file()


def is_saved(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder, for one split or several."""
    return (folder / _SPLITS).is_file() or is_saved_split(folder)


def saved_splits(folder: Path) -> dict[str, Path]:
    if not (folder / _SPLITS).is_file():
        return {"train": folder}
    return {split: folder / split for split in read_manifest(folder / _SPLITS, _SavedSplits).splits}


def saved_shards(folder: Path) -> list[Path]:
    return [folder / shard.filename for shard in read_manifest(folder / _STATE, _SavedSplit).shards]


def fetch(name: str, subset: str | None, choose: ChooseSplits, choice: str, convert: bool) -> SplitFiles:
    """Download the splits that `choose` picks by name, or find them in the cache. `choice` names that rule there.

    A set that is not in Parquet or Arrow is converted to Arrow with `convert`, and else downloaded as a `FOLDER`.
    """
    # `datasets` cannot list a set's files without the hub, so each finished download leaves a list of them.
    listing = files.cache_root() / "sets" / f"{hash_key(name, subset, choice, convert)}.json"
    try:
        unreachable = ask_hub(name, "dataset")[1]
        with explain_download_errors(unreachable):
            if not unreachable:
                found = _download(name, subset, choose, convert)
            elif convert and not listing.exists():  # the library keeps what it has converted, for any program
                with offline():
                    return _convert(name, subset, choose)
            else:
                return _read_listing(listing)
    except UserError:
        raise
    except Exception as error:  # the library and the hub client raise many unrelated types
        raise UserError(
            f"{name} is not a file or folder here, and it could not be loaded from the Hugging Face hub "
            f"({first_line(error)}). Check the name, the subset and the network."
        ) from error
    with contextlib.suppress(UserError):  # a read-only cache serves all the same
        files.write_json(listing, found)
    return found


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep `datasets`, which takes no `local_files_only`, off the network.

    Otherwise it reports even the reading of a local file, and retries for half a minute before it looks in its cache.
    """
    import datasets

    usual, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = usual


def _download(name: str, subset: str | None, choose: ChooseSplits, convert: bool) -> SplitFiles:
    import datasets
    from huggingface_hub import snapshot_download

    builder = datasets.load_dataset_builder(name, subset)
    if builder.name in ("parquet", "arrow"):
        urls = {str(split): list(paths) for split, paths in builder.config.data_files.items()}
        manager = datasets.DownloadManager()
        return {split: list(map(str, manager.download(urls[split]))) for split in choose(list(urls))}
    if convert:
        return _convert(name, subset, choose)
    if subset:
        raise UserError(f"--data.subset needs a Parquet set. Download the part of {name} that you want.")
    return {FOLDER: [str(snapshot_download(name, repo_type="dataset"))]}


def _convert(name: str, subset: str | None, choose: ChooseSplits) -> SplitFiles:
    import datasets

    splits = datasets.load_dataset(name, subset, keep_in_memory=False)
    return {split: [entry["filename"] for entry in splits[split].cache_files] for split in choose(list(splits))}


def _read_listing(listing: Path) -> SplitFiles:
    """Read the list that the last download left. Raise OSError if there is none, or if a file has gone since."""
    found: SplitFiles = json.loads(listing.read_bytes())
    for path in itertools.chain(*found.values()):
        Path(path).stat()
    return found
