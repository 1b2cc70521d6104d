"""Building the model that a source describes, with its weights."""

import copy
from pathlib import Path
from typing import Any

import torch

from tunebook.models.neuroflow.nfv1 import read_nfv1
from tunebook.models.neuroflow.source import NeuroFlowSource
from tunebook.models.neuroflow.state_dict_adapter import from_lmh2
from tunebook.models.text_lm.source import fingerprint_of_new
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.pretrained import fingerprint, load_pretrained, new_model


def empty_model(source: NeuroFlowSource, vocab_size: int = 1) -> Any:
    """Build the model on the meta device. `vocab_size` is the tokenizer's, for a source that sets none."""
    config = copy.deepcopy(source.config)
    config.get_text_config().vocab_size = source.vocab_size or vocab_size
    with torch.device("meta"):
        return new_model(config)


def load_model(source: NeuroFlowSource, tokenizer: TextTokenizer, seed: int = 0) -> Any:
    """Load the stock model in fp32; `seed` decides the weights that the source does not hold. Its `fingerprint`
    attribute identifies what it started from."""
    config = source.config_for(tokenizer)
    torch.manual_seed(seed)
    model = load_pretrained(source.name, config) if source.kind == "pretrained" else new_model(config)
    if source.kind == "nfv1":
        path, weights = Path(source.name), model.base_model.state_dict()
        for name, array in from_lmh2(read_nfv1(path, verify=False)[0], model, path)[0].items():
            weights[name].numpy()[...] = array
    if source.kind == "new":
        model.fingerprint = fingerprint_of_new(config, seed)
    else:
        model.fingerprint = fingerprint(model.named_parameters(), source.name)
    return model.train()


def missing_tensors(source: NeuroFlowSource) -> list[str]:
    """Name the tensors that one of NeuroFlow's own files lacks."""
    if source.kind != "nfv1":
        return []
    return from_lmh2(read_nfv1(path := Path(source.name), verify=False)[0], empty_model(source), path)[1]
