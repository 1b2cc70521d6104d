"""One global batch gives one result, whatever runs it."""

import pytest
import torch

from tests.ranks import assert_same_run, assert_same_tensors, train, zero

pytestmark = pytest.mark.launch

# 19 clips in batches of 6 leave one for each epoch's last step, so some rows are empty. 5 are held out.
# The gradient's norm is above the clipping limit, and the interleaving coin is on.
COMMON = ["--data.validation-fraction", 0.2, "--training.epochs", 1.5, "--training.max-grad-norm", 0.8]
COMMON += ["--data.test-fraction", 0]
COMMON += ["--optimizer.weight-decay", 0.1, "--optimizer.schedule", "cosine", "--optimizer.warmup-ratio", 0.2]
LORA = ["--lora.enabled", "--lora.rank", 3, "--lora.train-speech-head", "--lora.train-speech-embedding"]
SGD = ["--optimizer.name", "sgd", "--optimizer.lr", 0.1]
FSDP = ["--parallelism.data-parallel-shard-degree"]
CONTEXT = ["--parallelism.context-parallel-degree", 2]
TENSOR = ["--parallelism.tensor-parallel-degree", 2]


def split(size, accumulation=1):
    return ["--training.micro-batch-size", size, "--training.gradient-accumulation-steps", accumulation]


LAYOUTS = {
    "accumulation": ("single", 1, split(2, 3)),
    "ddp": ("ddp", 2, split(3)),
    "ddp-accumulation": ("ddp", 2, split(1, 3)),
    "zero0": ("zero0", 2, zero(0) + split(1, 3)),
    "zero1": ("zero1", 2, zero(1) + split(1, 3)),
    "zero2": ("zero2", 2, zero(2) + split(1, 3)),
    "zero2-offload": ("zero2", 2, zero("2_offload") + split(1, 3)),
    "zero3": ("zero3", 2, zero(3) + split(1, 3)),
    "zero3-offload": ("zero3", 2, zero("3_offload") + split(1, 3)),
    "fsdp2": ("fsdp2", 2, [*FSDP, -1, *split(1, 3)]),
}
MORE_LAYOUTS = {
    "zero2-one-process": ("zero2", 1, zero(2) + split(6)),
    "zero3-three-ranks-recompute": ("zero3", 3, [*zero(3), *split(2), "--training.recompute"]),
    "ulysses": ("ddp", 2, CONTEXT + split(2, 3)),
    "ulysses-zero3": ("zero3", 2, CONTEXT + zero(3) + split(2, 3)),
    "ulysses-hybrid-fsdp2": ("fsdp2", 4, [*FSDP, 2, *CONTEXT, *split(1, 3)]),
    "tensor": ("zero1", 2, TENSOR + zero(1) + split(2, 3)),
    "tensor-two-replicas": ("zero2", 4, TENSOR + zero(2) + split(1, 3)),
    "swap": ("ddp", 2, ["--training.swap-optimizer", *split(3)]),
    "swap-zero2": ("zero2", 2, ["--training.swap-optimizer", *zero(2), *split(3)]),
    "loader-workers": ("ddp", 2, ["--loader.num-workers", 2, "--loader.prefetch-factor", 1, *split(1, 3)]),
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """The oracle: the whole global batch in one row, by the settings that it shares with the run under test."""
    runs = {}

    def get(flags):
        key = tuple(flags)
        if key not in runs:
            runs[key] = train(tmp_path_factory.mktemp("oracle") / "out", *COMMON, *flags, *split(6))
        return runs[key]

    return get


def check(tmp_path, one_process, layout, flags, tolerance=1e-4):
    engine, ranks, own = (LAYOUTS | MORE_LAYOUTS)[layout]
    result, expected = train(tmp_path / "out", *COMMON, *flags, *own, ranks=ranks), one_process(flags)
    assert (result.run["engine"], result.run["world_size"]) == (engine, ranks)
    assert_same_run(result, expected, tolerance)
    for name in "eval_loss", "lr":
        assert result.metric(name) == pytest.approx(expected.metric(name), rel=tolerance)
    return result, expected


def test_the_oracle_clips_and_crosses_an_uneven_epoch_end(one_process):
    result = one_process([])
    assert (result.run["engine"], result.run["threads"]) == ("single", 1)
    assert min(result.metric("grad_norm").values()) > 0.8
    assert [round(epoch * 19) for epoch in result.metric("epoch").values()] == [0, 6, 12, 18, 19, 25, 31]


@pytest.mark.parametrize("layout", LAYOUTS | MORE_LAYOUTS)
def test_full_fine_tuning_matches_one_process(tmp_path, one_process, layout):
    result, expected = check(tmp_path, one_process, layout, [])
    # Adam's update hides the scale of the gradient, but its first moment does not.
    assert_same_tensors(result.tensors("optimizer.exp_avg"), expected.tensors("optimizer.exp_avg"), 1e-3)
    assert result.run["optimizer"] == ("SwappedAdamW" if layout == "swap" else "AdamW")


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "accumulation" not in name] + ["ulysses"])
def test_lora_matches_one_process_and_its_adapter_is_whole(tmp_path, one_process, layout):
    from safetensors.torch import load_file

    result, expected = check(tmp_path, one_process, layout, LORA + SGD)
    adapters = [load_file(run.folder / "adapter/adapter_model.safetensors") for run in (result, expected)]
    assert len(adapters[0]) == 2 * 4 * 2 + 2
    assert all(tensor.abs().max() > 0 for tensor in adapters[0].values())
    assert_same_tensors(*adapters)


def forbid_gathering():
    import deepspeed.comm

    deepspeed.comm.all_gather_into_tensor = None


def test_zero_on_cpu_shares_the_new_weights_without_a_second_copy(tmp_path, one_process):
    result = train(tmp_path / "out", *COMMON, *zero(2), *split(2), ranks=3, before=forbid_gathering)
    assert_same_run(result, one_process([]))


def count_layer_passes():
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

    def note(module, _inputs):
        if isinstance(module, Qwen2MLP) and module.training:
            print("layer pass", flush=True)

    torch.nn.modules.module.register_module_forward_pre_hook(note)


def test_recomputation_runs_each_layer_twice_for_the_same_adapters(tmp_path):
    flags = [*COMMON, *LORA[:3], *SGD, *split(6), "--model.pass-tokens", 0]
    plain = train(tmp_path / "plain", *flags, before=count_layer_passes)
    again = train(tmp_path / "again", *flags, "--training.recompute", before=count_layer_passes)
    assert (plain.output.count("layer pass"), again.output.count("layer pass")) == (6 * 2, 6 * 2 * 2)
    assert_same_run(again, plain, tolerance=0)


@pytest.mark.parametrize("layout", ["ddp", "zero0"])
def test_muon_matches_one_process(tmp_path, one_process, layout):
    # Muon orthogonalises in bf16, which magnifies the last bit of a differently ordered sum.
    result, _ = check(tmp_path, one_process, layout, ["--optimizer.name", "muon"], tolerance=1e-2)
    assert result.run["optimizer"] == "MuonWithAdamW"
    assert len(result.tensors("optimizer.momentum_buffer")) == 2 * 7


def test_loss_per_sample_matches_one_process(tmp_path, one_process):
    _, expected = check(tmp_path, one_process, "ddp-accumulation", ["--loss.normalize", "sample"])
    assert expected.metric("loss")[1] > 30 * one_process([]).metric("loss")[1]


STILL = ["--optimizer.lr", 0, "--training.epochs", 0.3]


@pytest.mark.parametrize("layout", ["ddp", "zero0", "zero2", "zero3", "fsdp2"])
def test_bf16_stays_close_and_keeps_exact_fp32_weights(tmp_path, one_process, layout):
    engine, ranks, own = LAYOUTS[layout]
    bf16 = ["--training.precision", "bf16", "--training.reduce-dtype", "fp32"]
    result, expected = train(tmp_path / "out", *COMMON, *STILL, *bf16, *own, ranks=ranks), one_process(STILL)
    assert (result.run["engine"], result.run["precision"]) == (engine, "bf16")
    assert result.metric("loss") != expected.metric("loss")
    for name in "loss", "grad_norm":
        assert result.metric(name) == pytest.approx(expected.metric(name), rel=2e-2)
    assert_same_tensors(result.tensors("optimizer.exp_avg"), expected.tensors("optimizer.exp_avg"), 0.1)
    assert_same_tensors(result.tensors(), expected.tensors(), tolerance=0)


def allow_fp16_on_cpu():
    """With a first loss scale that overflows, and the scaler that accelerate makes only for accelerators."""
    from deepspeed.accelerator import get_accelerator

    from tunebook.training import setup, trainer

    setup.resolve_precision = lambda wanted, _device: wanted
    get_accelerator().is_fp16_supported = lambda: True
    get_accelerator().supported_dtypes = lambda: [torch.float32, torch.float16]
    real = trainer.RecipeTrainer.fit

    def fit(self):
        if self.is_deepspeed_enabled:
            self.args.hf_deepspeed_config.config["fp16"] |= {"initial_scale_power": 21, "hysteresis": 1}
        else:
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**21)
        return real(self)

    trainer.RecipeTrainer.fit = fit


@pytest.mark.parametrize("engine", [[], zero(2), zero(3)], ids=["single", "zero2", "zero3"])
def test_fp16_finds_its_scale_updates_rightly_and_keeps_the_scale_over_a_resume(tmp_path, engine):
    # Every step takes the same batch at the same weights, so Adam's first moment is a known share of one gradient.
    flags = ["--optimizer.lr", 0, "--data.max-seconds", 2.45, "--data.validation-fraction", 0]
    flags += ["--training.micro-batch-size", 24, "--model.interleave-probability", 0]
    exact = train(tmp_path / "exact", *flags, "--training.steps", 1).tensors("optimizer.exp_avg")
    for steps in 7, 9:
        half = [*engine, "--training.precision", "fp16", "--training.steps", steps]
        result = train(tmp_path / "out", *flags, *half, before=allow_fp16_on_cpu)
    taken = list(result.metric("loss"))
    assert 1 < taken[0] <= 7
    assert taken == list(range(taken[0], 10))
    share = (1 - 0.9 ** len(taken)) / 0.1
    assert_same_tensors(result.tensors("optimizer.exp_avg"), {name: share * m for name, m in exact.items()}, 0.02)
