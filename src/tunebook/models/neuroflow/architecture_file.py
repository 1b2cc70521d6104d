"""`--config` for a file that describes a model: NeuroFlow's architecture JSON, or a config.json of transformers."""

import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.config.values import convert
from tunebook.errors import UserError
from tunebook.models.neuroflow.config import TextModelConfig
from tunebook.utils.console import warn

_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_dim": "hidden_size",
    "lm_num_attn_layers": "num_hidden_layers",
    "lm_num_attn_heads": "num_attention_heads",
    "lm_n_kv_heads": "num_key_value_heads",
    "max_seq_len": "max_position_embeddings",
    "causal_window_size": "gate_window",
    "sae_k": "active_features",
    "ntm_memory_slots": "memory_slots",
    "lm_pooling": "pooling",
    **{f"lm_use_{switch}": switch for switch in ("rope", "qk_norm", "swiglu", "bridge", "residuals")},
}
_ABSENT = {"lm_num_attn_layers": 4, "lm_num_attn_heads": 8, "lm_n_kv_heads": 2, "lm_use_residuals": False}
"""What NeuroFlow builds when its file does not say, where our own models differ."""
_OTHER_NETWORK = "d_model", "output_dim", "memory_dim", "memory_slots", "num_layers", "num_associations"


@dataclass(frozen=True)
class ArchitectureFile:
    values: dict[str, Any]
    name: str
    unused: tuple[str, ...] = ()

    def settle(self, config: Any) -> Any:
        if (path := self.values["model"].get("path")) and config.model.path != path:
            raise UserError(f"--config {self.name} describes a new model, so it has no effect with --model.path")
        if self.unused:
            warn(f"the language model does not use these keys of {self.name}, which can go: {', '.join(self.unused)}")
        return config


def import_config(document: dict[str, Any], name: str) -> ArchitectureFile | None:
    """Read a file that describes a model. Return None for a file of our own settings."""
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in document.items()}
    if "model_type" in values and not values.keys() & _FIELDS.keys() - {"vocab_size", "max_seq_len"}:
        return ArchitectureFile({"model": {"path": str(Path(name).expanduser().absolute())}}, name)
    if not values.keys() & {*_FIELDS, *_OTHER_NETWORK}:
        return None
    if len(values) < len(document):
        raise UserError(f"{name} gives a key twice, in two spellings")
    kinds, given = typing.get_type_hints(TextModelConfig), _ABSENT | values
    model = {
        field: convert(given[key], kinds[field], f"{name}: {key}") for key, field in _FIELDS.items() if key in given
    }
    return ArchitectureFile({"model": model}, name, tuple(key for key in values if key not in _FIELDS))
