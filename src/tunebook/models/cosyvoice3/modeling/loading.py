"""Loading the networks that a model folder describes: the LM, the flow and the vocoder."""

import typing
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights

from tunebook.audio.features import MEL_HOP, MEL_RATE
from tunebook.config.values import convert
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import BACKBONE, FLOW_WEIGHTS, SETTINGS, VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, Flow
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS, POSITION_GROUPS, FlowConfig
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM, CosyVoice3LMConfig
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import (
    check_keys,
    from_published,
    published_name,
    read_published,
    state_fingerprint,
)
from tunebook.models.cosyvoice3.modeling.tags import add_tag_rows
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder, VocoderConfig
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.export import check_base, with_trained_weights
from tunebook.training.pretrained import MAX_LAYERS, fingerprint

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_NETWORK = "decoder.estimator."
_SOLVER = "decoder.cfm_params.content."
_MAX_VOCODER_LAYERS = 16
_OLD_VOCODER_KEYS = {
    "generator.": "",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def empty_model(folder: ModelFolder, label_smoothing: float = 0.0) -> CosyVoice3LM:
    """Build the LM with its parameters on the meta device. Its `folder` attribute leads to its tokenizer."""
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
            model = CosyVoice3LM(CosyVoice3LMConfig(**values | {"tie_word_embeddings": False, "dtype": "float32"}))
    except Exception as error:  # transformers' validation raises several unrelated types
        raise UserError(f"{path} cannot be used: {first_line(error)}") from error
    model.folder = folder
    return model


def load_model(folder: ModelFolder, label_smoothing: float = 0.0) -> CosyVoice3LM:
    """Load the LM in fp32. Its `fingerprint` attribute identifies the weights that it was loaded with."""
    model = empty_model(folder, label_smoothing)
    state = from_published(read_published(folder.weights), model.state_dict(), folder.weights)
    state = {name: state[name].detach().contiguous() for name in sorted(state, key=published_name)}
    model.fingerprint = fingerprint(((published_name(name), tensor) for name, tensor in state.items()), folder.weights)
    model.load_state_dict(state, strict=True, assign=True)
    return add_tag_rows(model, folder)


def flow_config(folder: ModelFolder, dropout: float = 0.0) -> FlowConfig:
    """Read the flow's sizes from cosyvoice3.yaml, and refuse those that this implementation cannot take."""
    section, path = folder.section("flow"), folder.root / SETTINGS

    def read(name: str, kind: Any, low: float, high: float, default: Any = None) -> Any:
        value: Any = section
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        value = convert(default if value is None else value, kind, f"{path}: flow.{name}")
        if not low <= value <= high:
            limits = low if low == high else f"from {low} to {high}"
            raise UserError(f"{path}: flow.{name} must be {limits}, not {value}")
        return value

    for name in "input_size", "output_size", f"{_NETWORK}mel_dim", f"{_NETWORK}mu_dim", f"{_NETWORK}spk_dim":
        read(name, int, MEL_BINS, MEL_BINS, default=MEL_BINS)
    read("token_mel_ratio", int, FRAMES_PER_TOKEN, FRAMES_PER_TOKEN, default=FRAMES_PER_TOKEN)
    width, head = read(f"{_NETWORK}dim", int, 1, 1 << 16), read(f"{_NETWORK}dim_head", int, 2, 1024)
    if width % POSITION_GROUPS or head % 2:
        raise UserError(f"{path}: the flow's dim must be a multiple of {POSITION_GROUPS}, and its dim_head even")
    values = {
        "vocab_size": read("vocab_size", int, 1, 1 << 24),
        "speaker_size": read("spk_embed_dim", int, 1, 1 << 16),
        "lookahead": read("pre_lookahead_layer.pre_lookahead_len", int, 0, 100),
        "lookahead_width": read("pre_lookahead_layer.channels", int, 1, 1 << 16),
        "hidden_size": width,
        "num_hidden_layers": read(f"{_NETWORK}depth", int, 1, 1024),
        "num_attention_heads": read(f"{_NETWORK}heads", int, 1, 1024),
        "head_dim": head,
        "intermediate_size": int(width * read(f"{_NETWORK}ff_mult", float, 0.25, 64)),
        "chunk_frames": read(f"{_NETWORK}static_chunk_size", int, 1, 1 << 16),
        "sigma_min": read(f"{_SOLVER}sigma_min", float, 0, 1),
        "unconditional_rate": read(f"{_SOLVER}training_cfg_rate", float, 0, 1),
        "guidance": read(f"{_SOLVER}inference_cfg_rate", float, 0, 100),
    }
    if (grid := section["decoder"]["cfm_params"]["content"].get("t_scheduler", "cosine")) != "cosine":
        raise UserError(f"{path}: flow.{_SOLVER}t_scheduler must be cosine, not {grid}")
    return FlowConfig(**values, dropout=dropout)


def empty_flow(folder: ModelFolder, dropout: float = 0.0) -> Flow:
    """Build the flow with its parameters on the meta device."""
    config = flow_config(folder, dropout)
    with init_empty_weights(include_buffers=False):
        return Flow(config)


def read_flow(folder: ModelFolder, like: Flow, shapes_only: bool = False) -> Mapping[str, torch.Tensor]:
    """Read the folder's flow.pt, which must have exactly the keys and shapes of `like`."""
    path = folder.flow_weights
    if not path.is_file():
        raise UserError(f"{folder.root} lacks {FLOW_WEIGHTS}")
    state = read_published(path, shapes_only)
    check_keys(state, like.state_dict(), f"{path} is not the flow that its folder describes")
    return state


def load_flow(folder: ModelFolder, dropout: float = 0.0) -> Flow:
    """Load the flow in fp32 and in eval mode. Its `fingerprint` attribute identifies the loaded weights."""
    flow = empty_flow(folder, dropout)
    state = {name: tensor.detach().float().contiguous() for name, tensor in read_flow(folder, flow).items()}
    flow.fingerprint = state_fingerprint(state, folder.flow_weights)
    flow.load_state_dict(state, strict=True, assign=True)
    return flow.eval()


def empty_vocoder(folder: ModelFolder) -> Vocoder:
    """Build the vocoder with its parameters on the meta device."""
    section, where = folder.section("hift"), f"{folder.root / SETTINGS}: hift"
    for part in "istft_params", "f0_predictor":
        if isinstance(section.get(part), dict):
            section = section[part] | section
    kinds = typing.get_type_hints(VocoderConfig)
    values = {name: convert(section[name], kinds[name], f"{where}.{name}") for name in kinds if name in section}
    config = VocoderConfig(**values)
    if (config.in_channels, config.sampling_rate, config.frame_samples) != (80, MEL_RATE, MEL_HOP):
        raise UserError(f"{where} must turn each frame of 80 bins into {MEL_HOP} samples at {MEL_RATE} Hz")
    lists = *values.values(), *config.resblock_dilation_sizes, *config.source_resblock_dilation_sizes
    if any(isinstance(sizes, tuple) and len(sizes) > _MAX_VOCODER_LAYERS for sizes in lists):
        raise UserError(f"{where} has a list of more than {_MAX_VOCODER_LAYERS} sizes")
    try:
        with torch.device("meta"):
            return Vocoder(config)
    except (IndexError, ValueError, RuntimeError) as error:
        raise UserError(f"{where} has sizes that do not fit each other ({first_line(error)})") from error


def load_vocoder(folder: ModelFolder, device: torch.device) -> Vocoder:
    """Load the vocoder. As in CosyVoice, the keys may be a training checkpoint's, or torch's older weight norm's."""
    vocoder, path, state = empty_vocoder(folder), folder.root / VOCODER_WEIGHTS, {}
    for name, tensor in read_published(path).items():
        for old, new in _OLD_VOCODER_KEYS.items():
            name = str(name).replace(old, new)
        state[name] = tensor.detach().float().contiguous()
    check_keys(state, vocoder.state_dict(), f"{path} is not the vocoder that its folder describes")
    state_fingerprint(state, path)  # refuses values that are not finite
    vocoder.load_state_dict(state, strict=True, assign=True)
    return vocoder.place(device)


def load_trained(checkpoint: Checkpoint, config: CosyVoice3Config, base: ModelFolder) -> Any:
    """Rebuild the LM or flow that a checkpoint trained, in fp32 and in eval mode. An adapter is not merged."""
    is_flow = config.model.train_module == "flow"
    model: Any = load_flow(base) if is_flow else load_model(base.with_tags(config.data.new_tags))
    source = base.flow_weights if is_flow else base.weights
    check_base(checkpoint, source, model.fingerprint, "Give that model as --model.path.")
    return with_trained_weights(model, checkpoint, config.lora, config.lora.also_train).eval()
