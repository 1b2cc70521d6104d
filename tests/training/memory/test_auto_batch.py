"""Estimates of memory, the batch size `auto`, and the check of the host's memory."""

import os
import random
import re
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from tests.data.test_sampler import build_sampler
from tests.ranks import assert_same_run, refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.data.packing import pack
from tunebook.device.memory import cgroup_free_bytes
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, demo
from tunebook.models.cosyvoice3.modeling.lm import CosyVoice3LM, CosyVoice3LMConfig
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.training.checkpoints import Progress
from tunebook.training.memory.auto_batch import explaining_joined_passes, fewest_passes, largest_within
from tunebook.training.memory.estimate import Tracer, heaviest_batches

RUN = ["--data.validation-fraction", 0]


def pretend_memory(*megabytes):
    """Each rank has this much, of which the interpreter takes none."""
    from tunebook.training.memory import auto_batch, estimate

    estimate.held_memory = auto_batch.held_memory = lambda device: 0
    estimate._HOST_LIBRARIES = 0
    auto_batch.free_memory = lambda device, ranks: int(megabytes[int(os.environ.get("RANK", 0))] * 1e6)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_trace_gives_what_the_allocator_and_the_counter_see_in_a_real_pass(recompute):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = CosyVoice3LM(CosyVoice3LMConfig(vocab_size=99, num_hidden_layers=4, speech_token_size=50, **sizes))
    rng = np.random.default_rng(0)
    inputs = pack([Layout(50).build([1, 2], rng.integers(99, size=9), rng.integers(50, size=n)) for n in (150, 230)])
    cost = Tracer(model, torch.device("cpu"), torch.float32, autocast=False, recompute=recompute).trace(inputs)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.is_activation_checkpointing

    if recompute:
        model.activation_checkpointing_enable()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(**inputs, num_items_in_batch=1).loss.backward()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.nbytes())
    assert cost.peak_with_gradients == pytest.approx(np.cumsum([size for _, size in events]).max(), rel=0.1)
    with FlopCounterMode(display=False) as counter:
        model(**inputs, num_items_in_batch=1).loss.backward()
    assert cost.flops == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_the_peak_is_sought_in_the_longest_passes_and_not_the_longest_row():
    rows = [np.arange(count) for count in (9, 10, 11, 20, 21)]  # the last is three passes of 70 tokens
    for limit, expected in (100, [10, 20]), (0, [21]):
        found = heaviest_batches(SimpleNamespace(pass_tokens=limit), np.full(21, 10), rows)
        assert list(map(len, found)) == expected


def test_the_search_ends_just_under_the_limit_in_few_tries():
    rng = random.Random(0)
    for _ in range(300):
        fixed, slope, power, most = rng.uniform(0, 900), rng.uniform(0.1, 9), rng.uniform(0.8, 1.3), rng.randint(1, 900)
        tried = {}

        def need(size, tried=tried, fixed=fixed, slope=slope, power=power):
            return tried.setdefault(size, max(1.1 * fixed, fixed + slope * size**power))

        found = largest_within(need, 1, most, 1000)
        assert found in tried and len(tried) <= 12
        best = max((size for size in range(1, most + 1) if need(size) <= 1000), default=1)
        assert 0.9 * best - 1 <= found <= best


@pytest.mark.parametrize(
    ("length", "memory", "passes"), [(100, 10**4, 1), (100, 1200, 2), (100, 600, 4), (100, 100, 8), (5000, 10**9, 3)]
)
def test_micro_batches_are_joined_within_the_memory_and_a_length(length, memory, passes):
    sampler = build_sampler([length] * 64, micro_batch_size=2, gradient_accumulation_steps=8)
    model = SimpleNamespace(joins_micro_batches=True)
    byte_a_token = SimpleNamespace(model=model, peak=lambda _sampler, batches: length * len(batches[-1]))
    assert fewest_passes(byte_a_token, sampler, Progress(), memory) == passes
    model.joins_micro_batches = False
    assert fewest_passes(byte_a_token, sampler, Progress(), memory) == 8


def test_a_joined_pass_that_does_not_fit_gets_a_remedy_that_works():
    sampler = build_sampler([9] * 8, micro_batch_size=2, gradient_accumulation_steps=2)
    with pytest.raises(UserError, match="pass-tokens 0"), explaining_joined_passes(sampler.joined(1)):
        raise torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError), explaining_joined_passes(sampler):
        raise torch.OutOfMemoryError("CUDA out of memory")


def test_every_limit_above_a_process_counts_and_cached_files_do_not(tmp_path):
    files = {
        "memory/job/memory.limit_in_bytes": "900",
        "memory/job/memory.usage_in_bytes": "500",
        "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 20\n",
        "slice/unit/memory.max": "max\n",
        "slice/unit/memory.current": "5\n",
        "slice/memory.max": "700\n",
        "slice/memory.current": "600\n",
        "slice/memory.stat": "anon 570\ninactive_file 30\nactive_file 0\n",
    }
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "4:memory:/job/step\n3:cpu:/other\n0::/slice/unit\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_free_bytes(tmp_path)) == [520, 130]
    assert list(cgroup_free_bytes(tmp_path / "absent")) == []


def test_auto_is_read_from_flags_and_files(tmp_path):
    (tmp_path / "run.yaml").write_text("training:\n  token_budget: Auto\n")
    training = parse_config(PRESETS, ["--config", str(tmp_path / "run.yaml")]).training
    assert (training.micro_batch_size, training.token_budget) == (None, "auto")
    assert parse_config(PRESETS, ["--training.micro-batch-size", "auto"]).training.automatic_size == "micro_batch_size"
    with pytest.raises(UserError, match="at least 1"):
        parse_config(PRESETS, ["--training.token-budget", "0"])


@pytest.mark.launch
def test_auto_suits_the_poorest_rank_and_a_resume_keeps_its_size(tmp_path):
    flags = [*RUN, *zero(2), "--training.token-budget"]
    tight = partial(pretend_memory, 9000, 42)
    first = train(tmp_path / "auto", *flags, "auto", "--training.steps", 2, ranks=2, before=tight)
    size = yaml.safe_load((first.folder / "config.yaml").read_text())["training"]["token_budget"]
    assert f"--training.token-budget auto is {size}, " in first.output
    assert "of 0.04 GB available. Larger micro-batches would not be safe" in first.output
    resumed = train(tmp_path / "auto", *flags, "auto", "--training.steps", 4, ranks=2)
    assert f"auto is {size}, as in checkpoint-2" in resumed.output
    assert "token-budget was" not in resumed.output
    assert_same_run(resumed, train(tmp_path / "given", *flags, size, "--training.steps", 4, ranks=2), tolerance=0)


@pytest.mark.launch
def test_a_run_that_cannot_fit_the_host_is_refused_with_the_flags(tmp_path):
    said = refusal(tmp_path / "out", "--training.micro-batch-size", 16, before=partial(pretend_memory, 25))
    assert "the memory would run out" in said and "--training.token-budget" in said and "--training.recompute" in said
    said = refusal(tmp_path / "out", "--training.micro-batch-size", "auto", before=partial(pretend_memory, 5))
    assert "finds no size that fits" in said


@pytest.mark.launch
def test_a_dry_run_foretells_the_run_and_auto_spares_a_small_corpus(tmp_path):
    flags = ["--training.micro-batch-size", "auto", "--training.gradient-accumulation-steps", 2, "--training.epochs", 2]
    dry, real = train(tmp_path / "out", *flags, "--dry-run"), train(tmp_path / "out", *flags)
    for result in dry, real:
        assert re.search("auto is 8, .* too few steps. An epoch is 1 update of about 16 samples", result.output)
    assert re.search(r"# Estimated time.* s a step, and .* for 2 steps", dry.output)
    assert yaml.safe_load(dry.output)["training"]["micro_batch_size"] == "auto"


@pytest.mark.launch
def test_a_dry_run_neither_transcribes_nor_prepares(tmp_path):
    shutil.copytree(demo.demo_clips(), tmp_path / "raw", ignore=shutil.ignore_patterns("*.csv"))
    flags = ["--dry-run", "--model.path", demo.demo_model(), "--model.train-module", "flow"]
    cache = {"TUNEBOOK_CACHE": str(tmp_path / "cache")}
    said = train(tmp_path / "out", *flags, "--data.path", tmp_path / "raw", env=cache).output
    assert "# Assuming clips of 2 to 15 s" in said and "# Estimated memory" in said and "steps\n" not in said
    assert not (tmp_path / "cache").exists()
