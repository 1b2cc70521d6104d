"""This recipe's choices for the device: how rows and logits go through the model, and fused operators."""

from typing import Any

import torch

from tunebook.device import converters
from tunebook.device.memory import keep_freed_memory
from tunebook.errors import UserError
from tunebook.training.causal_lm import has_plain_attention, pack_causal_lm
from tunebook.training.context import Run
from tunebook.utils.console import log_info


def choose_converters(names: tuple[str, ...], device: torch.device, config: Any) -> list[str]:
    if config.model_type == "qwen2" and has_plain_attention(config):
        return converters.choose_converters(names, device, config)
    if named := [name for name in names if name != "auto"]:
        raise UserError(f"--model.converters: {named[0]} is for Qwen2 models with no window or attention dropout")
    return []


def adapt_model(model: Any, run: Run) -> Any:
    """Give the model its packed `forward` and its converters. Adapters and the engine come after this."""
    log_info(f"Model: {model.config.model_type}, with {pack_causal_lm(model)}")
    if names := choose_converters(run.config.model.converters, run.device, model.config):
        converters.convert(model, names)
        log_info(f"Converters: {', '.join(names)}")
    if run.device.type == "cpu":
        keep_freed_memory()
    return model
