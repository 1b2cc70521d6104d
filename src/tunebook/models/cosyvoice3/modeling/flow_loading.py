"""Building the flow that a model folder describes, with its weights or with new ones."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights

from tunebook.config.values import convert
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, LM_WEIGHTS, SETTINGS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, Flow
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS, POSITION_GROUPS, FlowConfig
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import read_published
from tunebook.models.cosyvoice3.modeling.weights import check_keys, fingerprint
from tunebook.utils.files import atomic

_NETWORK = "decoder.estimator."
_SOLVER = "decoder.cfm_params.content."
_TYPICAL_LOG_MEL = -5.0


def flow_config(folder: ModelFolder, dropout: float = 0.0) -> FlowConfig:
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
    """The flow with its parameters on the meta device."""
    config = flow_config(folder, dropout)
    with init_empty_weights(include_buffers=False):
        return Flow(config)


def read_flow(folder: ModelFolder, like: Flow, shapes_only: bool = False) -> Mapping[str, torch.Tensor]:
    """The folder's flow.pt, if it has exactly the keys and shapes of `like`."""
    path = folder.flow_weights
    if not path.is_file():
        raise UserError(f"{folder.root} lacks {FLOW_WEIGHTS}")
    state = read_published(path, shapes_only)
    check_keys(state, like.state_dict(), f"{path} is not the flow that its folder describes")
    return state


def load_flow(folder: ModelFolder, dropout: float = 0.0) -> Flow:
    """The flow in fp32 and in eval mode. Its `fingerprint` attribute identifies the weights that it was loaded with."""
    flow = empty_flow(folder, dropout)
    state = {name: tensor.detach().float().contiguous() for name, tensor in read_flow(folder, flow).items()}
    flow.fingerprint = fingerprint(state, folder.flow_weights)
    flow.load_state_dict(state, strict=True, assign=True)
    return flow.eval()


def write_random_flow(root: Path, seed: int = 0) -> None:
    """A flow.pt of the sizes that the folder describes, to train from scratch.

    Each block starts near the identity and the output near a typical mel. Near, since gates of exactly zero would
    leave adapters with no gradient."""
    rng = np.random.RandomState(seed)  # numpy promises that this stream never changes
    state = empty_flow(ModelFolder(root, root / LM_WEIGHTS)).state_dict()
    for name, like in sorted(state.items()):
        if not like.is_meta:
            continue
        if name.endswith("bias"):
            values = np.full(like.shape, _TYPICAL_LOG_MEL if "proj_out" in name else 0.0)
            if "attn_norm" in name:
                values.reshape(2, 3, -1)[:, 2] = 0.1  # the gates
        elif name == "input_embedding.weight":
            values = rng.normal(0, 0.5, like.shape)
        else:
            gain = 0.1 if "norm" in name or "proj_out" in name else 1
            values = rng.normal(0, gain / math.sqrt(like[0].numel()), like.shape)
            if "input_embed.proj" in name:
                values[:, : 2 * MEL_BINS] /= 3  # log-mel values are several times larger than the other inputs
        state[name] = torch.from_numpy(values.astype(np.float32))
    with atomic(root / FLOW_WEIGHTS) as temporary, temporary.open("wb") as file:
        torch.save(dict(state), file)
