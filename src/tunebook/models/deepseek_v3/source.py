"""What `--model.path` names, and whether this recipe can train it. No weights are read."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import DeepseekV3Config

from tunebook.errors import UserError, nearest
from tunebook.models.deepseek_v3.config import FLAVOURS, DeepseekRecipeConfig
from tunebook.models.deepseek_v3.loading import ROUTING, open_pretrained
from tunebook.models.text_lm.source import TextModelSource, own_tokenizer
from tunebook.training.pretrained import open_config, quietly

_SIZES = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_shared_experts", "n_routed_experts"),
    *("n_group", "topk_group", "num_experts_per_tok"),
)


def open_source(settings: DeepseekRecipeConfig) -> TextModelSource:
    """Open `--model.path`. The config gets the run's number of multi-token layers, whatever the files hold."""
    name = settings.model.path
    if name in FLAVOURS:
        with quietly():  # it remarks on marks that lie outside a vocabulary of 0
            source = TextModelSource(name, "new", DeepseekV3Config.from_dict(copy.deepcopy(FLAVOURS[name])))
    elif name.startswith("builtin:"):
        raise UserError(f"there is no model {name}. {nearest(name, FLAVOURS)}")
    elif Path(name).expanduser().is_file():
        source = TextModelSource(name, "new", open_config(name))
        vars(source.config).pop("quantization_config", None)  # of the weights that came with it
    else:
        source = TextModelSource(name, "pretrained", open_pretrained(name), own_tokenizer(name))
    if (kind := source.config.model_type) != "deepseek_v3":
        raise UserError(f"{name} is a {kind}, not a deepseek_v3: the neuroflow recipe trains other causal models")
    for problem in _problems(source.config):
        raise UserError(f"{name} cannot be trained: {problem}")
    source.config.num_mtp_layers = settings.training.num_mtp_modules
    return source


def _problems(config: Any) -> Iterator[str]:
    for key in _SIZES:
        if not isinstance(value := getattr(config, key), int) or value < 1:
            yield f"{key} must be at least 1, not {value}"
    if config.q_lora_rank is not None and config.q_lora_rank < 1:
        yield f"q_lora_rank must be null or at least 1, not {config.q_lora_rank}"
    if config.vocab_size < 0:
        yield f"vocab_size cannot be {config.vocab_size}"
    experts, groups = config.n_routed_experts, config.n_group
    if experts % groups or experts < 2 * groups:
        yield f"{experts} experts do not make {groups} equal groups (n_group) of at least 2"
    if config.topk_group > groups or config.num_experts_per_tok > config.topk_group * experts // groups:
        yield f"{config.topk_group} of {groups} groups (topk_group) do not hold {config.num_experts_per_tok} experts"
    if config.first_k_dense_replace is None or config.first_k_dense_replace >= config.num_hidden_layers:
        yield "first_k_dense_replace must leave a layer with experts"
    if config.num_key_value_heads != config.num_attention_heads:
        yield "latent attention needs num_key_value_heads to equal num_attention_heads"
    if config.qk_rope_head_dim % 2:
        yield "qk_rope_head_dim must be even"
    if config.hidden_act not in ("silu", "swish"):
        yield f"the experts use SiLU, not the hidden_act {config.hidden_act}"
    for key, value in ROUTING.items():
        if getattr(config, key, value) != value:
            yield f"transformers computes only the {key} {value}, not {getattr(config, key)}"
    if config.attention_dropout:
        yield "attention on packed rows has no dropout, so attention_dropout must be 0"
    if (kind := config.rope_parameters["rope_type"]) not in ("default", "linear", "yarn", "llama3"):
        yield f"the rope_type {kind} is unknown, or would make a sample's rotation depend on the others in its row"
