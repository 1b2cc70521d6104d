"""The embedding rows of new tags. They train as a small module of their own, so that LoRA can leave the text table
frozen on any engine, and they join that table when the model is exported."""

from typing import Any

import torch
from torch import nn

from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer


@torch.no_grad()
def add_tag_rows(model: Any, folder: ModelFolder) -> Any:
    """Give an LM a row for each of the folder's `new_tags`. One that the model does not know starts as the mean of the
    tokens that it was read as so far. The table grows if it has too few spare rows."""
    if not folder.new_tags or model.tag_embedding is not None:
        return model
    before, tokenizer = load_tokenizer(folder.with_tags(())), load_tokenizer(folder)
    table = model.model.embed_tokens.weight
    rows = torch.stack([table[before.encode(tag)].mean(0) for tag in folder.new_tags])
    if (missing := len(tokenizer) - len(table)) > 0:
        grown = nn.functional.pad(table, (0, 0, 0, missing))
        model.model.embed_tokens = nn.Embedding.from_pretrained(grown, freeze=False)
        model.config.vocab_size = len(grown)
    model.tag_embedding = nn.Embedding.from_pretrained(rows, freeze=False)
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(list(folder.new_tags)), device=table.device)
    model.tag_ids = nn.Buffer(ids, persistent=False)
    return model


@torch.no_grad()
def fold_tag_rows(network: Any) -> Any:
    """Move an LM's rows of new tags into its text table."""
    if getattr(network, "tag_embedding", None) is not None:
        network.model.embed_tokens.weight[network.tag_ids] = network.tag_embedding.weight
        network.tag_embedding = None
    return network
