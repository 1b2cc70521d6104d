"""The outputs of a tiny model's networks on any device, and what they should be: the reference implementation's if
TUNEBOOK_GOLDEN has them, and otherwise the CPU's for the demo model."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from tunebook.data.packing import pack
from tunebook.device.runtime import dtype_of
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, LM_WEIGHTS, VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.demo import demo_model
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.decoding import Request, decode
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.flow import flow_sample
from tunebook.models.cosyvoice3.modeling.loading import empty_flow, load_flow, load_model, load_vocoder
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import published_name
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder, VocoderConfig

GOLDEN = Path(os.environ.get("TUNEBOOK_GOLDEN") or Path(__file__).resolve().parents[2] / "shared/cosyvoice3")
Outputs = dict[str, Any]


def relative_error(found: Any, wanted: Any) -> float:
    found, wanted = (torch.as_tensor(values).detach().cpu().double() for values in (found, wanted))
    return float((found - wanted).norm() / wanted.norm()) if found.shape == wanted.shape else float("inf")


@dataclass
class Case:
    """The inputs of each stage. A stage is a method that takes a device and a precision."""

    folder: ModelFolder
    lm_samples: list[dict[str, np.ndarray]]
    flow_samples: list[dict[str, np.ndarray]]
    prompts: list[tuple[np.ndarray, ...]]
    """The instruction, text and speech that the LM continues."""
    tokens: list[int]
    voice: Voice
    mel: np.ndarray
    noise: np.ndarray | None = None
    golden: dict[str, Outputs] = field(default_factory=dict)

    def reference(self, stage: Callable[[torch.device, str], Outputs]) -> tuple[str, Outputs]:
        """Give what a stage should compute in fp32, and where that is from."""
        if stage.__name__ in self.golden:
            return "the reference", self.golden[stage.__name__]
        return "the CPU", stage(torch.device("cpu"), "fp32")

    def lm_training(self, device: torch.device, precision: str) -> Outputs:
        loss, norms = _backward(load_model(self.folder), self.lm_samples, device, precision)
        return _training("LM", loss, {published_name(name): norm for name, norm in norms.items()})

    def flow_training(self, device: torch.device, precision: str) -> Outputs:
        return _training("Flow", *_backward(load_flow(self.folder), self.flow_samples, device, precision))

    def decoding(self, device: torch.device, precision: str) -> Outputs:
        return _decoded(self._decode(device, precision))

    def regret(self, device: torch.device, precision: str) -> float:
        """Measure how far, at most, a greedy token's logit in fp32 is below the best one, in standard deviations."""
        lm, size, worst = load_model(self.folder), self.folder.speech_token_size, []
        for (instruction, text, speech), tokens in zip(self.prompts, self._decode(device, precision), strict=True):
            with torch.no_grad():
                logits = lm(**pack([Layout(size).build(instruction, text, np.array([*speech, *tokens]))])).logits
            logits = logits[-len(tokens) - 1 : -1, :size]
            worst += ((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).tolist()
        return max(worst)

    def flow(self, device: torch.device, precision: str) -> Outputs:
        synthesizer = Synthesizer(self.folder, device=device, precision=precision, flow_steps=10)
        return {"Mel": synthesizer.mel(self.tokens, self.voice)}

    def vocoder(self, device: torch.device, precision: str) -> Outputs:
        return {"Wave": self._vocoder(device)(torch.from_numpy(self.mel).to(device))}

    def stream(self, device: torch.device, precision: str) -> Outputs:
        synthesizer, mels = Synthesizer(self.folder, device=device, precision=precision, flow_steps=4), []
        synthesizer.vocoder = self._vocoder(device)
        synthesizer.vocoder.noise = None
        synthesizer.vocoder.register_forward_pre_hook(lambda _, inputs: mels.append(inputs[0]))
        greedy = Sampling(top_k=1, win_size=0, min_ratio=8, max_ratio=8)
        list(synthesizer.stream("The river is low by the old mill.", self.voice, sampling=greedy))
        return {"Streamed mel": mels[-1]}

    def _vocoder(self, device: torch.device) -> Vocoder:
        if not (self.folder.root / VOCODER_WEIGHTS).is_file():
            torch.manual_seed(0)
            return Vocoder(VocoderConfig(base_channels=16, cond_channels=8)).place(device)
        vocoder = load_vocoder(self.folder, device)
        vocoder.noise = torch.from_numpy(self.noise)
        return vocoder

    def _decode(self, device: torch.device, precision: str) -> list[list[int]]:
        size, requests = self.folder.speech_token_size, []
        for instruction, text, speech in self.prompts:
            row = Layout(size).build(instruction, text, speech)
            requests.append(Request(row["input_ids"], row["is_speech"], 2 * len(text), 20 * len(text), [0]))
        decoder = Synthesizer(self.folder, device=device, precision=precision).decoder
        return [found.tokens for found in decode(decoder, requests, Sampling(top_k=1, win_size=0, blocked_ids=(size,)))]


def _backward(
    network: Any, samples: list[dict[str, np.ndarray]], device: torch.device, precision: str
) -> tuple[float, dict[str, float]]:
    """Give the loss and the norm of each gradient. The loss is scaled, as fp16 would lose small gradients."""
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in pack(samples).items()}
    with torch.autocast(device.type, dtype_of(precision), enabled=precision != "fp32"):
        loss = network.to(device)(**batch).loss
    (loss * 256).backward()
    return loss.item(), {name: weight.grad.norm().item() / 256 for name, weight in network.named_parameters()}


def _training(network: str, loss: float, norms: dict[str, float]) -> Outputs:
    return {f"{network} loss": loss, f"{network} gradient norms": [norms[name] for name in sorted(norms)]}


def _decoded(readings: list[Any]) -> Outputs:
    """Make each token a one-hot row, so that any other token is a large error."""
    return {"Greedy tokens": torch.nn.functional.one_hot(torch.tensor(np.concatenate(readings)).long())}


def load_case(scratch: Path) -> Case:
    return _golden_case() if GOLDEN.is_dir() else _demo_case(scratch / "model")


def _golden_case() -> Case:
    folder, files = open_folder(str(GOLDEN / "tiny-model"), "synthesize"), GOLDEN / "golden"
    lm, flow, hift = (load_file(files / f"{name}.safetensors") for name in ("lm", "flow", "hift"))
    lm_norms, flow_norms = (json.loads((files / f"{name}.json").read_text())["grad_norms"] for name in ("lm", "flow"))
    layout = Layout(folder.speech_token_size, folder.mix_ratio)
    parts = "instruct_token", "text_token", "speech_token"
    lm_samples = [
        layout.build(*(lm[name][n, : lm[f"{name}_len"][n]] for name in parts), bool(coin))
        for n, coin in enumerate(lm["mixed.coin"])
    ]
    train = {key.removeprefix("train.").removeprefix("full."): value for key, value in flow.items()}
    flow_samples = [
        flow_sample(
            train["speech_token"][n, :count],
            train["speech_feat"][n, : 2 * count],
            train["embedding"][n],
            noise=train["noise"][n, :, : 2 * count].T,
            time=train["t"].flat[n],
            known_frames=train["prefix_len"][n],
            conditioned=train["cfg_draw"][n] > empty_flow(folder).config.unconditional_rate,
            chunked=False,
        )
        for n, count in enumerate(train["speech_token_len"])
    ]
    texts = [f"greedy.{name}" for name in ("zero_shot", "instruct", "max_len", "early_stop")]
    prompts = [tuple(lm[f"{text}.{part}"] for part in ("prompt_text", "text", "prompt_speech")) for text in texts]
    voice = _voice(*(flow[f"infer.{name}"] for name in ("embedding", "prompt_tokens", "prompt_mel")))
    golden = {
        "lm_training": _training("LM", lm["mixed.loss_lsm0_per_token"].item(), lm_norms),
        "flow_training": _training("Flow", train["loss"].item(), flow_norms["full"]),
        "decoding": _decoded([lm[f"{text}.tokens"] for text in texts]),
        "flow": {"Mel": flow["infer.mel_full"]},
        "vocoder": {"Wave": hift["wave"]},
    }
    tokens = flow["infer.tokens"].ravel().tolist()
    return Case(folder, lm_samples, flow_samples, prompts, tokens, voice, hift["mel"], hift["noise_table"], golden)


def _demo_case(root: Path) -> Case:
    """Enlarge the demo's weights. As they are drawn, its blocks have too little effect for a fault to show."""
    shutil.copytree(demo_model(), root)
    for name, gain, parts in (LM_WEIGHTS, 6, ("",)), (FLOW_WEIGHTS, 10, ("norm", "proj_out")):
        state = torch.load(root / name)
        small = [key for key, tensor in state.items() if tensor.ndim == 2 and any(part in key for part in parts)]
        torch.save(state | {key: gain * state[key] for key in small}, root / name)
    folder, rng = open_folder(str(root), "synthesize"), np.random.default_rng(0)
    layout = Layout(folder.speech_token_size)

    def ids(*counts: int) -> tuple[np.ndarray, ...]:
        return tuple(rng.integers(500, size=count) for count in counts)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    lm_samples = [layout.build(*ids(7, count // 5, count), count > 100) for count in (30, 170, 61)]
    draws = {"time": 0.4, "known_frames": 10, "conditioned": True, "chunked": False}
    flow_samples = [
        flow_sample(*ids(count), normal(2 * count, 80) - 5, normal(192), noise=normal(2 * count, 80), **draws)
        for count in (20, 70, 33)
    ]
    prompts, voice = [ids(7, 3, 12), ids(9, 2, 0)], _voice(normal(192), *ids(15), normal(30, 80) - 5)
    return Case(folder, lm_samples, flow_samples, prompts, ids(40)[0].tolist(), voice, normal(80, 50) - 5)


def _voice(speaker: np.ndarray, tokens: np.ndarray, mel: np.ndarray) -> Voice:
    voice = Voice(speaker=torch.from_numpy(speaker).flatten())
    return voice.with_clip(tokens.ravel().tolist(), torch.from_numpy(mel).reshape(-1, 80))
