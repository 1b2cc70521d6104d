"""An export's cosyvoice3.yaml."""

import dataclasses
from typing import Any

import yaml

from tunebook.config.yaml_io import MAX_BYTES
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.utils.text_io import read_text


def settings_text(base: ModelFolder, *configs: CosyVoice3Config) -> str:
    """The base's cosyvoice3.yaml, changed only in the values that the runs set. A later run wins."""
    path = base.root / files.SETTINGS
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
