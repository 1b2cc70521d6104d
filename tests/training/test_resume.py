"""The same command again goes on where the run stopped, on any layout."""

import json
import re
import shutil

import pytest
import torch

from tests.ranks import assert_same_run, assert_same_tensors, refusal, train, zero

pytestmark = pytest.mark.launch

# 24 clips in batches of 6: step 3 is in the middle of an epoch, and step 5 starts the next.
COMMON = ["--data.validation-fraction", 0, "--checkpoint.keep", 0, "--checkpoint.interval", 3]
LORA = ["--lora.enabled", "--lora.dropout", 0.1, "--lora.rank", 3, "--lora.train-speech-head"]
BF16 = ["--training.precision", "bf16"]
FSDP = ["--parallelism.data-parallel-shard-degree", -1]
TENSOR = ["--parallelism.tensor-parallel-degree", 2]


def steps(count, size):
    return [*COMMON, "--training.steps", count, "--training.micro-batch-size", size]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "out", *steps(6, 6))


def stopped_at_3(result, folder):
    """A copy of the run, as a crash just before its second checkpoint would have left it."""
    shutil.copytree(result.folder, folder, ignore=shutil.ignore_patterns("checkpoint-6", "export", "adapter"))
    return folder


def print_a_draw_in_each_step():
    from tunebook.training.trainer import RecipeTrainer

    real = RecipeTrainer.compute_loss
    RecipeTrainer.compute_loss = lambda *given: print(f"drew {torch.rand(1).item()};", flush=True) or real(*given)


def test_dropout_has_other_draws_in_each_step_and_on_each_rank(tmp_path):
    result = train(tmp_path / "out", *steps(3, 1), ranks=2, before=print_a_draw_in_each_step)
    assert len(set(re.findall("drew (.*?);", result.output))) == 6


def test_three_steps_and_three_more_equal_six(tmp_path, unbroken):
    assert train(tmp_path / "out", *steps(3, 6)).run["resumed_from_step"] is None
    resumed = train(tmp_path / "out", *steps(6, 6))
    assert resumed.run["resumed_from_step"] == 3
    assert_same_run(resumed, unbroken, tolerance=0)


@pytest.mark.parametrize(
    ("engine", "ranks", "flags"),
    [
        pytest.param("single", 1, LORA, id="single-lora"),
        pytest.param("zero2", 2, zero(2), id="zero2"),
        pytest.param("zero2", 2, zero(2) + LORA, id="zero2-lora"),
        pytest.param("zero3", 2, zero(3), id="zero3"),
        pytest.param("zero3", 2, zero(3) + LORA, id="zero3-lora"),
        pytest.param("zero0", 1, [*zero(0), *BF16, "--optimizer.name", "muon"], id="zero0-bf16-muon"),
        pytest.param("zero3", 2, zero("3_offload") + BF16 + LORA, id="zero3-offload-bf16-lora"),
        pytest.param("single", 1, ["--training.swap-optimizer", "--optimizer.schedule", "linear"], id="swap-linear"),
    ],
)
def test_a_resume_is_exact(tmp_path, engine, ranks, flags):
    flags = [*steps(6, 6 // ranks), *flags]
    whole = train(tmp_path / "whole", *flags, ranks=ranks)
    resumed = train(stopped_at_3(whole, tmp_path / "out"), *flags, ranks=ranks)
    assert (resumed.run["engine"], resumed.run["resumed_from_step"]) == (engine, 3)
    assert_same_run(resumed, whole, tolerance=0)
    assert_same_tensors(resumed.tensors("optimizer.exp_avg_sq"), whole.tensors("optimizer.exp_avg_sq"), tolerance=0)


def test_each_step_on_another_engine_and_number_of_ranks(tmp_path, unbroken):
    for step, (engine, ranks, size, flags) in enumerate(
        [
            ("zero2", 2, 3, zero(2)),
            ("zero3", 3, 2, zero(3)),
            ("fsdp2", 2, 3, FSDP),
            ("zero1", 2, 6, zero(1) + TENSOR),
            ("zero2", 1, 6, zero("2_offload")),
            ("ddp", 2, 3, []),
        ],
        start=1,
    ):
        result = train(tmp_path / "out", *steps(step, size), *flags, ranks=ranks)
        assert (result.run["engine"], result.run["resumed_from_step"]) == (engine, step - 1 or None)
        assert (result.folder / "ds_config.json").exists() == engine.startswith("zero")
    assert_same_run(result, unbroken)
    assert_same_tensors(result.tensors("optimizer.exp_avg"), unbroken.tensors("optimizer.exp_avg"), 1e-3)


def test_another_batch_size_reads_on_from_the_same_sample(tmp_path, unbroken):
    flags = [*COMMON, "--training.epochs", 1, "--training.micro-batch-size", 4]
    resumed = train(stopped_at_3(unbroken, tmp_path / "out"), *flags)
    assert [round(epoch * 24) for epoch in resumed.metric("epoch").values()] == [6, 12, 18, 22, 24]
    assert "--training.micro-batch-size was 6, is 4" in resumed.output


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, unbroken):
    folder = shutil.copytree(unbroken.folder, tmp_path / "out")
    file = folder / "checkpoint-6/optimizer.exp_avg.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    resumed = train(folder, *steps(6, 6))
    assert "checkpoint-6 is not a whole checkpoint" in resumed.output
    assert resumed.run["resumed_from_step"] == 3
    assert_same_run(resumed, unbroken, tolerance=0)


def test_a_run_never_silently_starts_over(tmp_path, unbroken):
    folder = stopped_at_3(unbroken, tmp_path / "out")
    (folder / "checkpoint-3/weights.safetensors").unlink()
    assert "there is no earlier one" in refusal(folder, *steps(6, 6))


def test_a_checkpoint_from_a_later_release_is_named_as_such(tmp_path, unbroken):
    manifest = stopped_at_3(unbroken, tmp_path / "out") / "checkpoint-3/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "has format 2" in refusal(tmp_path / "out", *steps(6, 6))


def test_load_continues_in_another_folder(tmp_path, unbroken):
    resumed = train(tmp_path / "out", *steps(6, 6), "--checkpoint.load", unbroken.folder / "checkpoint-3")
    assert list(resumed.metric("loss")) == [4, 5, 6]
    assert_same_tensors(resumed.tensors(), unbroken.tensors(), tolerance=0)
    assert unbroken.checkpoints() == [3, 6]


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    """A run that is best at step 2, and the flags of a second one that loads it and does harm."""
    first = train(tmp_path_factory.mktemp("spoiled") / "first", "--training.steps", 2)
    flags = ["--training.steps", 4, "--optimizer.lr", 0.5, "--checkpoint.load", first.folder]
    return train(first.folder.with_name("second"), *flags), flags


def exported_step(folder):
    return json.loads((folder / "export/tunebook.json").read_text())["step"]


def test_the_best_of_a_loaded_run_stays_the_best(tmp_path, spoiled):
    second, flags = spoiled
    folder = shutil.copytree(second.folder, tmp_path / "out", ignore=shutil.ignore_patterns("export"))
    assert exported_step(second.folder) == exported_step(train(folder, *flags).folder) == 2


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(tmp_path, spoiled):
    second, flags = spoiled
    folder = shutil.copytree(second.folder, tmp_path / "out")
    (folder / "checkpoint-2/weights.safetensors").write_text("cut")
    assert "taking the next best" in train(folder, *flags).output
    assert exported_step(folder) == 4


def print_the_state_after_fit():
    from tunebook.training.trainer import RecipeTrainer

    real = RecipeTrainer.fit

    def fit(self):
        best, state = real(self), self.state
        logged = [line["step"] for line in state.log_history if "loss" in line]
        print(f"state: step {state.global_step} of {state.max_steps}, epoch {state.epoch}, logged {logged}")
        return best

    RecipeTrainer.fit = fit


def test_a_finished_run_only_exports_again(tmp_path, unbroken):
    folder = shutil.copytree(unbroken.folder, tmp_path / "out", ignore=shutil.ignore_patterns("export"))
    again = train(folder, "--config", folder / "config.yaml", before=print_the_state_after_fit)
    assert "already finished" in again.output
    assert f"state: step 6 of 6, epoch 1.5, logged {list(unbroken.metric('loss'))}" in again.output
    assert again.metric("loss") == unbroken.metric("loss")
    assert_same_tensors(*(torch.load(run.folder / "export/llm.pt") for run in (again, unbroken)), tolerance=0)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--data.max-seconds", 2.7], "other data"),
        (["--model.path", "{export}"], "other model weights"),
        (["--lora.enabled"], "--lora.enabled was False, is True"),
        (["--loss.label-smoothing", 0.1], "--loss.label-smoothing was 0.0, is 0.1"),
        (["--checkpoint.load", "{export}"], "--checkpoint.load would have no effect"),
        (["--training.seed", 1], "--training.seed was 42, is 1"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(tmp_path, unbroken, flags, reason):
    folder = stopped_at_3(unbroken, tmp_path / "out")
    before = {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
    flags = [str(flag).format(export=unbroken.folder / "export") for flag in flags]
    assert reason in refusal(folder, *steps(6, 6), *flags)
    assert {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()} == before
