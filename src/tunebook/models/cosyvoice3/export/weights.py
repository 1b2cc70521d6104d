"""Writing a trained network in its published forms, and verifying that the files give the trained model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tunebook.config.yaml_io import read_document
from tunebook.data.packing import pack
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import BACKBONE, FLOW_WEIGHTS, LM_WEIGHTS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, flow_sample
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS
from tunebook.models.cosyvoice3.modeling.loading import load_flow, load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import state_fingerprint, to_published
from tunebook.models.cosyvoice3.modeling.tags import fold_tag_rows
from tunebook.training.pretrained import quietly
from tunebook.training.workarounds import outside_zero3
from tunebook.utils.files import write_json

T = TypeVar("T")

FILES = {"llm": LM_WEIGHTS, "flow": FLOW_WEIGHTS}
OUTPUTS = {"llm": "logits", "flow": "velocities"}
TOLERANCE = 1e-3
"""Relative to the norm of the outputs. Merging an adapter in fp32 moves them by far less."""
_PROBE_TOKENS = 24
VLLM = "vllm"
_RENAMED = {"speech_embedding.weight": "model.embed_tokens.weight", "llm_decoder.weight": "lm_head.weight"}
_TEXT_TABLE = "model.embed_tokens.weight"


@dataclass(frozen=True)
class ExpectedNetwork:
    """What a written network must give when it is loaded again."""

    module: str
    outputs: torch.Tensor
    fingerprint: str


@torch.no_grad()
def average_networks(load: Callable[[T], Any], checkpoints: Sequence[T]) -> Any:
    """Average the networks that `load` gives for the checkpoints.

    A running mean holds two networks in memory however many there are, and leaves frozen weights exactly as they were.
    """
    model = load(checkpoints[0])
    mean = model.state_dict()
    for count, checkpoint in enumerate(checkpoints[1:], start=2):
        for name, tensor in load(checkpoint).state_dict().items():
            mean[name].lerp_(tensor, 1 / count)
    return model


def merge_adapter(model: Any) -> Any:
    """Give the network its published weights: merge its adapter, and the rows of its new tags."""
    return fold_tag_rows(model.merge_and_unload() if hasattr(model, "peft_config") else model)


def write_network(model: Any, module: str, folder: Path) -> ExpectedNetwork:
    """Write the LM or the flow in its published form. An adapter is merged, in place, after the probe has run."""
    outputs = probe(model, module)
    state = merge_adapter(model).state_dict()
    save_weights(state, module, folder)
    return ExpectedNetwork(module, outputs, state_fingerprint(state, folder / FILES[module]))


def save_weights(state: Mapping[str, torch.Tensor], module: str, folder: Path) -> None:
    try:
        torch.save(to_published(state) if module == "llm" else dict(state), folder / FILES[module])
    except RuntimeError as error:
        raise UserError(
            f"cannot write {FILES[module]} in {folder.parent}; is the disk full? ({first_line(error)})"
        ) from error


def load_network(folder: ModelFolder, module: str) -> Any:
    return load_model(folder) if module == "llm" else load_flow(folder)


def verify_network(folder: ModelFolder, expected: ExpectedNetwork) -> str:
    """Load a written network as a user would, and say how close its outputs are to the trained model's."""
    module, name = expected.module, FILES[expected.module]
    model = load_network(folder, module)
    difference = check_close(probe(model, module), expected.outputs, f"the {OUTPUTS[module]} of {name}")
    # The probe reads only some rows of the embedding tables.
    if state_fingerprint(model.state_dict(), folder.root / name) != expected.fingerprint:
        raise UserError(f"{name} does not read back as it was written")
    closeness = f"to {difference:.0e}" if difference else "exactly"
    return f"Reloaded, {name} gives the trained {OUTPUTS[module]} {closeness}."


def check_close(found: torch.Tensor, expected: torch.Tensor, what: str) -> float:
    """Refuse outputs that differ by more than the tolerance. Returns their relative difference."""
    difference = float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))
    if not difference <= TOLERANCE:
        raise UserError(f"{what} differ from the trained model's by {difference:.1e} of their size")
    return difference


def _lm_probe_batch(config: Any) -> dict[str, Any]:
    rng = np.random.RandomState(0)
    text, speech = rng.randint(config.vocab_size, size=8), rng.randint(config.speech_token_size, size=_PROBE_TOKENS)
    return pack([Layout(config.speech_token_size).build(text[:2], text[2:], speech)])


@torch.no_grad()
def probe(model: Any, module: str) -> torch.Tensor:
    """Run the LM or the flow on a short, fixed sample, and return its outputs."""
    config = model.config
    if module == "llm":
        return model.eval()(**_lm_probe_batch(config)).logits
    rng = np.random.RandomState(0)
    mel, noise = rng.normal(size=(2, FRAMES_PER_TOKEN * _PROBE_TOKENS, MEL_BINS))
    tokens, speaker = rng.randint(config.vocab_size, size=_PROBE_TOKENS), rng.normal(size=config.speaker_size)
    sample = flow_sample(tokens, mel, speaker, noise=noise, time=0.5, known_frames=8, conditioned=True, chunked=False)
    return model.eval()(**pack([sample])).velocity


@torch.no_grad()
def write_vllm(folder: ModelFolder) -> None:
    """Write the folder's LM into vllm/, as an ordinary Qwen2 causal LM over the speech vocabulary, in bfloat16.
    Verify that stock transformers gives the logits of these rounded weights."""
    model, target, backbone = load_model(folder), folder.root / VLLM, folder.root / BACKBONE
    config = {"rope_scaling": None} | read_document(backbone / "config.json")
    config = {key: value for key, value in config.items() if key not in ("bos_token_id", "eos_token_id")}
    config |= {"torch_dtype": "bfloat16"} | ({"dtype": "bfloat16"} if "dtype" in config else {})
    config |= {"architectures": ["Qwen2ForCausalLM"], "vocab_size": model.llm_decoder.out_features}
    write_json(target / "config.json", config | {"tie_word_embeddings": False, "use_bias": False})
    generation = read_document(file) if (file := backbone / "generation_config.json").is_file() else {}
    generation.pop("eos_token_id", None)  # a text id, at which vLLM would stop in the middle of speech
    write_json(target / "generation_config.json", generation)

    served = {_RENAMED.get(name, name): tensor for name, tensor in model.state_dict().items() if name != _TEXT_TABLE}
    for tensor in served.values():
        tensor.copy_(tensor.bfloat16())
    try:
        save_file({name: t.bfloat16() for name, t in served.items()}, target / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot write {VLLM}/model.safetensors: {first_line(error)}") from error

    inputs = _lm_probe_batch(model.config)
    expected, is_speech, ids = model.eval()(**inputs).logits, inputs["is_speech"], inputs["input_ids"]
    text = model.embed(ids, is_speech)
    del model, served
    with quietly(), outside_zero3():
        stock = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    # As when it is served: text comes as embeddings from llm.pt, and speech from its own table.
    embedded = torch.where(is_speech[..., None], stock.get_input_embeddings()(ids * is_speech), text)
    check_close(stock(inputs_embeds=embedded).logits[0, inputs["target_index"]], expected, f"the logits of {VLLM}/")
