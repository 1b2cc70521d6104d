"""A `datasets` set by its hub name. Its audio stays encoded, and no code of the set's is run."""

import contextlib
import dataclasses
import itertools
import json
from pathlib import Path

from tunebook.audio.corpora import embedded
from tunebook.audio.corpora.corpus import Corpus, labelled, split_of, usable_splits
from tunebook.audio.corpora.locate import AudioFolder
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line, nearest
from tunebook.utils import files
from tunebook.utils.hub import ask_hub, explaining

_WHOLE = ""
"""In place of a split's name, for a set that is downloaded as a folder."""


def fetch(name: str, config: CorpusConfig) -> Corpus | Path:
    """The corpus, if the set is in Parquet or Arrow; otherwise the folder that its files were downloaded to."""
    # `datasets` cannot list a set's files without the hub, so each finished download leaves a list of them.
    listing = files.cache_root() / "speech-sets" / f"{hash_key(name, config.subset, config.split)}.json"
    try:
        unreachable = ask_hub(name, "dataset")[1]
        with explaining(unreachable):
            found = _downloaded(listing) if unreachable else _download(name, config)
    except UserError:
        raise
    except Exception as error:  # the hub client raises many unrelated types
        raise UserError(
            f"--data.path {name} is not a file or folder here, and it could not be loaded from the Hugging Face hub "
            f"({first_line(error)}). Check the name, the network and --data.subset."
        ) from error
    if not unreachable:
        with contextlib.suppress(UserError):  # a read-only cache serves all the same
            files.write_json(listing, found)
    if _WHOLE in found:
        return Path(found[_WHOLE][0])
    names, shards = list(found), [list(map(Path, paths)) for paths in found.values()]
    config = dataclasses.replace(config, split=None)
    parts = [embedded.read_files(paths, config, AudioFolder(paths[0].parent)) for paths in shards]
    labels = usable_splits([split_of(split) for split in names])
    clips = itertools.chain.from_iterable(map(labelled, parts, labels, itertools.repeat("")))
    return Corpus("datasets", clips, [path for paths in shards for path in paths])


def _download(name: str, config: CorpusConfig) -> dict[str, list[str]]:
    """Fetch the splits in use, and list the files of each. They are read where they land, with no copy as Arrow."""
    import datasets
    from huggingface_hub import snapshot_download

    builder = datasets.load_dataset_builder(name, config.subset)
    if builder.name not in ("parquet", "arrow"):  # the library's folder loaders need torchcodec
        if config.subset:
            raise UserError(f"--data.subset needs a Parquet set. Download the part of {name} that you want.")
        folder = Path(snapshot_download(name, repo_type="dataset"))
        return {_WHOLE: [str(folder)]}
    splits = {str(split): list(urls) for split, urls in builder.config.data_files.items()}
    manager = datasets.DownloadManager()
    return {split: list(map(str, manager.download(splits[split]))) for split in _wanted(list(splits), name, config)}


def _downloaded(listing: Path) -> dict[str, list[str]]:
    """Read the list that the last download left. Raise OSError if there is none, or if a file has gone since."""
    found: dict[str, list[str]] = json.loads(listing.read_bytes())
    for path in itertools.chain(*found.values()):
        Path(path).stat()
    return found


def _wanted(splits: list[str], name: str, config: CorpusConfig) -> list[str]:
    if config.split:
        if config.split not in splits:
            raise UserError(f"--data.split: {name} has no split {config.split}. {nearest(config.split, splits)}")
        return [config.split]
    if "train" in map(split_of, splits):
        return [split for split in splits if split_of(split) in ("train", "validation")]
    if len(splits) > 1:
        raise UserError(f"{name} has no training split. Choose one of {', '.join(splits)} with --data.split.")
    return splits
