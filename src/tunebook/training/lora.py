"""LoRA through peft, and names for trained parameters that do not depend on peft's wrappers."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from tunebook.config.sections import LoraConfig
from tunebook.errors import UserError, nearest


def add_lora(model: Any, config: LoraConfig, also_train: Sequence[str] = ()) -> Any:
    """`model` with adapters and all else frozen, but for the modules in `also_train`. Unchanged if LoRA is off."""
    if not config.enabled:
        return model
    import peft

    check_targets(model, config, also_train)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=list(config.target_modules),
        modules_to_save=list(also_train) or None,
    )
    return peft.get_peft_model(model, settings)


def check_targets(model: torch.nn.Module, config: LoraConfig, also_train: Sequence[str] = ()) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    linear = {re.sub(r".*\.(?=\D)", "", name) for name in names}  # a layer in a list goes by the list: to_out.0
    for target in config.target_modules if config.enabled else ():
        if target not in linear:
            raise UserError(f"--lora.target-modules: the model has no linear layer {target}. {nearest(target, linear)}")
        if target in also_train:
            raise UserError(f"--lora.target-modules: {target} cannot both have an adapter and be trained whole")


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """By the names that checkpoints use."""
    wrappers = re.compile(r"^base_model\.model\.|\.modules_to_save|\.default|\._checkpoint_wrapped_module")
    return {wrappers.sub("", name): p for name, p in model.named_parameters() if p.requires_grad}
