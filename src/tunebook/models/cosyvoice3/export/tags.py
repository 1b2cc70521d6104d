"""New tags in an export's text tokenizer, where CosyVoice's own code finds them too."""

from pathlib import Path

from tunebook.config.yaml_io import read_document
from tunebook.models.cosyvoice3.constants import BACKBONE, TOKENIZER_CONFIG
from tunebook.models.cosyvoice3.data.store import text_tokenizer_digest
from tunebook.models.cosyvoice3.folder import OWN_TOKENIZER_KEY, ModelFolder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.utils.files import write_json


def missing_rows(folder: ModelFolder) -> int:
    """Count the rows by which the folder's text table must grow to hold its new tags."""
    return max(0, len(load_tokenizer(folder)) - read_document(folder.root / BACKBONE / "config.json")["vocab_size"])


def write_tags(base: ModelFolder, target: Path) -> None:
    """Write the base's files that its `new_tags` change. CosyVoice adds its own tags in code, after those of the
    folder. So the file lists them all, or the new ones would take their ids."""
    tokenizer, settings = load_tokenizer(base), read_document(base.root / TOKENIZER_CONFIG)
    added = {str(number): {"content": tag, "special": True} for tag, number in tokenizer.get_added_vocab().items()}
    settings["added_tokens_decoder"] = added | settings.get("added_tokens_decoder", {})
    own = {"tags": list(base.tags), "base_digest": text_tokenizer_digest(base), "grown": base.stored_tags.grown}
    if missing_rows(base):
        config = f"{BACKBONE}/config.json"
        write_json(target / config, read_document(base.root / config) | {"vocab_size": len(tokenizer)})
        own["grown"] = True
    write_json(target / TOKENIZER_CONFIG, settings | {OWN_TOKENIZER_KEY: own})
