"""A package's public names, imported on first use, so that `--help` and mistakes in flags need no torch."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, modules_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__`."""

    def load(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules_by_name[name]}"), name)

    return load
