"""Recognise what tunebook wrote, so that no reader takes it for part of a corpus."""

import os
import re

from tunebook.utils.files import cache_root

RUN_MARK, CACHE_MARK = ".tunebook", ".tunebook-cache"
_MANIFESTS = (
    *(RUN_MARK, CACHE_MARK, ".preparing", "tunebook.json", "checkpoint.json"),
    *("prepared.json", "prepared_text.json", "synthesized.json", "judgement.json"),
)
_COMMON_NAMES = ("voice.json", "scores.json", "index.json")  # a corpus may have its own
_VERSIONED = re.compile(rb'\{(\n  )?"format": \d')
RUN_FILES = (
    *("config.yaml", "ds_config.json", "run.json", "metrics.jsonl", "data_report.json"),
    *("report.html", "judgement.json", "evaluation", "seen.npy", "hub_revisions.json"),
)
"""What a run of any recipe may write, beside its checkpoints, exports and TensorBoard logs."""


def is_output(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry of a corpus's folder is a folder that a command wrote, the cache, or a run's own file."""
    is_named = entry.name in RUN_FILES or entry.name == "tensorboard"
    mark = entry.path.removesuffix(entry.name) + RUN_MARK
    if (is_named or entry.name.endswith(".json")) and os.access(mark, os.F_OK):
        return is_named or _is_versioned(entry.path)  # the corpus is also a run's folder
    if not os.path.isdir(entry) if entry.is_symlink() else not entry.is_dir():  # noqa: PTH112 (never raises)
        return False
    if any(os.access(f"{entry.path}/{name}", os.F_OK) for name in _MANIFESTS):
        return True
    if any(_is_versioned(f"{entry.path}/{name}") for name in _COMMON_NAMES):
        return True
    cache = cache_root()
    return os.access(cache, os.F_OK) and os.path.exists(entry) and cache.samefile(entry.path)  # noqa: PTH110


def _is_versioned(path: str) -> bool:
    """Tell whether a JSON file starts with a `format` number, as each of our stored formats does."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs more than the call)
            return _VERSIONED.match(file.read(20)) is not None
    except OSError:
        return False
