"""The checks that any of the folder's weights files must pass."""

from collections.abc import Mapping
from pathlib import Path

import torch

from tunebook.errors import UserError
from tunebook.training import pretrained


def check_keys(found: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor], complaint: str) -> None:
    """Refuse anything but exactly the wanted keys and shapes."""
    faults = {
        "lacks": [key for key in wanted if key not in found],
        "has the unknown": [str(key) for key in found if key not in wanted],
        "has the wrong shape for": [
            f"{key} ({list(found[key].shape)}, not {list(tensor.shape)})"
            for key, tensor in wanted.items()
            if key in found and found[key].shape != tensor.shape
        ],
    }
    if sentences := [f"{fault} {some(keys)}" for fault, keys in faults.items() if keys]:
        raise UserError(f"{complaint}: it {'; it '.join(sentences)}")


def fingerprint(state: Mapping[str, torch.Tensor], source: Path) -> str:
    """Of the tensors in the order of their names. Values that are not finite are refused."""
    return pretrained.fingerprint(sorted(state.items()), source)


def some(keys: list[str]) -> str:
    return ", ".join(keys[:2]) + (f" and {len(keys) - 2} more" if len(keys) > 2 else "")
