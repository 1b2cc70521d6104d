import copy
from types import SimpleNamespace

import pytest
import torch

from tunebook.config.sections import OptimizerConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.training.optimizers import build_optimizer

CPU = torch.device("cpu")


@pytest.fixture
def model():
    return load_model(open_folder(DEMO))


def step(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    optimizer.step()


@pytest.mark.parametrize("fused", [True, False])
def test_swapping_changes_no_bit(model, fused):
    config, twin = OptimizerConfig(lr=0.01, weight_decay=0.1, fused=fused), copy.deepcopy(model)
    plain, swapped = build_optimizer(config, model, CPU), build_optimizer(config, twin, CPU, swap=True)
    assert bool(plain.defaults["fused"]) == fused
    for seed in range(3):
        step(model, plain, seed)
        step(twin, swapped, seed)
    assert all(a.equal(b) for a, b in zip(model.parameters(), twin.parameters(), strict=True))


@pytest.mark.parametrize(("rule", "scale"), [("match_rms_adamw", 0.2 * 160**0.5), ("original", (160 / 64) ** 0.5)])
def test_muon_takes_the_layers_matrices_and_adamw_the_rest(model, rule, scale):
    before = copy.deepcopy(model.state_dict())
    config = OptimizerConfig(name="muon", lr=0.01, muon_lr=0.03, muon_adjust_lr_fn=rule)
    step(model, build_optimizer(config, model, CPU), seed=0)
    parameters = dict(model.named_parameters())

    name = "model.layers.1.mlp.up_proj.weight"
    x = parameters[name].grad.T / parameters[name].grad.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    expected = -0.03 * scale * x.T
    assert (parameters[name] - before[name] - expected).norm() < 1e-4 * expected.norm()  # bf16 would miss by 1e-2

    for name in "llm_decoder.weight", "speech_embedding.weight", "model.embed_tokens.weight", "model.norm.weight":
        assert (parameters[name] - before[name]).abs().median().item() == pytest.approx(0.01, rel=1e-3)


def test_on_an_npu_the_fp16_scaler_unscales_and_skips_for_fused_adamw(model, monkeypatch):
    """torch_npu's scaler calls `step(grad_scaler=...)` on an optimizer that offers to do both by itself."""
    monkeypatch.setattr("tunebook.training.optimizers._has_fused_adamw", lambda _: True)
    optimizer, scaler = build_optimizer(OptimizerConfig(), model, SimpleNamespace(type="npu")), torch.GradScaler("cpu")
    weight, seen = next(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.max().item()))
    for factor in 3, torch.inf:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.defaults["fused"] and seen == [3]
