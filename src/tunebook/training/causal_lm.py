"""Any causal LM of transformers, made to take packed rows and to score them without holding all its logits."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

from tunebook.data.packing import Segments
from tunebook.device.attention import PACKED
from tunebook.device.losses import linear_cross_entropy
from tunebook.errors import UserError, first_line

_PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen3")
"""Families whose positions meet in causal attention alone, unless the config adds a window or dropout."""


@dataclass
class PackedOutput(ModelOutput):
    loss: torch.Tensor | None = None
    correct: torch.Tensor | None = None


@dataclass(frozen=True)
class Route:
    packed: bool
    """The row goes through as it is. Otherwise its samples are padded into a batch, which suits every model."""
    chunked: bool
    """The logits are the output layer's, perhaps scaled or capped. Otherwise the model makes them itself, whole."""
    scale: float = 1
    softcap: float | None = None

    def __str__(self) -> str:
        return (
            f"{'packed' if self.packed else 'padded'} rows and {'a chunked loss' if self.chunked else 'whole logits'}"
        )


def pack_causal_lm(model: Any) -> Route:
    """Give this one model the `forward` that RecipeTrainer calls. Its modules and their names stay, so its weights and
    adapters fit the stock class. Adapters and the engine come after this."""
    check_family(model.config)
    text = model.config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
    softcap = getattr(text, "final_logit_softcapping", None)
    training = model.training
    try:
        # A model without weights is only being measured, and is taken to be of the usual kind.
        chunked = model.device.type == "meta" or _probe(model.eval(), scale, softcap)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise UserError(f"{type(model).__name__} does not run on token ids alone: {first_line(error)}") from error
    model.train(training)
    packed = chunked and (
        has_plain_attention(model.config) or "segments" in inspect.signature(model.base_model.forward).parameters
    )
    if packed:
        model.config._attn_implementation = PACKED
    route = Route(packed, chunked, scale, softcap)
    model.forward = functools.partial(_forward, model, route)
    model.accepts_loss_kwargs = True
    return route


def has_plain_attention(config: Any) -> bool:
    """Tell whether a model's positions meet in plain causal attention only, so that it can take packed rows."""
    known = config.model_type in _PLAIN_ATTENTION
    return known and not config.attention_dropout and not getattr(config, "sliding_window", None)


def check_family(config: Any) -> None:
    """Refuse, from the config alone, the models whose own loss is not the next token's cross-entropy."""
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{config.model_type} is an encoder with a decoder, not a causal language model")
    if getattr(config.get_text_config(), "output_router_logits", False):
        raise UserError(
            f"this {config.model_type} adds a load-balancing term to its loss, which this recipe lacks: "
            "to train without it, set output_router_logits to false in its config.json"
        )
    if getattr(config, "quantization_config", None):
        raise UserError(f"this {config.model_type} is quantized, and cannot be trained: use its plain weights")


def _forward(
    model: Any,
    route: Route,
    input_ids: torch.Tensor,
    position_ids: torch.Tensor,
    segments: Segments,
    labels: torch.Tensor,
    target_index: torch.Tensor,
    num_items_in_batch: float | None = None,
) -> PackedOutput:
    """Compute the loss of one row from `packing.pack`. The summed loss is divided by `num_items_in_batch`, or by the
    targets."""
    targets = labels[0].index_select(0, target_index)
    if route.packed:
        inputs, places = {"input_ids": input_ids, "position_ids": position_ids, "segments": segments}, target_index
    else:  # padding on the right needs no mask: nothing that is scored can see it
        longest = max(segments.lengths)
        places = ((position_ids[0] == 0).cumsum(0) - 1) * longest + position_ids[0]
        padded = input_ids.new_zeros(len(segments.lengths) * longest).index_copy_(0, places, input_ids[0])
        padded = padded.view(-1, longest)
        inputs, places = {"input_ids": padded, "attention_mask": torch.ones_like(padded)}, places[target_index]
    if route.chunked:
        hidden = model.base_model(**inputs, use_cache=False)[0].flatten(0, 1).index_select(0, places)
        hidden = hidden if route.scale == 1 else hidden * route.scale
        loss, correct = linear_cross_entropy(model.get_output_embeddings(), hidden, targets, softcap=route.softcap)
    else:
        logits = type(model).forward(model, **inputs, use_cache=False).logits.flatten(0, 1)[places].float()
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        correct = (logits.argmax(-1) == targets).sum()
    return PackedOutput(loss=loss / (num_items_in_batch or max(1, len(targets))), correct=correct)


@torch.no_grad()
def _probe(model: Any, scale: float, softcap: float | None) -> bool:
    """Run the stock model on a few tokens: refuse it if it sees ahead, and say whether its loss can be chunked."""
    ids = torch.tensor([[4, 5, 6, 7], [4, 5, 8, 9]], device=model.device) % model.config.get_text_config().vocab_size
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    first, second = model(**inputs).logits
    if (first - second)[:2].abs().max() > 1e-4 * (first - second)[2:].abs().max() + 1e-5 * first.abs().max():
        raise UserError(f"this {model.config.model_type} is not causal: its predictions depend on later tokens")
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or model.base_model is model or (scale != 1 and head.bias is not None):
        return False
    # Large logits in place of the head's own show whatever the model does to them, however small its weights are.
    ramp, seen = torch.linspace(-100, 100, head.out_features, device=ids.device).repeat(*ids.shape, 1), []

    def swap(_head: Any, arguments: tuple[torch.Tensor], _output: Any) -> torch.Tensor:
        seen.append(arguments[0])
        return ramp.clone()

    with head.register_forward_hook(swap):
        logits = model(**inputs).logits
    expected = softcap * torch.tanh(ramp * scale / softcap) if softcap else ramp * scale
    pairs = (logits, expected), (seen[0] if seen else ramp, model.base_model(**inputs)[0])
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs)
