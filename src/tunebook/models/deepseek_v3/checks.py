"""The recipe's quick look at its inputs, before anything is prepared or loaded."""

from pathlib import Path

from tunebook.console import warn
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config_registry import DeepseekRecipeConfig
from tunebook.training.text_data import check_named_tokenizer, check_sources


def check_inputs(config: DeepseekRecipeConfig) -> None:
    check_sources(config.data)
    output, start = (Path(name).expanduser().resolve() for name in (config.training.output_dir, config.model.path))
    if start == output or start.is_relative_to(output / "export"):
        raise UserError(f"a run in {output} would overwrite the model that it starts from: use another output folder")

    import psutil

    from tunebook.device.runtime import best_device, resolve_precision
    from tunebook.models.deepseek_v3.converters import choose_converters
    from tunebook.models.deepseek_v3.loading import stored_mtp_layers
    from tunebook.models.deepseek_v3.parallelize import check_degrees
    from tunebook.models.deepseek_v3.sketch import unweighted
    from tunebook.models.deepseek_v3.source import open_source
    from tunebook.training.lora import check_targets

    source, device = open_source(config), best_device(config.training.device)
    check_degrees(source.config, config.parallelism)
    check_named_tokenizer(config.data, source)
    precision = resolve_precision(config.training.precision, device)
    choose_converters(config.model.converters, device, source.config, precision)
    depth = config.training.num_mtp_modules
    new_layers = source.kind != "new" and depth and depth > stored_mtp_layers(source.name)
    if config.lora.enabled and source.kind == "new" and not config.dry_run:
        raise UserError("--lora.enabled would freeze random weights: give a trained model as --model.path")
    if config.lora.enabled and new_layers:
        raise UserError(f"--lora.enabled would freeze random weights: {source.name} lacks {depth} multi-token layer(s)")
    if new_layers:
        warn(f"{source.name} holds fewer than {depth} multi-token layer(s), so the others start from new values")

    model = unweighted(source)
    check_targets(model, config.lora)
    if config.lora.enabled and "lm_head" in config.lora.target_modules and source.config.tie_word_embeddings:
        raise UserError("--lora.target-modules: lm_head is also the embedding, so its adapter could not be merged")
    # A checkpoint passes through the first rank whole. Under LoRA it is small, and a rank's own part counts.
    experts = sum(p.numel() for block in model.moe_blocks().values() for p in block.experts.parameters())
    absent = experts - experts // config.parallelism.expert_degree if config.lora.enabled else 0
    size, memory = 4 * (model.num_parameters() - absent), psutil.virtual_memory().total
    if size > memory and not config.dry_run:
        raise UserError(
            f"a rank must hold {size / 1e9:,.0f} GB of weights on its host, and this machine has {memory / 1e9:,.0f}. "
            "--dry-run plans a run of any size."
        )
