"""Packed training of stock causal LMs against their own loss, one sample at a time."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tunebook.data.packing import pack
from tunebook.errors import UserError
from tunebook.training.causal_lm import pack_causal_lm
from tunebook.training.pretrained import new_model

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
PACKED, PADDED, WHOLE = (
    "packed rows and a chunked loss",
    "padded rows and a chunked loss",
    "padded rows and whole logits",
)


def tiny(family, **settings):
    torch.manual_seed(0)
    return new_model(AutoConfig.for_model(family, **SIZES, initializer_range=0.3, **settings)).eval()


@pytest.mark.parametrize(
    ("family", "settings", "route"),
    [
        ("llama", LLAMA, PACKED),
        ("qwen2", LLAMA | {"tie_word_embeddings": True}, PACKED),
        ("qwen3", LLAMA, PACKED),
        ("mistral", LLAMA | {"sliding_window": None}, PACKED),
        ("mistral", LLAMA | {"sliding_window": 3}, PADDED),
        ("llama", LLAMA | {"attention_dropout": 0.1}, PADDED),
        ("gpt2", {}, PADDED),
        ("gemma2", LLAMA | {"sliding_window": 3, "final_logit_softcapping": 2.0}, PADDED),
        ("granite", LLAMA | {"logits_scaling": 4.0}, PADDED),
        ("mixtral", LLAMA | {"num_local_experts": 4}, PADDED),
        ("mamba", {}, PADDED),
        ("bert", {"is_decoder": True, "intermediate_size": 24}, WHOLE),
    ],
)
def test_loss_and_gradients_are_the_stock_models(family, settings, route):
    stock = tiny(family, **settings)
    ours = copy.deepcopy(stock)
    assert str(pack_causal_lm(ours)) == route
    texts = [np.random.default_rng(length).integers(1, 50, length) for length in (9, 2, 14)]
    output = ours(**pack([{"input_ids": ids[:-1], "labels": ids[1:]} for ids in texts]), num_items_in_batch=7)
    output.loss.backward()

    rows = [torch.from_numpy(ids)[None] for ids in texts]
    results = [stock(input_ids=ids, labels=ids) for ids in rows]
    loss = sum(result.loss * (ids.shape[1] - 1) for result, ids in zip(results, rows, strict=True)) / 7
    loss.backward()
    assert output.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert output.correct == sum(
        (r.logits.argmax(-1)[:, :-1] == ids[:, 1:]).sum() for r, ids in zip(results, rows, strict=True)
    )
    gradients = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, stock))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bert", {"intermediate_size": 24}, "depend on later tokens"),
        ("mixtral", LLAMA | {"output_router_logits": True}, "load-balancing"),
    ],
)
def test_a_model_with_another_loss_is_refused(family, settings, reason):
    with pytest.raises(UserError, match=reason):
        pack_causal_lm(tiny(family, **settings))
