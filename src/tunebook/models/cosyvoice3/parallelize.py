"""This model's choices for the device and the ranks: fused operators, and the degrees that it cannot take."""

from typing import Any

from tunebook.config.sections import ParallelismConfig
from tunebook.console import say
from tunebook.device import converters
from tunebook.errors import UserError
from tunebook.training.run import Run


def check_degrees(sizes: Any, config: ParallelismConfig) -> None:
    """Both kinds of parallelism give each rank whole attention heads."""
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


def adapt_model(model: Any, run: Run) -> Any:
    """Swap in the device's fused operators. Adapters and the engine come after this."""
    if names := converters.choose_converters(run.config.model.converters, run.device, model.config):
        converters.convert(model, names)
        say(f"Converters: {', '.join(names)}")
    return model
