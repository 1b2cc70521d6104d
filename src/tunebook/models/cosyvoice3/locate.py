"""From the name of a model to its folder: built in, on disk or on the Hugging Face hub."""

import functools
import re
from pathlib import Path
from typing import Literal

from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import (
    BACKBONE,
    BUILTIN,
    FLOW_WEIGHTS,
    HUB_CONFIGS,
    LM_WEIGHTS,
    PINNED_COMMITS,
    PUBLISHED_MODEL,
    SETTINGS,
    SPEAKER_ENCODER,
    SPEECH_TOKENIZER,
    SYNTHESIS_FILES,
    TEXT_TOKENIZER,
    VOCODER_WEIGHTS,
    VOICES,
)
from tunebook.models.cosyvoice3.demo import builtin_model
from tunebook.models.cosyvoice3.folder import ModelFolder, in_folder, module_of, weights_file
from tunebook.training.export import MARK, read_mark
from tunebook.utils.hub import REPOSITORY, check_not_lfs_pointers, fetching, is_hub_name, split_model_name

HUB_NAME = re.compile(rf"({REPOSITORY})(?:/([\w.-]+\.pt))?")

Purpose = Literal["inspect", "prepare", "train", "synthesize"]
_INSPECT = (SETTINGS, f"{BACKBONE}/config.json", *TEXT_TOKENIZER)
_PREPARE = (*_INSPECT, SPEECH_TOKENIZER, SPEAKER_ENCODER)


def open_folder(path: str, purpose: Purpose = "train", flag: str = "--model.path") -> ModelFolder:
    """Find the model that `flag` names. From the hub, only the files that `purpose` needs are downloaded.
    After the name, `+FILE` gives a checkpoint of CosyVoice's in place of the LM's weights or the flow's."""
    name, checkpoints = split_model_name(path)
    files = [file for checkpoint in checkpoints if (file := weights_file(Path(checkpoint).expanduser()))]
    if len(modules := set(map(module_of, files))) < len(files):
        raise UserError(f"{flag} {path} has two checkpoints of one network: `tunebook cosyvoice3 export` averages them")
    folder = _open_base(name, purpose, flag, modules)
    return functools.reduce(ModelFolder.with_checkpoint, map(Path, checkpoints), folder)


def _open_base(path: str, purpose: Purpose, flag: str, replaced: set[str]) -> ModelFolder:
    """Open a folder, which need not hold the weights of the `replaced` networks."""
    local = Path(path).expanduser()
    if path in BUILTIN:
        root, weights = builtin_model(path), LM_WEIGHTS
    elif weights_file(local) and not (local.parent / BACKBONE).is_dir():
        raise UserError(
            f"{flag} {path} holds only weights. Give the model that they were trained from too: {flag} BASE+{path}, "
            f"where BASE is its folder or {PUBLISHED_MODEL}"
        )
    elif local.is_dir():
        root, weights = local, LM_WEIGHTS
    elif local.is_file():
        if local.suffix != ".pt":
            raise UserError(f"{flag} {path} must be a model folder, or a .pt file inside one")
        root, weights = local.parent, local.name
    elif hub := _match_hub_name(path):
        weights = hub[2] or LM_WEIGHTS
        root = _download(hub[1], weights, purpose, flag)
        if purpose == "inspect":
            return _check_folder(f"{flag} {path}", root, weights, _INSPECT)
    else:
        raise UserError(f"{flag} {path} does not exist")
    spared = {weights if module == "llm" else FLOW_WEIGHTS for module in replaced}
    used = _used_files("train" if purpose == "inspect" else purpose, weights)
    check_not_lfs_pointers(root / name for name in used if name not in spared)
    # Synthesis does without a vocoder: Griffin-Lim stands in.
    networks = {"prepare": (), "synthesize": (weights, FLOW_WEIGHTS)}.get(purpose, (weights,))
    needed = *_PREPARE, *(name for name in networks if name not in spared)
    return _check_folder(f"{flag} {path}", root, weights, needed)


def stored_language(root: Path) -> str | None:
    """Read the language that an export or an adapter was mostly trained in."""
    return language if isinstance(language := read_mark(root).get("language"), str) else None


def check_local_folder(path: str, flag: str = "--model.path") -> None:
    """Refuse a local model that cannot speak, before any download or slow import."""
    if (base := split_model_name(path)[0]) not in BUILTIN and not _match_hub_name(base):
        open_folder(path, "synthesize", flag)


def _match_hub_name(path: str) -> re.Match[str] | None:
    match = HUB_NAME.fullmatch(path)
    return match if match and is_hub_name(match[1]) else None


def _check_folder(given: str, root: Path, weights: str, needed: tuple[str, ...]) -> ModelFolder:
    if not (root / SETTINGS).is_file():
        hint = _hint(root) or f"there is no {SETTINGS} in {root}"
        raise UserError(f"{given} is not a CosyVoice3 model: {hint}")
    if missing := [name for name in needed if not (root / name).is_file()]:
        raise UserError(f"{given} is incomplete: {root} lacks {', '.join(missing)}")
    return ModelFolder(root.absolute(), root.absolute() / weights)


def _hint(root: Path) -> str | None:
    """Say what to give instead of one of the other folders that a run leaves."""
    if (root / "export" / SETTINGS).is_file():
        return f"it is a run's output folder, whose model is {root / 'export'}"
    if (root / "adapter_config.json").is_file():
        return "it is a LoRA adapter. Give the export beside it; synthesize and evaluate also take it as --adapter"
    if re.fullmatch(r"checkpoint-\d+", root.absolute().name):
        return f"it is a checkpoint. `tunebook cosyvoice3 export --checkpoint {root} --output MODEL` makes a model"
    if in_folder(root):
        return f"it holds CosyVoice's checkpoints. Name their base and one of them, as in BASE+{in_folder(root)[0]}"
    return None


def _used_files(purpose: Purpose, weights: str) -> list[str]:
    """List the files that are used, where the model has them. Training includes what its export needs, so that no
    failed download can follow hours of work."""
    synthesize = (*_PREPARE, weights, FLOW_WEIGHTS, VOCODER_WEIGHTS, VOICES)
    train = (*synthesize, *SYNTHESIS_FILES, *HUB_CONFIGS, f"{BACKBONE}/generation_config.json", MARK)
    return sorted({*{"inspect": _INSPECT, "prepare": _PREPARE, "train": train, "synthesize": synthesize}[purpose]})


def _download(repository: str, weights: str, purpose: Purpose, flag: str) -> Path:
    from huggingface_hub import snapshot_download

    needed = (*_PREPARE, weights, FLOW_WEIGHTS, VOCODER_WEIGHTS, *(() if purpose == "synthesize" else SYNTHESIS_FILES))
    try:
        with fetching(repository, needed, PINNED_COMMITS.get(repository)) as options:
            return Path(snapshot_download(repository, allow_patterns=_used_files(purpose, weights), **options))
    except Exception as error:  # the hub client raises many unrelated types
        raise UserError(
            f"{flag} {repository} is not a folder here, and it could not be downloaded from the Hugging Face "
            f"hub ({first_line(error)}). Check the name and the network, or download it yourself and give the folder."
        ) from error
