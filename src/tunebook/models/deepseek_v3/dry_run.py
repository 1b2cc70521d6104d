"""The model without weights and the corpus without tokens, from which a dry run estimates memory and time."""

import copy
from typing import Any

from tunebook.models.deepseek_v3.data import looking_ahead
from tunebook.models.deepseek_v3.model import empty_model
from tunebook.models.deepseek_v3.parallelize import adapt_model
from tunebook.models.deepseek_v3.source import open_source
from tunebook.models.text_lm.data import dummy_data, full_samples
from tunebook.models.text_lm.source import Source
from tunebook.text.config import DEMO
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import held_experts
from tunebook.training.lora import add_lora
from tunebook.training.memory.auto_batch import Sketch


def unweighted(source: Source, words: int = 1, held: range | None = None) -> Any:
    """On the meta device. `words` stands for the tokenizer's size."""
    config = copy.deepcopy(source.config)
    config.vocab_size = source.rows or words
    return empty_model(config, held)


def host_bytes(model: Any, config: Any) -> tuple[int, int]:
    """What a rank builds of this whole model before any engine shards it, and what the first gathers to save it.
    Adapters are too small to count."""
    experts = sum(p.numel() for block in model.moe_blocks().values() for p in block.experts.parameters())
    whole = model.num_parameters()
    return 4 * (whole - experts + experts // config.parallelism.expert_degree), 0 if config.lora.enabled else 4 * whole


def sketch_run(run: Run) -> Sketch:
    config: Any = run.config
    source = open_source(config)
    if config.parallelism.world_size and config.data.path == (DEMO,) and source.rows:  # a few pages fill no cluster
        data, words, assumption = full_samples(config.data), source.rows, "that every sample is full"
    else:
        data, words, assumption = dummy_data(run, source)
    model = unweighted(source, words, held_experts(source.config.n_routed_experts, run.topology))
    facts = _count(model, run.topology.expert_degree)
    built, saved = host_bytes(unweighted(source, words), config)
    facts.append(f"Host memory: each rank first builds {built / 1e9:,.2f} GB of weights there")
    if saved:
        facts[-1] += f", and the first needs {saved / 1e9:,.2f} GB to write a checkpoint"
    model = add_lora(adapt_model(model, run), config.lora)
    return Sketch(model, looking_ahead(data, source.config.num_mtp_layers), assumption, facts)


def _count(model: Any, degree: int) -> list[str]:
    def size(module: Any, experts: int) -> int:
        """With so many experts in each layer."""
        return sum(experts * p[0].numel() if p.ndim == 3 else p.numel() for p in module.parameters())

    every, chosen = model.config.n_routed_experts, model.config.num_experts_per_tok
    whole, active = (size(model, count) - size(model.mtp, count) for count in (every, chosen))
    line = f"Parameters: {whole:,}, of which a token uses {active:,}"
    if model.mtp:
        line += f"; and {size(model.mtp, every):,} for multi-token prediction"
    held = f"{every // degree} of each layer's {every} experts"
    return [line, f"Parameters per rank, before any sharding: {size(model, every // degree):,}, with {held}"]
