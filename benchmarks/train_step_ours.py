"""Our side of train_step.py: the steps of train.py, on the benchmark's batches."""

import contextlib
import functools
import importlib.util
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from train_step_jobs import LEARNING_RATE, LORA_ALPHA, LORA_RANK, LORA_TARGETS, MAX_GRAD_NORM, Clock, Job, seed_adapters
from train_step_work import TOKENS_PER_SECOND, Batch, Utterance, tokens
from transformers import TrainerCallback

from tunebook import training
from tunebook.config.values import override
from tunebook.data.sampler import GlobalBatchSampler
from tunebook.data.samples import TrainingData
from tunebook.errors import exit_on_user_error
from tunebook.models import cosyvoice3
from tunebook.models.cosyvoice3.modeling.loading import empty_model
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import from_published, read_published
from tunebook.training.checkpoints import Progress
from tunebook.training.context import StopRun
from tunebook.training.memory.estimate import CannotEstimate, Estimator, upcoming_batches


@dataclass(frozen=True)
class Samples:
    utterances: Sequence[Utterance]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(utterance) for utterance in self.utterances])

    @property
    def seconds(self) -> np.ndarray:
        return np.array([len(utterance.speech) / TOKENS_PER_SECOND for utterance in self.utterances])

    def name(self, index: int) -> str:
        return f"utterance {index}"

    def text_ids(self) -> np.ndarray:
        return np.concatenate([ids for utterance in self.utterances for ids in (utterance.instruct, utterance.text)])

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.utterances[index].arrays()


class GivenBatches(GlobalBatchSampler):
    """Cuts the micro-batches where the baseline's batches end."""

    def __init__(self, sampler: GlobalBatchSampler, batches: Sequence[Batch]) -> None:
        super().__init__(sampler.sources, sampler.training, sampler.loader, replicas=sampler.replicas, balance=False)
        self.passes = sampler.passes
        self.ends = list(itertools.accumulate(map(len, batches)))

    def _batch_ends(self, epoch: int, offset: int) -> Iterator[int]:
        return (end for end in self.ends if end > offset)


class Timing(TrainerCallback):
    """Comes after the Trainer's own callbacks, so a step's time includes its logging."""

    def __init__(self, trainer: Any, job: Job, clock: Clock) -> None:
        self.trainer, self.job, self.clock = trainer, job, clock

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.job.time_parts:
            work = {self.trainer: ("_forward", "_clip_grad_norm"), self.trainer.accelerator: ("backward",)}
            for owner, names in work.items():
                for name in names:
                    setattr(owner, name, functools.partial(self._timed, getattr(owner, name)))
        self.clock.start()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.job.time_parts:
            self.clock.outcome.model_seconds -= self.clock.now()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.job.time_parts:
            self.clock.outcome.model_seconds += self.clock.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.clock.end_step()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.clock.step == self.clock.last:
            raise StopRun  # in place of a last step, which would write a checkpoint

    def _timed(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = self.clock.now()
        result = function(*arguments, **options)
        self.clock.outcome.model_seconds += self.clock.now() - start
        return result


def configure(job: Job, output: str) -> Any:
    steps = job.steps(job.warm_up) + job.steps(job.batches) + 1
    values = {
        "model.path": str(job.model),
        "data.validation_fraction": 0,
        "loader.shuffle": False,
        "training.output_dir": output,
        "training.steps": steps,
        "training.device": job.device,
        "training.precision": job.precision,
        "training.token_budget": max(tokens([batch]) for batch in (*job.warm_up, *job.batches)),
        "training.gradient_accumulation_steps": job.accumulation,
        "training.max_grad_norm": MAX_GRAD_NORM,
        "training.report_to": ["tensorboard"] if importlib.util.find_spec("tensorboard") else [],
        "checkpoint.interval": steps,
        "optimizer.lr": LEARNING_RATE,
    }
    if job.lora:
        values["lora"] = {"enabled": True, "rank": LORA_RANK, "alpha": LORA_ALPHA, "target_modules": LORA_TARGETS}
    return override(override(cosyvoice3.PRESETS["full"](), values, "the benchmark"), job.settings, "--set")


def estimate(trainer: Any) -> int:
    """Estimate the peak that a dry run would give for these micro-batches."""
    sampler = trainer.loop.sampler
    return Estimator(trainer.run, trainer.model).peak(sampler, upcoming_batches(sampler, Progress()))


@exit_on_user_error
def train(job: Job, clock: Clock) -> None:
    batches = [*job.warm_up, *job.batches]
    samples = Samples([utterance for batch in batches for utterance in batch])
    data = TrainingData(train={"benchmark": samples}, fingerprint="benchmark", report={})
    output = tempfile.mkdtemp(dir=job.model.parent)
    config = configure(job, output)
    with training.start_run(config) as run:
        folder = cosyvoice3.open_folder(config.model.path)
        model = empty_model(folder)  # `load_model` less its fingerprint, which needs xxhash
        weights = from_published(read_published(folder.weights), model.state_dict(), folder.weights)
        model.load_state_dict(weights, assign=True)
        del weights
        model = training.add_lora(cosyvoice3.adapt_model(model, run, data), config.lora)
        seed_adapters(model)

        trainer = training.RecipeTrainer(run, model, data, "benchmark")
        trainer.loop.sampler = GivenBatches(trainer.loop.sampler, batches)
        with contextlib.suppress(CannotEstimate):
            clock.outcome.estimated_bytes = estimate(trainer)
        trainer.callback_handler.add_callback(Timing(trainer, job, clock))
        trainer.fit()
    if run.topology.is_main:
        lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
        clock.outcome.losses, clock.outcome.norms = ([line[key] for line in lines] for key in ("loss", "grad_norm"))
