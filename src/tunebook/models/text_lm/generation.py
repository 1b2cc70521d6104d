"""Continuing a text with a causal LM of transformers."""

from typing import Any

import torch
from transformers import GenerationConfig

from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.pretrained import quietly


def generate(
    model: Any, tokenizer: TextTokenizer, ids: list[int], count: int, temperature: float, top_k: int, top_p: float = 1
) -> list[int]:
    """Draw up to `count` new tokens after `ids`."""
    prompt = torch.tensor([ids], device=model.device)
    unused_ids = list(range(tokenizer.vocab_size, model.config.get_text_config().vocab_size))
    ends = model.generation_config.eos_token_id
    # In place of the folder's own, whose penalties and beams no flag here could turn off.
    model.generation_config = GenerationConfig(
        max_new_tokens=count,
        eos_token_id=tokenizer.eos_id if ends is None else ends,
        suppress_tokens=unused_ids or None,
        **{"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {},
    )
    with quietly():
        return model.generate(prompt, attention_mask=torch.ones_like(prompt))[0, len(ids) :].tolist()
