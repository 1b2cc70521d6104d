"""The training settings that `voice` chooses: first for the amount of speech, then for the available memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook.config.values import to_mapping
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import FLOW_VOICE_LAYERS, CosyVoice3Config, lora
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.loading import empty_model, flow_config
from tunebook.models.cosyvoice3.voice.request import VoiceRequest
from tunebook.training.context import MEMORY_ADVICE, Run, Sketch
from tunebook.training.memory.auto_batch import OOM_REFUSAL_RATIO, USABLE_SHARE, resolve_auto_batch_size
from tunebook.training.memory.dry_run import Estimate, estimate
from tunebook.training.memory.estimate import CannotEstimate

_LM_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_COLUMNS = (
    *("lora.rank", "lora.target_modules", "optimizer.lr", "optimizer.schedule"),
    *("training.epochs", "training.micro_batch_size", "validation.patience"),
)
SIZES: dict[str, dict[float, tuple[Any, ...]]] = {
    "llm": {
        10: (8, _LM_ATTENTION, 1e-4, "constant", 10, 4, 3),
        30: (8, _LM_ATTENTION, 1e-4, "constant", 6, 8, 3),
        180: (16, _LM_ATTENTION, 1e-4, "constant", 5, 8, 3),
        np.inf: (32, _LM_ATTENTION, 1e-4, "constant", 3, 16, 3),
    },
    "flow": {
        10: (8, list(FLOW_VOICE_LAYERS), 3e-4, "linear", 8, 4, 3),
        30: (8, list(FLOW_VOICE_LAYERS), 3e-4, "linear", 4, 4, 3),
        180: (16, list(FLOW_VOICE_LAYERS), 3e-4, "linear", 3, 8, 3),
        np.inf: (32, list(FLOW_VOICE_LAYERS), 3e-4, "linear", 2, 16, 3),
    },
}
"""For each network, and for up to so many minutes of speech, the values of `_COLUMNS`."""
_PUBLISHED_WIDTHS = {"llm": 896, "flow": 1024}
"""The learning rates are for these. Adam's step changes a layer's output in proportion to its width, so a narrower
network gets a higher rate."""
_FULL_RATE_SHARE = 0.1
_FOR_THE_STORED_VOICE = {"flow.speaker_vector": "speaker", "flow.prompt_probability": 0.8, "flow.dropout": 0.0}
"""The stored voice gives the flow the speaker's mean vector and a clip. CosyVoice's `inference_sft` gives no clip."""
CLIPS_FOR_A_VERDICT = 30
"""A smaller set cannot spare enough test clips for a verdict."""
_STEPS_BETWEEN_SAVES = 25
"""An adapter is small, and on a CPU these steps can take ten minutes."""


def network_widths(folder: ModelFolder) -> dict[str, int]:
    flow = {"flow": flow_config(folder).hidden_size} if folder.flow_weights.is_file() else {}
    return _PUBLISHED_WIDTHS | {"llm": empty_model(folder).config.hidden_size} | flow


def choose_sizes(seconds: np.ndarray, widths: Mapping[str, int] = _PUBLISHED_WIDTHS) -> dict[str, dict[str, Any]]:
    """Choose each network's settings for clips of these lengths. Their keys are dotted names."""
    sizes: dict[str, dict[str, Any]] = {}
    for network, rows in SIZES.items():
        row = next(row for limit, row in rows.items() if seconds.sum() / 60 < limit)
        sizes[network] = dict(zip(_COLUMNS, row, strict=True)) | (_FOR_THE_STORED_VOICE if network == "flow" else {})
        rate = sizes[network]["optimizer.lr"] * (_PUBLISHED_WIDTHS[network] / widths[network])
        sizes[network]["optimizer.lr"] = float(f"{rate:.2g}")
    return sizes


def choose_split(clips: int) -> dict[str, float]:
    """Choose the shares of the clips to hold out."""
    count = max(clips, 1)
    share = round(0.05 * count)
    validation = min(max(share, 8), 100, count / 10)
    test = min(max(share, 12), 50, max(count // 5, FEWEST_CLIPS + 1)) if count >= CLIPS_FOR_A_VERDICT else count / 10
    return {"data.validation_fraction": round(validation / count, 6), "data.test_fraction": round(test / count, 6)}


def choose_settings(request: VoiceRequest, network: str, sizes: Mapping[str, Any], can_speak: bool) -> dict[str, Any]:
    """Add what follows from `sizes`, and leave out what the user's own settings would make ineffective."""
    asked, chosen = request.config(sizes, network), dict(sizes)
    if asked.lora.enabled:
        chosen |= {"lora.alpha": 2 * asked.lora.rank, "checkpoint.interval": _STEPS_BETWEEN_SAVES}
    else:
        chosen = {name: value for name, value in chosen.items() if not name.startswith("lora.")}
        rate = sizes.get("optimizer.lr", lora().optimizer.lr)  # an earlier release stored none
        chosen["optimizer.lr"] = float(f"{_FULL_RATE_SHARE * rate:.2g}")
    if not asked.data.validation_fraction:
        chosen.pop("validation.patience", None)
    if can_speak and asked.data.test_share:
        chosen["evaluation.scores"] = "on"
    return chosen


def fit_memory(
    request: VoiceRequest, chosen: Mapping[str, Any], run: Run[CosyVoice3Config], sketch: Sketch
) -> tuple[dict[str, Any], Estimate | None]:
    """Find the quickest batch layout that fits the memory, and its estimate. All layouts give the same update."""
    network = run.config.model.train_module
    try:
        for layout in _batch_layouts(request, network, chosen):
            training = request.config({**chosen, **layout}, network).training
            trial = replace(run, config=replace(run.config, training=training))
            found = estimate(resolve_auto_batch_size(trial, sketch.model, sketch.data), sketch)
            if found.peak_bytes <= USABLE_SHARE * found.available_bytes:
                break
    except CannotEstimate:
        return {}, None
    if found.peak_bytes > OOM_REFUSAL_RATIO * found.available_bytes:
        advice = "Close other programs, or give a lower --data.max-seconds." if _is_smallest(layout) else MEMORY_ADVICE
        raise UserError(f"the memory would run out: training needs {found.memory}. {advice}")
    return layout, found


def _batch_layouts(request: VoiceRequest, network: str, chosen: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield overrides from the quickest to the smallest. Skip those that the user's settings would undo in part."""
    yield {}
    training = request.config(chosen, network).training
    update, passes = training.samples_per_batch, training.gradient_accumulation_steps
    splits = [
        {"micro_batch_size": size, "gradient_accumulation_steps": passes * update // size}
        for size in range(update - 1, 0, -1)
        if update % size == 0
    ]
    recomputing = [] if training.recompute else [{"recompute": True} | split for split in ({}, *splits)]
    for values in *splits, *recomputing:
        layout = {f"training.{name}": value for name, value in values.items()}
        if values.items() <= to_mapping(request.config({**chosen, **layout}, network).training).items():
            yield layout


def _is_smallest(layout: Mapping[str, Any]) -> bool:
    return layout.get("training.micro_batch_size") == 1 and bool(layout.get("training.recompute"))


def describe_training(config: CosyVoice3Config, found: Estimate | None) -> str:
    """Say in one line what is trained, in which batches, for how long and in how much memory."""
    training = config.training
    parts = [f"LoRA of rank {config.lora.rank}" if config.lora.enabled else "all weights"]
    parts[0] += f" at a learning rate of {config.optimizer.lr:g}"
    if size := training.samples_per_batch:
        passes = training.gradient_accumulation_steps
        parts.append(f"{size * passes} clips an update" + f" in {passes} passes" * (passes > 1))
    parts += ["with recomputation"] * training.recompute
    if training.steps:
        parts.append(f"up to {training.steps:,} steps")
    else:
        parts.append(f"up to {training.epochs:g} epochs" + (f" ({found.steps:,} steps)" if found else ""))
    if found:
        parts.append(f"{found.peak_bytes / 1e9:,.1f} of {found.available_bytes / 1e9:,.1f} GB")
    return ", ".join(parts)
