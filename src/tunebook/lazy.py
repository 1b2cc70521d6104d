"""A package's public names, imported on first use, so that `--help` and mistakes in flags need no torch."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, modules_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Make a module-level `__getattr__`. A module's name is relative to `package`; a leading dot goes one level up."""

    def load(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{modules_by_name[name]}", package), name)

    return load
