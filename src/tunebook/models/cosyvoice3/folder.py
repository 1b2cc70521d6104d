"""A model's files on disk: its folder, and the checkpoints of CosyVoice's own trainer, such as
exp/llm/epoch_5_whole.pt, that can replace its weights."""

import functools
import math
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from tunebook.config.base import validate
from tunebook.config.values import convert
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, SETTINGS, TOKENIZER_CONFIG
from tunebook.models.cosyvoice3.hyperyaml import read_entry
from tunebook.utils.hub import check_not_lfs_pointers

_DEEPSPEED_FILE = "mp_rank_00_model_states.pt"
"""Under DeepSpeed, a checkpoint is a folder with this file."""
_CHECKPOINT_NAME = re.compile(r"epoch_(\d+)_(?:whole|step_(\d+))(?:\.pt)?")
_MODULE_KEYS = {"llm": b"llm_decoder.weight", "flow": b"decoder.estimator."}
OWN_TOKENIZER_KEY = "tunebook"


@dataclass(frozen=True)
class StoredTags:
    """What an export with new tags notes in its tokenizer's settings."""

    tags: tuple[str, ...] = ()
    base_digest: str | None = None
    """Of the tokenizer without them, so that a prepared set serves both."""
    grown: bool = False
    """Whether the text table has more rows than CosyVoice builds."""


@dataclass(frozen=True)
class ModelFolder:
    """Where the files of a model lie. `open_folder` makes one from a name, and checks it."""

    root: Path
    weights: Path
    """The LM's weights: `llm.pt`, unless the user named another file."""
    flow_checkpoint: Path | None = None
    """A file to use in place of `flow.pt`."""
    new_tags: tuple[str, ...] = ()
    """The tags that a run or an adapter trains."""

    def with_tags(self, tags: Sequence[str]) -> "ModelFolder":
        return replace(self, new_tags=tuple(tags))

    @functools.cached_property
    def stored_tags(self) -> StoredTags:
        path = self.root / TOKENIZER_CONFIG
        stored = read_document(path).get(OWN_TOKENIZER_KEY)
        return validate(stored, StoredTags | None, f"{path}: {OWN_TOKENIZER_KEY}") or StoredTags()

    @property
    def tags(self) -> list[str]:
        """List the users' tags in the order that decides their ids."""
        return list(dict.fromkeys([*self.stored_tags.tags, *self.new_tags]))

    @property
    def flow_weights(self) -> Path:
        return self.flow_checkpoint or self.root / FLOW_WEIGHTS

    def with_checkpoint(self, path: Path) -> "ModelFolder":
        """Put one of CosyVoice's checkpoints, wherever it lies, in place of the LM's or the flow's weights."""
        if (file := weights_file(path.expanduser().absolute())) is None:
            example = next((f", such as {newest}" for newest in in_folder(path.expanduser())), "")
            raise UserError(f"{path} is not one of CosyVoice's checkpoints: give a .pt file{example}")
        return replace(self, weights=file) if module_of(file) == "llm" else replace(self, flow_checkpoint=file)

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


def weights_file(path: Path) -> Path | None:
    """Give the file that holds the weights, if `path` is one checkpoint."""
    file = path / _DEEPSPEED_FILE if path.is_dir() else path
    return file if file.suffix == ".pt" and file.is_file() else None


def module_of(file: Path) -> str:
    """Tell the LM from the flow by the names in the file, without unpickling it or importing torch."""
    check_not_lfs_pointers([file])
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (zipfile.BadZipFile, StopIteration) as error:
        raise UserError(f"{file} is damaged or cut short: copy it again") from error
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    for module, key in _MODULE_KEYS.items():
        if key in names:
            return module
    raise UserError(f"{file} holds neither CosyVoice3's LM nor its flow, and no other network is taken")


def in_folder(folder: Path) -> list[Path]:
    """List a run's checkpoints, the newest first."""
    steps = {
        path: (int(match[1]), float(match[2] or math.inf))
        for path in folder.glob("epoch_*")
        if (match := _CHECKPOINT_NAME.fullmatch(path.name)) and weights_file(path)
    }
    return sorted(steps, key=steps.__getitem__, reverse=True)


def best_of(folder: Path, count: int) -> list[Path]:
    """Choose by the validation loss in the YAML beside each checkpoint; if none has one, the last."""
    found = in_folder(folder)
    losses = {path: loss for path in found if math.isfinite(loss := _loss(path.with_suffix(".yaml")))}
    ranking = sorted(losses, key=losses.__getitem__) or found
    if len(ranking) < count:
        raise UserError(
            f"--average-best is {count}, but {folder} has {len(ranking)} {'scored ' * bool(losses)}checkpoints"
        )
    return ranking[:count]


def _loss(file: Path) -> float:
    try:
        return float(yaml.load(file.read_bytes(), yaml.BaseLoader)["loss_dict"]["loss"])  # builds only strings
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        return math.nan
