"""Converted models against plain ones: NPU operators through their double, and 8 bits as torchao emulates them."""

import functools
import importlib.util
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config

from tests import npu_double, ranks
from tests.dispatch_guard import guard_training
from tests.ranks import ROOT, assert_same_run, zero
from tunebook.data.packing import pack
from tunebook.device import converters, float8
from tunebook.device.comparison import largest_error
from tunebook.errors import UserError
from tunebook.models.deepseek_v3.config import DEMO, FLAVOURS
from tunebook.models.deepseek_v3.model import BIAS, new_model
from tunebook.models.deepseek_v3.parallelize import GROUPED_FLOAT8, LINEAR_FLOAT8, choose_converters, converters_for

train = functools.partial(ranks.train, script=ROOT / "recipes/deepseek_v3/train.py")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
FAMILY = converters_for(CPU)
FLOAT8 = [LINEAR_FLOAT8, GROUPED_FLOAT8]
SHORT = ["--preset", "demo", "--training.report-to", "--data.validation-fraction", 0, "--data.max-seq-len", 32]
SHORT += ["--training.log-interval", 1]
SPLIT = ["--parallelism.expert-parallel-degree", 2, "--training.micro-batch-size", 3, "--training.recompute"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 8}
CALLS_PER_PASS = {
    "npu_rms_norm": {"npu_rms_norm": 20},
    "npu_rope": {"npu_rotary_mul": 8},
    "npu_swiglu": {"npu_swiglu": 4},
    "npu_fusion_attention": {"npu_fusion_attention": 4},
    "npu_permute": {"npu_moe_token_permute": 3, "npu_moe_token_unpermute": 3},
    "npu_gmm": {"npu_grouped_matmul": 18, "npu_swiglu": 3},
}


def sizes(**changes):
    return DeepseekV3Config(**FLAVOURS[DEMO] | {"vocab_size": 50, "initializer_range": 0.1} | changes)


def trial(names, bf16=False, fixed_routes=False, **changes):
    """The loss and gradients of one row, on a model with a multi-token layer and an expert that gets no token."""
    model = new_model(sizes(**changes), seed=1)
    for block in model.moe_blocks().values():
        getattr(block.gate, BIAS)[5] = -10
        if fixed_routes:  # or rounding would send some tokens elsewhere
            getattr(block.gate, BIAS)[1:3] = 10
    before = dict(model.named_parameters())
    converters.convert(model, names, family=FAMILY)
    assert all(before.pop(name) is parameter for name, parameter in model.named_parameters()) and not before
    texts = [np.random.default_rng(size).integers(50, size=size + 2) for size in (9, 1, 23)]
    row = pack([{"input_ids": x[:-2], "labels": x[1:-1], "later_labels": x[2:, None]} for x in texts])
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model(**row).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture
def double(monkeypatch):
    npu_double.install(monkeypatch)


@npu_double.needs_double
@pytest.mark.parametrize("name", FAMILY.npu)
def test_each_npu_converter_calls_its_operators_and_changes_no_result(double, name):
    assert largest_error(trial([name]), trial([]))[0] < 2e-5
    assert CALLS_PER_PASS[name] == npu_double.CALLS


@npu_double.needs_double
@pytest.mark.parametrize("names", [FAMILY.npu, FAMILY.portable], ids=["npu", "portable"])
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"rope_interleave": False, "q_lora_rank": None}, 2e-5),
        ({"rope_parameters": YARN, "max_position_embeddings": 320}, 5e-5),  # whose tables reach 1.37
        ({"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "max_position_embeddings": 320}, 5e-5),
        ({"bf16": True, "fixed_routes": True}, 8e-2),
    ],
    ids=["halves", "yarn", "published-yarn", "bf16"],
)
def test_all_together_under_each_rotation_and_autocast(double, names, changes, tolerance):
    assert largest_error(trial(names, **changes), trial([], **changes))[0] < tolerance


def as_on_npu():
    npu_double.install()
    guard_training()


@npu_double.needs_double
@pytest.mark.launch
def test_a_run_with_split_experts_on_the_npus_operators_equals_a_plain_one(tmp_path):
    flags = [*SHORT, "--training.steps", 2, "--optimizer.name", "sgd", "--optimizer.lr", 0.3]
    fused = train(tmp_path / "fused", *flags, *SPLIT, *zero(2), ranks=2, before=as_on_npu)
    assert f"Converters: {', '.join(FAMILY.npu)}\n" in fused.output and "guarded: " in fused.output
    assert_same_run(fused, train(tmp_path / "plain", *flags, "--model.converters"))


@npu_double.needs_double
def test_auto_is_the_devices_exact_operators(monkeypatch):
    assert choose_converters(["auto"], CPU, sizes(), "fp32") == ["rms_norm", "rope", "swiglu"]
    with pytest.raises(UserError, match="npu_gmm needs an Ascend NPU"):
        choose_converters(["npu_gmm"], CPU, sizes(), "fp32")
    npu_double.install(monkeypatch)
    assert choose_converters(["auto"], CPU, DeepseekV3Config.from_dict(dict(FLAVOURS["builtin:671b"])), "bf16") == [
        *CALLS_PER_PASS
    ]
    for name, changes in {
        "npu_gmm": {"moe_intermediate_size": 32768},
        "npu_permute": {"num_experts_per_tok": 513},
        "npu_rope": {"qk_rope_head_dim": 896},
        "npu_fusion_attention": {"v_head_dim": 776},
    }.items():
        assert name not in choose_converters(["auto"], CPU, sizes(**changes), "bf16")
        with pytest.raises(UserError, match=f"{name} needs a model with"):
            choose_converters([name], CPU, sizes(**changes), "bf16")


@pytest.fixture
def torchao(monkeypatch):
    """scripts/test.sh installs it off the path. Ranks inherit the path."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "float8"))
    if not importlib.util.find_spec("torchao"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("torchao is absent; scripts/test.sh installs it")


def rounded(x, axis):
    """To FP8 and back, with a power of two as the scale along each line."""
    scale = (448 / x.abs().amax(axis, keepdim=True)).log2().floor().exp2()
    return (x * scale).to(torch.float8_e4m3fn).float() / scale


def test_all_three_products_of_an_expert_take_8_bit_operands(torchao):
    torch.manual_seed(0)
    rows, weight, slope = torch.randn(12, 32), torch.randn(3, 16, 32), torch.randn(12, 16)
    output = float8.grouped_mm(rows.requires_grad_(), weight.requires_grad_(), torch.tensor([5, 0, 7]))
    output.backward(slope)
    assert not weight.grad[1].any()
    for w, for_w, part in (weight[0], weight.grad[0], slice(5)), (weight[2], weight.grad[2], slice(5, 12)):
        x, dy = rows[part], slope[part]
        torch.testing.assert_close(output[part], rounded(x, 1) @ rounded(w, 1).T)
        torch.testing.assert_close(rows.grad[part], rounded(dy, 1) @ rounded(w, 0))
        torch.testing.assert_close(for_w, rounded(dy, 0).T @ rounded(x, 0))


def test_8_bits_cover_the_projections_that_fit_and_nothing_else(torchao):
    model = new_model(sizes(), seed=1)
    converters.convert(model, choose_converters([LINEAR_FLOAT8, "auto"], CPU, model.config, "fp32"), family=FAMILY)
    assert float8.plain_layers(model) == ["eh_proj", "kv_a_proj_with_mqa", "lm_head"]
    ran = []
    layers = [layer for layer in model.modules() if type(layer).__name__ == "Float8Linear"]
    for layer in layers:
        assert "forward" not in vars(layer)  # swiglu's would go round the rounding
        layer.register_forward_hook(lambda layer, *_: ran.append(layer))
    model(**pack([{"input_ids": np.arange(5), "labels": np.arange(5), "later_labels": np.arange(5)[:, None]}]))
    assert len(ran) == len(layers) == 4 * 7


@pytest.mark.parametrize(("names", "bf16"), [([LINEAR_FLOAT8], False), ([GROUPED_FLOAT8], False), (FLOAT8, True)])
def test_8_bits_change_the_gradients_a_little(torchao, names, bf16):
    options = {"fixed_routes": True, "initializer_range": 0.02}
    assert 0.02 < largest_error(trial(names, bf16, **options), trial([], **options))[0] < 0.25


@pytest.mark.launch
def test_a_run_in_8_bits_learns_as_a_plain_one_does(torchao, tmp_path):
    flags = [*SHORT, "--training.steps", 8, "--training.num-mtp-modules", 0]
    plain = train(tmp_path / "plain", *flags).metric("loss")
    result = train(tmp_path / "float8", *flags, *SPLIT, *zero(2), "--model.converters", "auto", *FLOAT8, ranks=2)
    assert "emulated" in result.output and "multiples of 16: kv_a_proj_with_mqa" in result.output
    assert not re.search("Failed to load|Enum subclass", result.output)
    losses = result.metric("loss")
    assert losses == pytest.approx(plain, rel=5e-3) and losses != pytest.approx(plain, rel=1e-5)
    assert losses[8] < 0.9 * losses[1]


@pytest.mark.parametrize("name", FLOAT8)
def test_8_bits_are_refused_with_the_reason(torchao, monkeypatch, name):
    def reason(device, precision="bf16", **changes):
        with pytest.raises(UserError, match=name) as refusal:
            choose_converters([name], device, sizes(**changes), precision)
        return str(refusal.value)

    assert re.search("multiples? of 16", reason(CPU, hidden_size=72))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert "compute capability 8.9 or more" in reason(CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert "needs --training.precision bf16" in reason(CUDA, "fp32")
    assert choose_converters([name], CUDA, sizes(), "bf16") == [name]
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert "pip install" in reason(CPU)
    monkeypatch.setattr(converters, "DEVICE_TYPE", "cpu")
    assert "no 8-bit kernels" in reason(CPU)
