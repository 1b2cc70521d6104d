"""Validating, ranking the steps by the result, and stopping when it no longer improves."""

from typing import Any

from tunebook.errors import UserError
from tunebook.training.callbacks.loop import ActionCallback


class ValidationCallback(ActionCallback):
    """Validates the base model and then each step that is due, and stops a run that is out of patience."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.control = control  # as in on_step_end
        if self.trainer.eval_dataset and not self.progress.step:
            self._validate()  # the base model, to compare with

    def act(self, control: Any) -> None:
        if control.should_evaluate and self.progress.step not in self.progress.scores:
            self._validate()
        control.should_evaluate = False
        control.should_training_stop |= self.loop.is_finished

    def _validate(self) -> None:
        trainer, args, progress = self.trainer, self.trainer.args, self.progress
        metrics = trainer.evaluate()
        progress.scores[progress.step] = metrics.get("eval_loss")
        if (name := f"eval_{args.metric_for_best_model.removeprefix('eval_')}") != "eval_loss":
            if name not in metrics:
                raise UserError(f"metric_for_best_model is {name}, but validation gives only {', '.join(metrics)}")
            if progress.step and metrics[name] is not None:  # None if it could not be measured this time
                progress.costs[progress.step] = -metrics[name] if args.greater_is_better else metrics[name]
        self.loop.report_best(args, trainer.state)
