"""Speech tokens per second at the published 0.5B size, with random weights: batches of 16 against one text at a time
through a stock Qwen2ForCausalLM with its text head and a cache, as CosyVoice decodes.

python -m benchmarks.decode
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.train_step_work import Sizes, describe_model
from tunebook.device.runtime import best_device
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.decoding import Request, Sampling, decode
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM
from tunebook.models.cosyvoice3.modeling.loading import empty_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout

TARGET = 6
INSTRUCTION_TOKENS = 7


def random_models(folder: ModelFolder, device: torch.device) -> tuple[CosyVoice3LM, Qwen2ForCausalLM]:
    """Build our model and the stock class, on the same random tensors."""
    ours = empty_model(folder)
    state = {
        name: torch.empty(like.shape).uniform_(-0.035, 0.035).add_(name.endswith("norm.weight")).to(device)
        for name, like in ours.state_dict().items()
    }
    ours.load_state_dict(state, assign=True)
    backbone = {name: tensor for name, tensor in state.items() if name.startswith("model.")}
    backbone["lm_head.weight"] = state["model.embed_tokens.weight"]
    config = Qwen2Config.from_pretrained(folder.root / BACKBONE)
    stock = Qwen2ForCausalLM.from_pretrained(None, config=config, state_dict=backbone, dtype=torch.float32)
    return ours.to(device).eval(), stock.to(device).eval()


def make_requests(count: int, tokens: int, prompt_tokens: int, layout: Layout) -> list[Request]:
    """Make sentences of `tokens` speech tokens on average, a quarter more or less, with a text token to every six.
    Random weights do not know when to stop, so each length is fixed."""
    rng, requests = np.random.default_rng(0), []
    instruction = rng.integers(150_000, size=INSTRUCTION_TOKENS + prompt_tokens // 6)
    prompt = rng.integers(layout.start, size=prompt_tokens)
    for index, length in enumerate(np.linspace(0.75 * tokens, 1.25 * tokens, count).round().astype(int).tolist()):
        row = layout.build(instruction, rng.integers(150_000, size=length // 6), prompt)
        requests.append(Request(row["input_ids"], row["is_speech"], length, length, seed=[index]))
    return requests


@torch.inference_mode()
def decode_stock(stock: Qwen2ForCausalLM, ours: CosyVoice3LM, request: Request, sampling: Sampling) -> list[int]:
    """Decode with the stock class. The speech tables and the sampler are ours, so both sides must draw the same
    tokens."""
    rng, cache, tokens = np.random.default_rng(request.seed), None, []
    inputs = ours.embed(
        *(torch.from_numpy(row)[None].to(stock.device) for row in (request.input_ids, request.is_speech))
    )
    for _ in range(request.max_tokens):
        output = stock(inputs_embeds=inputs, cache=cache, use_cache=True, output_hidden_states=True)
        scores = ours.llm_decoder(output.hidden_states[-1][0, -1]).cpu().numpy()
        scores[ours.config.speech_token_size :] = -np.inf
        tokens.append(sampling.draw(scores, tokens, rng))
        cache, inputs = output.cache, ours.speech_embedding.weight[tokens[-1]][None, None]
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=100, help="the mean for a text; 25 are a second of speech")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="of a reference clip; 0 is a trained voice")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = describe_model(Sizes(), Path(scratch) / "model")
        ours, stock = random_models(folder, best_device())
        layout, sampling = Layout(folder.speech_token_size), Sampling()
    requests = make_requests(options.batch_size, options.tokens, options.prompt_tokens, layout)
    warm_up = make_requests(2, 4, 0, layout)
    decode(ours, warm_up, sampling)
    decode_stock(stock, ours, warm_up[0], sampling)

    rounds = []
    for turn in range(options.rounds):
        # One at a time, a text's speed does not depend on the others, so each round takes one of middling length.
        index = (len(requests) // 2 + (turn + 1) // 2 * (-1) ** turn) % len(requests)
        start = time.perf_counter()
        alone = decode_stock(stock, ours, requests[index], sampling)
        middle = time.perf_counter()
        batch = decode(ours, requests, sampling, options.batch_size)
        batched = sum(len(result.tokens) for result in batch) / (time.perf_counter() - middle)
        single = len(alone) / (middle - start)
        rounds.append({"stock": round(single, 1), "batched": round(batched, 1), "ratio": round(batched / single, 1)})
        print(json.dumps(rounds[-1] | {"same_tokens": alone == batch[index].tokens}), flush=True)
    medians = {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}
    print(json.dumps({"medians": medians, "target": TARGET}))


if __name__ == "__main__":
    main()
