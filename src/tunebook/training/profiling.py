"""Traces and memory snapshots of chosen steps."""

from transformers import TrainerCallback

from tunebook.training.run import Run


def profiling_callbacks(run: Run, total_steps: int) -> list[TrainerCallback]:
    return []
