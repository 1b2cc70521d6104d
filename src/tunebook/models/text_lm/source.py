"""A model of text as `--model.path` names it: its architecture and its tokenizer. No weights are read."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tunebook.errors import UserError
from tunebook.text.tokenizers import TextTokenizer, open_tokenizer

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"


@dataclass(frozen=True)
class TextModelSource:
    name: str
    kind: str
    """new, pretrained, or a format of the recipe's own."""
    config: Any
    """transformers' config. A `vocab_size` of 0 means the tokenizer's."""
    tokenizer: TextTokenizer | None = None
    """The model's own, if it has one."""

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def check_tokenizer(self, tokenizer: TextTokenizer, flag_name: str) -> None:
        if self.tokenizer and self.tokenizer.fingerprint != tokenizer.fingerprint:
            raise UserError(f"{self.name} was trained with another tokenizer: leave {flag_name} out to use its own")
        if 0 < self.vocab_size < tokenizer.vocab_size:
            raise UserError(
                f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is {self.vocab_size:,}"
            )

    def config_for(self, tokenizer: TextTokenizer) -> Any:
        """Copy the config. Unless the model is pretrained, give the copy the tokenizer's size and special tokens."""
        config = copy.deepcopy(self.config)
        if self.kind != "pretrained":
            text = config.get_text_config()
            text.vocab_size = self.vocab_size or tokenizer.vocab_size
            text.bos_token_id, text.eos_token_id = tokenizer.bos_id, tokenizer.eos_id
            text.pad_token_id = None  # many models never train that row, and it may be the EOS token's too
        return config


def own_tokenizer(name: str) -> TextTokenizer | None:
    """Open the tokenizer of a model folder or a hub name, if it has one."""
    path = Path(name).expanduser()
    has_own = not path.is_dir() or any((path / file).is_file() for file in _TOKENIZER_FILES)
    return open_tokenizer(name) if has_own else None


def fingerprint_of_new(config: Any, seed: int) -> str:
    """Identify a new model by its config and seed. Its weights will not do, as processors round them differently."""
    values = sorted((key, str(v)) for key, v in config.to_dict().items() if key != "transformers_version")
    return xxhash.xxh3_128_hexdigest(repr([seed, values]).encode())
