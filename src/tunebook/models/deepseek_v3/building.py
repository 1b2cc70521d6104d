"""This rank's part of the model that a source describes."""

import copy
from typing import Any

import torch
from transformers import DeepseekV3ForCausalLM

from tunebook.models.deepseek_v3.loading import load_weights
from tunebook.models.deepseek_v3.model import new_model
from tunebook.models.text_lm.source import Source, fingerprint_of_new
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import held_experts


def load_model(run: Run, source: Source, tokenizer: TextTokenizer) -> Any:
    """In fp32 on the host, with only this rank's experts. Its `fingerprint` identifies what it started from."""
    config, seed = source.sized_config(tokenizer), run.config.training.seed
    held = held_experts(config.n_routed_experts, run.topology)
    if source.kind == "new":
        model = new_model(config, seed, held)
        model.fingerprint = fingerprint_of_new(config, seed)
    else:
        model = new_model(config, seed, held, draw=lambda name: name.startswith("mtp."))  # the files may lack those
        model.fingerprint = load_weights(model, source.name, held)
    return model


def load_stock(name: str, config: Any) -> Any:
    """A saved model as transformers' own class, which can generate. It is whole, and has no multi-token layers."""
    config = copy.deepcopy(config)
    config.num_mtp_layers, config.output_router_logits = 0, False
    ours = new_model(config, 0, draw=lambda _: False)
    load_weights(ours, name, None)
    config._attn_implementation = config._experts_implementation = None
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(config)
    model.load_state_dict(ours.state_dict(), assign=True)
    model.model.rotary_emb = ours.model.rotary_emb
    return model
