"""The recipe's quick look at its inputs, before anything is prepared or loaded."""

from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.config.launcher import Ranks
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import DeepseekRecipeConfig
from tunebook.models.text_lm.data import check_named_tokenizer, check_sources
from tunebook.models.text_lm.source import Source
from tunebook.training.preflight import check_base_is_safe
from tunebook.utils.console import warn
from tunebook.utils.hub import check_model_name

if TYPE_CHECKING:
    from tunebook.training.context import Run
    from tunebook.training.memory.auto_batch import Sketch


def check_inputs(config: DeepseekRecipeConfig) -> None:
    check_sources(config.data)
    check_model_name(config.model.path)
    check_base_is_safe(config.model.path, config.training.output_dir)

    import psutil

    from tunebook.device.runtime import best_device, resolve_precision
    from tunebook.models.deepseek_v3.converters import choose_converters
    from tunebook.models.deepseek_v3.dry_run import host_bytes, unweighted
    from tunebook.models.deepseek_v3.loading import stored_mtp_layers
    from tunebook.models.deepseek_v3.parallelize import check_degrees
    from tunebook.models.deepseek_v3.source import open_source
    from tunebook.training.lora import check_targets

    source, device = open_source(config), best_device(config.training.device)
    check_degrees(source.config, config.parallelism)
    check_named_tokenizer(config.data, source)
    precision = resolve_precision(config.training.precision, device)
    choose_converters(config.model.converters, device, source.config, precision)
    depth = config.training.num_mtp_modules
    _tell_of_architecture(source, depth)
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
    built, saved = host_bytes(model, config)
    ranks, memory = Ranks.from_environment().local_size, psutil.virtual_memory().total
    if max(ranks * built, saved) > memory and not config.dry_run:
        need = f"a checkpoint passes through the first rank's host whole, at {saved / 1e9:,.1f} GB"
        if ranks * built >= saved:
            need = f"{ranks} rank(s) here would each build {built / 1e9:,.1f} GB of weights on the host"
        raise UserError(f"{need}, and this machine has {memory / 1e9:,.1f}. --dry-run plans a run of any size.")


def sketch_run(run: "Run") -> "Sketch":
    """Here, so that naming it imports no torch ahead of the checks."""
    from tunebook.models.deepseek_v3 import dry_run

    return dry_run.sketch_run(run)


def _tell_of_architecture(source: Source, depth: int) -> None:
    """What the model's config would lead one to expect in vain."""
    sizes, file = source.config, Path(source.name).expanduser()
    if sizes.num_experts_per_tok == 1 and sizes.norm_topk_prob:
        cause = "norm_topk_prob makes the weight of a token's only expert a constant, so the routers cannot learn"
        if source.kind == "new":
            raise UserError(f"{source.name}: {cause}. Set it to false, or raise num_experts_per_tok.")
        warn(f"{source.name}: {cause}")
    if file.is_file() and (written := read_document(file).get("num_nextn_predict_layers", depth)) != depth:
        warn(f"{file} has {written} multi-token layer(s), but --training.num-mtp-modules decides, and is {depth}")
