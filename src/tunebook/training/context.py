"""What a recipe knows about the run that it is in, and the request to stop it."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tunebook.config.engine import EngineChoice
from tunebook.config.sections import RecipeConfig
from tunebook.utils.console import is_main_process

if TYPE_CHECKING:
    import torch

    from tunebook.data.samples import TrainingData
    from tunebook.training.checkpoints import Checkpoint
    from tunebook.training.distributed.topology import Topology

Config_co = TypeVar("Config_co", bound=RecipeConfig, covariant=True)

MEMORY_ADVICE = (
    "Make the micro-batches smaller with --training.token-budget or --training.micro-batch-size, and raise "
    "--training.gradient-accumulation-steps to match; or add --training.recompute or, on an accelerator, "
    "--training.swap-optimizer. A run resumes with any of these. A new run can use --lora.enabled, and a batch "
    "size of auto."
)
_REPEAT_SECONDS = 2
"""A second signal within this time is the launcher passing on the first, not the user again."""


class StopRequest:
    """Records SIGTERM, Ctrl-C, a hang-up or the launcher's death, as a request to stop after the current step."""

    def __init__(self) -> None:
        self._since, self._parent = math.inf, os.getppid()

    @property
    def is_set(self) -> bool:
        # torch starts each rank in a session of its own, so it would train on after its launcher was killed.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        return orphaned or self._since < math.inf

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            if not self.is_set:  # else a launcher's repeat would cut the exit short
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def _receive(self, number: int, _frame: object) -> None:
        if not self.is_set:
            self._since = time.monotonic()
            if is_main_process():
                with contextlib.suppress(OSError):
                    os.write(2, b"Stopping after this step, to save it. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self._since > _REPEAT_SECONDS:
            os._exit(128 + number)  # like any kill, this harms no checkpoint


@dataclass(frozen=True)
class Run(Generic[Config_co]):
    """The settings, device, engine and ranks of a run, as `start_run` resolved them."""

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
    deferred_writes: list[Callable[[], object]] = field(default_factory=list)
    """Writes to the output folder that the first rank makes once RecipeTrainer has accepted the run."""

    @property
    def output_dir(self) -> Path:
        return Path(self.config.training.output_dir)


@dataclass(frozen=True)
class Sketch:
    """What a dry run estimates from."""

    model: Any
    """As the Trainer would get it, but on the meta device."""
    data: "TrainingData"
    """Samples of the right sizes; their values do not matter."""
    assumption: str = ""
    """What stands in for data that a dry run cannot read. The length of the run is then unknown."""
    facts: Sequence[str] = ()
    """Lines of the recipe's own, to print first."""


class StopRun(Exception):
    """The run has saved itself and ends early, as it was asked to."""
