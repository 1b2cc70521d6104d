"""A `datasets` set by its hub name. Its audio stays encoded, and no code of the set's is run."""

import dataclasses
import itertools
from pathlib import Path

from tunebook.audio.corpora import embedded
from tunebook.audio.corpora.corpus import Corpus, labelled, split_of, usable_splits
from tunebook.audio.corpora.locate import AudioFolder
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError, first_line, nearest
from tunebook.hub import fetching


def fetch(name: str, config: CorpusConfig) -> Corpus | Path:
    """The corpus, if the set is in Parquet or Arrow; otherwise the folder that its files were downloaded to."""
    import datasets
    from huggingface_hub import snapshot_download

    try:
        with fetching(name):
            builder = datasets.load_dataset_builder(name, config.subset)
        if builder.name not in ("parquet", "arrow"):  # the library's folder loaders need torchcodec
            if config.subset:
                raise UserError(f"--data.subset needs a Parquet set. Download the part of {name} that you want.")
            return Path(snapshot_download(name, repo_type="dataset"))
        splits = {str(split): urls for split, urls in builder.config.data_files.items()}
        names = _wanted(list(splits), name, config)
        # Only the splits in use are fetched, and they are read where they land, with no second copy as Arrow.
        manager = datasets.DownloadManager()
        shards = [[Path(path) for path in manager.download(list(splits[split]))] for split in names]
    except UserError:
        raise
    except Exception as error:  # the hub client raises many unrelated types
        raise UserError(
            f"--data.path {name} is not a file or folder here, and it could not be loaded from the Hugging Face hub "
            f"({first_line(error)}). Check the name, the network and --data.subset."
        ) from error
    config = dataclasses.replace(config, split=None)
    parts = [embedded.read_files(paths, config, AudioFolder(paths[0].parent)) for paths in shards]
    labels = usable_splits([split_of(split) for split in names])
    clips = itertools.chain.from_iterable(map(labelled, parts, labels, itertools.repeat("")))
    return Corpus("datasets", clips, [path for paths in shards for path in paths])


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
