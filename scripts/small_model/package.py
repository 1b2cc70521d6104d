"""The files that ship: the model in 16 bits, and the clips of the first run."""

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch

from tunebook.models.cosyvoice3 import constants as files
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import TEXT_HEAD, TEXT_TABLE, read_published


def write_model(target: Path, untrained: Path, lm_export: Path, flow_export: Path) -> None:
    shutil.copytree(untrained, target, dirs_exist_ok=True)
    lm = {name: tensor.half() for name, tensor in read_published(lm_export / files.LM_WEIGHTS).items()}
    torch.save(lm | {TEXT_HEAD: lm[TEXT_TABLE]}, target / files.LM_WEIGHTS)
    flow = read_published(flow_export / files.FLOW_WEIGHTS)
    torch.save({name: x if "inv_freq" in name else x.half() for name, x in flow.items()}, target / files.FLOW_WEIGHTS)


def write_clips(target: Path, clips: Sequence[dict[str, Any]]) -> None:
    target.mkdir(parents=True, exist_ok=True)
    with (target / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["file_name", "text", "speaker"])
        for number, clip in enumerate(clips):
            name = f"{clip['speaker']}-{number:02}.ogg"
            soundfile.write(target / name, *soundfile.read(clip["audio"]), compression_level=0.8)
            table.writerow([name, clip["text"], clip["speaker"]])
