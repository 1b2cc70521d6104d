"""Each row of train_step.py's table: which jobs it runs, and the figures that come of them."""

import argparse
import dataclasses
import importlib.util
import math
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import train_step_baseline
import train_step_ours
import train_step_work as work
from train_step_jobs import LORA_RANK, Job, Outcome, run_job
from train_step_limit import Limit

from tunebook.config.sections import LoaderConfig, TrainingConfig
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.device.runtime import available_cores, best_device, resolve_precision
from tunebook.models.cosyvoice3 import demo

ROOT = Path(__file__).resolve().parents[1]
SIDES = {"baseline": train_step_baseline.train, "ours": train_step_ours.train}
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
COMPARED_STEPS = 5
"""Of each turn. Over a hundred steps in bf16, rounding alone can take two equal runs apart."""
ROW_TOKENS = 1024
"""Two ranks with such rows fit in 24 GB."""
WARM_UP_TOKENS = 700
"""About a pass on a CPU."""
Figures = dict[str, Any]


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.device = options, best_device(options.device)
        sizes = work.Sizes(896, 32, 64, 2, 4, 2) if options.tiny else work.Sizes()
        self.sizes = dataclasses.replace(sizes, num_hidden_layers=options.layers or sizes.num_hidden_layers)
        threads = int(os.environ.get("OMP_NUM_THREADS") or available_cores())
        torch.set_num_threads(threads)
        demo.write_random_weights(model := work.describe_model(self.sizes, scratch / "model").root)
        self.job = Job(
            model=model,
            device=self.device.type,
            precision=resolve_precision(options.precision, self.device),
            threads=threads,
            accumulation=options.accumulation,
            settings=dict(setting.split("=", 1) for setting in options.set),
            time_parts=self.device.type == "cpu",
        )
        # A fresh interpreter, so that a side's memory is all its own. Forking is quicker, and will do for a check.
        self._context = multiprocessing.get_context("forkserver" if options.tiny else "spawn")
        self._context.set_forkserver_preload([__name__, "tunebook.training.trainer", "peft"])
        self._overhead: Figures | None = None
        on_cpu = self.device.type == "cpu"
        self.setting = {
            "device": f"{threads} CPU threads" if on_cpu else torch.get_device_module(self.device).get_device_name(),
            "precision": self.job.precision,
            "layers": self.sizes.num_hidden_layers,
            "frames_per_batch": options.frames,
            "batches_per_step": options.accumulation,
            "prompts_en_lengths": "recorded" if work.SPEECH.is_dir() else "fitted",
            "torch": torch.__version__,
        }

    def compare(self, workload: str, methods: Sequence[str]) -> Figures:
        figures = {method: self._compare(self._job(workload, lora=method == "lora")) for method in methods}
        if whole := figures.get("full", {}).get("baseline"):
            for row in figures.values():
                row["memory_ratio"] = row["ours"]["peak_gb"] / whole["peak_gb"]
        return figures

    def recompute(self, workload: str) -> Figures:
        """Measure recomputation on the step with the largest batches, which sets the peak."""
        job = self._job(workload, lora=True)
        largest = sorted(job.batches, key=lambda batch: work.tokens([batch]))[-job.accumulation :]
        job = dataclasses.replace(job, batches=largest, settings=job.settings | {"training.recompute": True})
        return _side_figures(job, [self._run("ours", job)])

    def overhead(self, workload: str) -> Figures:
        """Measure the part of a full fine-tuning step outside the passes, clipping and the update."""
        if self._overhead is None:
            job = dataclasses.replace(self._job(workload), time_parts=True)
            self._overhead = _overhead(job, [self._run("ours", job)])
        return self._overhead

    def scaling(self, workload: str) -> Figures:
        """Compare two ZeRO-2 ranks with one plain process, which takes the first rank's batches from the real
        sampler."""
        cores = sorted(os.sched_getaffinity(0))
        if self.device.type != "cpu" or len(cores) < 2 or not importlib.util.find_spec("deepspeed"):
            return {"skipped": "it needs deepspeed, two cores and --device cpu"}
        job = dataclasses.replace(self._job(workload), threads=1, cores=(cores[0], cores[-1]), time_parts=False)
        corpus = work.utterances(workload, self.sizes.vocab_size, self.options.seed)
        settings = TrainingConfig(
            micro_batch_size=None, token_budget=ROW_TOKENS, gradient_accumulation_steps=job.accumulation
        )
        sampler = GlobalBatchSampler([train_step_ours.Samples(corpus)], settings, LoaderConfig(), replicas=2)
        steps = zip(range(self.options.steps or 2), sampler.steps(SamplerState()), strict=False)
        rows = [[corpus[n] for n in sampler.order(step.epoch)[row]] for _, step in steps for row in step.micro_batches]
        one = dataclasses.replace(job, batches=rows[::2])
        zero2 = job.settings | {"deepspeed": str(ROOT / "ds_configs/zero2.json")}
        warm_up = [batch for batch in job.warm_up for _ in range(2)]
        two = dataclasses.replace(job, batches=rows, ranks=2, warm_up=warm_up, settings=zero2)
        figures = {name: _side_figures(job, [self._run("ours", job)]) for name, job in (("two", two), ("one", one))}
        return figures | {"speedup": figures["two"]["tokens_per_second"] / figures["one"]["tokens_per_second"]}

    def launch(self, _workload: str) -> Figures:
        """Time a launch from the command to the start of the first step. Scoring the base model comes between, and is
        told apart."""
        if missing := [name for name in ("tyro", "deepspeed", "soundfile") if not importlib.util.find_spec(name)]:
            return {"skipped": f"it needs {', '.join(missing)}"}
        scratch, command = self.job.model.parent, [sys.executable, "-m", "tunebook", "cosyvoice3"]
        model, clips = ["--model.path", self.job.model], work.SPEECH if work.SPEECH.is_dir() else demo.demo_clips()
        environment = os.environ | {"TUNEBOOK_CACHE": str(scratch / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
        prepare = [*command, "prepare", *model, "--data.path", clips, "--output", scratch / "prepared"]
        subprocess.run([*prepare, "--data.no-check-quality"], env=environment, stdout=sys.stderr, check=True)
        train = [*command, "train", *model, "--data.path", scratch / "prepared", "--training.device", self.job.device]
        train += ["--training.output-dir", scratch / "run"]
        start, figures = time.perf_counter(), {}
        process = psutil.Popen(train, env=environment, stdout=subprocess.PIPE, text=True)
        try:
            for line in process.stdout:
                seconds = time.perf_counter() - start
                print(f"{seconds:5.1f} s  {line}", end="")
                if line.startswith("Training "):
                    figures = {"seconds": seconds, "cpu_seconds": sum(process.cpu_times()[:2])}
                elif line.startswith("step "):
                    return figures | {"base_validation_seconds": seconds - figures["seconds"]}
        finally:
            if process.poll() is None:
                for member in *process.children(recursive=True), process:
                    member.kill()
                process.wait()
        raise SystemExit("the launch failed")

    def _job(self, workload: str, lora: bool = False) -> Job:
        options, on_cpu = self.options, self.device.type == "cpu"
        corpus = work.utterances(workload, self.sizes.vocab_size, options.seed)
        population = work.cosyvoice_batches(corpus, options.frames, options.seed)
        steps = options.steps or (2 if on_cpu else 100)
        batches = work.sample(population, steps * options.accumulation, options.seed)
        # An accelerator meets every shape before it is timed.
        warm_up = _cpu_warm_up(population, options.accumulation) if on_cpu else batches
        return dataclasses.replace(self.job, warm_up=warm_up, batches=batches, lora=lora)

    def _compare(self, job: Job) -> Figures:
        """Run half the steps with the baseline first, and half with ours first."""
        middle = math.ceil(job.steps(job.batches) / 2) * job.accumulation
        names = ["ours"] if self.options.no_baseline else ["baseline", "ours"]
        limit = Limit(self.sizes, _typical_tokens(job.batches), self.device, job.precision)
        outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
        halves = [job.batches] if len(names) == 1 else filter(None, (job.batches[:middle], job.batches[middle:]))
        for half in halves:
            for name in names:
                between_steps = limit.probe if name == "ours" else lambda: None
                outcomes[name].append(self._run(name, dataclasses.replace(job, batches=half), between_steps))
            names.reverse()

        sides = {name: _side_figures(job, outcomes[name]) for name in outcomes}
        rate, rank = limit.rate(job.lora), LORA_RANK * job.lora
        for side in sides.values():
            side["all_tokens_share_of_peak"] = work.flops(job.batches, self.sizes, rank, False) / side["seconds"] / rate
        figures = sides | {
            "fraction_of_peak": work.flops(job.batches, self.sizes, rank) / sides["ours"]["seconds"] / rate,
            "peak_gflops": rate / 1e9,
            "steps": job.steps(job.batches),
            "tokens": work.tokens(job.batches),
            "padding": sum(map(work.padded_tokens, job.batches)) / work.tokens(job.batches) - 1,
        }
        if job.time_parts:
            figures["overhead"] = _overhead(job, outcomes["ours"])
            self._overhead = self._overhead or (None if job.lora else figures["overhead"])
        if "baseline" in sides:
            figures["speedup"] = sides["baseline"]["seconds"] / sides["ours"]["seconds"]
            figures["largest_disagreement"] = _disagreement(outcomes, TOLERANCE[job.precision])
        return figures

    def _run(self, side: str, job: Job, *between_steps: Any) -> Outcome:
        outcome = run_job(SIDES[side], job, self._context, *between_steps)
        speed, method = work.tokens(job.batches) / outcome.seconds, "LoRA" if job.lora else "full"
        print(f"== {side}, {method}: {speed:,.1f} tokens/s, {outcome.peak_bytes / 1e9:.2f} GB", flush=True)
        return outcome


def _cpu_warm_up(population: Sequence[work.Batch], accumulation: int) -> list[work.Batch]:
    """Choose one warm-up step, which makes the optimizer's state and grows the process to the size that it has for the
    rest of a run. Only its last batch needs to be long for that."""
    last = min(population, key=lambda batch: abs(work.tokens([batch]) - WARM_UP_TOKENS))
    return [*(population[0][: 2 + n] for n in range(accumulation - 1)), last]


def _typical_tokens(batches: Sequence[work.Batch]) -> int:
    """Find the size of the batch that the average token is in, rounded to suit the kernels."""
    sizes = [work.tokens([batch]) for batch in batches]
    return math.ceil(sum(size * size for size in sizes) / sum(sizes) / 128) * 128


def _side_figures(job: Job, outcomes: Sequence[Outcome]) -> Figures:
    seconds = sum(outcome.seconds for outcome in outcomes)
    figures = {
        "seconds": seconds,
        "tokens_per_second": work.tokens(job.batches) / seconds,
        "speech_tokens_per_second": sum(len(item.speech) for batch in job.batches for item in batch) / seconds,
        "peak_gb": max(outcome.peak_bytes for outcome in outcomes) / 1e9,
        "warm_up_seconds": max(outcome.warm_up_seconds for outcome in outcomes),
    }
    if estimate := max(outcome.estimated_bytes for outcome in outcomes):
        figures["estimated_gb"] = estimate / 1e9
    return figures


def _overhead(job: Job, outcomes: Sequence[Outcome]) -> Figures:
    outside = sum(outcome.seconds - outcome.model_seconds for outcome in outcomes)
    share = outside / sum(outcome.seconds for outcome in outcomes)
    return {"share": share, "milliseconds": 1000 * outside / job.steps(job.batches)}


def _disagreement(outcomes: dict[str, list[Outcome]], tolerance: float) -> float:
    """Find the largest relative difference in a step's loss or gradient norm. Unequal work is not worth comparing."""
    theirs, ours = (
        [value for turn in outcomes[name] for values in (turn.losses, turn.norms) for value in values[:COMPARED_STEPS]]
        for name in SIDES
    )
    differences = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
    if not all(difference <= tolerance for difference in differences):
        raise SystemExit(f"the two sides' losses and gradient norms disagree:\nbaseline {theirs}\nours     {ours}")
    return max(differences)
