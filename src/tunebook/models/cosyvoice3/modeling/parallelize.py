"""This model's choices for the device and the ranks: fused operators, work to skip, and impossible degrees."""

from typing import Any

import numpy as np

from tunebook.config.sections import ParallelismConfig
from tunebook.data.samples import TrainingData
from tunebook.device import converters, fused
from tunebook.device.compiled_layer import compile_layers
from tunebook.device.memory import keep_freed_memory, move_to_file
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.modeling.tags import add_tag_rows
from tunebook.training.chunked_forward import choose_pass_tokens, joins_micro_batches
from tunebook.training.context import Run
from tunebook.training.subset_embedding import SubsetEmbedding
from tunebook.utils.console import log_info


def check_degrees(sizes: Any, config: ParallelismConfig) -> None:
    """Refuse degrees of parallelism that would not give each rank whole attention heads."""
    query, shared = sizes.num_attention_heads, sizes.num_key_value_heads
    for kind, degree in ("context", config.context_parallel_degree), ("tensor", config.tensor_parallel_degree):
        if query % degree or shared % degree:
            possible = [str(n) for n in range(1, shared + 1) if not query % n and not shared % n]
            raise UserError(
                f"--parallelism.{kind}-parallel-degree {degree} must divide the model's {query} query heads and "
                f"{shared} key/value heads: it can be {' or '.join(possible)}"
            )
    if sizes.intermediate_size % config.tensor_parallel_degree:
        raise UserError(
            f"--parallelism.tensor-parallel-degree {config.tensor_parallel_degree} must divide the model's "
            f"feed-forward size, {sizes.intermediate_size}"
        )


def adapt_model(model: Any, run: Run[CosyVoice3Config], data: TrainingData | None = None) -> Any:
    """Add the rows of new tags, swap in the device's fused operators, and skip work that cannot change the result.
    Adapters and the engine come after this. With `data`, only the text rows that it uses are trained, and `state_dict`
    holds only those."""
    config = run.config
    if run.device.type == "cpu":
        keep_freed_memory()
    model.joins_micro_batches = joins_micro_batches(config.model.pass_tokens, config, run.device)
    if config.model.train_module == "flow":
        model.pass_tokens = choose_pass_tokens(config.model.pass_tokens or 0, config, run.device)
        return model
    if config.data.new_tags:
        add_tag_rows(model, model.folder.with_tags(config.data.new_tags))
    names = converters.choose_converters(config.model.converters, run.device, model.config)
    kernels = converters.choose_kernels(config.model.compile, run.device, names)
    talks_inside_layers = run.engine.name == "zero3" or run.topology.tensor_degree > 1
    if kernels is not fused.EAGER and names == list(converters.PORTABLE) and not talks_inside_layers:
        compile_layers(model)
        log_info("The layers are compiled during the first step")
    elif names:
        converters.convert(model, names, kernels)
        log_info(
            f"Converters: {', '.join(names)}{'' if kernels is fused.EAGER else ', compiled during the first step'}"
        )
    model.dpo, model.grpo = config.dpo, config.grpo
    model.pass_tokens = choose_pass_tokens(config.model.pass_tokens, config, run.device)
    # Under dropout equal inputs do not give equal outputs.
    model.shares_prefixes = config.model.skip_work and not config.lora.dropout
    # Weight decay moves every row.
    trains_used_rows = config.model.skip_work and not config.lora.enabled and not config.optimizer.weight_decay
    if trains_used_rows and data and (ids := _text_ids(data)) is not None:
        model.model.embed_tokens = SubsetEmbedding(model.model.embed_tokens, ids)
    # Other engines broadcast the whole table, and a full checkpoint holds it.
    if config.model.skip_work and config.lora.enabled and (run.device.type, run.engine.name) == ("cpu", "single"):
        move_to_file(model.model.embed_tokens.weight)
    return model


def _text_ids(data: TrainingData) -> np.ndarray | None:
    """Collect the text ids in the data. Return None if a source, such as a user's own, does not list them."""
    sources: list[Any] = list(data.train.values())
    known = all(hasattr(source, "text_ids") for source in sources)
    return np.concatenate([source.text_ids() for source in sources]) if known else None
