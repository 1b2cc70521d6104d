"""The rest of an export's folder: the files that it takes from its base, and the check of the whole."""

import dataclasses
import fnmatch
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tunebook.config.yaml_io import MAX_BYTES
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import (
    BACKBONE,
    FLOW_WEIGHTS,
    HUB_CONFIGS,
    LM_WEIGHTS,
    SETTINGS,
    VOCODER_WEIGHTS,
    VOICES,
)
from tunebook.models.cosyvoice3.export.vllm import VLLM, write_vllm
from tunebook.models.cosyvoice3.export.weights import (
    FILES,
    OUTPUTS,
    ExpectedNetwork,
    load_network,
    save_weights,
    verify_network,
)
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.files import digest
from tunebook.utils.text_io import read_text

_COPIED = f"{BACKBONE}/*", f"{VLLM}/*", "*.onnx", "*.plan", FLOW_WEIGHTS, VOCODER_WEIGHTS, *HUB_CONFIGS
"""Listed by name, so that other LM weights, and whatever else lies in the base, stay behind."""
_DERIVED = {"llm": (f"{VLLM}/*",), "flow": ("flow.*.onnx", "*.plan")}
"""Files made from a network's weights. CosyVoice would silently go on using them in place of the new weights."""


@dataclass
class ExportContents:
    """What an export's folder must hold."""

    networks: Sequence[ExpectedNetwork]
    voices: Sequence[str]
    vllm: bool
    copies: dict[Path, Path] = field(default_factory=dict)
    """The source of each copied file."""
    stale: set[str] = field(default_factory=set)
    """The base's files that were left out, as they were made from its old weights."""


def copy_base_files(base: ModelFolder, folder: Path, contents: ExportContents, also: Sequence[str] = ()) -> None:
    """Complete a folder of trained networks with the base's other files, and note them in `contents`."""
    sources = {file for pattern in (*_COPIED, *also) for file in base.root.glob(pattern) if file.is_file()}
    written = [network.module for network in contents.networks]
    # Weights from another file may be a training checkpoint, with entries that CosyVoice refuses.
    is_replaced = {"llm": base.weights != base.root / LM_WEIGHTS, "flow": bool(base.flow_checkpoint)}
    for module in FILES:
        if is_replaced[module] and module not in written:
            save_weights(load_network(base, module).state_dict(), module, folder)
            written.append(module)
    if "llm" not in written:
        sources.add(base.weights)
    outdated = [pattern for module in written for pattern in _DERIVED[module]]
    for source in sorted(sources):
        name = source.relative_to(base.root)
        if (folder / name).exists() or (contents.vllm and name.parts[0] == VLLM):
            continue
        if any(fnmatch.fnmatch(str(name), pattern) for pattern in outdated):
            contents.stale.add(f"{name.parts[0]}/" if len(name.parts) > 1 else name.name)
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / name)
        contents.copies[folder / name] = source


def settings_text(base: ModelFolder, *configs: CosyVoice3Config) -> str:
    """Give the text of the base's cosyvoice3.yaml, changed only in the values that the runs set. A later run wins."""
    path = base.root / SETTINGS
    text = read_text(path, MAX_BYTES)
    changes: list[tuple[tuple[str, ...], Any]] = []
    for config in configs:
        changes += [(("llm", "sampling", key), value) for key, value in dataclasses.asdict(config.sampling).items()]
        changes.append((("llm", "mix_ratio"), config.model.mix_ratio and list(config.model.mix_ratio)))
    for keys, value in changes:
        if value is None:
            continue
        node: Any = yaml.compose(text, yaml.SafeLoader)
        for key in keys:
            children = node.value if isinstance(node, yaml.MappingNode) else []
            if (node := next((child for name, child in children if name.value == key), None)) is None:
                raise UserError(f"{path} has no {'.'.join(keys)} to set")
        old = text[node.start_mark.index : node.end_mark.index]
        text = text[: node.start_mark.index] + str(value) + old[len(old.rstrip()) :] + text[node.end_mark.index :]
    return text


def finish_export(root: Path, output: Path, contents: ExportContents) -> list[str]:
    """Verify the folder at `root`, which is to become `output`, and add vllm/ if that is wanted.

    Returns the sentences that its model card says about this."""
    try:
        folder = open_folder(str(root))
        remarks = _verify(folder, contents)
        if contents.vllm:
            write_vllm(folder)
            remarks.append(f"In stock transformers, {VLLM}/ gives the logits of {LM_WEIGHTS} rounded to bfloat16.")
    except UserError as error:
        cause = str(error).replace(f"{root}/", "")
        raise UserError(f"the export failed its check, so {output} is left as it was: {cause}") from error
    if contents.stale:
        remarks.append(f"Left out, as made from the weights before training: {', '.join(sorted(contents.stale))}.")
    return remarks


def _verify(folder: ModelFolder, contents: ExportContents) -> list[str]:
    for copy, source in contents.copies.items():
        if digest(copy) != digest(source):
            raise UserError(f"{copy} differs from {source}")
    if read_voices(folder.root / VOICES).keys() != set(contents.voices):
        raise UserError(f"{VOICES} does not read back as it was written")
    remarks = []
    for expected in contents.networks:
        difference = verify_network(folder, expected)
        closeness = f"to {difference:.0e}" if difference else "exactly"
        remarks.append(f"Reloaded, {FILES[expected.module]} gives the trained {OUTPUTS[expected.module]} {closeness}.")
    return remarks
