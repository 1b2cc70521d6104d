"""The real train.py with the operators' double: the same run on every layout, and no operation that an NPU lacks."""

import functools
import re

import pytest
import torch

from tests import npu_double
from tests.dispatch_guard import Guard, guard_training
from tests.ranks import Job, assert_same_run, refusal, train, zero

pytestmark = [pytest.mark.launch, npu_double.needs_double]

# SGD passes a gradient's error on unchanged, where Adam would hide its scale.
SHORT = ["--training.steps", 2, "--data.validation-fraction", 0, "--training.report-to"]
SGD = ["--optimizer.name", "sgd", "--optimizer.lr", 0.5]
LORA = ["--lora.enabled", "--lora.target-modules", "q_proj", "k_proj", "v_proj", "gate_proj", "down_proj"]
HALF = ["--training.micro-batch-size", 2]
FSDP = ["--parallelism.data-parallel-shard-degree", -1, *HALF]
BF16 = ["--training.precision", "bf16"]
RECOMPUTE = ["--training.recompute"]
PLAIN = ["--model.converters"]


def as_on_npu(*more):
    from tunebook.training.trainer import RecipeTrainer

    npu_double.install()
    fit = RecipeTrainer.fit

    def counted(self):
        best = fit(self)
        print(f"fused: {' '.join(sorted(npu_double.CALLS))}.", flush=True)
        return best

    RecipeTrainer.fit = counted
    for step in more:
        step()


def fused(result):
    return [found.split() for found in re.findall(r"fused: ([\w ]*)\.", result.output)]


ALL = ["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]
LAYOUTS = {
    "single": (1, [], []),
    "lora-recompute": (1, LORA, RECOMPUTE),
    "lora-zero3-recompute": (2, LORA, zero(3) + HALF + RECOMPUTE),
    "fsdp2-recompute": (2, [], FSDP + RECOMPUTE),
    "tensor": (2, [], ["--parallelism.tensor-parallel-degree", 2, *zero(1)]),
    "ulysses-zero3": (2, [], ["--parallelism.context-parallel-degree", 2, *zero(3)]),
    "bf16-lora": (1, LORA, BF16),
    "bf16-zero2": (2, [], BF16 + zero(2) + HALF),
    "bf16-fsdp2": (2, [], BF16 + FSDP),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda *flags: train(tmp_path_factory.mktemp("plain") / "out", *SHORT, *SGD, *flags))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_converted_run_equals_a_plain_one(tmp_path, plain, layout):
    ranks, shared, own = LAYOUTS[layout]
    result = train(tmp_path / "out", *SHORT, *SGD, *shared, *own, ranks=ranks, before=as_on_npu)
    assert fused(result) == [ALL] * ranks
    assert_same_run(result, plain(*shared), 5e-2 if "bf16" in layout else 1e-4)


GUARDED = {
    "plain": (1, PLAIN),
    "plain-lora": (1, PLAIN + LORA),
    "converted-bf16": (1, [*BF16, *RECOMPUTE, "--loss.label-smoothing", 0.1]),
    "converted-lora": (1, LORA),
    "converted-ddp": (2, []),
    "converted-zero2": (2, zero(2)),
    "converted-zero3": (2, zero(3)),
    "converted-fsdp2": (2, FSDP),
}


@pytest.mark.parametrize("case", GUARDED)
def test_training_uses_nothing_that_an_npu_lacks(tmp_path, case):
    ranks, flags = GUARDED[case]
    before = functools.partial(as_on_npu, guard_training)
    result = train(tmp_path / "out", *SHORT, "--training.max-grad-norm", 0.01, *flags, ranks=ranks, before=before)
    assert fused(result) == [[] if "plain" in case else ALL] * ranks
    assert min(result.metric("grad_norm").values()) > 0.01
    seen = re.search("guarded: (.*)", result.output)[1]
    for part in "log_softmax", "aten::index_add", "norm", "aten::_fused_adamw_":
        assert part in seen


def without_the_float64_workaround():
    from tunebook.training import workarounds

    workarounds.keep_deepspeed_from_float64 = lambda: None


def test_the_guard_catches_zeros_own_float64(tmp_path):
    before = functools.partial(as_on_npu, guard_training, without_the_float64_workaround)
    result = Job(tmp_path / "out", *SHORT, *zero(2), before=before).finish()
    assert result.statuses == [1]
    assert "an NPU lacks torch.float64" in result.output


def float64_in_backward():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda gradient: gradient.double().float())
    x.sum().backward()


@pytest.mark.parametrize(
    "operation",
    [
        lambda: torch.ones(2).sum(dtype=torch.float64),
        float64_in_backward,
        lambda: torch.polar(torch.ones(2), torch.ones(2)),
        lambda: torch.fft.rfft(torch.ones(4)),
        lambda: torch.ops.aten._flash_attention_forward(*torch.ones(3, 1, 2, 1, 8), None, None, 2, 2, 0, True, False),
    ],
)
def test_the_guard_fails_on_each_kind(operation):
    with pytest.raises(AssertionError, match="an NPU lacks"), Guard():
        operation()


def no_loading():
    from tunebook.models.cosyvoice3.modeling import loading

    loading.load_model = None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.converters", "npu_rmsnorm"], "no converter npu_rmsnorm. Did you mean npu_rms_norm?"),
        (["--model.converters", "npu_rope", "--training.device", "cpu"], "npu_rope needs an Ascend NPU"),
        (["--training.flight-recorder", 100, "--training.device", "cpu"], "a run on CPU makes none"),
        (["--training.device", "npu"], "`tunebook doctor` says why"),
    ],
)
def test_refusals_come_before_the_model_loads(tmp_path, flags, message):
    assert message in refusal(tmp_path / "out", *flags, before=no_loading)
    assert not (tmp_path / "out").exists()
