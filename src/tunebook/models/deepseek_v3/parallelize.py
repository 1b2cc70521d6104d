"""This model's choices for the device and the ranks: fused operators, split experts, and impossible degrees."""

import functools
from typing import Any

from tunebook.config.sections import ParallelismConfig
from tunebook.device.memory import keep_freed_memory
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import DeepseekRecipeConfig
from tunebook.models.deepseek_v3.converters import convert_model
from tunebook.models.deepseek_v3.experts import run_held
from tunebook.training.context import Run
from tunebook.training.distributed.expert_parallel import distribute_experts


def check_degrees(sizes: Any, config: ParallelismConfig) -> None:
    for kind, degree, count, what in (
        ("context", config.context_parallel_degree, sizes.num_attention_heads, "attention heads"),
        ("expert", config.expert_degree, sizes.n_routed_experts, "routed experts"),
    ):
        if count % degree:
            possible = ", ".join(str(n) for n in range(1, count + 1) if not count % n)
            raise UserError(
                f"--parallelism.{kind}-parallel-degree {degree} must divide the model's {count} {what}: "
                f"it can be {possible}"
            )


def adapt_model(model: Any, run: Run[DeepseekRecipeConfig]) -> Any:
    """Apply the converters, and split the experts among the ranks. Adapters and the engine come after this."""
    model.mtp_loss_weight = run.config.training.mtp_loss_weight
    convert_model(model, run)
    if run.topology.expert_degree > 1:
        for block in model.moe_blocks().values():
            distribute_experts(block.experts, functools.partial(run_held, block.experts), run.topology)
    if run.device.type == "cpu":
        keep_freed_memory()
    return model
