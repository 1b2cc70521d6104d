"""The library versions that are refused. An image or `pip install --no-deps` can leave any version in place."""

import contextlib
import functools
import importlib.metadata
import re

from tunebook.errors import UserError

LOWEST = {
    "torch": "2.11",
    # Older ones accept `cache=` and ignore it, so that each token would be decoded with no context.
    "transformers": "5.24",
    # training/workarounds.py reaches into its private state, and would pass over what an older one lacks.
    "deepspeed": "0.20.3",
}


@functools.cache
def check_versions(*names: str) -> None:
    """Refuse a library that is older than its entry in `LOWEST`, without importing it."""
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if _release(found := importlib.metadata.version(name)) < _release(LOWEST[name]):
                remedy = "use a newer image" if name == "torch" else "run `pip install .` in tunebook's folder"
                raise UserError(f"{name} {found} is too old, as tunebook needs {LOWEST[name]} or newer: {remedy}")


def _release(version: str) -> list[int]:
    """Read the leading numbers only, as vendors' images number their torch like 2.11.0a0+git1234."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
