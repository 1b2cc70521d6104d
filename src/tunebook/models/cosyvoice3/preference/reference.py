"""The pairs' log-probabilities under the model that a run starts from: computed once, and kept with the run."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tunebook.config.sections import LoaderConfig, TrainingConfig
from tunebook.data.cache import hash_key
from tunebook.data.loader import INFO, PackedDataset
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.data.samples import TrainingData
from tunebook.device.runtime import dtype_of
from tunebook.errors import UserError
from tunebook.training.context import Run
from tunebook.training.jobs import checked_identity
from tunebook.utils import console
from tunebook.utils.files import atomic

FORMAT = 1
REFERENCE = "reference.safetensors"
_BATCH_TOKENS = 2048


def with_reference(data: TrainingData, model: Any, run: Run) -> TrainingData:
    """Attach the reference log-probabilities to the pairs. Every rank must call this with the model as it was loaded,
    before adapters and the engine. No second model is ever held, and a resumed run that has lost the file computes the
    same values again."""
    identity = checked_identity(run, model.fingerprint, data)
    parts: list[Any] = [*data.train.values(), *data.validation.values()]
    path = run.output_dir / REFERENCE
    key = hash_key(identity, run.precision, parts[0].layout.mix_ratio, float(parts[0].interleave_probability))
    if (values := run.topology.on_main(lambda: _read(path, key))) is None:
        values = _compute(model, run, parts)
        run.deferred_writes.append(lambda: _write(path, key, values))
    pieces = iter(np.split(values, np.cumsum([len(part.pairs) for part in parts])))

    def attach(sources: Mapping[str, Any]) -> dict[str, Any]:
        return {name: replace(samples, reference=next(pieces)) for name, samples in sources.items()}

    return replace(data, train=attach(data.train), validation=attach(data.validation))


def _compute(model: Any, run: Run, parts: list[Any]) -> np.ndarray:
    """Score every pair. The ranks share the micro-batches, which depend neither on their number nor on the run's."""
    topology, device = run.topology, run.device
    parts = [replace(part, reference=np.zeros((len(part.pairs), 2))) for part in parts]
    budget = max(_BATCH_TOKENS, *(int(part.lengths.max()) for part in parts))
    sizes = TrainingConfig(micro_batch_size=None, token_budget=budget)
    sampler = GlobalBatchSampler(parts, sizes, LoaderConfig(shuffle=False), replicas=topology.world_size)
    rows = PackedDataset(sampler, SamplerState(), steps := sampler.count_steps(SamplerState(), 1), topology.rank)
    found = []
    model.to(device)
    with (
        _evaluating(model),
        torch.autocast(device.type, dtype_of(run.precision), enabled=run.precision != "fp32"),
        console.progress("scoring the pairs with the starting model", steps, "row") as bar,
    ):
        for inputs in rows:
            if samples := list(inputs.pop(INFO).samples):
                inputs = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
                found.append((samples, model(**inputs).log_probs.cpu().numpy()))
            bar.update()
    model.to("cpu")  # an engine that shards or offloads starts from the host
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    values = np.full((sampler.epoch_size, 2), np.nan, np.float32)
    for samples, log_probs in (item for items in topology.all_gather_object(found) for item in items):
        values[samples] = log_probs
    if len(broken := np.flatnonzero(~np.isfinite(values).all(1))):
        source, index = sampler.locate(broken[0])
        raise UserError(
            f"the starting model's log-probability of {source.name(index)} is not finite: its weights are damaged, "
            "or it needs --training.precision fp32"
        )
    return values


def _metadata(key: str, values: np.ndarray) -> dict[str, str]:
    return {"format": str(FORMAT), "digest": hash_key(key, values.tobytes())}


def _read(path: Path, key: str) -> np.ndarray | None:
    """Read the stored values. Returns None if the file is absent, damaged, or about another model or other pairs."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, framework="np") as file:
        if file.metadata() == _metadata(key, values := file.get_tensor("log_probs")):
            return values
    return None


def _write(path: Path, key: str, values: np.ndarray) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(save({"log_probs": values}, _metadata(key, values)))


@contextlib.contextmanager
def _evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and afterwards restore each module's mode."""
    training = [module for module in network.modules() if module.training] if network.training else []
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
