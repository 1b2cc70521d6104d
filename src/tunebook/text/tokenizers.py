"""Tokenizers of every accepted kind, behind one small class."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tunebook.errors import UserError, first_line
from tunebook.utils import files
from tunebook.utils.hub import check_not_lfs_pointers, fetching
from tunebook.utils.text_io import read_text

CHARACTERS = "characters:"
_MAX_BYTES = 256 << 20
_MAX_IDS = 1 << 22
_DEFAULT_SIZE = 8192
_SPECIAL_TOKENS = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"}  # ids 0 to 3
_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
}
_PLAIN_CLASS = "PreTrainedTokenizerFast"
_DESCRIPTIONS = "tokenizer.json", "tokenizer_config.json", "config.json"


@dataclass(frozen=True, eq=False)
class TextTokenizer:
    """A fast tokenizer with the ids of its special tokens."""

    backend: Tokenizer
    pad_id: int | None
    unk_id: int | None
    bos_id: int | None
    eos_id: int | None
    original: Any = None
    """The transformers tokenizer that it came from, if any."""
    declared_size: int | None = None
    """Set if it was converted from a plain vocabulary: the size which that file states."""

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(model := self.backend.model, models.BPE) and model.dropout:
            model.dropout = None  # or no two preparations would agree
        self.backend.encode_special_tokens = True  # a text that mentions </s> does not end there

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """Hash the tokenizer, so that two which give a text the same ids are equal."""
        parts = json.loads(self.backend.to_str())
        rules = parts["normalizer"], parts["pre_tokenizer"], parts["model"]["type"], parts["model"].get("merges")
        described = json.dumps([self.backend.get_vocab(), rules, self.bos_id, self.eos_id], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(described.encode())

    def encode(self, text: str) -> list[int]:
        """Tokenise a text, without the tokens for its beginning and end."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def save(self, folder: Path) -> None:
        """Write files that `open_tokenizer` and transformers' AutoTokenizer read."""
        if self.original is not None:
            self.original.save_pretrained(folder)
            return
        ids = {role: getattr(self, f"{role}_id") for role in _SPECIAL_TOKENS}
        special = {f"{role}_token": self.backend.id_to_token(id_) for role, id_ in ids.items() if id_ is not None}
        files.write_text(folder / "tokenizer.json", self.backend.to_str())
        files.write_json(folder / "tokenizer_config.json", {"tokenizer_class": _PLAIN_CLASS, **special})


def size_to_train(name: str) -> int | None:
    """Return the vocabulary size, if `name` asks for a BPE trained on the corpus."""
    if name != "bpe" and not name.startswith("bpe:"):
        return None
    size = name.partition(":")[2] if ":" in name else str(_DEFAULT_SIZE)
    if not re.fullmatch("[0-9]{1,7}", size) or not 260 <= int(size) <= _MAX_IDS:
        raise UserError(f"the tokenizer {name} needs a size from 260 (the bytes and four special tokens) to {_MAX_IDS}")
    return int(size)


def open_tokenizer(name: str, texts: Iterable[str] | None = None) -> TextTokenizer:
    """Open a tokenizer by any name that `Preparation.tokenizer` describes. `texts` are for one to be trained."""
    if size := size_to_train(name):
        if texts is None:
            raise UserError(f"the tokenizer {name} is trained on a corpus of text, and there is none here")
        return _train(texts, size)
    path = Path(name.removeprefix(CHARACTERS)).expanduser()
    if name.startswith(CHARACTERS):
        return _from_vocab(_read_json(path), path, merge=False)
    if path.is_file():
        return _from_file(path)
    if _is_plain(path):
        return _from_file(path / "tokenizer.json")  # spares the seconds that transformers takes to import
    if path.is_dir() and not any((path / file).is_file() for file in _DESCRIPTIONS):
        raise UserError(f"{name} holds no tokenizer files: it has none of {', '.join(_DESCRIPTIONS)}")
    if not path.is_dir() and (path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise UserError(f"the tokenizer {name} does not exist")
    return _from_transformers(str(path) if path.is_dir() else name)


def _is_plain(folder: Path) -> bool:
    """Tell whether transformers would add nothing. With no class named, it takes the model's special tokens."""
    if not (folder / "tokenizer.json").is_file():
        return False
    names = {file.name for file in folder.iterdir()}
    kind = _settings(folder).get("tokenizer_class", None if "config.json" in names else _PLAIN_CLASS)
    return kind == _PLAIN_CLASS and names.isdisjoint({"chat_template.jinja", "special_tokens_map.json"})


def _read_json(path: Path) -> dict[str, Any]:
    check_not_lfs_pointers([path])
    try:
        content = json.loads(read_text(path, _MAX_BYTES), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the tokenizer {path} is not valid JSON ({first_line(error)})") from None
    return content if isinstance(content, dict) else {}


def _settings(folder: Path) -> dict[str, Any]:
    return _read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}


def _from_file(path: Path) -> TextTokenizer:
    content = _read_json(path)
    if not isinstance(content.get("model"), dict):
        return _from_vocab(content, path, merge=True)
    try:
        backend = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises the bare class
        raise UserError(f"cannot load the tokenizer {path}: {first_line(error)}") from None
    settings = _settings(path.parent) if path.name == "tokenizer.json" else {}
    stated = any(settings.get(f"{role}_token") for role in _SPECIAL_TOKENS)

    def find(role: str) -> int | None:
        token = settings.get(f"{role}_token")
        names = [token.get("content") if isinstance(token, dict) else token] if stated else _USUAL_NAMES[role]
        if not all(isinstance(name, str | None) for name in names):
            raise UserError(f"{path.parent / 'tokenizer_config.json'}: {role}_token must be a token's text")
        return next((id_ for name in names if name and (id_ := backend.token_to_id(name)) is not None), None)

    return TextTokenizer(backend, find("pad"), find("unk"), find("bos"), find("eos"))


def _from_transformers(name: str) -> TextTokenizer:
    from transformers import AutoTokenizer

    try:
        with fetching(name) as options:
            found = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        backend = Tokenizer.from_str(found.backend_tokenizer.to_str())
    except Exception as error:  # the hub client and the loaders raise many unrelated types
        where = "" if Path(name).is_dir() else ", which is no file or folder here, from the Hugging Face hub"
        raise UserError(f"cannot load the tokenizer {name}{where}: {first_line(error)}") from error
    if backend.get_vocab_size() <= len(found.all_special_ids):  # built from a model's config alone
        raise UserError(f"{name} holds no tokenizer files")
    bos_id = found.cls_token_id if found.bos_token_id is None else found.bos_token_id
    eos_id = found.sep_token_id if found.eos_token_id is None else found.eos_token_id
    return TextTokenizer(backend, found.pad_token_id, found.unk_token_id, bos_id, eos_id, found)


def _from_vocab(content: dict[str, Any], path: Path, merge: bool) -> TextTokenizer:
    """Build a BPE from `vocab` and `merges`.

    The programs that use such files take ids 0 to 3 as our special tokens, whatever their names, so they are renamed.
    """
    vocab, merges = content.get("vocab"), content.get("merges") or []
    if not (isinstance(vocab, dict) and vocab and isinstance(merges, list)):
        raise UserError(f"{path} is not a tokenizer: it has neither Hugging Face's `model` nor a `vocab` and `merges`")
    if not all(type(id_) is int and 0 <= id_ < _MAX_IDS for id_ in vocab.values()):
        raise UserError(f"{path}: each id in `vocab` must be a whole number from 0 to {_MAX_IDS - 1}")
    tokens = {id_: token for token, id_ in vocab.items() if token not in _SPECIAL_TOKENS.values()}
    if plain := [tokens[id_] for id_ in range(4) if len(tokens.get(id_, "")) == 1]:
        raise UserError(f"{path}: ids 0 to 3 are for padding, unknown, begin and end, but one is {plain[0]!r}")
    tokens |= enumerate(_SPECIAL_TOKENS.values())
    ids = {tokens.get(id_, f"<unused {id_}>"): id_ for id_ in range(max(tokens) + 1)}
    pairs = [pair for rule in merges if merge and (pair := _split_merge(rule, ids))]
    backend = Tokenizer(models.BPE(ids, pairs, unk_token=_SPECIAL_TOKENS["unk"]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(list(_SPECIAL_TOKENS.values()))
    declared = content.get("vocab_size")
    return _with_special_tokens(backend, declared if isinstance(declared, int) else len(vocab))


def _split_merge(rule: Any, ids: dict[str, int]) -> tuple[str, str] | None:
    """Split a merge into halves, if they and the result are ordinary tokens. A half may itself hold a space."""
    halves = [(rule[:n], rule[n + 1 :]) for n, mark in enumerate(rule) if mark == " "] if isinstance(rule, str) else []
    if isinstance(rule, list) and len(rule) == 2:
        halves = [(str(rule[0]), str(rule[1]))]
    return next((pair for pair in halves if all(ids.get(token, 0) > 3 for token in (*pair, "".join(pair)))), None)


def _train(texts: Iterable[str], size: int) -> TextTokenizer:
    """Train a BPE over bytes, so that no text has an unknown character."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(_SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return _with_special_tokens(backend)


def _with_special_tokens(backend: Tokenizer, declared_size: int | None = None) -> TextTokenizer:
    """Wrap a backend with our special tokens, so that a prompt that transformers encodes begins as samples do."""
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    return TextTokenizer(backend, 0, 1, 2, 3, declared_size=declared_size)
