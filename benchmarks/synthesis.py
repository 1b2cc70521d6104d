"""The real-time factor (RTF) of synthesis at the published 0.5B size, with random weights, on any device.

The baseline speaks as CosyVoice does: one sentence at a time, in fp32, through a stock Qwen2ForCausalLM with its text
head, and with 10 steps of the flow. Its flow, vocoder and sampler are ours.

python -m benchmarks.synthesis
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.train_step_work import Sizes, describe_model
from tunebook.config.sections import TrainingConfig
from tunebook.device.runtime import set_up_device
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, synthesis_precision
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.data.store import TOKENS_PER_SECOND
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.decoding import Request, decode
from tunebook.models.cosyvoice3.inference.sampling import Sampling
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN, Flow
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS, FlowConfig
from tunebook.models.cosyvoice3.modeling.loading import empty_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.vocoder import Vocoder, VocoderConfig

LAYOUT, SAMPLING = Layout(6561), Sampling()
INSTRUCTION_TOKENS, SPEECH_PER_TEXT_TOKEN, COSYVOICE_STEPS = 7, 6, 10
PUBLISHED = Sizes(), FlowConfig(), VocoderConfig()
TINY = (
    Sizes(1000, 64, 96, 2, 4, 2),
    FlowConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, head_dim=16, intermediate_size=64),
    VocoderConfig(base_channels=16, cond_channels=8),
)


@dataclass(frozen=True)
class Timing:
    """The seconds that each stage takes for a second of speech."""

    name: str
    lm: float
    flow: float
    vocoder: float

    @property
    def rtf(self) -> float:
        return self.lm + self.flow + self.vocoder


class Networks:
    """Random networks on a device. The stock LM shares the tensors of ours."""

    def __init__(self, folder: ModelFolder, flow: FlowConfig, vocoder: VocoderConfig, device: torch.device) -> None:
        torch.manual_seed(0)
        self.folder, self.device, self.lm = folder, device, empty_model(folder)
        state = {
            name: torch.empty(like.shape, device=device).uniform_(-0.035, 0.035).add_(name.endswith("norm.weight"))
            for name, like in self.lm.state_dict().items()
        }
        self.lm.load_state_dict(state, assign=True)
        self.lm.to(device).eval()
        backbone = {name: tensor for name, tensor in state.items() if name.startswith("model.")}
        backbone["lm_head.weight"] = state["model.embed_tokens.weight"]
        config = Qwen2Config.from_pretrained(folder.root / BACKBONE)
        stock: Any = Qwen2ForCausalLM.from_pretrained(None, config=config, state_dict=backbone, dtype=torch.float32)
        self.stock = stock.to(device).eval()
        self.flow, self.vocoder = Flow(flow).to(device).eval(), Vocoder(vocoder).place(device)

    def synthesizer(self, precision: str, steps: int) -> Synthesizer:
        synthesizer = Synthesizer(self.folder, device=self.device, precision=precision, flow_steps=steps)
        synthesizer.lm, synthesizer.flow, synthesizer.vocoder = self.lm, self.flow, self.vocoder
        return synthesizer

    @torch.inference_mode()
    def decode_stock(self, request: Request) -> list[int]:
        """Decode with the stock class, and wait for each token. In fp32 both sides draw the same tokens."""
        lm, rng, cache, tokens = self.lm, np.random.default_rng(request.seed), None, list[int]()
        inputs = lm.embed(
            *(torch.from_numpy(row)[None].to(self.device) for row in (request.input_ids, request.is_speech))
        )
        for _ in range(request.max_tokens):
            output = self.stock(inputs_embeds=inputs, cache=cache, use_cache=True, output_hidden_states=True)
            scores = lm.llm_decoder(output.hidden_states[-1][:, -1])
            scores[:, LAYOUT.start :] = -torch.inf
            noise = scores.new_tensor(rng.standard_exponential((1, sum(SAMPLING.noise_sizes(scores.shape[1])))))
            recent = torch.tensor([[-1, *tokens[-SAMPLING.win_size :]]], device=self.device)
            tokens.append(int(SAMPLING.draw(scores, recent, noise)))
            cache, inputs = output.cache, lm.speech_embedding.weight[tokens[-1]][None, None]
        return tokens


def make_requests(count: int, seconds: float, voice: Voice) -> list[Request]:
    """Make sentences of `seconds` on average and a quarter more or less, those of middling length first. Random weights
    do not know when to stop, so each length is fixed."""
    rng, requests = np.random.default_rng(0), []
    instruction = rng.integers(1000, size=INSTRUCTION_TOKENS + len(voice.tokens) // SPEECH_PER_TEXT_TOKEN)
    for index, change in enumerate(sorted(np.linspace(-0.25, 0.25, count), key=abs)):
        length = max(1, round((1 + change) * seconds * TOKENS_PER_SECOND))
        row = LAYOUT.build(instruction, rng.integers(1000, size=length // SPEECH_PER_TEXT_TOKEN), voice.tokens)
        requests.append(Request(row["input_ids"], row["is_speech"], length, length, seed=[index]))
    return requests


def time_stages(
    name: str, synthesizer: Synthesizer, voice: Voice, read: Callable[[], list[list[int]]], alone: int | None
) -> Timing:
    """Time `read`, and the rendering of its readings: the first few `alone`, or else all in a batch. Each stage hands
    its result to the host, so no clock stops before the device does."""
    vocoder, spent = synthesizer.vocoder, []

    def timed_vocoder(mel: torch.Tensor) -> torch.Tensor:
        start, wave = time.perf_counter(), vocoder(mel)
        spent.append(time.perf_counter() - start)
        return wave

    synthesizer.vocoder = timed_vocoder
    start, readings, middle = time.perf_counter(), read(), time.perf_counter()
    if alone:
        waves = [synthesizer.render(tokens, voice) for tokens in readings[:alone]]
    else:
        waves = list(synthesizer.render_batch(readings, [voice] * len(readings)))
    rendering, synthesizer.vocoder = time.perf_counter() - middle, vocoder
    decoded, rendered = sum(map(len, readings)) / TOKENS_PER_SECOND, sum(map(len, waves)) / synthesizer.rate
    return Timing(name, (middle - start) / decoded, (rendering - sum(spent)) / rendered, sum(spent) / rendered)


def measure(
    device: torch.device,
    *,
    tiny: bool = False,
    sentences: int = 16,
    seconds: float = 4,
    prompt_seconds: float = 0,
    baseline_sentences: int = 1,
    ways: Sequence[tuple[str, int]] = (("auto", FLOW_STEPS),),
) -> list[Timing]:
    """Time CosyVoice's way, and then ours with each precision and number of steps in `ways`. Each warms up on sentences
    of other lengths. A CPU renders one sentence at a time anyway, so there ours renders only those of the baseline."""
    sizes, flow, vocoder = TINY if tiny else PUBLISHED
    prompt, on_cpu = round(prompt_seconds * TOKENS_PER_SECOND), device.type == "cpu"
    voice = Voice(
        speaker=torch.ones(flow.speaker_size),
        tokens=(7,) * prompt,
        mel=torch.zeros(FRAMES_PER_TOKEN * prompt, MEL_BINS),
    )
    rounds = [make_requests(sentences, seconds, voice)]
    rounds.insert(0, make_requests(1, 0.1, voice) if on_cpu else make_requests(sentences, 0.9 * seconds, voice))

    with tempfile.TemporaryDirectory() as scratch:
        networks = Networks(describe_model(sizes, Path(scratch) / "model"), flow, vocoder, device)

        def baseline(synthesizer: Synthesizer, requests: list[Request]) -> Timing:
            def read() -> list[list[int]]:
                return [networks.decode_stock(request) for request in requests[:baseline_sentences]]

            return time_stages("CosyVoice's way", synthesizer, voice, read, baseline_sentences)

        def ours(name: str, synthesizer: Synthesizer, requests: list[Request]) -> Timing:
            def read() -> list[list[int]]:
                return [result.tokens for result in decode(synthesizer.decoder, requests, SAMPLING, sentences)]

            return time_stages(name, synthesizer, voice, read, baseline_sentences if on_cpu else None)

        synthesizer = networks.synthesizer("fp32", COSYVOICE_STEPS)
        timings = [baseline(synthesizer, requests) for requests in rounds][1:]
        for precision, steps in ways:
            synthesizer = networks.synthesizer(precision, steps)
            name = f"Batch of {sentences}, {synthesis_precision(precision, device)}, {steps} steps"
            timings += [ours(name, synthesizer, requests) for requests in rounds][1:]
    return timings


def table(timings: Sequence[Timing]) -> str:
    """Format the timings in Markdown, each with its speed relative to the first."""
    lines = ["| | LM | Flow | Vocoder | RTF | Speed-up |", "|---|---|---|---|---|---|"]
    for timing in timings:
        figures = " | ".join(f"{value:.3g}" for value in (timing.lm, timing.flow, timing.vocoder, timing.rtf))
        lines.append(f"| {timing.name} | {figures} | {timings[0].rtf / timing.rtf:.1f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "npu", "cuda", "cpu"], default="auto")
    parser.add_argument(
        "--ways", nargs="+", metavar="PRECISION:STEPS", help="by default fp32 and the device's lower one"
    )
    parser.add_argument("--sentences", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=4, help="the mean length of a sentence")
    parser.add_argument("--prompt-seconds", type=float, default=0, help="of a reference clip")
    parser.add_argument("--baseline-sentences", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="tiny networks, to check that the benchmark runs")
    options = vars(parser.parse_args())
    device = set_up_device(TrainingConfig(device=options.pop("device")), "--device")
    lower = "int8" if device.type == "cpu" else "auto"
    ways = [way.split(":") for way in options.pop("ways") or (f"fp32:{COSYVOICE_STEPS}", f"{lower}:{FLOW_STEPS}")]
    print(table(measure(device, ways=[(precision, int(steps)) for precision, steps in ways], **options)))


if __name__ == "__main__":
    main()
