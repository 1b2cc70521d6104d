"""What `--model.path` names, and the architecture that it and the flags come to. No weights are read."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tunebook.config.base import flag
from tunebook.config.values import override
from tunebook.errors import UserError, first_line, nearest
from tunebook.models.neuroflow.config import ARCHITECTURE, BUILTIN, TextModelConfig
from tunebook.models.neuroflow.model import NeuroFlowConfig
from tunebook.models.neuroflow.nfv1 import is_nfv1, read_nfv1
from tunebook.models.neuroflow.state_dict_adapter import sizes_in
from tunebook.models.text_lm import source as text_source
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.pretrained import open_config
from tunebook.utils.manifest import check_format

FORMAT = 1


class NeuroFlowSource(text_source.TextModelSource):
    """A source whose kind may also be nfv1."""

    @property
    def is_neuroflow(self) -> bool:
        return isinstance(self.config, NeuroFlowConfig)


def open_source(settings: TextModelConfig) -> NeuroFlowSource:
    name, sizes, path = settings.path, settings.sizes(), Path(settings.path).expanduser()
    if name in BUILTIN:
        values = {"vocab_size": 0} | BUILTIN[name] | sizes
        source = NeuroFlowSource(name, "new", NeuroFlowConfig(**values, initializer=settings.init_weights))
    elif name.startswith("builtin:"):
        raise UserError(f"there is no model {name}. {nearest(name, BUILTIN)}")
    elif is_nfv1(path):
        source = _from_nfv1(path, settings)
        if source.tokenizer is None:  # NeuroFlow's own file disagrees with the JSON that made it
            sizes.pop("memory_slots", None)
    elif path.is_file():
        source = NeuroFlowSource(name, "new", open_config(name))
        if source.is_neuroflow:
            source.config.update(sizes | {"initializer": settings.init_weights})
    else:
        source = NeuroFlowSource(name, "pretrained", open_config(name), text_source.own_tokenizer(name))

    for key, value in sizes.items():
        if not source.is_neuroflow:
            raise UserError(f"{flag('model', key)} or --config shapes a NeuroFlow model, but {name} is not one")
        if value != (own := getattr(source.config, key)):
            raise UserError(f"{name} has {key} {own}, which {flag('model', key)} or --config cannot change to {value}")
    if settings.init_weights != "xavier" and settings.init_weights != getattr(source.config, "initializer", None):
        raise UserError(f"--model.init-weights is for a new NeuroFlow model, so it has no effect on {name}")
    if source.is_neuroflow:
        _check_architecture(source.config, name)
    return source


def describe_for_nfv1(config: Any, tokenizer: TextTokenizer) -> dict[str, Any]:
    """Collect all that the tensors do not say, so that the file needs nothing beside it."""
    marks = [tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id]
    sizes = {name: getattr(config, name) for name in (*ARCHITECTURE, "initializer")}
    return {"format": FORMAT, "model": sizes, "tokenizer": tokenizer.backend.to_str(), "marks": marks}


def _from_nfv1(path: Path, settings: TextModelConfig) -> NeuroFlowSource:
    tensors, description = read_nfv1(path)
    if description is None:  # NeuroFlow's own, which kept 32 slots and 128 features whatever its JSON said
        values = {"num_attention_heads": 8, "active_features": 128, "residuals": False} | settings.sizes()
        values |= sizes_in(tensors, values["num_attention_heads"], path)
        return NeuroFlowSource(str(path), "nfv1", NeuroFlowConfig(**values, initializer=settings.init_weights))
    check_format(path, description.get("format"), FORMAT)
    try:
        tokenizer = TextTokenizer(Tokenizer.from_str(description["tokenizer"]), *description["marks"])
        return NeuroFlowSource(str(path), "nfv1", NeuroFlowConfig(**description["model"]), tokenizer)
    except Exception as error:  # tokenizers raises the bare class
        raise UserError(f"{path} is damaged: {first_line(error)}") from error


def _check_architecture(config: Any, name: str) -> None:
    check_format(name, config.format, FORMAT)
    values = {key: getattr(config, key) for key in ARCHITECTURE} | {"vocab_size": config.vocab_size or None}
    found = override(TextModelConfig(), values | {"init_weights": config.initializer}, name).all_problems("model")
    width, heads, shared = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    if not found and width % (2 * heads):
        found.append(f"a width of {width} does not give each of {heads} heads an even size")
    if not found and heads % shared:
        found.append(f"{shared} key/value heads do not divide {heads} query heads")
    if found:
        raise UserError(f"the model cannot be built: {found[0]}")
