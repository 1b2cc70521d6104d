"""Opening a causal LM of transformers from a folder, the hub or a bare config. No code from those ever runs."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils import cached_file, logging

from tunebook.config.values import convert
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError, first_line
from tunebook.training.checkpoints import is_finite
from tunebook.utils.hub import check_model_name, check_not_lfs_pointers, fetching

MAX_LAYERS = 1024


def open_config(name: str) -> Any:
    """Read the config of a model folder, of a hub name, or in a config.json under any name."""
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "adapter_config.json").is_file():
            raise UserError(f"{path} is a LoRA adapter: give the export beside it, which has the adapter merged in")
        if not (path / "config.json").is_file():
            raise UserError(f"{path} is not a model folder, as it has no config.json{_export_hint(path)}")
        path /= "config.json"
    elif not path.is_file():
        check_model_name(name)
        problem = f"{name} is not a folder here, and the Hugging Face hub gave no such model"
        with _explaining_errors(problem), fetching(name) as options:
            path = Path(cached_file(name, "config.json", **options))
    elif path.suffix in (".safetensors", ".bin", ".pt"):
        raise UserError(f"{path} is one file of a model: give its folder")
    check_not_lfs_pointers([path])
    values = read_document(path)
    if not isinstance(kind := values.pop("model_type", None), str) or kind not in CONFIG_MAPPING:
        raise UserError(f"{path} has the model_type {kind}, which transformers lacks; a model's own code is never run")
    with _explaining_errors(f"{path} cannot be used"):
        config = CONFIG_MAPPING[kind].from_dict(_convert_types(values, CONFIG_MAPPING[kind]))
        layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{path} describes a {kind}, which is not a causal language model")
    if layers > MAX_LAYERS:
        raise UserError(f"{path} asks for more than {MAX_LAYERS} layers")
    return config


def _convert_types(values: dict[str, Any], config_class: type) -> dict[str, Any]:
    """Convert the values to the types of the config's fields, as transformers refuses "64" and 64.0 for 64."""
    typed = dict(values)
    for key, value in values.items():
        if (kind := type(getattr(config_class, key, None))) in (bool, int, float) and isinstance(value, str | float):
            with contextlib.suppress(UserError):
                typed[key] = convert(value, kind, key)
    return typed


def _export_hint(folder: Path) -> str:
    """Point to the export of a run, if `folder` is a run's folder or a checkpoint in one."""
    run = folder.parent if (folder / "checkpoint.json").is_file() else folder
    if (run / "export/config.json").is_file():
        return f": did you mean {run / 'export'}?"
    if (run / "run.json").is_file():
        return ". A run exports one when it ends: to end it now, repeat its command with --training.steps at its step"
    return ""


def new_model(config: Any) -> Any:
    """Build a model with random fp32 weights from torch's generator."""
    with _explaining_errors(f"this {config.model_type} cannot be built"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def load_pretrained(name: str, config: Any) -> Any:
    """Load a model in fp32. A weight that the files lack is an error, where transformers would draw a random one."""
    with _explaining_errors(f"the weights of {name} cannot be read"), fetching(name) as options:
        model, found = AutoModelForCausalLM.from_pretrained(
            str(Path(name).expanduser()),
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    if unfit := sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]):
        raise UserError(f"the weights of {name} do not fit its config.json: {unfit[0]} is missing or of another shape")
    return model


def fingerprint(tensors: Iterable[tuple[str, torch.Tensor]], source: object) -> str:
    """Hash these weights, in this order, and refuse damaged ones."""
    import xxhash  # here, so that the step's benchmark runs without it

    hasher = xxhash.xxh3_128()
    for name, tensor in tensors:
        if not is_finite(tensor := tensor.detach().contiguous()):
            raise UserError(f"{source} is damaged: {name} holds values that are not finite")
        hasher.update(tensor.numpy().data)
    return hasher.hexdigest()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' tables and progress bars, which every rank would print."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _explaining_errors(problem: str) -> Iterator[None]:
    unset_hf_deepspeed_config()  # after a ZeRO-3 run, a new model would be split among ranks that are not listening
    try:
        with quietly():
            yield
    except Exception as error:  # transformers and the hub raise many unrelated types
        raise UserError(f"{problem}: {first_line(error)}") from error
