"""LoRA through peft, and names for trained parameters that do not depend on peft's wrappers."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tunebook.config.sections import LoraConfig
from tunebook.errors import UserError, first_line, nearest

ALL_LINEAR = "all-linear"
"""As a target, every linear layer but the output layer."""
_WRAPPERS = re.compile(r"^base_model\.model\.|\.modules_to_save|\.default|\._checkpoint_wrapped_module")


def add_lora(model: Any, config: LoraConfig, also_train: Sequence[str] = ()) -> Any:
    """Add adapters, and freeze all else but the modules in `also_train` and in the model's `trained_whole`. With LoRA
    off, return the model as it is."""
    if not config.enabled:
        return model
    import peft

    check_targets(model, config, also_train)
    targets, layers = _targets(model, config), _linear_layers(model)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=model.lora_targets(targets) if hasattr(model, "lora_targets") else targets,
        fan_in_fan_out=any(isinstance(layers[target], Conv1D) for target in targets),
        modules_to_save=list(dict.fromkeys([*also_train, *getattr(model, "trained_whole", ())])) or None,
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:  # some families use a layer's weight without calling the layer
        raise UserError(f"--lora.target-modules: {first_line(error)}") from error


def check_targets(model: torch.nn.Module, config: LoraConfig, also_train: Sequence[str] = ()) -> None:
    linear = _linear_layers(model)
    for target in _targets(model, config) if config.enabled else ():
        if target not in linear:
            raise UserError(f"--lora.target-modules: the model has no linear layer {target}. {nearest(target, linear)}")
        if target in also_train:
            raise UserError(f"--lora.target-modules: {target} cannot both have an adapter and be trained whole")


def _linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Map the last part of each linear layer's name to one such layer. A layer in a list goes by the list, as to_out.0.
    GPT-2's are Conv1D."""
    kinds = torch.nn.Linear, Conv1D
    return {
        re.sub(r".*\.(?=\D)", "", name): module for name, module in model.named_modules() if isinstance(module, kinds)
    }


def _targets(model: Any, config: LoraConfig) -> list[str]:
    named = [target for target in config.target_modules if target != ALL_LINEAR]
    if ALL_LINEAR not in config.target_modules:
        return named
    head = model.get_output_embeddings()
    return [*named, *(name for name, module in _linear_layers(model).items() if module is not head)]


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """List the trained parameters by the names that checkpoints use."""
    return {_WRAPPERS.sub("", name): p for name, p in model.named_parameters() if p.requires_grad}


def trained_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """List the buffers that a module names in its `trained_buffers`: training changes them, but not through the
    optimizer. Checkpoints hold them among the weights."""
    return {
        _WRAPPERS.sub("", f"{path}.{name}"): getattr(module, name)
        for path, module in model.named_modules()
        for name in vars(module).get("trained_buffers", ())
    }
