"""What a recipe knows about the run that it is in."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from tunebook.config.engine import EngineChoice
from tunebook.config.sections import RecipeConfig
from tunebook.training.signals import StopRequest

if TYPE_CHECKING:
    import torch

    from tunebook.training.checkpoints import Checkpoint
    from tunebook.training.distributed.topology import Topology

Config_co = TypeVar("Config_co", bound=RecipeConfig, covariant=True)

MEMORY_ADVICE = (
    "Make the rows smaller with --training.token-budget or --training.micro-batch-size, and raise "
    "--training.gradient-accumulation-steps to match; or add --training.recompute or, on an accelerator, "
    "--training.swap-optimizer. A run resumes with any of these. A new run can use --lora.enabled, and rows of "
    "size auto."
)


@dataclass(frozen=True)
class Run(Generic[Config_co]):
    config: Config_co
    """With local paths made absolute."""
    device: "torch.device"
    precision: str
    engine: EngineChoice
    topology: "Topology"
    resume: "Checkpoint | None"
    stop_request: StopRequest
    from_files: tuple[str, ...] = ()
    """Lines that say what the launch files gave."""

    @property
    def output_dir(self) -> Path:
        return Path(self.config.training.output_dir)


class StopRun(Exception):
    """The run has saved itself and ends early, as it was asked to."""
