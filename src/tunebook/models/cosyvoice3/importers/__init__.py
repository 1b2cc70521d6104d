"""Reading CosyVoice's and MindSpeed-MM's settings files as this recipe's settings."""

from typing import Any

import yaml

from tunebook.config.values import flatten
from tunebook.models.cosyvoice3.hyperyaml import TagLoader
from tunebook.models.cosyvoice3.importers.cosyvoice import CosyVoiceFile
from tunebook.models.cosyvoice3.importers.mindspeed import MindSpeedFile

# Keys that only these programs' files have. None is a likely slip in one of ours.
_COSYVOICE_KEYS = {"llm", "train_conf"}
_MINDSPEED_KEYS = "parallel.", "tools.", "training.train_iters", "data.dataset_param.", "model.model_id"


def import_config(document: dict[str, Any], name: str) -> CosyVoiceFile | MindSpeedFile | None:
    """Read a file of either program. Return None for a file of our own settings."""
    if _COSYVOICE_KEYS & document.keys():
        return CosyVoiceFile(document, name)
    if any(key.startswith(_MINDSPEED_KEYS) for key, _ in flatten(document, ())):
        return MindSpeedFile(document, name)
    return None


class _Loader(TagLoader):
    """A YAML loader that skips the tags in CosyVoice's file, and refuses them in any other."""

    def construct_document(self, node: yaml.Node) -> Any:
        if not isinstance(node, yaml.MappingNode) or _COSYVOICE_KEYS.isdisjoint(str(k.value) for k, _ in node.value):
            self.yaml_multi_constructors = {}  # type: ignore[misc]  # for this file only
        return super().construct_document(node)


import_config.loader = _Loader  # type: ignore[attr-defined]
