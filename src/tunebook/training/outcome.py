"""How training ended, in words, and which checkpoint to export."""

from pathlib import Path

from tunebook.errors import UserError
from tunebook.training.callbacks.base import LoopState
from tunebook.training.checkpoints import best_checkpoint
from tunebook.training.context import StopRun
from tunebook.utils.console import log_info, warn


def conclude_training(loop: LoopState, max_steps: int) -> Path:
    """Say how the run ended, and return its best checkpoint."""
    run, progress, patience = loop.run, loop.progress, loop.run.config.validation.patience
    if loop.interrupted and not loop.is_finished(max_steps):
        log_info(f"Stopped and saved at step {progress.step}. The same command goes on from there.")
        raise StopRun
    if not progress.step:
        raise UserError("a callback stopped the run before its first step, so nothing was learned")
    if not progress.updates:
        raise UserError("every step was skipped for a non-finite loss or gradient, so nothing was learned")
    if run.resume and run.resume.progress.step == progress.step:
        log_info(f"{run.resume.path} has already finished this run, so only its export is written again.")
        log_info("To train longer, raise --training.epochs or --training.steps; for a new run, use another folder.")
    if progress.step < max_steps:
        reason = f"no new best in {patience} validations (--validation.patience)"
        log_info(
            f"Stopped early at step {progress.step}: {reason if loop.is_finished(max_steps) else 'a callback asked'}."
        )
    best = run.topology.on_main(lambda: best_checkpoint(run.output_dir, progress))
    path, score = best.path, progress.scores.get(best.progress.step)
    if progress.costs:
        log_info(f"The best checkpoint by its validation scores is {path.name}")
    elif score is not None and 0 in progress.scores:
        base, last = progress.scores[0], progress.scores[max(progress.scores)]
        log_info(f"Validation loss: base {base:.4f}, best {score:.4f} ({path.name}), last {last:.4f}")
        if not last <= base:
            which = "every trained checkpoint" if base < score else "the last checkpoint, though not the best one"
            warn(
                f"the base model scored better on validation than {which}. See report.html; "
                "a lower --optimizer.lr, fewer steps or more data may help."
            )
    return path
