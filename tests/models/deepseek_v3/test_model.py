"""The training model against transformers' own classes, one sample at a time."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.modeling_layers import MtpModel

from tests.ranks import assert_same_tensors
from tunebook.config.sections import OptimizerConfig
from tunebook.data.packing import IGNORE, pack
from tunebook.models.deepseek_v3.balancing import bias_change
from tunebook.models.deepseek_v3.config import DEMO, FLAVOURS
from tunebook.models.deepseek_v3.data import LaterLabels
from tunebook.models.deepseek_v3.model import BIAS, empty_model, new_model
from tunebook.training.optimizers import build_optimizer

IDLE = 5


class Texts:
    def __init__(self, lengths, seed=0):
        self.texts = [np.random.default_rng([seed, n]).integers(50, size=size) for n, size in enumerate(lengths)]

    def build(self, index, rng):
        return {"input_ids": self.texts[index][:-1], "labels": self.texts[index][1:]}

    def row(self, depth, **cut):
        source = LaterLabels(self, depth) if depth else self
        return pack([source.build(index, None) for index in range(len(self.texts))], **cut)


def tiny(depth=0, **sizes):
    """One expert is never chosen."""
    values = FLAVOURS[DEMO] | {"vocab_size": 50, "initializer_range": 0.1, "num_mtp_layers": depth} | sizes
    model = new_model(DeepseekV3Config(**values), seed=1)
    for block in model.moe_blocks().values():
        getattr(block.gate, BIAS).copy_(torch.linspace(-0.05, 0.05, 8))[IDLE] = -10
    return model


def stock_of(model):
    config = copy.deepcopy(model.config)
    config._attn_implementation = config._experts_implementation = "eager"
    stock = DeepseekV3ForCausalLM(config)
    assert not stock.load_state_dict(model.state_dict(), strict=False).missing_keys
    return stock


def gradients(module, prefix=""):
    return {prefix + name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"q_lora_rank": None, "n_group": 2, "topk_group": 1, "v_head_dim": 32, "tie_word_embeddings": True},
        {"rope_parameters": FLAVOURS["builtin:671b"]["rope_parameters"], "max_position_embeddings": 163_840},
    ],
)
def test_loss_gradients_and_load_are_those_of_the_stock_model(sizes):
    model, texts = tiny(**sizes), Texts([9, 2, 17, 5])
    stock, chosen = stock_of(model), {1: [], 2: []}
    for number, heard in chosen.items():
        stock.model.layers[number].mlp.gate.register_forward_hook(lambda _, __, out, to=heard: to.append(out[2]))
    ids = map(torch.from_numpy, texts.texts)
    expected = sum(cross_entropy(stock(x[None, :-1]).logits[0], x[1:], reduction="sum") for x in ids) / 29
    output = model(**texts.row(0))
    (expected + output.loss).backward()
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_tensors(gradients(model), gradients(stock))
    assert output.load.tolist() == [
        torch.cat(heard).flatten().bincount(minlength=8).tolist() for heard in chosen.values()
    ]
    assert not output.load[:, IDLE].any()


def test_multi_token_layers_learn_what_transformers_drafts_with():
    """The reference takes each sample alone, so ours cannot have looked past an end."""
    model, texts = tiny(depth=2), Texts([9, 2, 3, 17, 4])
    model.mtp_loss_weight, stock = 0.7, stock_of(model)
    config = stock.config
    config.first_k_dense_replace = 0  # it numbers the multi-token layers from 0
    drafter = MtpModel(stock, 2)
    drafter.layers.load_state_dict(model.mtp.state_dict())
    main = later = 0
    for ids in map(torch.from_numpy, texts.texts):
        hidden = stock.model(ids[None, :-1]).last_hidden_state
        main += cross_entropy(stock.lm_head(hidden[0]), ids[1:], reduction="sum")
        for depth in range(1, min(3, len(ids) - 1)):
            places = torch.arange(depth, len(ids) - 1)[None]
            hidden = drafter.forward_layer(depth - 1, hidden[:, :-1], places, None, input_ids=ids[places])
            later += cross_entropy(stock.lm_head(hidden[0]), ids[depth + 1 :], reduction="sum") / 2
    output = model(**texts.row(2), num_items_in_batch=10)
    (output.loss + (main + 0.7 * later) / 10).backward()
    assert (output.loss.item(), output.mtp_loss.item()) == pytest.approx(
        (main.item() / 10, later.item() / 10), rel=1e-5
    )
    assert_same_tensors(gradients(model), gradients(stock) | gradients(drafter.layers, "mtp."))
    assert output.load.sum(1).tolist() == [2 * 30, 2 * 30, 2 * 25, 2 * 21]


@pytest.mark.parametrize("seed", range(5))
def test_later_labels_stay_in_their_sample_however_the_row_is_cut(seed):
    rng = np.random.default_rng(seed)
    texts, depth, parts = Texts(rng.integers(2, 9, size=6), seed), rng.integers(1, 5), rng.integers(1, 5)
    slices = [texts.row(depth, part=part, parts=parts) for part in range(parts)]
    found = torch.cat([row["later_labels"][0, row["target_index"]] for row in slices]).tolist()
    assert found == [
        [ids[at + k] if at + k < len(ids) else IGNORE for k in range(2, depth + 2)]
        for ids in texts.texts
        for at in range(len(ids) - 1)
    ]


def test_a_rank_draws_only_its_experts_and_the_same_ones():
    config = tiny().config
    whole, part = (new_model(config, 3, held).state_dict() for held in (None, range(4, 6)))
    assert_same_tensors(part, {name: x[4:6] if x.ndim == 3 else x for name, x in whole.items()}, 0)
    experts = whole["model.layers.1.mlp.experts.down_proj"]
    assert experts.std().item() == pytest.approx(0.1, rel=0.05)
    assert not torch.equal(experts[0], experts[1])
    assert not torch.equal(experts, new_model(config, 4).model.layers[1].mlp.experts.down_proj)


def test_the_router_scores_in_fp32_under_autocast():
    router, hidden = tiny().model.layers[1].mlp.gate, torch.randn(6, 64)
    with torch.autocast("cpu", torch.bfloat16):
        logits = router(hidden)[0]
    assert torch.equal(logits, hidden @ router.weight.T)


def test_the_bias_moves_against_the_load_and_stays_centred():
    change = bias_change(np.array([[9, 4, 2, 1], [3, 3, 3, 3]]), 0.1)
    np.testing.assert_allclose(change, [[-0.125, -0.025, 0.075, 0.075], [0, 0, 0, 0]])


@pytest.mark.parametrize("rule", ["match_rms_adamw", "original"])
def test_muon_updates_each_published_matrix_as_torch_would(rule, monkeypatch):
    monkeypatch.setattr("tunebook.training.optimizers.cpu_has_bf16", lambda: True)  # as torch's own iterates

    def matrices(gate_up, down):
        return [*gate_up[:, :32], *gate_up[:, 32:], *down]

    model = tiny(num_hidden_layers=2)
    experts = model.model.layers[1].mlp.experts
    settings = OptimizerConfig(name="muon", lr=0.01, weight_decay=0.1, muon_adjust_lr_fn=rule)
    ours = build_optimizer(settings, model, torch.device("cpu"))
    copies = [x.detach().clone() for x in matrices(*experts.parameters())]
    theirs = torch.optim.Muon(copies, lr=0.01, weight_decay=0.1, adjust_lr_fn=rule)
    for _ in range(2):
        for stack in experts.parameters():
            stack.grad = torch.randn_like(stack)
        for matrix, slope in zip(copies, matrices(*gradients(experts).values()), strict=True):
            matrix.grad = slope.clone()
        ours.step()
        theirs.step()
    assert all(map(torch.equal, matrices(*experts.parameters()), copies))
    adam = {name for name, p in model.named_parameters() if any(p is q for q in ours.param_groups[1]["params"])}
    assert {name for name in adam if "norm" not in name} == {"model.embed_tokens.weight", "lm_head.weight"}


def test_the_full_size_is_the_published_one():
    model = empty_model(DeepseekV3Config(**copy.deepcopy(FLAVOURS["builtin:671b"]), num_mtp_layers=0))
    assert round(model.num_parameters() / 1e9) == 671
    assert model.model.layers[3].self_attn.scaling == pytest.approx(192**-0.5 * (0.1 * np.log(40) + 1) ** 2)
