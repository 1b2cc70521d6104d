"""The arguments and methods of transformers' Trainer that RecipeTrainer refuses, and what to use in their place."""

from collections.abc import Mapping
from typing import Any, NoReturn

from tunebook.config.base import refuse
from tunebook.errors import UserError

_NO_LOGITS = "a batch's logits never exist at once"
_OPTIMIZER = "a checkpoint must know the optimizer's state. Use --optimizer.name and the other --optimizer flags"
_SEARCH = "each run has its own folder. Launch one run for each trial"
_ARGUMENTS = {
    "args": "the run's settings make them. Use flags, or change `config` before start_run",
    "model_init": "give the model itself",
    "train_dataset": "the samples come from `data.train`",
    "eval_dataset": "the samples come from `data.validation`. To score others, call trainer.evaluate(samples)",
    "data_collator": "samples are packed, not padded. Change a sample in its `Samples.build`",
    "compute_loss_func": f"{_NO_LOGITS}. Compute the loss in the model's `forward`",
    "compute_metrics": f"{_NO_LOGITS}. Return `sums` from the model's `forward`, or use a callback's on_evaluate",
    "preprocess_logits_for_metrics": f"{_NO_LOGITS}. Return `sums` from the model's `forward`",
    "ignore_keys": "no outputs are gathered, so there are none to ignore",
    "optimizers": _OPTIMIZER,
    "optimizer_cls_and_kwargs": _OPTIMIZER,
    "resume_from_checkpoint": "a run resumes from its output folder by itself. For another, use --checkpoint.load",
    "trial": _SEARCH,
}
_METHODS = {
    "predict": f"{_NO_LOGITS}. Use evaluate(samples), or load the export",
    "save_model": "export the checkpoint that fit() returns. In a callback, set control.should_save",
    "push_to_hub": "upload the run's export/ folder with `hf upload`",
    "hyperparameter_search": _SEARCH,
}


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse each of these that does not have Trainer's default."""
    problems = [
        f"RecipeTrainer takes no {name}: {_ARGUMENTS.get(name, 'it is not an argument of Trainer')}"
        for name, value in arguments.items()
        if value is not None and value is not False and not (isinstance(value, tuple) and value == (None, None))
    ]
    refuse(problems, "some arguments cannot be used")


def refuse_method(name: str) -> NoReturn:
    raise UserError(f"RecipeTrainer has no {name}(): {_METHODS[name]}")
