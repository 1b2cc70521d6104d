"""The text tokenizer: the folder's Qwen2 BPE, followed by CosyVoice3's tags and then the user's."""

from importlib import resources
from typing import Any

from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.folder import ModelFolder

END_OF_PROMPT = "<|endofprompt|>"
_END_OF_TEXT = "<|endoftext|>"
_LEAST_MERGED = 0.75
"""The share of the vocabulary that must have a merge. In the published one it is 89%."""


def added_tokens() -> list[str]:
    """List the tags in the order that decides their ids. The model folder does not hold them."""
    return resources.files(__package__).joinpath("added_tokens.txt").read_text(encoding="utf-8").split()


def load_tokenizer(folder: ModelFolder) -> Any:
    """Load the folder's tokenizer, with the tags. It adds nothing at either end of a text."""
    from transformers import Qwen2Tokenizer

    path = folder.root / BACKBONE
    try:
        tokenizer = Qwen2Tokenizer.from_pretrained(path, eos_token=_END_OF_TEXT, pad_token=_END_OF_TEXT)
    except Exception as error:  # the Rust library raises bare Exception
        raise UserError(f"the text tokenizer in {path} is damaged: {first_line(error)}") from error
    merges = (path / "merges.txt").read_bytes().count(b"\n") + 1
    if merges < _LEAST_MERGED * (tokenizer.vocab_size - 256):
        raise UserError(f"{path}/merges.txt is cut short: {merges:,} lines for {tokenizer.vocab_size:,} tokens")
    tokenizer.add_tokens([*added_tokens(), *folder.new_tags], special_tokens=True)
    return tokenizer
