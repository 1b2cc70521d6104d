"""The recipe's checks and its dry run. They import torch late, as the device is set up after train.py names them."""

from pathlib import Path
from typing import Any

from tunebook.config.launcher import Ranks
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import DeepseekRecipeConfig
from tunebook.models.deepseek_v3.data import with_later_labels
from tunebook.models.text_lm.data import check_named_tokenizer, check_sources, dummy_data, full_samples
from tunebook.models.text_lm.source import TextModelSource
from tunebook.text.config import DEMO
from tunebook.training.context import Run, Sketch
from tunebook.training.setup import check_base_is_safe
from tunebook.utils.console import warn
from tunebook.utils.hub import check_model_name


def check_inputs(config: DeepseekRecipeConfig) -> None:
    """Check the corpus's paths, the model and the host's memory, before anything is prepared or loaded."""
    check_sources(config.data)
    check_model_name(config.model.path)
    check_base_is_safe(config.model.path, config.training.output_dir)

    import psutil

    from tunebook.device.runtime import best_device, resolve_precision
    from tunebook.models.deepseek_v3.loading import SavedModel, meta_model, open_source
    from tunebook.models.deepseek_v3.parallelize import check_degrees, choose_converters
    from tunebook.training.lora import check_targets

    source, device = open_source(config), best_device(config.training.device)
    check_degrees(source.config, config.parallelism)
    check_named_tokenizer(config.data, source)
    precision = resolve_precision(config.training.precision, device)
    choose_converters(config.model.converters, device, source.config, precision)
    depth = config.training.num_mtp_modules
    _check_architecture(source, depth)
    new_layers = source.kind != "new" and depth and depth > SavedModel(source.name).mtp_layers
    if config.lora.enabled and source.kind == "new" and not config.dry_run:
        raise UserError("--lora.enabled would freeze random weights: give a trained model as --model.path")
    if config.lora.enabled and new_layers:
        raise UserError(f"--lora.enabled would freeze random weights: {source.name} lacks {depth} multi-token layer(s)")
    if new_layers:
        warn(f"{source.name} holds fewer than {depth} multi-token layer(s), so the others start from new values")

    model = meta_model(source)
    check_targets(model, config.lora)
    if config.lora.enabled and "lm_head" in config.lora.target_modules and source.config.tie_word_embeddings:
        raise UserError("--lora.target-modules: lm_head is also the embedding, so its adapter could not be merged")
    built, saved = _host_bytes(model, config)
    ranks, memory = Ranks.from_environment().local_size, psutil.virtual_memory().total
    if max(ranks * built, saved) > memory and not config.dry_run:
        cause = f"a checkpoint passes through the first rank's host whole, at {saved / 1e9:,.1f} GB"
        if ranks * built >= saved:
            cause = f"{ranks} rank(s) here would each build {built / 1e9:,.1f} GB of weights on the host"
        raise UserError(f"{cause}, and this machine has {memory / 1e9:,.1f}. --dry-run plans a run of any size.")


def sketch_run(run: Run[DeepseekRecipeConfig]) -> Sketch:
    """Build the model without weights and the data without tokens, from which a dry run estimates."""
    from tunebook.models.deepseek_v3.loading import meta_model, open_source
    from tunebook.models.deepseek_v3.parallelize import adapt_model
    from tunebook.training.distributed.expert_parallel import held_experts
    from tunebook.training.lora import add_lora

    config = run.config
    source = open_source(config)
    # The demo's few pages fill no cluster.
    if config.parallelism.world_size and config.data.path == (DEMO,) and source.vocab_size:
        data, vocab_size, assumption = full_samples(config.data), source.vocab_size, "that every sample is full"
    else:
        data, vocab_size, assumption = dummy_data(run, source)
    model = meta_model(source, vocab_size, held_experts(source.config.n_routed_experts, run.topology))
    facts = _describe_parameters(model, run.topology.expert_degree)
    built, saved = _host_bytes(meta_model(source, vocab_size), config)
    facts.append(f"Host memory: each rank first builds {built / 1e9:,.2f} GB of weights there")
    if saved:
        facts[-1] += f", and the first needs {saved / 1e9:,.2f} GB to write a checkpoint"
    model = add_lora(adapt_model(model, run), config.lora)
    return Sketch(model, with_later_labels(data, source.config.num_mtp_layers), assumption, facts)


def _host_bytes(model: Any, config: DeepseekRecipeConfig) -> tuple[int, int]:
    """Count the bytes that a rank builds of this whole model before any engine shards it, and those that the first
    gathers to save it. Adapters are too small to count."""
    experts = sum(p.numel() for block in model.moe_blocks().values() for p in block.experts.parameters())
    whole = model.num_parameters()
    return 4 * (whole - experts + experts // config.parallelism.expert_degree), 0 if config.lora.enabled else 4 * whole


def _describe_parameters(model: Any, degree: int) -> list[str]:
    def size(module: Any, experts: int) -> int:
        """Count the module's parameters, as if each layer had this many `experts`."""
        return sum(experts * p[0].numel() if p.ndim == 3 else p.numel() for p in module.parameters())

    every, chosen = model.config.n_routed_experts, model.config.num_experts_per_tok
    whole, active = (size(model, count) - size(model.mtp, count) for count in (every, chosen))
    line = f"Parameters: {whole:,}, of which a token uses {active:,}"
    if model.mtp:
        line += f"; and {size(model.mtp, every):,} for multi-token prediction"
    held = f"{every // degree} of each layer's {every} experts"
    return [line, f"Parameters per rank, before any sharding: {size(model, every // degree):,}, with {held}"]


def _check_architecture(source: TextModelSource, depth: int) -> None:
    """Refuse or warn of what the model's config asks for in vain."""
    sizes, file = source.config, Path(source.name).expanduser()
    if sizes.num_experts_per_tok == 1 and sizes.norm_topk_prob:
        cause = "norm_topk_prob makes the weight of a token's only expert a constant, so the routers cannot learn"
        if source.kind == "new":
            raise UserError(f"{source.name}: {cause}. Set it to false, or raise num_experts_per_tok.")
        warn(f"{source.name}: {cause}")
    if file.is_file() and (written := read_document(file).get("num_nextn_predict_layers", depth)) != depth:
        warn(f"{file} has {written} multi-token layer(s), but --training.num-mtp-modules decides, and is {depth}")
