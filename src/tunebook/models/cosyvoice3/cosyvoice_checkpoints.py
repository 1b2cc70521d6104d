"""Finding the checkpoints that CosyVoice's own trainer leaves, such as exp/llm/epoch_5_whole.pt."""

import math
import re
import zipfile
from pathlib import Path

import yaml

from tunebook.errors import UserError
from tunebook.utils.hub import check_not_lfs_pointers

_DEEPSPEED_FILE = "mp_rank_00_model_states.pt"
"""Under DeepSpeed, a checkpoint is a folder with this file."""
_NAME = re.compile(r"epoch_(\d+)_(?:whole|step_(\d+))(?:\.pt)?")
_KEYS = {"llm": b"llm_decoder.weight", "flow": b"decoder.estimator."}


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
    for module, key in _KEYS.items():
        if key in names:
            return module
    raise UserError(f"{file} holds neither CosyVoice3's LM nor its flow, and no other network is taken")


def in_folder(folder: Path) -> list[Path]:
    """List a run's checkpoints, the newest first."""
    steps = {
        path: (int(match[1]), float(match[2] or math.inf))
        for path in folder.glob("epoch_*")
        if (match := _NAME.fullmatch(path.name)) and weights_file(path)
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
