"""Building the LM that a model folder describes, with its weights."""

from typing import Any

from accelerate import init_empty_weights

from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM, CosyVoice3LMConfig
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import from_published, published_name, read_published
from tunebook.training.pretrained import MAX_LAYERS, fingerprint

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


def empty_model(folder: ModelFolder, label_smoothing: float = 0.0) -> CosyVoice3LM:
    """The LM with its parameters on the meta device."""
    path = folder.root / BACKBONE / "config.json"
    values: dict[str, Any] = read_document(path)
    if values.get("model_type") != "qwen2" or not all(type(values.get(size)) is int for size in _SIZES):
        raise UserError(f"{path} does not describe a Qwen2 model")
    if values["num_hidden_layers"] > MAX_LAYERS:
        raise UserError(f"{path} asks for more than {MAX_LAYERS} layers")
    if values.get("use_sliding_window") or values.get("attention_dropout"):
        raise UserError(f"{path} asks for a sliding window or attention dropout, which CosyVoice3 does not have")
    # The published file says bfloat16, which would round the fp32 weights of llm.pt.
    for key in "torch_dtype", "dtype", "model_type", "architectures":
        values.pop(key, None)
    values |= {"speech_token_size": folder.speech_token_size, "label_smoothing": label_smoothing}
    try:
        with init_empty_weights(include_buffers=False):
            return CosyVoice3LM(CosyVoice3LMConfig(**values | {"tie_word_embeddings": False, "dtype": "float32"}))
    except Exception as error:  # transformers' validation raises several unrelated types
        raise UserError(f"{path} cannot be used: {first_line(error)}") from error


def load_model(folder: ModelFolder, label_smoothing: float = 0.0) -> CosyVoice3LM:
    """The LM in fp32. Its `fingerprint` attribute identifies the weights that it was loaded with."""
    model = empty_model(folder, label_smoothing)
    state = from_published(read_published(folder.weights), model.state_dict(), folder.weights)
    state = {name: state[name].detach().contiguous() for name in sorted(state, key=published_name)}
    model.fingerprint = fingerprint(((published_name(name), tensor) for name, tensor in state.items()), folder.weights)
    model.load_state_dict(state, strict=True, assign=True)
    return model
