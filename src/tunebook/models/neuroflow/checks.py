"""The recipe's checks and its dry run. They import torch late, as the device is set up after train.py names them."""

from pathlib import Path
from typing import Any

from tunebook.device.runtime import best_device
from tunebook.errors import UserError
from tunebook.models.neuroflow.config import FINAL, NeuroFlowRecipeConfig
from tunebook.models.text_lm.data import check_named_tokenizer, check_sources, dummy_data
from tunebook.training.context import Run, Sketch
from tunebook.training.setup import check_base_is_safe
from tunebook.utils.console import log_info, warn
from tunebook.utils.hub import check_model_name


def check_inputs(config: NeuroFlowRecipeConfig) -> None:
    """Check the corpus's paths and the model, before anything is downloaded, prepared or loaded."""
    check_sources(config.data)
    check_model_name(config.model.path)
    output = Path(config.training.output_dir).expanduser().resolve()
    check_base_is_safe(config.model.path, output, FINAL)
    if (output / FINAL).exists() and not _holds_our_model(output):
        raise UserError(f"{output} holds a {FINAL} that this run would replace: move it, or use another output folder")

    import psutil

    from tunebook.models.neuroflow.loading import choose_converters, empty_model, missing_tensors, open_source
    from tunebook.training.causal_lm import check_family

    source = open_source(config.model)
    check_family(source.config)
    check_named_tokenizer(config.data, source)
    choose_converters(config.model.converters, best_device(config.training.device), source.config)
    model = empty_model(source)
    if (size := 4 * model.num_parameters()) > (memory := psutil.virtual_memory().total):
        raise UserError(f"the model's weights alone take {size / 1e9:,.0f} GB, and this machine has {memory / 1e9:.0f}")
    if config.training.recompute and not model.supports_gradient_checkpointing:
        raise UserError(f"--training.recompute: a {source.config.model_type} model cannot recompute its layers")
    missing = missing_tensors(source)
    if config.lora.enabled:
        if source.kind == "new" or missing:
            raise UserError("--lora.enabled would freeze random weights: give a trained model as --model.path")
        _check_lora(model, config)
    if config.model.memory_slots and config.model.memory_slots != source.config.memory_slots:
        log_info(f"The model keeps the {source.config.memory_slots} memory slots of {source.name}")
    if missing:
        warn(f"NeuroFlow did not save {', '.join(missing)} in {source.name}, so those start from new values")


def sketch_run(run: Run[NeuroFlowRecipeConfig]) -> Sketch:
    """Build the model without weights and the data without tokens, from which a dry run estimates."""
    from tunebook.models.neuroflow.loading import adapt_model, empty_model, open_source
    from tunebook.training.lora import add_lora

    source = open_source(run.config.model)
    data, vocab_size, assumption = dummy_data(run, source)
    return Sketch(add_lora(adapt_model(empty_model(source, vocab_size), run), run.config.lora), data, assumption)


def _holds_our_model(output: Path) -> bool:
    from tunebook.models.neuroflow.nfv1 import read_nfv1

    try:
        return (output / "run.json").is_file() and read_nfv1(output / FINAL, verify=False)[1] is not None
    except UserError:
        return False


def _check_lora(model: Any, config: NeuroFlowRecipeConfig) -> None:
    from tunebook.training.lora import add_lora

    head = model.get_output_embeddings()
    name = next((name.rpartition(".")[2] for name, module in model.named_modules() if module is head), None)
    if name in config.lora.target_modules and head.weight is model.get_input_embeddings().weight:
        raise UserError(f"--lora.target-modules: {name} is also the embedding, so its adapter could not be merged")
    add_lora(model, config.lora)
