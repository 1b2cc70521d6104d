"""The state that RecipeTrainer shares with its callbacks, and the base of those that act after a step."""

import math
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerCallback

from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.training.callbacks.metrics import METRICS, StepRecord, read_metrics
from tunebook.training.checkpoints import Progress, list_checkpoints
from tunebook.training.context import Run
from tunebook.training.distributed.state import EngineState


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

    def restore_state(self, args: Any, state: Any) -> None:
        """Put the progress of the resumed checkpoint, if any, into Trainer's `state`. All ranks call this."""
        run, progress = self.run, self.progress
        state.global_step, state.epoch = progress.step, self.sampler.epochs_at(progress.position)
        epochs = run.config.training.epochs or args.max_steps / self.sampler.count_steps(SamplerState(), 1)
        state.max_steps, state.num_train_epochs = args.max_steps, math.ceil(epochs)
        self.report_best(args, state)
        if run.resume:
            state.log_history = run.topology.on_main(lambda: read_metrics(run.output_dir / METRICS, progress.step))
            best = run.topology.on_main(lambda: list_checkpoints(run.output_dir).get(state.best_global_step))
            state.best_model_checkpoint = str(best) if best else None

    def report_best(self, args: Any, state: Any) -> None:
        """Put the best validation so far into Trainer's `state`. Step 0, the base model, does not compete."""
        for step in self.progress.ranking()[:1]:
            cost = (self.progress.costs or self.progress.scores)[step]
            state.best_global_step, state.best_metric = step, -cost if args.greater_is_better else cost


class LoopCallback(TrainerCallback):
    """A built-in callback, which has the trainer and its loop's state."""

    def __init__(self, trainer: Any, loop: LoopState) -> None:
        self.trainer, self.loop = trainer, loop
        self.run, self.progress, self.topology = loop.run, loop.progress, loop.run.topology


class ActionCallback(LoopCallback):
    """Does what a flag of `TrainerControl` asks for. It runs after the callbacks that may set the flag, and clears it,
    so Trainer does not do the same job in its own way."""

    def act(self) -> None:
        """Read the flags of `trainer.control`, and do the job if it is due."""
        raise NotImplementedError

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        self.trainer.control = control  # a callback may return a new object, here or in an event that `act` fires
        self.act()
        return self.trainer.control

    on_epoch_end = on_step_end
