"""The importer for `parse_config`: it knows CosyVoice's and MindSpeed-MM's settings files."""

from typing import Any

import yaml

from tunebook.config.parse import Imported
from tunebook.models.cosyvoice3.hyperyaml import TagLoader
from tunebook.models.cosyvoice3.importers import mindspeed
from tunebook.models.cosyvoice3.importers.cosyvoice import CosyVoiceFile

_MARKS = {"llm", "train_conf"}
"""Top-level keys of CosyVoice's file alone."""


class _Loader(TagLoader):
    """A YAML loader that skips the tags in CosyVoice's file, and refuses them in any other."""

    def construct_document(self, node: yaml.Node) -> Any:
        if not isinstance(node, yaml.MappingNode) or _MARKS.isdisjoint(str(key.value) for key, _ in node.value):
            self.yaml_multi_constructors = {}  # type: ignore[misc]  # for this file only
        return super().construct_document(node)


class _Importer:
    loader = _Loader

    def __call__(self, document: dict[str, Any], name: str) -> Imported | None:
        return CosyVoiceFile(document, name) if _MARKS & document.keys() else mindspeed.import_config(document, name)


import_config = _Importer()
