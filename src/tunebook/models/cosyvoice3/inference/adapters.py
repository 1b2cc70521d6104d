"""A LoRA adapter, as the export writes it, applied to its base network for synthesis."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file

from tunebook.config.sections import LoraConfig
from tunebook.config.values import convert, override
from tunebook.config.yaml_io import read_document
from tunebook.data.cache import hash_key
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import BUILTIN
from tunebook.models.cosyvoice3.folder import module_of, weights_file
from tunebook.models.cosyvoice3.locate import HUB_NAME
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import check_keys
from tunebook.training.export import FORMAT, MARK
from tunebook.training.lora import add_lora
from tunebook.utils.console import warn
from tunebook.utils.files import atomic, cache_root
from tunebook.utils.hub import check_not_lfs_pointers, split_model_name, use_revisions_of
from tunebook.utils.manifest import check_format

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODULES = {"CosyVoice3LM": "llm", "Flow": "flow"}
FLOW_ADAPTER = "flow"
"""`voice` puts the flow's adapter into this folder of the LM's."""


@dataclass(frozen=True)
class Adapter:
    """The folder of a LoRA adapter, with what it records of its base."""

    root: Path
    module: str
    """llm or flow."""
    base_model: str
    """A hub name or a path; or only the last name of a local model that is not found."""
    base_fingerprint: str | None
    """None in the earliest adapters."""
    settings: dict[str, Any]
    tags: tuple[str, ...] = ()
    """The new tags whose rows it holds. The LM must be loaded with them."""

    @classmethod
    def open(cls, path: str | Path) -> "Adapter":
        """Open an adapter by its folder, or by the output folder of its run."""
        root = Path(path).expanduser()
        if not root.is_dir():
            raise UserError(f"--adapter {path} is not a folder")
        if (root / "adapter" / _SETTINGS).is_file():
            root /= "adapter"
        if missing := [name for name in (_SETTINGS, _WEIGHTS, MARK) if not (root / name).is_file()]:
            raise UserError(f"--adapter {path} lacks {', '.join(missing)}: give the adapter/ folder of a LoRA run")
        check_not_lfs_pointers([root / _WEIGHTS])
        mark, settings = read_document(root / MARK), read_document(root / _SETTINGS)
        check_format(f"--adapter {path}", mark.get("format"), FORMAT)
        mapping = settings.get("auto_mapping")
        module = _MODULES.get(str(mapping.get("base_model_class"))) if isinstance(mapping, dict) else None
        if module is None or settings.get("peft_type") != "LORA":
            raise UserError(f"--adapter {path} is not a LoRA adapter of CosyVoice3's LM or flow")
        base = _find_noted_base(str(mark.get("base_key")), root) or str(mark.get("base_model", ""))
        tags = convert(mark.get("tags", []), tuple[str, ...], f"{root / MARK}: tags")
        return cls(root, module, base, mark.get("base_fingerprint"), settings, tags)

    def merge_into(self, network: Any, base_name: str) -> Any:
        """Merge the adapter into the LM or flow that it was made for, and refuse any other."""
        complaint = f"--adapter {self.root} was made for {self.base_model}"
        if self.base_fingerprint not in (None, network.fingerprint):
            raise UserError(f"{complaint}, and {base_name} has other weights: give that base as --model.path")
        # Not peft's own loader: its settings file can name a module to import.
        names = {"rank": "r", "alpha": "lora_alpha", "target_modules": "target_modules"}
        values = {ours: self.settings.get(theirs) for ours, theirs in names.items()}
        config = override(LoraConfig(enabled=True), values, str(self.root / _SETTINGS))
        try:
            weights = load_file(self.root / _WEIGHTS)
        except Exception as error:  # the Rust library has an error type of its own
            raise UserError(f"{self.root / _WEIGHTS} is damaged ({first_line(error)}): copy it again") from error
        if {len(tensor) for name, tensor in weights.items() if ".lora_A." in name} != {config.rank}:
            raise UserError(f"the weights in {self.root} do not have the rank that {_SETTINGS} gives")
        network = add_lora(network, config, self.settings.get("modules_to_save") or ())
        wanted = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        check_keys(weights, wanted, f"{complaint}, and does not fit {base_name}")
        if self.base_fingerprint is None and self.base_model != base_name:
            warn(f"{complaint}, and is too old to tell whether {base_name} is the same: export it again to be sure")
        peft.set_peft_model_state_dict(network, weights)
        return network.merge_and_unload().eval()


def open_adapters(paths: Sequence[str | Path]) -> list[Adapter]:
    """Open adapters. The LM's brings the flow's that it holds, unless another is given for the flow."""
    adapters = [Adapter.open(path) for path in paths]
    if [adapter.module for adapter in adapters] == ["llm"] and (inner := adapters[0].root / FLOW_ADAPTER).is_dir():
        adapters.append(Adapter.open(inner))
    return adapters


def base_of(adapters: Sequence[Adapter]) -> str:
    """Name the model that the adapters were made for.

    Where one run started from the other's export, take the earlier base: the export has an adapter in it already.
    Where a run started from BASE+FILE, the network of its adapter gets that file."""
    bases = [(adapter, *_split_base(adapter)) for adapter in adapters]
    first, name, files = min(bases, key=lambda base: (Path(base[1]) / MARK).is_file())
    if first.base_model not in BUILTIN and "/" not in first.base_model:
        raise UserError(
            f"--adapter {first.root} was made for the local model {first.base_model}: give that model as --model.path"
        )
    if not (name in BUILTIN or HUB_NAME.fullmatch(name) or Path(name).exists()):
        raise UserError(f"--adapter {first.root} was made for {name}, which has gone: give that model as --model.path")
    use_revisions_of(first.root.absolute().parent)
    files |= {adapter.module: own[adapter.module] for adapter, _, own in bases if adapter.module in own}
    return "+".join([name, *files.values()])


def _split_base(adapter: Adapter) -> tuple[str, dict[str, str]]:
    """Split BASE+FILE into the model, and the checkpoint of each network."""
    name, checkpoints = split_model_name(adapter.base_model)
    return name, {module_of(file): path for path in checkpoints if (file := weights_file(Path(path).expanduser()))}


def note_base(name: str) -> str | None:
    """Note a local base's path in the cache, and return the key to it. An adapter is shared, so it holds no path."""
    if not Path(name).is_absolute() and not split_model_name(name)[1]:
        return None
    key = hash_key(name)
    with contextlib.suppress(UserError), atomic(_note_path(key)) as temporary:  # a read-only cache stops no export
        temporary.write_bytes(os.fsencode(name))
    return key


def _find_noted_base(key: str, adapter: Path) -> str | None:
    """Find the path that has this key: in the cache, or in the settings of the run that holds the adapter."""
    names = []
    with contextlib.suppress(OSError, ValueError):
        names.append(os.fsdecode(_note_path(key).read_bytes()))
    with contextlib.suppress(UserError, OSError, LookupError, TypeError):
        names.append(read_document(adapter.absolute().parent / "config.yaml")["model"]["path"])
    return next((name for name in names if hash_key(name) == key), None)


def _note_path(key: str) -> Path:
    return cache_root() / "cosyvoice3" / "bases" / Path(key).name
