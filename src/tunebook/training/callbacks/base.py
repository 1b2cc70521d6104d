"""The state that RecipeTrainer shares with its callbacks, and the base of those that act after a step."""

from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl

from tunebook.data.sampler import GlobalBatchSampler
from tunebook.training.checkpoints import Progress
from tunebook.training.context import Run
from tunebook.training.distributed.engines import EngineState
from tunebook.training.metrics import StepRecord


@dataclass
class LoopState:
    """Holds what Trainer's own `state` has no place for."""

    run: Run
    sampler: GlobalBatchSampler
    progress: Progress
    identity: dict[str, str]
    """The fingerprints of the starting weights and of the data."""
    record: StepRecord = field(default_factory=StepRecord)
    """The measurements of the current step."""
    interrupted: bool = False
    """Whether a signal has asked any rank to stop."""
    engine_state: EngineState = field(init=False, repr=False)
    """The weights and the optimizer's state. It is set when training begins."""

    def is_finished(self, max_steps: int) -> bool:
        return self.progress.step >= max_steps or self.progress.out_of_patience(self.run.config.validation.patience)

    def report_best(self, args: Any, state: Any) -> None:
        """Put the best validation so far into Trainer's `state`. Step 0, the base model, does not compete."""
        for step in self.progress.ranking()[:1]:
            cost = (self.progress.costs or self.progress.scores)[step]
            state.best_global_step, state.best_metric = step, -cost if args.greater_is_better else cost


class LoopCallback(TrainerCallback):
    def __init__(self, trainer: Trainer, loop: LoopState) -> None:
        self.trainer, self.loop = trainer, loop
        self.run, self.progress, self.topology = loop.run, loop.progress, loop.run.topology


class ActionCallback(LoopCallback):
    """Does what a flag of `TrainerControl` asks for. It runs after the callbacks that may set the flag, and clears it,
    so Trainer does not do the same job in its own way."""

    def act(self, control: TrainerControl) -> None:
        raise NotImplementedError

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.act(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.act(control)
