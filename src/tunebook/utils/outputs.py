"""Recognise what tunebook wrote, so that no reader takes it for part of a corpus."""

import os
from pathlib import Path

from tunebook.utils.files import cache_root

MARK = ".tunebook"
"""The file that marks a run's folder."""
CACHE_MARK = ".tunebook-cache"
_MANIFESTS = (
    *(MARK, CACHE_MARK, ".preparing", "tunebook.json", "checkpoint.json"),
    *("prepared.json", "prepared_text.json", "synthesized.json", "judgement.json"),
)
_COMMON_NAMES = ("voice.json", "scores.json", "index.json")  # a corpus may have its own
_RUN_FILES = {
    *("config.yaml", "ds_config.json", "run.json", "metrics.jsonl", "data_report.json", "report.html"),
    *("judgement.json", "expert_load.json", "voice.json", "architecture", "evaluation", "tensorboard"),
    *("seen.npy", "hub_revisions.json", "model_final.nfv1"),
}


def is_output(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry of a corpus's folder is a folder that a command wrote, the cache, or a run's own file."""
    if entry.name in _RUN_FILES and os.access(Path(entry.path).with_name(MARK), os.F_OK):  # the corpus is the output
        return True
    if not os.path.isdir(entry) if entry.is_symlink() else not entry.is_dir():  # noqa: PTH112 (never raises)
        return False
    if any(os.access(f"{entry.path}/{name}", os.F_OK) for name in _MANIFESTS):
        return True
    if any(_is_versioned(f"{entry.path}/{name}") for name in _COMMON_NAMES):
        return True
    cache = cache_root()
    return os.access(cache, os.F_OK) and os.path.exists(entry) and cache.samefile(entry.path)  # noqa: PTH110


def _is_versioned(path: str) -> bool:
    """Tell whether a file starts as `files.write_json` starts a stored format."""
    start = b'{\n  "format": '
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the call)
            head = file.read(len(start) + 1)
            return head.startswith(start) and head[-1:].isdigit()
    except OSError:
        return False
