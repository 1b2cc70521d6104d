"""Building the vocoder that a model folder describes, with its weights."""

import typing

import torch

from tunebook.audio.features import MEL_HOP, MEL_RATE
from tunebook.config.values import convert
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import SETTINGS, VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import read_published
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder, VocoderConfig
from tunebook.models.cosyvoice3.modeling.weights import check_keys, fingerprint

_MOST_LAYERS = 16
_OLD_NAMES = {
    "generator.": "",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def empty_vocoder(folder: ModelFolder) -> Vocoder:
    """The vocoder with its parameters on the meta device."""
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
    if any(isinstance(sizes, tuple) and len(sizes) > _MOST_LAYERS for sizes in lists):
        raise UserError(f"{where} has a list of more than {_MOST_LAYERS} sizes")
    try:
        with torch.device("meta"):
            return Vocoder(config)
    except (IndexError, ValueError, RuntimeError) as error:
        raise UserError(f"{where} has sizes that do not fit each other ({first_line(error)})") from error


def load_vocoder(folder: ModelFolder, device: torch.device) -> Vocoder:
    """Like CosyVoice, it takes the names of a training checkpoint's generator and of torch's older weight norm."""
    vocoder, path, state = empty_vocoder(folder), folder.root / VOCODER_WEIGHTS, {}
    for name, tensor in read_published(path).items():
        for old, new in _OLD_NAMES.items():
            name = str(name).replace(old, new)
        state[name] = tensor.detach().float().contiguous()
    check_keys(state, vocoder.state_dict(), f"{path} is not the vocoder that its folder describes")
    fingerprint(state, path)  # for its check of the values
    vocoder.load_state_dict(state, strict=True, assign=True)
    return vocoder.place(device)
