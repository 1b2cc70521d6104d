"""Building the model that a source describes, with its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import xxhash

from tunebook.models.neuroflow.nfv1 import read_nfv1
from tunebook.models.neuroflow.source import Source
from tunebook.models.neuroflow.state_dict_adapter import from_lmh2
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.pretrained import fingerprint, load_pretrained, new_model


def empty_model(source: Source, words: int = 1) -> Any:
    """With its parameters on the meta device. `words` stands for the tokenizer's size."""
    config = copy.deepcopy(source.config)
    config.get_text_config().vocab_size = source.rows or words
    with torch.device("meta"):
        return new_model(config)


def load_model(source: Source, tokenizer: TextTokenizer, seed: int = 0) -> Any:
    """The stock model in fp32; `seed` decides the weights that the source does not hold. Its `fingerprint` attribute
    identifies what it started from."""
    config = copy.deepcopy(source.config)
    torch.manual_seed(seed)
    if source.kind == "pretrained":
        model = load_pretrained(source.name, config)
    else:
        text = config.get_text_config()
        text.vocab_size = source.rows or tokenizer.vocab_size
        text.bos_token_id, text.eos_token_id = tokenizer.bos_id, tokenizer.eos_id
        text.pad_token_id = None  # many models never train that row, and it may be the end mark's too
        model = new_model(config)
    if source.kind == "nfv1":
        path, weights = Path(source.name), model.base_model.state_dict()
        for name, array in from_lmh2(read_nfv1(path, verify=False)[0], model, path)[0].items():
            weights[name].numpy()[...] = array
    if source.kind == "new":  # not by its weights: processors round random numbers differently
        values = sorted((key, str(v)) for key, v in config.to_dict().items() if key != "transformers_version")
        model.fingerprint = xxhash.xxh3_128_hexdigest(repr([seed, values]).encode())
    else:
        model.fingerprint = fingerprint(model.named_parameters(), source.name)
    return model.train()


def never_saved(source: Source) -> list[str]:
    """The tensors that one of NeuroFlow's own files lacks."""
    if source.kind != "nfv1":
        return []
    return from_lmh2(read_nfv1(path := Path(source.name), verify=False)[0], empty_model(source), path)[1]
