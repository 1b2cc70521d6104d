"""From `--model.path` to a model that is ready to train. Only `load_model` reads weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from tunebook.config.base import flag
from tunebook.config.values import override
from tunebook.device import converters
from tunebook.device.memory import keep_freed_memory
from tunebook.errors import UserError, first_line, nearest
from tunebook.models.neuroflow.config import ARCHITECTURE, BUILTIN, TextModelConfig
from tunebook.models.neuroflow.model import NeuroFlowConfig
from tunebook.models.neuroflow.nfv1 import from_lmh2, is_nfv1, read_nfv1, sizes_in
from tunebook.models.text_lm.source import TextModelSource, fingerprint_of_new, own_tokenizer
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.causal_lm import has_plain_attention, pack_causal_lm
from tunebook.training.context import Run
from tunebook.training.pretrained import fingerprint, load_pretrained, new_model, open_config
from tunebook.utils.console import log_info
from tunebook.utils.manifest import check_format

FORMAT = 1


def open_source(settings: TextModelConfig) -> TextModelSource:
    """Find the architecture that the path and the flags give. The source's kind may also be nfv1."""
    name, sizes, path = settings.path, settings.sizes(), Path(settings.path).expanduser()
    if name in BUILTIN:
        values = {"vocab_size": 0} | BUILTIN[name] | sizes
        source = TextModelSource(name, "new", NeuroFlowConfig(**values, initializer=settings.init_weights))
    elif name.startswith("builtin:"):
        raise UserError(f"there is no model {name}. {nearest(name, BUILTIN)}")
    elif is_nfv1(path):
        source = _from_nfv1(path, settings)
        if source.tokenizer is None:  # NeuroFlow's own file disagrees with the JSON that made it
            sizes.pop("memory_slots", None)
    elif path.is_file():
        source = TextModelSource(name, "new", open_config(name))
        if isinstance(source.config, NeuroFlowConfig):
            source.config.update(sizes | {"initializer": settings.init_weights})
    else:
        source = TextModelSource(name, "pretrained", open_config(name), own_tokenizer(name))

    for key, value in sizes.items():
        if not isinstance(source.config, NeuroFlowConfig):
            raise UserError(f"{flag('model', key)} or --config shapes a NeuroFlow model, but {name} is not one")
        if value != (own := getattr(source.config, key)):
            raise UserError(f"{name} has {key} {own}, which {flag('model', key)} or --config cannot change to {value}")
    if settings.init_weights != "xavier" and settings.init_weights != getattr(source.config, "initializer", None):
        raise UserError(f"--model.init-weights is for a new NeuroFlow model, so it has no effect on {name}")
    if isinstance(source.config, NeuroFlowConfig):
        _check_architecture(source.config, name)
    return source


def describe_for_nfv1(config: Any, tokenizer: TextTokenizer) -> dict[str, Any]:
    """Collect all that the tensors do not say, so that the file needs nothing beside it."""
    special_ids = [tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id]
    sizes = {name: getattr(config, name) for name in (*ARCHITECTURE, "initializer")}
    return {"format": FORMAT, "model": sizes, "tokenizer": tokenizer.backend.to_str(), "marks": special_ids}


def _from_nfv1(path: Path, settings: TextModelConfig) -> TextModelSource:
    tensors, description = read_nfv1(path)
    if description is None:  # NeuroFlow's own, which kept 32 slots and 128 features whatever its JSON said
        values = {"num_attention_heads": 8, "active_features": 128, "residuals": False} | settings.sizes()
        values |= sizes_in(tensors, values["num_attention_heads"], path)
        return TextModelSource(str(path), "nfv1", NeuroFlowConfig(**values, initializer=settings.init_weights))
    check_format(path, description.get("format"), FORMAT)
    try:
        tokenizer = TextTokenizer(Tokenizer.from_str(description["tokenizer"]), *description["marks"])
        return TextModelSource(str(path), "nfv1", NeuroFlowConfig(**description["model"]), tokenizer)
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


def empty_model(source: TextModelSource, vocab_size: int = 1) -> Any:
    """Build the model on the meta device. `vocab_size` is the tokenizer's, for a source that sets none."""
    config = copy.deepcopy(source.config)
    config.get_text_config().vocab_size = source.vocab_size or vocab_size
    with torch.device("meta"):
        return new_model(config)


def load_model(source: TextModelSource, tokenizer: TextTokenizer, seed: int = 0) -> Any:
    """Load the unmodified model in fp32; `seed` decides the weights that the source does not hold. Its `fingerprint`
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


def missing_tensors(source: TextModelSource) -> list[str]:
    """Name the tensors that one of NeuroFlow's own files lacks."""
    if source.kind != "nfv1":
        return []
    return from_lmh2(read_nfv1(path := Path(source.name), verify=False)[0], empty_model(source), path)[1]


def choose_converters(names: tuple[str, ...], device: torch.device, config: Any) -> list[str]:
    if config.model_type == "qwen2" and has_plain_attention(config):
        return converters.choose_converters(names, device, config)
    if named := [name for name in names if name != "auto"]:
        raise UserError(f"--model.converters: {named[0]} is for Qwen2 models with no window or attention dropout")
    return []


def adapt_model(model: Any, run: Run) -> Any:
    """Give the model its packed `forward` and its converters. Adapters and the engine come after this."""
    log_info(f"Model: {model.config.model_type}, with {pack_causal_lm(model)}")
    if names := choose_converters(run.config.model.converters, run.device, model.config):
        converters.convert(model, names)
        log_info(f"Converters: {', '.join(names)}")
    if run.device.type == "cpu":
        keep_freed_memory()
    return model
