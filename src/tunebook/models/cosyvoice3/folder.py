"""A CosyVoice3 model folder on disk, with its settings as plain data."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.config.values import convert
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import (
    FLOW_WEIGHTS,
    SETTINGS,
)
from tunebook.models.cosyvoice3.cosyvoice_checkpoints import in_folder, module_of, weights_file
from tunebook.models.cosyvoice3.hyperyaml import read_entry


@dataclass(frozen=True)
class ModelFolder:
    """Where the files of a model lie. `open_folder` makes one from a name, and checks it."""

    root: Path
    weights: Path
    """The LM's weights: `llm.pt`, unless the user named another file."""
    flow_checkpoint: Path | None = None
    """A file to use in place of `flow.pt`."""

    @property
    def flow_weights(self) -> Path:
        return self.flow_checkpoint or self.root / FLOW_WEIGHTS

    def with_checkpoint(self, path: Path) -> "ModelFolder":
        """Put one of CosyVoice's checkpoints, wherever it lies, in place of the LM's or the flow's weights."""
        if (file := weights_file(path.expanduser().absolute())) is None:
            example = next((f", such as {newest}" for newest in in_folder(path.expanduser())), "")
            raise UserError(f"{path} is not one of CosyVoice's checkpoints: give a .pt file{example}")
        if module_of(file) == "llm":
            return dataclasses.replace(self, weights=file)
        return dataclasses.replace(self, flow_checkpoint=file)

    def section(self, name: str) -> dict[str, Any]:
        """Read an entry of cosyvoice3.yaml, such as `llm` or `flow`, as plain data with references resolved."""
        settings = read_entry(self.root / SETTINGS, name)
        if not isinstance(settings, dict):
            raise UserError(f"{self.root / SETTINGS} has no `{name}` section: is this a CosyVoice3 folder?")
        return settings

    @functools.cached_property
    def lm_settings(self) -> dict[str, Any]:
        return self.section("llm")

    @property
    def speech_token_size(self) -> int:
        """Read the number of speech tokens; the control ids follow them."""
        size = self.lm_settings.get("speech_token_size")
        if not isinstance(size, int) or size < 1:
            raise UserError(f"{self.root / SETTINGS}: llm.speech_token_size must be a whole number, not {size!r}")
        return size

    @property
    def mix_ratio(self) -> tuple[int, int]:
        return convert(
            self.lm_settings.get("mix_ratio", [5, 15]), tuple[int, int], f"{self.root / SETTINGS}: mix_ratio"
        )
