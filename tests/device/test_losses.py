"""The chunked loss against torch's own cross-entropy of whole logits. The engines meet it in the recipes' tests."""

import peft
import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from tunebook.device import losses
from tunebook.device.losses import linear_cross_entropy

WIDTH, WORDS = 16, 300


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 7 * WORDS)


def network(kind):
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": nn.Embedding(WORDS, WIDTH), "head": nn.Linear(WIDTH, WORDS, bias=kind != "tied")})
    if kind == "tied":
        model.head.weight = model.table.weight
    elif kind == "frozen":
        model.head.requires_grad_(False)
    elif kind in ("lora", "copy"):
        targets, whole = (["head"], ["table"]) if kind == "lora" else (["table"], ["head"])
        settings = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=whole, init_lora_weights=False)
        peft.inject_adapter_in_model(settings, model)
    return model


def stock(head, hidden, targets, softcap=None, smoothing=0):
    logits = head(hidden).float()
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    if smoothing:
        wanted = torch.full_like(logits, smoothing / (WORDS - 1)).scatter(1, targets[:, None], 1 - smoothing)
        loss = nn.functional.kl_div(logits.log_softmax(-1), wanted, reduction="sum")
    else:
        loss = nn.functional.cross_entropy(logits, targets, reduction="sum")
    return loss, (logits.argmax(-1) == targets).sum()


def outcome(function, kind, count=40, autocast=None, scale=0.37, **options):
    model = network(kind)
    ids, targets = torch.randint(WORDS, (2, count))
    targets[::3] = model.head(model.table(ids)).argmax(-1)[::3]
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss, correct = function(model.head, model.table(ids), targets, **options)
    (loss * scale).backward()
    return {"loss": loss, "correct": correct} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", ["bias", "tied", "frozen", "lora", "copy"])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "smoothing": 0.1}, {"count": 1}, {"count": 0}], ids=str)
def test_equals_stock(kind, options):
    ours, theirs = (outcome(function, kind, **options) for function in (linear_cross_entropy, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1e-6), (torch.float16, 2.0**16)])
def test_under_autocast_with_any_loss_scale(dtype, scale):
    ours, exact = outcome(linear_cross_entropy, "bias", 40, dtype, scale), outcome(stock, "bias", scale=scale)
    for name in exact.keys() - {"correct"}:
        assert ours[name].dtype == torch.float32
        assert 0 < (ours[name] - exact[name]).norm() < 2 * torch.finfo(dtype).eps * exact[name].norm(), name


def test_16_bit_matmuls_get_a_padded_vocabulary():
    with profile(record_shapes=True) as trace:
        ours = outcome(linear_cross_entropy, "lora", 7, torch.bfloat16, smoothing=0.1)
    products = [event.input_shapes for event in trace.events() if event.name in ("aten::mm", "aten::addmm_")]
    assert sum(any(320 in shape for shape in shapes) for shapes in products) == 5  # two forward, and three backward
    exact = outcome(stock, "lora", 7, smoothing=0.1)
    assert all((ours[name] - exact[name]).norm() < 0.03 * exact[name].norm() for name in exact.keys() - {"correct"})


def test_fp16_does_not_overflow_where_a_lower_loss_scale_could_not_help():
    head = nn.Linear(WIDTH, WORDS, bias=False).half()
    hidden = torch.zeros(7, WIDTH).half().index_fill(1, torch.tensor(0), 30_000)
    (linear_cross_entropy(head, hidden, torch.zeros(7, dtype=torch.int64))[0] / 100).backward()
    assert head.weight.grad[0, 0].item() == pytest.approx(-2100, rel=0.01)


@pytest.mark.parametrize(("kind", "training", "products"), [("bias", True, 3), ("frozen", True, 2), ("bias", False, 1)])
def test_repeats_no_product_and_holds_one_chunk(kind, training, products):
    head, hidden = network(kind).head, torch.randn(70, WIDTH, requires_grad=True)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    with profile(profile_memory=True) as trace, counter, torch.set_grad_enabled(training):
        loss, _ = linear_cross_entropy(head, hidden, torch.randint(WORDS, (70,)))
        if training:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 70 * WIDTH * WORDS
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) <= 4 * WIDTH * WORDS  # the weight's size
    assert head(hidden).shape == (70, WORDS)
