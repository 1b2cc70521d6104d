"""The flow through the recipe: one global batch gives one result, whatever runs it."""

import functools
import shutil

import pytest
import torch

from tests.dispatch_guard import guard_training
from tests.ranks import assert_same_run, assert_same_tensors, refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.models.cosyvoice3 import PRESETS
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.locate import open_folder

pytestmark = pytest.mark.launch

FLOW = ["--model.train-module", "flow", "--training.report-to"]
# The few short clips leave an epoch's last step with an empty row.
COMMON = [*FLOW, "--data.max-seconds", 2.7, "--training.max-grad-norm", 0.8]
THREE = ["--training.steps", 3]
# SGD passes a gradient's error on unchanged, where Adam would hide its scale.
EXACT = [*COMMON, *THREE, "--flow.dropout", 0, "--optimizer.name", "sgd", "--optimizer.lr", 0.5]
LORA = ["--lora.enabled", "--lora.rank", 3]
FSDP = ["--parallelism.data-parallel-shard-degree", -1]
SPLIT = ["--training.micro-batch-size", 1, "--training.gradient-accumulation-steps", 2]
LAYOUTS = {
    "ddp": ["--loader.num-workers", 1, "--flow.mel-cache-gb", 0],
    **{f"zero{name}": zero(name) for name in (0, 1, 2, "2_offload", 3, "3_offload")},
    "fsdp2": FSDP,
}


def without_export(then=None):
    from tunebook.models import cosyvoice3

    cosyvoice3.export_checkpoint = lambda *_, **__: None
    if then:
        then()


def run(folder, *flags, ranks=1, before=None):
    return train(folder, *flags, ranks=ranks, before=functools.partial(without_export, before))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return run(tmp_path_factory.mktemp("full") / "out", *EXACT, before=guard_training)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return run(tmp_path_factory.mktemp("lora") / "out", *EXACT, *LORA)


def test_the_oracle_learns_ends_an_epoch_unevenly_and_uses_nothing_that_an_npu_lacks(full):
    assert full.metric("eval_loss")[3] < 0.9 * full.metric("eval_loss")[0]
    assert min(full.metric("grad_norm").values()) > 0.8
    epochs = full.metric("epoch")
    assert epochs[3] == 1
    assert epochs[3] - epochs[2] < 0.9 * epochs[1]
    assert "aten::convolution_backward" in full.output


def check(tmp_path, layout, expected, *flags):
    result = run(tmp_path / "out", *EXACT, *SPLIT, *LAYOUTS[layout], *flags, ranks=2)
    assert result.run["engine"] == layout.removesuffix("_offload")
    assert result.metric("eval_loss") == pytest.approx(expected.metric("eval_loss"), rel=1e-4)
    for name in "loss", "grad_norm":
        assert result.metric(name) == pytest.approx(expected.metric(name), rel=1e-4)
    torch.testing.assert_close(result.tensors(), expected.tensors(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_full_fine_tuning_matches_one_process(tmp_path, full, layout):
    check(tmp_path, layout, full)


@pytest.mark.parametrize("layout", ["zero3", "fsdp2"])
def test_lora_with_recomputation_matches_one_process(tmp_path, lora, layout):
    check(tmp_path, layout, lora, *LORA, "--training.recompute")


def test_lora_adapts_attention_and_its_checkpoint_loads(lora):
    from tunebook.models.cosyvoice3.modeling.loading import load_trained
    from tunebook.training.checkpoints import Checkpoint

    weights, base = lora.tensors(), open_folder(DEMO)
    assert len(weights) == 2 * 4 * 2
    assert all(tensor.any() for tensor in weights.values())
    config = parse_config(PRESETS, ["--config", str(lora.folder / "config.yaml")])
    merged = load_trained(Checkpoint.open(lora.folder / "checkpoint-3"), config, base).merge_and_unload().state_dict()
    layer, before = "decoder.estimator.transformer_blocks.1.attn.to_out.0", torch.load(base.root / "flow.pt")
    assert merged.keys() == before.keys()
    change = 32 / 3 * weights[f"{layer}.lora_B.weight"] @ weights[f"{layer}.lora_A.weight"]
    assert_same_tensors({layer: merged[f"{layer}.weight"] - before[f"{layer}.weight"]}, {layer: change}, 1e-2)


@pytest.mark.parametrize("flags", [[], zero(3), FSDP], ids=["autocast", "zero3", "fsdp2"])
def test_bf16_stays_close(tmp_path, full, flags):
    ranks = 2 if flags == FSDP else 1
    half = ["--training.precision", "bf16", "--training.micro-batch-size", 4 // ranks, "--training.steps", 1]
    result = run(tmp_path / "out", *COMMON, "--flow.dropout", 0, *half, *flags, ranks=ranks)
    assert result.metric("loss")[1] != full.metric("loss")[1]
    for name in "loss", "grad_norm":
        assert result.metric(name)[1] == pytest.approx(full.metric(name)[1], rel=2e-2)


def test_a_resume_with_dropout_and_recomputation_is_bit_exact(tmp_path, full):
    flags = [*COMMON, *THREE, "--checkpoint.interval", 1, "--checkpoint.keep", 0]
    unbroken = run(tmp_path / "unbroken", *flags)
    assert unbroken.metric("loss")[1] != full.metric("loss")[1]
    assert unbroken.metric("eval_loss")[0] == full.metric("eval_loss")[0]
    shutil.copytree(unbroken.folder, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-[23]"))
    resumed = run(tmp_path / "out", *flags, "--training.recompute")
    assert resumed.run["resumed_from_step"] == 1
    assert_same_run(resumed, unbroken, tolerance=0)
    assert "--model.train-module was flow" in refusal(tmp_path / "out", *COMMON[2:])
