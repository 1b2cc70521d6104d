"""Tokens a second of the DeepSeek-V3 recipe's model, beside stock transformers with each kind of experts.

python benchmarks/text_corpus.py CORPUS
python benchmarks/moe_step.py CORPUS

All start from the same weights and take the same full samples of real text, so that none has padding to skip. A step is
a forward and backward pass, clipping and fused AdamW, in fp32. They take turns in one process, and their losses must
agree. With --torchtitan, that package's debug model takes turns too; it has its own weights and router.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from tunebook.config.sections import TrainingConfig
from tunebook.data.packing import pack
from tunebook.device.converters import convert
from tunebook.device.memory import keep_freed_memory
from tunebook.device.runtime import set_up_device
from tunebook.models.deepseek_v3.config import FLAVOURS
from tunebook.models.deepseek_v3.model import new_model
from tunebook.models.deepseek_v3.parallelize import choose_converters, converters_for
from tunebook.text.tokenizers import open_tokenizer

WORDS = 2048
BASELINE, TITAN = "stock, eager experts", "torchtitan"
Loss = Callable[[torch.Tensor], torch.Tensor]


def ours(config: Any, device: torch.device) -> tuple[Any, Loss]:
    model = new_model(config, seed=0)
    convert(model, choose_converters(["auto"], device, config, "fp32"), family=converters_for(device))

    def loss(batch: torch.Tensor) -> torch.Tensor:
        row = pack([{"input_ids": ids[:-1], "labels": ids[1:]} for ids in batch.cpu().numpy()])
        return model(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in row.items()}).loss

    return model, loss


def stock(config: Any, experts: str) -> tuple[Any, Loss]:
    weights, config = new_model(config, seed=0).state_dict(), copy.deepcopy(config)
    config._attn_implementation, config._experts_implementation = "sdpa", experts
    model = DeepseekV3ForCausalLM(config)
    model.load_state_dict(weights)
    return model, lambda batch: cross_entropy(model(batch[:, :-1], use_cache=False).logits, batch)


def torchtitan(length: int) -> tuple[Any, Loss]:
    """Build torchtitan's model, which as shipped cannot run on a CPU. It gets its own fp32 loop over the experts, which
    leaves its Triton kernel unused; torch's plain attention, as the fused one takes one head size; and a histogram that
    accepts integers."""
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()
    histc = torch.histc
    torch.histc = lambda values, **options: histc(values.float(), **options).to(values.dtype)

    from torch.nn.attention import SDPBackend
    from torchtitan.models.attention import ScaledDotProductAttentionWrapper
    from torchtitan.models.deepseek_v3 import DeepSeekV3Model, deepseekv3_args

    ScaledDotProductAttentionWrapper.sdpa_backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    arguments = deepseekv3_args["debugmodel"]
    arguments.max_seq_len, arguments.moe_args.use_grouped_mm = length, False
    model = DeepSeekV3Model(arguments)
    with torch.no_grad():
        model.init_weights()
    return model, lambda batch: cross_entropy(model(batch[:, :-1]), batch)


def cross_entropy(logits: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def measure(systems: dict[str, tuple[Any, Loss]], batches: torch.Tensor) -> None:
    device, seconds, losses = batches.device, {name: [] for name in systems}, {name: [] for name in systems}
    optimizers = {
        name: torch.optim.AdamW(m.to(device).parameters(), 1e-4, fused=True) for name, (m, _) in systems.items()
    }
    for batch in batches:
        for name, (model, loss_of) in systems.items():
            start = time.perf_counter()
            (loss := loss_of(batch)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizers[name].step()
            optimizers[name].zero_grad()
            losses[name].append(loss.item())
            torch.get_device_module(device).synchronize()
            seconds[name].append(time.perf_counter() - start)
    for name, (model, _) in systems.items():
        if name != TITAN:
            np.testing.assert_allclose(losses[name], losses[BASELINE], rtol=1e-3, err_msg=name)
        rate = batches[0, :, 1:].numel() / statistics.median(seconds[name][1:])  # the first step warms up
        ratios = [theirs / own for theirs, own in zip(seconds[BASELINE][1:], seconds[name][1:], strict=True)]
        size, spread = sum(p.numel() for p in model.parameters()), f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {size:,} | {rate:,.0f} | {statistics.median(ratios):.2f} ({spread}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of .txt files")
    parser.add_argument("--flavours", nargs="+", default=["small", "small:64", "debugmodel"], help="NAME[:EXPERTS]")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--torchtitan", action="store_true", help="needs torchtitan 0.2.0 and torchdata")
    options = parser.parse_args()
    device = set_up_device(TrainingConfig())
    keep_freed_memory()  # for the baselines too
    texts = [path.read_text() for path in sorted(options.corpus.rglob("*.txt"))[:200]]
    tokenizer = open_tokenizer(f"bpe:{WORDS}", texts)
    shape = options.steps + 1, options.batch_size, options.length + 1
    ids = itertools.chain.from_iterable(map(tokenizer.encode, texts))
    batches = torch.tensor(list(itertools.islice(ids, np.prod(shape))), device=device).view(shape)
    for flavour in options.flavours:
        name, _, experts = flavour.partition(":")
        sizes = copy.deepcopy(FLAVOURS[f"builtin:{name}"]) | {"vocab_size": WORDS, "num_mtp_layers": 0}
        sizes |= {"n_routed_experts": int(experts)} if experts else {}
        config = DeepseekV3Config(**sizes)
        systems = {BASELINE: stock(config, "eager"), "stock, grouped_mm experts": stock(config, "grouped_mm")}
        systems["this recipe"] = ours(config, device)
        if options.torchtitan and flavour == "debugmodel":
            systems[TITAN] = torchtitan(options.length)
        print(f"\n| {flavour} on {device.type} | Parameters | Tokens/s | Over eager |\n|---|---|---|---|")
        measure(systems, batches)


if __name__ == "__main__":
    main()
