"""The training settings that `voice` chooses: first for the amount of speech, then for the memory at hand."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook.config.values import to_mapping
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, full
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.voice.request import Request
from tunebook.training.context import MEMORY_ADVICE, Run
from tunebook.training.memory.auto_batch import (
    OOM_REFUSAL_RATIO,
    USABLE_SHARE,
    Estimate,
    Sketch,
    estimate,
    resolve_auto_batch_size,
)
from tunebook.training.memory.estimate import CannotEstimate

# Up to so many minutes: the rank, the clips in an update, and the most epochs. They follow public reports.
_BY_MINUTES = {10: (8, 4, 20), 30: (8, 8, 20), 180: (16, 8, 10), np.inf: (32, 16, 5)}
CLIPS_FOR_A_VERDICT = 30
"""Fewer cannot spare the test clips that it needs."""
_STEPS_BETWEEN_SAVES = 25
"""An adapter is small, and on a CPU these steps can take ten minutes."""


def sizes_for(seconds: np.ndarray) -> dict[str, Any]:
    """The settings for clips of these lengths, by dotted name."""
    count, minutes = max(len(seconds), 1), seconds.sum() / 60
    rank, update, epochs = next(row for limit, row in _BY_MINUTES.items() if minutes < limit)
    usual = round(0.05 * count)
    validation = min(max(usual, 8), 100, count / 10)
    test = min(max(usual, 12), 50, max(count // 5, FEWEST_CLIPS + 1)) if count >= CLIPS_FOR_A_VERDICT else count / 10
    return {
        "lora.rank": rank,
        "training.micro_batch_size": update,
        "training.epochs": epochs,
        "data.validation_fraction": round(validation / count, 6),
        "data.test_fraction": round(test / count, 6),
    }


def choices(request: Request, sizes: Mapping[str, Any], can_speak: bool) -> dict[str, Any]:
    """`sizes` and what follows from them, less what the user's own settings would leave without effect."""
    asked, chosen = request.config(sizes), dict(sizes)
    if asked.lora.enabled:
        chosen |= {"lora.alpha": 2 * asked.lora.rank, "checkpoint.interval": _STEPS_BETWEEN_SAVES}
    else:
        del chosen["lora.rank"]
        chosen["optimizer.lr"] = full().optimizer.lr
    if can_speak and asked.data.test_share:
        chosen["evaluation.scores"] = "on"
    return chosen


def fit_memory(
    request: Request, chosen: Mapping[str, Any], run: Run, sketch: Sketch
) -> tuple[dict[str, Any], Estimate | None]:
    """The first way to take an update that fits, and its estimate. The update itself is the same in every way."""
    try:
        for way in _ways(request, chosen):
            sized = replace(run, config=replace(run.config, training=request.config({**chosen, **way}).training))
            found = estimate(resolve_auto_batch_size(sized, sketch.model, sketch.data), sketch)
            if found.need <= USABLE_SHARE * found.room:
                break
    except CannotEstimate:
        return {}, None
    if found.need > OOM_REFUSAL_RATIO * found.room:
        advice = "Close other programs, or give a lower --data.max-seconds." if _is_least(way) else MEMORY_ADVICE
        raise UserError(f"the memory would run out: training needs {found.memory}. {advice}")
    return way, found


def _ways(request: Request, chosen: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """From the quickest to the smallest, without those that the user's settings would undo in part."""
    yield {}
    training = request.config(chosen).training
    update, passes = training.samples_per_batch, training.gradient_accumulation_steps
    splits = [
        {"micro_batch_size": size, "gradient_accumulation_steps": passes * update // size}
        for size in range(update - 1, 0, -1)
        if update % size == 0
    ]
    saving = [] if training.recompute else [{"recompute": True} | split for split in ({}, *splits)]
    for values in *splits, *saving:
        way = {f"training.{name}": value for name, value in values.items()}
        if values.items() <= to_mapping(request.config({**chosen, **way}).training).items():
            yield way


def _is_least(way: Mapping[str, Any]) -> bool:
    return way.get("training.micro_batch_size") == 1 and bool(way.get("training.recompute"))


def describe(config: CosyVoice3Config, found: Estimate | None) -> str:
    training = config.training
    parts = [f"LoRA of rank {config.lora.rank}" if config.lora.enabled else "all weights"]
    parts[0] += f" at a rate of {config.optimizer.lr:g}"
    if size := training.samples_per_batch:
        passes = training.gradient_accumulation_steps
        parts.append(f"{size * passes} clips an update" + f" in {passes} passes" * (passes > 1))
    parts += ["with recomputation"] * training.recompute
    if training.steps:
        parts.append(f"up to {training.steps:,} steps")
    else:
        parts.append(f"up to {training.epochs:g} epochs" + (f" ({found.steps:,} steps)" if found else ""))
    if found:
        parts.append(f"{found.need / 1e9:,.1f} of {found.room / 1e9:,.1f} GB")
    return ", ".join(parts)
