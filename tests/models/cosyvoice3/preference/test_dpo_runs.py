"""`--preset dpo` through the real train.py."""

import functools
import math
import shutil

import pytest

from tests.models.cosyvoice3.preference.corpus import pair_rows, write_shard
from tests.ranks import Job, assert_same_run, refusal, train, zero
from tunebook.models.cosyvoice3.constants import DEMO

pytestmark = pytest.mark.launch

# 13 pairs in batches of 6 leave one for the epoch's last step, so some rows are empty. 3 are held out.
COMMON = ["--preset", "dpo", "--model.path", DEMO, "--data.validation-fraction", 0.2, "--data.test-fraction", 0]
COMMON += ["--training.steps", 4, "--training.report-to", "--checkpoint.keep", 0, "--checkpoint.interval", 2]
FULL = ["--optimizer.name", "sgd", "--optimizer.lr", 0.05, "--dpo.supervised-weight", 0]
LORA = [*FULL, "--lora.enabled", "--lora.rank", 3, "--lora.train-speech-head", "--dpo.log-probs", "mean"]
LORA += ["--dpo.beta", 2, "--dpo.supervised-weight", 0.1, "--model.interleave-probability", 0.5]
LORA += ["--model.mix-ratio", 2, 1]
MEASURES = "dpo_loss", "supervised_loss", "chosen_reward", "rejected_reward", "reward_margin"


def split(size, accumulation=1):
    return ["--training.micro-batch-size", size, "--training.gradient-accumulation-steps", accumulation]


LAYOUTS = {
    "passes": ("single", 1, FULL, [*split(3, 2), "--model.pass-tokens", 50]),
    "zero0": ("zero0", 2, FULL, zero(0) + split(3)),
    "zero1-tensor": ("zero1", 2, FULL, [*zero(1), *split(6), "--parallelism.tensor-parallel-degree", 2]),
    "zero2": ("zero2", 2, LORA, [*zero(2), *split(3), "--loader.num-workers", 1]),
    "zero2-offload": ("zero2", 2, FULL, zero("2_offload") + split(3)),
    "zero3": ("zero3", 2, FULL, zero(3) + split(1, 3)),
    "zero3-offload": ("zero3", 2, LORA, zero("3_offload") + split(3)),
    "fsdp2": ("fsdp2", 2, FULL, ["--parallelism.data-parallel-shard-degree", -1, *split(3)]),
    "ulysses": ("ddp", 2, LORA, ["--parallelism.context-parallel-degree", 2, *split(3, 2)]),
}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    return [*COMMON, "--data.path", write_shard(tmp_path_factory.mktemp("pairs") / "dpo.parquet", pair_rows())]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, common):
    runs = {}

    def get(flags):
        if (key := tuple(flags)) not in runs:
            runs[key] = train(tmp_path_factory.mktemp("oracle") / "out", *common, *flags, *split(6))
        return runs[key]

    return get


@pytest.fixture(scope="module")
def launched(tmp_path_factory, common):
    @functools.cache
    def get(layout):
        _, ranks, flags, own = LAYOUTS[layout]
        return train(tmp_path_factory.mktemp(layout) / "out", *common, *flags, *own, ranks=ranks)

    return get


@pytest.mark.parametrize(("flags", "weight"), [(FULL, 0), (LORA, 0.1)], ids=["full", "lora"])
def test_the_loss_starts_at_ln_2_and_falls_on_pairs_that_were_seen(one_process, flags, weight):
    result = one_process(flags)
    first = {name: result.metric(name)[1] for name in ("loss", *MEASURES)}
    assert [first["dpo_loss"], result.metric("eval_dpo_loss")[0]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    held_out = math.log(2) + weight * result.metric("eval_supervised_loss")[0]  # a mean over pairs, not tokens
    assert result.metric("eval_loss")[0] == pytest.approx(held_out, abs=1e-5)
    assert [first["chosen_reward"], first["rejected_reward"]] == pytest.approx([0, 0], abs=2e-5)
    assert first["loss"] == pytest.approx(math.log(2) + weight * first["supervised_loss"], abs=1e-5)
    assert first["supervised_loss"] == pytest.approx(math.log(6761), rel=0.02)
    assert result.metric("dpo_loss")[4] < math.log(2) - 1e-3
    assert result.metric("chosen_reward")[4] > 0 > result.metric("rejected_reward")[4]
    assert result.metric("reward_accuracy")[4] > 0.8
    assert f"| margin {result.metric('reward_margin')[4]:.3f} | accuracy " in result.output
    assert "Reward margin" in (result.folder / "report.html").read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_engine_matches_one_process(launched, one_process, layout):
    engine, ranks, flags, _ = LAYOUTS[layout]
    result, expected = launched(layout), one_process(flags)
    assert (result.run["engine"], result.run["world_size"]) == (engine, ranks)
    assert_same_run(result, expected)
    for name in "eval_loss", *MEASURES, *(f"eval_{name}" for name in MEASURES):
        assert result.metric(name) == pytest.approx(expected.metric(name), abs=5e-5), name
    assert result.metric("reward_accuracy")[4] == expected.metric("reward_accuracy")[4]


def test_bf16_does_not_round_the_reference(tmp_path, common):
    """Rounded, a log-probability of -200 would be off by up to 0.5."""
    flags = [*zero(2), *split(1), "--training.precision", "bf16", "--optimizer.lr", 0, "--dpo.beta", 1]
    result = train(tmp_path / "out", *common, *flags)
    assert max(abs(reward) for name in MEASURES[2:4] for reward in result.metric(name).values()) < 0.03
    by_default = result.metric("dpo_loss")[1] + 20 * result.metric("supervised_loss")[1]
    assert result.metric("loss")[1] == pytest.approx(by_default, rel=1e-4)


SCORING = "scoring the pairs"


def stopped_at_2(result, folder):
    ignored = shutil.ignore_patterns("checkpoint-3", "checkpoint-4", "export", "adapter")
    return shutil.copytree(result.folder, folder, ignore=ignored)


def test_a_resume_is_exact_and_reads_the_reference(tmp_path, common, launched):
    unbroken, (_, ranks, flags, own) = launched("zero3"), LAYOUTS["zero3"]
    resumed = train(stopped_at_2(unbroken, tmp_path / "out"), *common, *flags, *own, ranks=ranks)
    assert (resumed.run["resumed_from_step"], SCORING in unbroken.output, SCORING in resumed.output) == (2, True, False)
    assert_same_run(resumed, unbroken, tolerance=0)


def test_a_damaged_reference_is_computed_again_from_the_base_not_the_checkpoint(tmp_path, common, one_process):
    folder, flags = stopped_at_2(one_process(FULL), tmp_path / "out"), [*common, *FULL, *split(6)]
    stored = (folder / "reference.safetensors").read_bytes()
    assert "--dpo.beta was 0.1" in refusal(folder, *flags, "--dpo.beta", 0.2)
    assert "other data" in refusal(folder, *flags, "--data.min-seconds", 2.5)
    assert (folder / "reference.safetensors").read_bytes() == stored

    (folder / "reference.safetensors").write_bytes(stored[:-4] + bytes(4))
    resumed = train(folder, *flags)
    assert (resumed.run["resumed_from_step"], SCORING in resumed.output) == (2, True)
    assert_same_run(resumed, one_process(FULL), tolerance=0)


def test_a_dry_run_can_trace_the_loss(tmp_path, common):
    result = Job(tmp_path / "out", *common, *split(1), "--dry-run").finish()
    assert "Estimated time" in result.output, result.output
