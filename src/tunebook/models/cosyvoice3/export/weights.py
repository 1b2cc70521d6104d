"""Writing a trained network in its published form, and proving that the file gives the trained model's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.data.packing import pack
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, LM_WEIGHTS
from tunebook.models.cosyvoice3.export.sources import ExportSource
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, flow_sample
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model, load_trained
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import state_fingerprint, to_published

FILES = {"llm": LM_WEIGHTS, "flow": FLOW_WEIGHTS}
OUTPUTS = {"llm": "logits", "flow": "velocities"}
TOLERANCE = 1e-3
"""Of the outputs' norm. Merging an adapter in fp32 moves them by far less."""
_PROBE_TOKENS = 24


@dataclass(frozen=True)
class Expected:
    """What the written network must give back."""

    module: str
    outputs: torch.Tensor
    fingerprint: str


def write_network(part: ExportSource, model: Any, folder: Path) -> Expected:
    """`model` holds the first of the part's checkpoints, unmerged. It is used up."""
    outputs = probe(model, part.module)
    model = _merged(model, part)
    if len(part.checkpoints) > 1:
        # No unmerged model is the mean, so each merge is checked by itself.
        compare(probe(model, part.module), outputs, f"the merged {OUTPUTS[part.module]} of step {part.steps[0]}")
        for count in range(2, len(part.checkpoints) + 1):
            _add_to_mean(model.state_dict(), part, count)
        outputs = probe(model, part.module)
    state = model.state_dict()
    save_weights(to_published(state) if part.module == "llm" else dict(state), folder / FILES[part.module])
    return Expected(part.module, outputs, state_fingerprint(state, part.run))


def check_network(folder: ModelFolder, expected: Expected) -> float:
    """Load it as a user would. Returns how far its outputs are from the trained model's."""
    model: Any = load_model(folder) if expected.module == "llm" else load_flow(folder)
    name = FILES[expected.module]
    difference = compare(probe(model, expected.module), expected.outputs, f"the {OUTPUTS[expected.module]} of {name}")
    # The probe reads only some rows of the tables.
    if state_fingerprint(model.state_dict(), folder.root / name) != expected.fingerprint:
        raise UserError(f"{name} does not read back as it was written")
    return difference


def compare(found: torch.Tensor, expected: torch.Tensor, what: str) -> float:
    difference = float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))
    if not difference <= TOLERANCE:
        raise UserError(f"{what} differ from the trained model's by {difference:.1e} of their size")
    return difference


def lm_probe(config: Any) -> dict[str, Any]:
    """A short fixed sample as one packed row."""
    rng = np.random.RandomState(0)
    text, speech = rng.randint(config.vocab_size, size=8), rng.randint(config.speech_token_size, size=_PROBE_TOKENS)
    return pack([Layout(config.speech_token_size).build(text[:2], text[2:], speech)])


@torch.no_grad()
def probe(model: Any, module: str) -> torch.Tensor:
    config = model.config
    if module == "llm":
        return model.eval()(**lm_probe(config)).logits
    rng = np.random.RandomState(0)
    mel, noise = rng.normal(size=(2, FRAMES_PER_TOKEN * _PROBE_TOKENS, MEL_BINS))
    tokens, speaker = rng.randint(config.vocab_size, size=_PROBE_TOKENS), rng.normal(size=config.speaker_size)
    sample = flow_sample(tokens, mel, speaker, noise=noise, time=0.5, known_frames=8, conditioned=True, chunked=False)
    return model.eval()(**pack([sample])).velocity


def save_weights(state: Mapping[str, torch.Tensor], path: Path) -> None:
    try:
        torch.save(state, path)
    except RuntimeError as error:
        raise UserError(
            f"cannot write {path.name} in {path.parents[1]}; is the disk full? ({first_line(error)})"
        ) from error


def _merged(model: Any, part: ExportSource) -> Any:
    return model.merge_and_unload() if part.config.lora.enabled else model


def _add_to_mean(mean: Mapping[str, torch.Tensor], part: ExportSource, count: int) -> None:
    """Merged weights, as the mean of the factors' products is not the product of their means. A running mean keeps
    two models in memory however many there are, and leaves frozen weights exactly as they were."""
    checkpoint = part.checkpoints[count - 1]
    model = load_trained(checkpoint, part.config, part.base)
    unmerged, model = probe(model, part.module), _merged(model, part)
    compare(probe(model, part.module), unmerged, f"the merged {OUTPUTS[part.module]} of {checkpoint.path}")
    for name, tensor in model.state_dict().items():
        mean[name].lerp_(tensor, 1 / count)
