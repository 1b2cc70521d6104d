"""Reading CosyVoice's weights files, and converting the LM's keys to and from those of `llm.pt`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from tunebook.errors import UserError, first_line
from tunebook.training.pretrained import fingerprint

_BACKBONE_PREFIX = "llm.model."
TEXT_TABLE = "llm.model.model.embed_tokens.weight"
TEXT_HEAD = "llm.model.lm_head.weight"


def published_name(name: str) -> str:
    return _BACKBONE_PREFIX + name if name.startswith("model.") else name


def to_published(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give the LM's weights the keys of `llm.pt`. The text head shares the embedding's storage, so it is saved once."""
    published = {published_name(name): tensor for name, tensor in state.items()}
    return published | {TEXT_HEAD: published[TEXT_TABLE]}


def from_published(
    published: Mapping[str, torch.Tensor], like: Mapping[str, torch.Tensor], source: Path
) -> dict[str, torch.Tensor]:
    """Convert `llm.pt` to our state dict in fp32. It must have exactly the keys and shapes that `like` calls for."""
    check_keys(published, to_published(like), f"{source} is not the LM that its folder describes")
    head, table = published[TEXT_HEAD], published[TEXT_TABLE]
    if not head.is_meta and head.data_ptr() != table.data_ptr() and not torch.equal(head, table):
        raise UserError(f"{source}: {TEXT_HEAD} differs from {TEXT_TABLE}, but CosyVoice3 ties the two")
    return {name: published[published_name(name)].float() for name in like}


def read_published(path: Path, shapes_only: bool = False) -> dict[str, torch.Tensor]:
    """Read a weights file, or a training checkpoint of CosyVoice's, without running any code in it."""
    try:
        if not shapes_only and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch does not check the checksums that it writes
                if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                    raise ValueError(f"the checksum of {entry} is wrong")
        content = torch.load(path, map_location="meta" if shapes_only else "cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes can raise anything
        reason = (
            "it is not a file of plain tensors" if "eights only" in str(error) else first_line(error).split(". ")[0]
        )
        raise UserError(f"{path} is damaged or cut short ({reason}): download or copy it again") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold weights by name")
    if isinstance(content.get("module"), dict):  # as DeepSpeed saves them
        content = content["module"]
    weights = {key: value for key, value in content.items() if key not in ("epoch", "step")}
    if others := [str(key) for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise UserError(f"{path} holds more than weights: {_examples(others)}")
    return weights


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
    if sentences := [f"{fault} {_examples(keys)}" for fault, keys in faults.items() if keys]:
        raise UserError(f"{complaint}: it {'; it '.join(sentences)}")


def state_fingerprint(state: Mapping[str, torch.Tensor], source: Path) -> str:
    """Hash the tensors in the order of their names, and refuse values that are not finite."""
    return fingerprint(sorted(state.items()), source)


def _examples(keys: list[str]) -> str:
    return ", ".join(keys[:2]) + (f" and {len(keys) - 2} more" if len(keys) > 2 else "")
